"""Samplers made of other samplers."""

from typing import Any

from .. import checks
from ..traces.circular import CircularTraces
from .base import Sampler, check_sampler, check_traces


class MetaSampler:
    """Gives a dict with one batch per name: `MetaSampler(actor=..., critic=...)`."""

    samplers: dict[str, Sampler]

    def __init__(self, /, **samplers: Sampler) -> None:
        if not samplers:
            raise ValueError("MetaSampler needs at least one sampler, by name.")
        self.samplers = {name: check_sampler(name, each) for name, each in samplers.items()}

    def sample(self, traces: CircularTraces) -> dict[str, Any]:
        """One batch from each sampler, all from the same steps."""
        with check_traces(traces)._lock:
            return {name: sampler.sample(traces) for name, sampler in self.samplers.items()}

    def __repr__(self) -> str:
        return f"MetaSampler({', '.join(f'{k}={v!r}' for k, v in self.samplers.items())})"


class MultiBatchSampler:
    """Gives a list of `count` batches from one sampler."""

    sampler: Sampler
    count: int

    def __init__(self, sampler: Sampler, count: int) -> None:
        self.sampler = check_sampler("sampler", sampler)
        self.count = checks.integer("count", count)

    def sample(self, traces: CircularTraces) -> list[Any]:
        """`count` batches, all from the same steps."""
        with check_traces(traces)._lock:
            return [self.sampler.sample(traces) for _ in range(self.count)]

    def __repr__(self) -> str:
        return f"MultiBatchSampler({self.sampler!r}, count={self.count})"


def inner_of(sampler: Any) -> dict[str, Any]:
    """The samplers that `sampler` holds, by name."""
    if isinstance(sampler, MetaSampler):
        return sampler.samplers
    return {"sampler": sampler.sampler} if isinstance(sampler, MultiBatchSampler) else {}


def members_of(sampler: Any) -> list[Any]:
    """`sampler` and all that it holds, each once."""
    members = [sampler]
    for member in members:
        for inner in inner_of(member).values():
            if not any(inner is known for known in members):
                members.append(inner)
    return members
