"""Whether a dataset fits into the traces that it is read into."""

from typing import Any

from ..errors import warn
from .stream import owner_of


def warn_unless_they_fit(into: Any, steps: int, episodes: int) -> None:
    """Call it before adding them to `into`: traces or a trajectory of one stream, or a stream.

    The steps that are stored must fit too, unless the traces already overwrite their oldest.
    """
    owner = owner_of(into)
    traces = getattr(owner, "traces", owner)
    if traces.capacity is None:
        return
    streams, stored = traces.num_envs or 1, 0
    if len(traces) and not traces.full:
        where = traces.locate(traces["key"])
        after = where.after[where.stream == (0 if owner is into else into.index)]
        stored, episodes = len(after), episodes + int((after == 0).sum())
    rows = stored + steps + episodes - 1  # one more for each episode, and a stream has one spare
    if rows > -(-traces.capacity // streams):
        warn(
            f"the dataset's {steps} steps{f' and the {stored} stored ones' * bool(stored)} do not "
            f"fit into traces of capacity {traces.capacity}, so the oldest are overwritten. A "
            f"capacity of {rows * streams} would hold them all.",
            UserWarning,
        )
