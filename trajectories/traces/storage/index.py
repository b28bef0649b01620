"""The index as Python sees it: making one, which rows it uses, and its priorities' settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ...errors import SchemaError
from ...kernels import tree
from ...kernels.address import rows_of_keys
from ...kernels.episodes import index_episodes
from ...kernels.tables import CLOSED, STREAM, Index
from . import memory

#: The fields of a stream that do not depend on where its rows lie.
COUNTERS = ("start", "end", "episodes", "status", "cuts")


def make_index(
    marks: NDArray[np.uint8],
    episodes: NDArray[np.uint8],
    count: int,
    sizes: int | NDArray[np.int64],
    priorities: Sequence[float],
) -> Index:
    """`count` empty streams over these bytes, with a tree's settings or none.

    With one size for all streams it overwrites its oldest rows. With one for each, it grows.
    """
    memory.require(count * STREAM.itemsize, f"a buffer of {count:,} streams", "Lower num_envs.")
    streams = np.zeros(count, STREAM)
    streams["size"] = sizes
    limits = np.cumsum(streams["size"])
    streams["base"], rows = limits - streams["size"], int(limits[-1])
    return Index(
        marks=marks[:rows],
        episodes=episodes[: 8 * rows].view(np.int64),
        firsts=np.zeros(rows // 2 + count, np.int64),
        streams=streams,
        limits=limits,
        changes=np.zeros(4, np.int64),
        grows=not isinstance(sizes, int),
        settings=np.array(priorities, np.float64),
        updated=np.zeros(1 << (rows >> 5).bit_length() if priorities else 0, np.int64),
        **empty_tree(rows if priorities else None),
    )


def tree_levels(rows: int) -> list[int]:
    sizes = [memory.round_up(max(rows, 1), tree.WIDTH)]
    while sizes[-1] > tree.WIDTH:
        sizes.append(memory.round_up(sizes[-1] // tree.WIDTH, tree.WIDTH))
    return sizes


def empty_tree(rows: int | None) -> dict[str, Any]:
    sizes = np.array([] if rows is None else tree_levels(rows), np.int64)
    sums = memory.zeros(8 * int(sizes.sum())).view(np.float64)
    return {"sums": sums, "levels": np.cumsum(sizes) - sizes}


def by_row(index: Index) -> dict[str, NDArray[Any]]:
    """Views of all that it keeps for each row."""
    masses: Any = {"masses": index.sums[: len(index.marks)]} if len(index.levels) else {}
    return {"marks": index.marks, "episodes": index.episodes} | masses


def used(streams: NDArray[Any]) -> NDArray[np.int64]:
    """How many rows each stream has in use. They are the first of its rows."""
    return np.minimum(streams["end"] - streams["start"], streams["size"])


def runs(streams: NDArray[Any]) -> list[slice]:
    """Each stream's rows in use."""
    pairs = zip(streams["base"].tolist(), used(streams).tolist(), strict=True)
    return [slice(base, base + count) for base, count in pairs]


def laps(streams: NDArray[Any]) -> list[tuple[int, int, int]]:
    """Each stream's first row, oldest row and end, where the rows in use lie end to end."""
    counts = used(streams)
    firsts, lost = np.cumsum(counts) - counts, streams["end"] - streams["start"] - counts
    oldest = firsts + lost % np.maximum(streams["size"], 1)
    return list(zip(firsts.tolist(), oldest.tolist(), (firsts + counts).tolist(), strict=True))


def rows_at(index: Index, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row at each key's position, or -1 if that is not stored."""
    rows = np.empty(len(keys), np.int64)
    rows_of_keys(index.handle, np.ascontiguousarray(keys), rows)
    return rows


def last_rows(index: Index, owners: NDArray[np.int64], back: int = 0) -> NDArray[np.int64]:
    """The row after each of these streams' last step, or so many `back`. It is -1 for none."""
    return rows_at(index, (index.streams["end"][owners] - 1 - back) * len(index.streams) + owners)


def take_counters(index: Index, streams: Any) -> None:
    """Take on the counters of `streams`, whose rows have been copied in, and index those rows."""
    for field in COUNTERS:
        index.streams[field] = streams[field]
    sizes, written = np.maximum(index.streams["size"], 1), streams["end"] - streams["start"]
    index.streams["lap"] = streams["start"] + np.maximum(written - 1, 0) // sizes * sizes
    index_episodes(index.handle)
    if len(index.levels):
        for run in runs(index.streams):
            if run.stop > run.start:
                tree.rebuild(index.handle, run.start, run.stop - 1)


def cleared(index: Index) -> Index:
    """An empty one in the same memory. Positions go on, so no key is used twice."""
    streams, sums = index.streams.copy(), memory.zeros(index.sums.nbytes).view(np.float64)
    streams["start"] = streams["lap"] = streams["end"]
    streams["status"], streams["dropped"] = CLOSED, 0
    return index.but(streams=streams, sums=sums, changes=index.changes + 1)


class Priorities:
    """As `CircularPrioritizedTraces` takes them. The index has the largest priority so far."""

    def __init__(self, alpha: float, beta: float, eps: float) -> None:
        self.alpha = checks.number("alpha", alpha, high=100)
        self.eps = checks.number("eps", eps, high=1)
        self.beta = checks.number("beta", beta)
        self.limit = tree.MOST_MASS ** (1 / max(self.alpha, 1.0)) - self.eps

    def settings(self) -> tuple[float, ...]:
        """Those of a new index."""
        return self.alpha, self.eps, 1.0, self.limit

    def of_masses(self, masses: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn each into |p|, as nearly as it tells that. With alpha 0 it tells only what is 0."""
        if self.alpha:
            masses **= 1 / self.alpha
            masses -= self.eps
        return masses.clip(0, None, out=masses)

    def check(self, priorities: NDArray[np.float64]) -> None:
        good = np.abs(priorities) < self.limit
        if not good.all():
            raise SchemaError(
                f"a priority must be finite and below {self.limit:.0e} in size, but got "
                f"{priorities[~good][0]}. Nothing was changed."
            )


def check_priorities(settings: Priorities | None, values: NDArray[np.float64], where: Any) -> None:
    """Those of a push. Outside `where` they may be junk."""
    if settings is None:
        raise SchemaError(
            "priority= needs CircularPrioritizedTraces, but these have no priorities."
        )
    settings.check(values if where is None else values[where])
