"""Running steps through a pipeline, for the stages that learn from them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..batch import Batch
from ..samplers.single import BatchSampler
from ..traces.circular import CircularTraces
from .base import Mode, Transform, is_known, run
from .naming import is_group

_CHUNK_BYTES = 1 << 23


def study(transform: Transform, steps: Any, learners: list[Any]) -> dict[Any, Any]:
    """What each of `learners` finds in `steps`, to pass to its `_learn`. Nothing changes."""
    lessons: dict[Any, Any] = {learner: {} for learner in learners}
    on_host = all(map(is_known, transform._stages))
    run(transform, steps, Mode(random=False, lessons=lessons, on_host=on_host))
    return lessons


def teach(transform: Transform, steps: Any, learners: list[Any]) -> None:
    """Each that is not frozen learns all of `steps` at once, so that no thread sees a part."""
    with steps._lock if isinstance(steps, CircularTraces) else contextlib.nullcontext():
        for each in learners:
            if not each.frozen:
                each._learn(study(transform, chunk, [each])[each] for chunk in _in_chunks(steps))


def _in_chunks(steps: Any) -> Iterator[Any]:
    """Steps in batches that fit in memory. For traces, the caller holds their lock."""
    if is_group(steps):
        for each in steps if isinstance(steps, list) else steps.values():
            yield from _in_chunks(each)
    elif not isinstance(steps, CircularTraces):
        yield Batch(steps) if isinstance(steps, Mapping) else steps
    elif len(steps):
        sampler = BatchSampler(batch_size=1, seed=0)
        width = sum(leaf.width for leaf in steps._storage().schema.leaves)
        keys, size = sampler.eligible(steps), max(_CHUNK_BYTES // width, 1)
        for begin in range(0, len(keys), size):
            yield sampler.gather(steps, keys[begin : begin + size])
