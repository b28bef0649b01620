"""One whole episode, as the steps of an extend.

state    a b c d      a b c                  a b c, terminated
action   0 1 2        0 1 2                  0 1 2
steps    a→b→c→d      a→b→c, without 2       a→b→c→c
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._util import checks
from ..._util.arrays import take_rows
from ..._util.trees import Path, children, label, leaves, walk
from ...errors import SchemaError
from ..storage.schema import FLAGS, Trace, check_depth, twin
from .inference import Label
from .timeline import over_time
from .writer import Writer


def add_episode(
    writer: Writer,
    add: Callable[..., object],
    end: Callable[..., None],
    terminated: Any,
    columns: dict[str, Any],
) -> None:
    """`add` and `end` are like the methods of `Writer`. The writer begins episodes afresh."""
    store, terminated = writer.store, checks.flag("terminated", terminated)
    for name in columns.keys() & {*FLAGS, "where", "next_state", *map(twin, store.shifted)}:
        raise SchemaError(
            f"add_episode takes no {name!r}: it works out the flags and every next value itself. "
            "Give a shifted trace one entry more than the others, or use extend."
        )
    if columns.get("priority", 0) is None:
        del columns["priority"]
    nodes = store.schema.step if store.schema else {"reward": Trace()}
    columns = {name: _series(x, nodes.get(name), (name,)) for name, x in columns.items()}
    length, lacking = _measure(columns, store.shifted)
    count = max(length - (lacking and not terminated), 0)

    def steps_from(begin: int, series: Any) -> Any:
        if isinstance(series, str):
            return [Label(str.__str__(series))] * count
        if begin + count <= len(series):
            return series[begin : begin + count]
        if isinstance(series, list):
            return series[1:] + series[-1:]
        return take_rows(series, np.minimum(np.arange(count) + 1, count - 1))

    steps = walk(lambda _, x: steps_from(0, x), columns)
    for name in set(store.shifted) & columns.keys():
        steps[twin(name)] = walk(lambda _, x: steps_from(1, x), columns[name])
    steps[FLAGS[0] if terminated else FLAGS[1]] = np.arange(count) == count - 1
    priority = steps.pop("priority", None)
    add(writer, steps, None, priority, True)
    if count == 0:
        end(writer, None)


def _series(value: Any, node: Any, path: Path) -> Any:
    check_depth(path)
    if isinstance(value, Mapping):
        return {k: _series(x, children(node).get(k), (*path, k)) for k, x in value.items()}
    return value if isinstance(value, str) else over_time(value, node, path)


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
