"""How a trajectory's batches get through its transform, and which thread does what.

    on the CPU     sample ─ every stage ┆
    to CUDA        sample ─ earlier stages ─ the copy, on a side stream ┆ later stages
    to any other   sample ─ earlier stages ┆ ToDevice ─ later stages

With prefetching, what is left of the dotted line is done ahead. So the learner's thread and stream
do all the computing on an accelerator: MPS aborts if two threads use it, and of CUDA's memory only
the copies need handing from one stream to another.
"""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from .._util.parts import is_built_in, members_of
from .._util.trees import Path
from ..traces.storage import memory
from .base import FRESH, TRAINING, Stage, Transform, revision, run
from .compose import Compose


class Delivery:
    """One sampler and one transform.

    Attributes:
        finish: what to apply to the sampler's batch, or None.
    """

    def __init__(self, sampler: Any, transform: Stage | None) -> None:
        self._sampler, self._transform = sampler, transform
        # The package's samplers keep no array, so theirs may be written over, or used only once.
        self._mode = FRESH if all(map(is_built_in, members_of(sampler))) else TRAINING
        self.finish = None if transform is None else partial(run, transform, mode=self._mode)
        self._arrange()

    @property
    def sampler(self) -> Any:
        """What to sample from, under the lock."""
        if self._revision != revision[0]:
            self._arrange()
        return self._source

    def ahead(self, draw: Callable[[Any], Any]) -> Callable[[], Any]:
        """Make a batch from `draw(sampler)` as far as this thread may. The result does the rest."""
        sampler = self.sampler
        if self._split is None:
            batch = draw(sampler) if self.finish is None else self.finish(draw(sampler))
            return lambda: batch
        pipeline, split = self._pipeline, self._split
        replaced: dict[Path, Stage] = {}
        receive = pipeline[split].send_ahead(
            lambda: pipeline.run_part(slice(split), draw(sampler), self._mode, replaced)
        )
        return lambda: pipeline.run_part(slice(split, None), receive(), TRAINING, replaced)

    def _arrange(self) -> None:
        seen, source, split = revision[0], self._sampler, None
        stages = Compose() if self._transform is None else Compose(self._transform)
        for place, stage in enumerate(stages):
            members = [x for x in members_of(stage) if isinstance(x, Transform)]
            for member in members:
                member.meet_sampler(self._sampler)
            if split is None and any(member.leaves_host() for member in members):
                split = place
        allocate = stages[0].allocator() if stages and isinstance(stages[0], Transform) else None
        if allocate and self._mode is FRESH:
            source = _Allocating(source, allocate)
        self._revision, self._source, self._pipeline, self._split = seen, source, stages, split


class _Allocating:
    """Has a sampler gather straight into the memory that the first stage asks for."""

    def __init__(self, sampler: Any, allocate: Callable[[int], Any]) -> None:
        self._sampler, self._allocate = sampler, allocate

    def sample(self, traces: Any) -> Any:
        context = copy_context()  # no interrupt can leave the allocator set
        context.run(memory.allocator.set, self._allocate)
        return context.run(self._sampler.sample, traces)
