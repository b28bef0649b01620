"""From the shards' samples to the batches that one buffer would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.padding import join_offsets
from ..._util.trees import leaves, map_leaves
from ...batch import Batch
from ...ragged import Ragged, trusted


def mix(parts: Sequence[Batch], picks: NDArray[np.int64]) -> list[Batch]:
    """A batch for each row of `picks`, which index the samples of all parts, end to end."""
    by_path = [dict(leaves(part)) for part in parts]
    joined = [_join([part[path] for part in by_path]) for path in by_path[0]]
    return [_take(parts[0], joined, samples) for samples in picks]


def _join(pieces: list[Any]) -> Any:
    if not isinstance(pieces[0], Ragged):
        return np.concatenate(pieces)
    offsets = join_offsets([piece.offsets for piece in pieces])
    return trusted(np.concatenate([piece.values for piece in pieces]), offsets)


def _take(structure: Batch, joined: list[Any], samples: NDArray[np.int64]) -> Batch:
    taken, offsets = [], None
    for leaf in joined:
        if not isinstance(leaf, Ragged):
            taken.append(leaf.take(samples, 0))
            continue
        if offsets is None:  # all traces of a batch share them
            lengths = leaf.lengths[samples]
            offsets = np.concatenate([[0], lengths.cumsum()])
            steps = np.arange(offsets[-1]) + (leaf.offsets[samples] - offsets[:-1]).repeat(lengths)
        taken.append(trusted(leaf.values.take(steps, 0), offsets))
    return Batch(map_leaves(lambda _: taken.pop(0), structure))


def weigh(batch: Batch, beta: float) -> Batch:
    """Turn the masses that `weight` holds into weights."""
    return Batch(batch, weight=((batch.weight.min() / batch.weight) ** beta).astype(np.float32))
