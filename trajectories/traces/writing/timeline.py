"""Reading an extend's values as columns over time, however they were put together.

`zip(*rows)` gives tuples that run over time, where a tuple is otherwise a structure. The lengths of
all traces together usually tell which is meant.
"""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._util.arrays import as_numpy, is_tensor
from ..._util.trees import Path, children, is_branch, label, map_leaves
from ...errors import SchemaError
from ..storage.schema import FLAGS, Schema, Trace, check_depth


def by_time(
    steps: Mapping[str, Any], schema: Schema | None, shifted: tuple[str, ...]
) -> tuple[dict[str, Any], int]:
    """`steps` with structures outside and time on axis 0 of each leaf, and the length of that."""
    first = "state" if shifted or "state" in steps or not steps else next(iter(steps))
    if first not in steps:
        raise SchemaError(f"trace 'state' is missing. Got only {list(steps)}.")
    nodes = schema.step if schema else dict.fromkeys(("reward", *FLAGS), Trace())
    lengths = {name: _lengths(x, nodes.get(name), (name,)) for name, x in steps.items()}
    if not lengths[first]:
        raise SchemaError(
            f"extend takes time on axis 0, but trace {first!r} is {reprlib.repr(steps[first])}. "
            "Use push for one step."
        )
    agreed = set(lengths[first]).intersection(*filter(None, lengths.values()))
    times = max(lengths[first], key=agreed.__contains__)  # the first that all can have
    return {name: _column(x, nodes.get(name), (name,), times) for name, x in steps.items()}, times


def over_time(value: Any, node: Any, path: Path) -> Any:
    """Likewise for one value by itself. Each leaf is a list, an array or a tensor."""
    value = list(value) if isinstance(value, tuple) and isinstance(node, Trace) else value
    if not (lengths := _lengths(value, node, path)):
        raise SchemaError(
            f"an episode has time on axis 0, but trace {label(path)} is {reprlib.repr(value)}."
        )
    column = _column(value, node, path, lengths[0])
    return map_leaves(
        lambda x: x if isinstance(x, list) or is_tensor(x) else np.asanyarray(x), column
    )


def has_none(value: Any, axes: int) -> bool:
    """Whether `value` is None, or holds one along its first so many axes."""
    return value is None or (
        axes > 0 and _is_listed(value) and any(has_none(x, axes - 1) for x in value)
    )


def _is_listed(value: Any) -> bool:
    """Whether it holds Python objects in a row, as a dataframe's column of vectors does."""
    if isinstance(value, list | tuple):
        return True
    return getattr(value, "dtype", None) is np.dtype(object) and value.ndim > 0


def _lengths(value: Any, node: Any, path: Path) -> list[int]:
    """The lengths of time that `value` can be read as having, as a structure first."""
    check_depth(path)
    if isinstance(value, Mapping):
        return _as_structure(value, node, path)
    if isinstance(value, tuple):
        return _as_structure(value, node, path) + [len(value)] * _may_be_time(value, node)
    is_long = isinstance(value, list) or len(getattr(value, "shape", ())) > 0
    return [len(value)] if is_long else []


def _as_structure(value: Any, node: Any, path: Path) -> list[int]:
    if isinstance(value, tuple) and not (
        node is None or (type(node) is tuple and len(node) == len(value))
    ):
        return []
    named = enumerate(value) if isinstance(value, tuple) else value.items()
    each = [_lengths(x, children(node).get(key), (*path, key)) for key, x in named]
    if not each:
        return []
    if isinstance(value, Mapping):
        return each[0]
    return [length for length in each[0] if all(length in other for other in each)]


def _may_be_time(value: tuple[Any, ...], node: Any) -> bool:
    rows = [row for row in value if row is not None]
    if type(node) is tuple:
        return all(isinstance(row, tuple) and len(row) == len(node) for row in rows)
    forms = {"dict" if isinstance(x, Mapping) else tuple(getattr(x, "shape", ())) for x in rows}
    return node is not None or (len(forms - {()}) <= 1 and not hasattr(value, "_fields"))


def _column(value: Any, node: Any, path: Path, times: int) -> Any:
    if isinstance(node, Trace):
        return value
    if isinstance(value, Mapping):
        return {k: _column(x, children(node).get(k), (*path, k), times) for k, x in value.items()}
    if not isinstance(value, tuple):
        is_whole = not _is_listed(value) or (node is None and _is_nested_array(value))
        return value if is_whole else _transposed(value, node, path)
    is_time = len(value) == times and _may_be_time(value, node)
    if is_time and times not in _as_structure(value, node, path):
        return _transposed(value, node, path)
    if is_time:
        raise SchemaError(
            f"trace {label(path)} is a tuple of {times} that could run over time, or be {times} "
            f"parts of {times} steps each. For time, pass a list. For parts, declare a schema and "
            "pass arrays."
        )
    return tuple(_column(x, children(node).get(i), (*path, i), times) for i, x in enumerate(value))


def _is_nested_array(rows: Any) -> bool:
    """Whether it is a list of tuples that numpy reads as numbers in a regular shape."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        given = [row for row in rows if row is not None]
        return (
            bool(given)
            and isinstance(given[0], tuple)
            and as_numpy(given, borrow=True).dtype.kind in "biuf"
        )
    return False


def _transposed(rows: Any, node: Any, path: Path) -> Any:
    """A structure of lists, from a row of structures. A None stands for each of its parts."""
    check_depth(path)
    rows = list(rows)
    first = next((row for row in rows if row is not None), node)
    # Without a schema, tuples of numbers in a list are the rows of an array, as numpy has it.
    is_array = node is None and isinstance(first, tuple) and all(map(np.isscalar, first))
    if isinstance(node, Trace) or is_array or not is_branch(path, first):
        return rows
    keys = _keys_of(first)
    for row in rows:
        if row is not None and set(_keys_of(row)) != set(keys):
            raise SchemaError(
                f"trace {label(path)} takes the parts {keys} in every step, but got "
                f"{reprlib.repr(row)}."
            )
    parts = {
        key: _transposed(
            [x if x is None else x[key] for x in rows], children(node).get(key), (*path, key)
        )
        for key in keys
    }
    return parts if isinstance(first, Mapping) else tuple(parts.values())


def _keys_of(row: Any) -> list[Any]:
    if isinstance(row, Mapping):
        return list(row.keys())
    return list(range(len(row))) if isinstance(row, tuple) else []
