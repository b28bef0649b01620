"""Joining batches, such as offline data with online."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._util.arrays import Array, is_tensor, library, like
from ._util.padding import join_offsets
from ._util.trees import Path, label, leaves, walk
from .batch import Batch
from .errors import SchemaError
from .ragged import Ragged, trusted


def concatenate(batches: Iterable[Mapping[str, Any]]) -> Batch:
    """One batch with the samples of all, in order: dense or ragged, arrays or tensors.

    It leaves out `key` and `step_key`, which mean something to one buffer only, and a missing
    `weight` counts as 1. Any other difference in names, shapes or dtypes is a `SchemaError`.
    """
    listed = [] if isinstance(batches, Mapping) else list(batches)
    if not listed or not all(isinstance(batch, Mapping) for batch in listed):
        raise TypeError(f"concatenate takes a list of batches, but got {batches!r:.200}.")
    groups = [name for name, x in listed[0].items() if isinstance(x, Batch)]  # a MetaSampler's
    if groups and all(list(batch) == groups for batch in listed):
        return Batch({name: concatenate([batch[name] for batch in listed]) for name in groups})
    trees = [{k: x for k, x in batch.items() if k not in ("key", "step_key")} for batch in listed]
    weight = next((tree["weight"] for tree in trees if "weight" in tree), None)
    for tree in trees:
        if weight is not None and tree and "weight" not in tree:
            ones = library(weight).ones(len(leaves(tree)[0][1]), dtype=weight.dtype)
            tree["weight"] = like(ones, weight)
    by_path = [dict(leaves(tree)) for tree in trees]
    for index, other in enumerate(by_path):
        for path in other.keys() ^ by_path[0].keys():
            has, lacks = (index, 0) if path in other else (0, index)
            raise SchemaError(f"batch {has} has trace {label(path)}, but batch {lacks} does not.")
    offsets: dict[tuple[int, ...], Array] = {}  # traces that shared theirs still do

    def join(path: Path, first: Any) -> Any:
        pieces = [each[path] for each in by_path]
        for index, piece in enumerate(pieces):
            if _form(path, piece) != _form(path, first):
                raise SchemaError(
                    f"trace {label(path)} is {_form(path, first)} in batch 0, but "
                    f"{_form(path, piece)} in batch {index}. Cast or ToDevice may help."
                )
        if not isinstance(first, Ragged):
            return library(first).concatenate(pieces)
        if (key := tuple(id(piece.offsets) for piece in pieces)) not in offsets:
            offsets[key] = join_offsets([piece.offsets for piece in pieces])
        return trusted(library(first.values).concatenate([x.values for x in pieces]), offsets[key])

    return Batch(walk(join, trees[0]))


def _form(path: Path, leaf: Any) -> str:
    """All that must be the same, in words."""
    array = leaf.values if isinstance(leaf, Ragged) else leaf
    if not ((isinstance(array, np.ndarray) or is_tensor(array)) and array.ndim):
        raise SchemaError(f"trace {label(path)} has no axis to join along: it is {leaf!r:.200}.")
    ragged, device = (
        "ragged " * (array is not leaf),
        f" on {array.device}" if is_tensor(array) else "",
    )
    return f"{ragged}{array.dtype} with samples of shape {tuple(array.shape[1:])}{device}"
