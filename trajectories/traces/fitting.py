"""Whether a dataset fits into the traces that it is read into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import warn
from .circular import CircularTraces, store_of
from .stream import owner_of


def traces_of(into: Any) -> Any:
    """Those of a trajectory or a stream, or else `into` itself."""
    return getattr(owner_of(into), "traces", owner_of(into))


def deal(into: Any, rows: Sequence[int]) -> list[int]:
    """A stream for each run of so many rows: the emptiest in its turn, unless `into` is one."""
    if owner_of(into) is not into:
        return [into.index] * len(rows)
    return store_of(traces_of(into)).deal(count - 1 for count in rows)


def warn_unless_they_fit(into: Any, steps: int, rows: Sequence[int]) -> bool:
    """Call it before dealing `rows` to `into`: one for each step, and one more for each episode.

    The steps that are stored must fit too, unless the traces already overwrite their oldest.
    Returns whether nothing will be overwritten.
    """
    traces = traces_of(into)
    if traces.capacity is None:
        return True
    streams, used = deal(into, rows), _used(traces) * (not traces.full)
    np.add.at(used, streams, rows)
    most = int(used[streams].max()) - 1  # a stream has one spare
    if most <= -(-traces.capacity // len(used)):
        return not traces.full
    stored = len(traces) * (not traces.full)
    warn(
        f"the dataset's {steps} steps{f' and the {stored} stored ones' * bool(stored)} do not "
        f"fit into traces of capacity {traces.capacity}, so the oldest are overwritten. A "
        f"capacity of {most * len(used)} would hold them all.",
        UserWarning,
    )
    return False


def _used(traces: CircularTraces) -> Any:
    """The rows that each stream has been given."""
    streams = store_of(traces).ring.index.streams
    return streams["end"] - streams["start"]
