"""Joining batches, such as offline data with online."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._util.arrays import Array, is_tensor, is_text, library, like
from ._util.padding import join_offsets
from ._util.trees import Path, children, label, leaves, rebuild
from .batch import Batch
from .errors import SchemaError
from .ragged import Ragged, trusted

#: Joined offsets by the ids of their pieces, so that traces that shared theirs still do.
Offsets = dict[tuple[int, ...], Array]
_BRANCHES = (dict, tuple, list, Mapping)


def concatenate(batches: Iterable[Mapping[str, Any]]) -> Batch:
    """One batch with the samples of all, in order: dense or ragged, arrays or tensors.

    It leaves out `key` and `step_key`, which mean something to one buffer only. A missing `weight`
    counts as 1, and text gets the widest dtype. Any other difference in names, shapes or dtypes is
    a `SchemaError`. The batches of `MetaSampler`s are joined name by name.
    """
    listed: list[Any] = list(batches)
    for batch in listed or [None]:
        if type(batch) is not Batch and not isinstance(batch, Mapping):
            raise TypeError(f"concatenate takes a list of batches, but got {batches!r:.200}.")
    return _join_batches(listed, (), {})


def _join_batches(batches: Sequence[Any], path: Path, offsets: Offsets) -> Batch:
    trees, weight = [], None
    for batch in batches:
        trees.append(tree := vars(batch).copy() if type(batch) is Batch else dict(batch))
        for name in ("key", "step_key"):
            if name in tree and not isinstance(tree[name], _BRANCHES):  # or it names a sampler
                del tree[name]
        weight = tree.get("weight", weight)
    for tree in trees:
        if not (weight is None or "weight" in tree or isinstance(weight, _BRANCHES)) and tree:
            ones = library(weight).ones(len(leaves(tree)[0][1]), dtype=weight.dtype)
            tree["weight"] = like(ones, weight)
    return Batch(join_parts(trees, path, offsets))


def join_parts(trees: Sequence[Mapping[Any, Any]], path: Path, offsets: Offsets) -> dict[Any, Any]:
    """Every part of these mappings, end to end."""
    first, others, joined = trees[0], trees[1:], {}
    for index, tree in enumerate(others, 1):
        if tree.keys() != first.keys():
            name = next(x for x in (*first, *tree) if x not in first or x not in tree)
            has, lacks = (index, 0) if name in tree else (0, index)
            raise SchemaError(
                f"batch {has} has trace {label((*path, name))}, but batch {lacks} does not."
            )
    for name, node in first.items():  # one loop, since a call takes as long as joining a trace
        pieces, plain = [node], isinstance(node, np.ndarray)
        array = plain or is_tensor(node)
        for tree in others:
            pieces.append(piece := tree[name])
            if array and (type(piece) is not type(node) or piece.dtype != node.dtype):
                _check_alike([each[name] for each in trees], (*path, name))
        if not array:
            joined[name] = _join_nested(pieces, (*path, name), offsets)
            continue
        try:
            joined[name] = (np if plain else library(node)).concatenate(pieces)
        except (ValueError, RuntimeError):  # both libraries compare shapes and devices
            _check_alike(pieces, (*path, name))
            raise
    return joined


def _join_nested(nodes: list[Any], path: Path, offsets: Offsets) -> Any:
    first = nodes[0]
    if not all(isinstance(x, Ragged if isinstance(first, Ragged) else _BRANCHES) for x in nodes):
        _check_alike(nodes, path)
    if isinstance(first, Batch):
        return _join_batches(nodes, path, offsets)
    if not isinstance(first, Ragged):
        return rebuild(first, join_parts([children(node) for node in nodes], path, offsets))
    [values] = join_parts([{path[-1]: node.values} for node in nodes], path[:-1], offsets).values()
    if (key := tuple(id(node.offsets) for node in nodes)) not in offsets:
        offsets[key] = join_offsets([node.offsets for node in nodes])
    return trusted(values, offsets[key])


def _check_alike(pieces: list[Any], path: Path) -> None:
    forms = [_form(piece, path) for piece in pieces]
    for index, form in enumerate(forms):
        if form != forms[0]:
            raise SchemaError(
                f"trace {label(path)} is {forms[0]} in batch 0, but {form} in batch {index}. "
                "Cast or ToDevice may help."
            )


def _form(node: Any, path: Path) -> str:
    """All that must be the same, in words."""
    if isinstance(node, _BRANCHES):
        return "nested"
    array = node.values if isinstance(node, Ragged) else node
    if not ((isinstance(array, np.ndarray) or is_tensor(array)) and array.ndim):
        raise SchemaError(f"trace {label(path)} has no axis to join along: it is {node!r:.200}.")
    ragged = "ragged " * (array is not node)
    dtype = "text" if is_text(array) and array.dtype.kind == "U" else array.dtype
    device = f" on {array.device}" if is_tensor(array) else ""
    return f"{ragged}{dtype} with samples of shape {tuple(array.shape[1:])}{device}"
