"""From the shards' samples to the batches that one buffer would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import map_leaves
from ...batch import Batch, join_parts
from ...ragged import Ragged, trusted


def mix(parts: Sequence[Batch], picks: NDArray[np.int64]) -> list[Batch]:
    """A batch for each row of `picks`, which index the samples of all parts, end to end."""
    joined = join_parts(parts, (), {})
    return [_take(joined, samples) for samples in picks]


def _take(joined: dict[str, Any], samples: NDArray[np.int64]) -> Batch:
    offsets = steps = None

    def take(leaf: Any) -> Any:
        nonlocal offsets, steps
        if not isinstance(leaf, Ragged):
            return leaf.take(samples, 0)
        if offsets is None:  # all traces of a batch share them
            lengths = leaf.lengths[samples]
            offsets = np.concatenate([[0], lengths.cumsum()])
            steps = np.arange(offsets[-1]) + (leaf.offsets[samples] - offsets[:-1]).repeat(lengths)
        return trusted(leaf.values.take(steps, 0), offsets)

    return Batch(map_leaves(take, joined))


def weigh(batch: Batch, beta: float) -> Batch:
    """Turn the masses that `weight` holds into weights."""
    return Batch(batch, weight=((batch.weight.min() / batch.weight) ** beta).astype(np.float32))
