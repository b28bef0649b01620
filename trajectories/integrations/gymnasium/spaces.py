"""From Gymnasium's spaces to traces, and from their values to arrays of our own."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..._util.arrays import indexable, is_tensor, library, like
from ..._util.trees import Path, children, label, leaves, rebuild
from ...errors import SchemaError
from ...traces.storage.schema import Trace
from ...traces.writing.tensors import as_tensor, joined
from ...traces.writing.values import Lead, Mask, conform, convert, numbers

#: Takes a value, and optionally the streams where it counts. Gives a checked copy.
Copier = Callable[..., Any]
_FLOAT64 = np.dtype(np.float64)


def trace_of(space: spaces.Space[Any], path: Path, declared: Any = None) -> Any:
    """The `Trace`, or the dict or tuple of them, that holds a value of `space`.

    For a space of another class than Gymnasium's fixed-size ones, it is what was `declared`.
    """
    parts = children(declared)
    if isinstance(space, spaces.Dict):
        return {key: trace_of(x, (*path, key), parts.get(key)) for key, x in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(trace_of(x, (*path, i), parts.get(i)) for i, x in enumerate(space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Trace(space.shape or (), space.dtype)
    if isinstance(space, spaces.Text):
        return Trace((), f"U{max(space.max_length, 1)}")
    if declared is not None:
        return declared
    raise SchemaError(
        f"trace {label(path)} cannot hold a {type(space).__name__} space. Record takes Box, "
        "Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple. For any other, without "
        "stacked=True, declare it in the traces' schema, such as Trace((), 'U64') for text."
    )


def check_declared(declared: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    """Traces that have a schema keep their dtypes, but must have the spaces' shapes."""
    for name, node in implied.items():
        if name not in declared:
            raise SchemaError(f"Record pushes {name!r}, but the traces have only {list(declared)}.")
        if name != "reward" and _forms(declared[name]) != _forms(node):
            raise SchemaError(
                f"trace {name!r} is {declared[name]}, but the environment gives {node}."
            )


def _forms(node: Any) -> dict[Path, tuple[tuple[int, ...], bool]]:
    return {path: (trace.shape, trace.dtype.kind == "U") for path, trace in leaves(node)}


def snapshot(
    value: Any, node: Any, path: Path, lead: Lead, where: Mask = None, device: Any = None
) -> Any:
    """A checked copy of `value` with the structure, shapes and dtypes of `node`, on `device`."""

    def copy(value: Any, trace: Trace, path: Path) -> Any:
        if trace.dtype.kind == "U":
            return convert(value, trace, path, lead, where).copy()
        array = None if device is None else joined(value)
        if array is None:
            array = value if type(value) is np.ndarray else numbers(value, path)
        if array.shape == lead and math.prod(trace.shape) == 1:  # a bare number for a Box of one
            array = array.reshape(lead + trace.shape)
        if device is not None:
            return as_tensor(array, trace, path, lead, device, lambda: where).clone()
        if array.dtype != trace.dtype or array.shape != lead + trace.shape:
            array = convert(array, trace, path, lead, where)
        return array.copy()[()]

    return conform(copy, value, node, path, lenient=True)


def side_by_side(values: list[Any], node: Any, path: Path) -> Any:
    """Values with the structure of `node`, as one such structure of lists."""
    if isinstance(node, Trace):
        return values
    try:
        parts = {key: [value[key] for value in values] for key in children(node)}
    except (LookupError, TypeError):
        raise SchemaError(
            f"trace {label(path)} takes the parts {list(children(node))}, but a final observation "
            "lacks some."
        ) from None
    return rebuild(node, {k: side_by_side(x, node[k], (*path, k)) for k, x in parts.items()})


def filled_from(copy: Any, other: Any, where: NDArray[np.bool_]) -> Any:
    """`copy`, which it may change, with the rows of `other` in `where`."""
    if where.any():
        for (_, rows), (_, others) in zip(leaves(copy), leaves(other), strict=True):
            chosen = where.reshape(-1, *[1] * (rows.ndim - 1))
            if is_tensor(rows):
                pair = indexable(others), indexable(rows)
                library(rows).where(like(chosen, rows), *pair, out=pair[1])
            else:
                np.copyto(rows, others, where=chosen)
    return copy


def copier(node: Any, path: Path, lead: Lead, device: Any = None) -> Copier:
    """`snapshot` for one `node`, with short cuts for the usual values."""
    if device is not None:
        return lambda value, where=None: snapshot(value, node, path, lead, where, device)
    if isinstance(node, Trace):
        return _leaf_copier(node, path, lead)
    parts = {key: copier(child, (*path, key), lead) for key, child in children(node).items()}

    def copy_branch(value: Any, where: Mask = None) -> Any:
        if type(value) is type(node) is dict and value.keys() == parts.keys():
            return {key: copy(value[key], where) for key, copy in parts.items()}
        if type(value) is type(node) is tuple and len(value) == len(parts):
            return tuple([copy(value[place], where) for place, copy in parts.items()])
        return snapshot(value, node, path, lead, where)

    return copy_branch


def _leaf_copier(trace: Trace, path: Path, lead: Lead) -> Copier:
    shape, dtype, array = lead + trace.shape, trace.dtype, np.ndarray
    scalars: tuple[type, ...] = ()  # the kinds of number that fit, from `low` to `high`
    low = high = safe = -1.0  # if an array's squares sum to less than `safe`, no float overflows
    if dtype.kind == "f":
        high = min(float(np.finfo(dtype).max), 1e38)
        scalars, low, safe = (dtype.type, float, np.float64), -high, high**2
    elif dtype.kind in "iu":
        scalars, low, high = (dtype.type, int), np.iinfo(dtype).min, np.iinfo(dtype).max
    scalars = () if shape else scalars

    def copy_leaf(value: Any, where: Mask = None) -> Any:
        if type(value) is array and value.shape == shape:
            if value.dtype == dtype:
                return value.copy()
            if value.dtype == _FLOAT64 and np.vdot(value, value) < safe:
                return value.astype(dtype, order="C")
        elif type(value) in scalars and low <= value <= high:
            return dtype.type(value)
        return snapshot(value, trace, path, lead, where)

    return copy_leaf
