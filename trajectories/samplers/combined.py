"""What any sampler must be, and samplers made of others."""

import functools
from typing import Any, Protocol, runtime_checkable

from .._util import checks
from .._util.parts import KnownAttributes, Part, built_in, show
from ..traces.circular import CircularTraces, check_traces
from ..traces.storage.column import Later


@runtime_checkable
class Sampler(Protocol):
    """Anything that a `Trajectory` can draw from."""

    def sample(self, traces: CircularTraces, /) -> Any:
        """One batch. Raises `NotEnoughData` if nothing is eligible."""


def check_sampler(name: str, sampler: Any) -> Sampler:
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise TypeError(f"{name} must be an object with sample(traces), but got {sampler!r}.")
    return sampler


@functools.cache
def drafts(kind: type) -> bool:
    """Whether this class's `sample` takes the lock itself, and has a `draft_batch` beside it."""
    return next(("draft_batch" in vars(x) for x in kind.__mro__ if "sample" in vars(x)), False)


@built_in
class MetaSampler(KnownAttributes, Part):
    """Gives a dict with one batch per name: `MetaSampler(actor=..., critic=...)`."""

    samplers: dict[str, Sampler]

    def __init__(self, /, **samplers: Sampler) -> None:
        if not samplers:
            raise ValueError("MetaSampler needs at least one sampler, by name.")
        self.samplers = {name: check_sampler(name, each) for name, each in samplers.items()}

    def sample(self, traces: CircularTraces) -> dict[str, Any]:
        """One batch from each sampler. Each draws its own steps, and no push comes in between."""
        return _finished(self, traces)

    def draft_batch(self, traces: CircularTraces, later: Later) -> dict[str, Any]:
        return {name: _draft(sampler, traces, later) for name, sampler in self.samplers.items()}

    def inner_parts(self) -> dict[str, Any]:
        return self.samplers

    def __repr__(self) -> str:
        return show(self, self.samplers)


@built_in
class MultiBatchSampler(KnownAttributes, Part):
    """Gives a list of `count` batches from one sampler."""

    sampler: Sampler
    count: int

    def __init__(self, sampler: Sampler, count: int) -> None:
        self.sampler = check_sampler("sampler", sampler)
        self.count = checks.integer("count", count)

    def sample(self, traces: CircularTraces) -> list[Any]:
        """`count` batches. Each has its own draws, and no push comes in between."""
        return _finished(self, traces)

    def draft_batch(self, traces: CircularTraces, later: Later) -> list[Any]:
        return [_draft(self.sampler, traces, later) for _ in range(self.count)]

    def inner_parts(self) -> dict[str, Any]:
        return {"sampler": self.sampler}

    def load_part_state(self, record: dict[str, Any]) -> None:
        self.count = record["arguments"]["count"]

    def __repr__(self) -> str:
        return f"MultiBatchSampler({self.sampler!r}, count={self.count})"


def _draft(sampler: Any, traces: CircularTraces, later: Later) -> Any:
    kind: Any = type(sampler)
    return sampler.draft_batch(traces, later) if drafts(kind) else sampler.sample(traces)


def _finished(sampler: Any, traces: CircularTraces) -> Any:
    later: Later = []
    with check_traces(traces).lock:
        batches = sampler.draft_batch(traces, later)
    for job in later:
        job()
    return batches
