"""Reading an extend's or an episode's values as columns over time, however they were put together.

`zip(*rows)` gives tuples that run over time, where a tuple is otherwise a structure. The lengths of
all traces together usually tell which is meant.
"""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._util.arrays import as_numpy, is_tensor, take_rows
from ..._util.trees import Path, children, is_branch, label, leaves, map_leaves
from ...errors import SchemaError
from ..storage.schema import FLAGS, Schema, Trace, check_depth, twin
from .inference import Label


def by_time(
    steps: Mapping[str, Any], schema: Schema, shifted: tuple[str, ...]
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


def episode_steps(
    columns: dict[str, Any], terminated: bool, schema: Schema, shifted: tuple[str, ...]
) -> dict[str, Any]:
    """One whole episode, as the arguments of an extend.

    state    a b c d      a b c                  a b c, terminated
    action   0 1 2        0 1 2                  0 1 2
    steps    a→b→c→d      a→b→c, without 2       a→b→c→c
    """
    for name in columns.keys() & {*FLAGS, "where", "next_state", *map(twin, shifted)}:
        raise SchemaError(
            f"add_episode takes no {name!r}: it works out the flags and every next value itself. "
            "Give a shifted trace one entry more than the others, or use extend."
        )
    if columns.get("priority", 0) is None:
        del columns["priority"]
    nodes = schema.step if schema else {"reward": Trace()}
    columns = {name: _series(x, nodes.get(name), (name,)) for name, x in columns.items()}
    length, lacking = _measure(columns, shifted)
    count = max(length - (lacking and not terminated), 0)

    def steps_from(begin: int, series: Any) -> Any:
        if isinstance(series, str):
            return [Label(str.__str__(series))] * count
        if begin + count <= len(series):
            return series[begin : begin + count]
        if isinstance(series, list):
            return series[1:] + series[-1:]
        return take_rows(series, np.minimum(np.arange(count) + 1, count - 1))

    steps = map_leaves(lambda x: steps_from(0, x), columns)
    for name in set(shifted) & columns.keys():
        steps[twin(name)] = map_leaves(lambda x: steps_from(1, x), columns[name])
    return steps | {"terminated" if terminated else "truncated": np.arange(count) == count - 1}


def _series(value: Any, node: Any, path: Path) -> Any:
    """`by_time` for one value by itself. Each leaf is a text, a list, an array or a tensor."""
    check_depth(path)
    if isinstance(value, Mapping):
        return {k: _series(x, children(node).get(k), (*path, k)) for k, x in value.items()}
    if isinstance(value, str):
        return value
    value = list(value) if isinstance(value, tuple) and isinstance(node, Trace) else value
    if not (lengths := _lengths(value, node, path)):
        raise SchemaError(
            f"an episode has time on axis 0, but trace {label(path)} is {reprlib.repr(value)}."
        )
    column = _column(value, node, path, lengths[0])
    return map_leaves(
        lambda x: x if isinstance(x, list) or is_tensor(x) else np.asanyarray(x), column
    )


def _measure(columns: dict[str, Any], shifted: tuple[str, ...]) -> tuple[int, bool]:
    """The episode's length, and whether a shifted trace lacks its final entry."""
    lengths = {path: len(x) for path, x in leaves(columns) if not isinstance(x, str)}
    if not lengths:
        raise SchemaError(f"an episode needs a trace with time on axis 0, but got {columns}.")
    plain = [path for path in lengths if path[0] not in shifted]
    model = plain[0] if plain else min(lengths, key=lengths.__getitem__)
    firsts: dict[Any, Path] = {}
    for path, length in lengths.items():
        first = firsts.setdefault(path[0], path)  # the parts of a trace are equally long
        other = model if path == first else first
        if not 0 <= length - lengths[other] <= (path == first and path[0] in shifted):
            hint = " Only a shifted trace may have one more." if shifted else ""
            raise SchemaError(
                f"the columns of an episode must be equally long, but {label(other)} has "
                f"{lengths[other]} entries and {label(path)} has {length}.{hint}"
            )
    count = lengths[model]
    return count, any(lengths[path] == count for path in lengths if path[0] in shifted)
