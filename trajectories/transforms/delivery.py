"""How a trajectory's batches get through its transform, and which thread does what.

    on the CPU     sample ─ every stage ┆
    to CUDA        sample ─ earlier stages ─ the copy, on a side stream ┆ later stages
    to any other   sample ─ earlier stages ┆ ToDevice ─ later stages

With prefetching, what is left of the dotted line is done ahead. So the learner's thread and stream
do all the computing on an accelerator: MPS aborts if two threads use it, and of CUDA's memory only
the copies need handing from one stream to another.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import Any

from .._util.devices import allocate
from .._util.parts import is_built_in, members_of
from ..samplers.hindsight import HindsightSampler
from ..traces.reading import outputs
from .base import FRESH, Stage
from .compose import Compose
from .device import ToDevice
from .image import RandomShift
from .normalize import Normalize


class Delivery:
    """One sampler and one transform.

    Attributes:
        sampler: what to sample from, under the lock.
        finish: what to apply to the result, or None.
    """

    def __init__(self, sampler: Any, transform: Stage | None) -> None:
        self.sampler, self.finish, self._transform = sampler, transform, transform
        for member, stage in itertools.product(members_of(sampler), members_of(transform)):
            if isinstance(member, HindsightSampler) and isinstance(stage, Normalize):
                names = member.part_arguments()
                stage.watch_goals(("state", names["achieved"]), ("state", names["desired"]))
        first = next(iter(_stages(transform)), None)
        # The package's samplers keep no array, and give none that is read-only or strided.
        if not all(map(is_built_in, members_of(sampler))):
            return
        if type(first) is RandomShift:
            self.finish = lambda batch: _through(
                _stages(transform)[1:], first.run_in_mode(batch, FRESH)
            )
        elif type(first) is ToDevice and first.device.type == "cuda":
            self.sampler = _PinnedSampler(sampler)

    def ahead(self, draw: Callable[[Any], Any]) -> Callable[[], Any]:
        """Make a batch from `draw(sampler)` as far as this thread may. The result does the rest."""
        stages = _stages(self._transform)
        split = next((i for i, x in enumerate(stages) if _leaves_the_host(x)), None)
        if split is None:
            batch = draw(self.sampler)
            batch = batch if self.finish is None else self.finish(batch)
            return lambda: batch
        earlier, later = stages[:split], stages[split:]
        if type(later[0]) is not ToDevice or later[0].device.type != "cuda":
            return functools.partial(_through, later, _through(earlier, draw(self.sampler)))

        import torch

        from . import pinned

        device = later[0].device
        # A new thread is on GPU 0, and would make a context there.
        with torch.cuda.device(device), pinned.apart_from_captures():
            batch = _through(earlier, draw(self.sampler))
            with torch.cuda.stream(side := _side_stream(device)):
                batch, allocated = pinned.send(batch, device)
                arrived = side.record_event()

        def receive() -> Any:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(arrived)
            for memory in allocated:  # or it would return to the side stream while kernels read it
                memory.record_stream(stream)
            return _through(later, batch)

        return receive


class _PinnedSampler:
    """Has a sampler gather straight into pinned memory."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def sample(self, traces: Any) -> Any:
        context = copy_context()  # no interrupt can leave the allocator set
        context.run(outputs.allocator.set, allocate)
        return context.run(self._sampler.sample, traces)


def _stages(transform: Stage | None) -> list[Any]:
    return (
        list(transform) if type(transform) is Compose else [] if transform is None else [transform]
    )


def _through(stages: Iterable[Stage], batch: Any) -> Any:
    for stage in stages:
        batch = stage(batch)
    return batch


def _leaves_the_host(stage: Stage) -> bool:
    return any(isinstance(x, ToDevice) and x.device.type != "cpu" for x in members_of(stage))


@functools.cache
def _side_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)
