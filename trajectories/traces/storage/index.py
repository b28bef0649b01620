"""The index as Python sees it: making one, and which rows it uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels import tree
from ...kernels.episodes import index_episodes
from ...kernels.native.jit import entry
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


def used(index: Index) -> NDArray[np.int64]:
    """How many rows each stream has in use. They are the first of its rows."""
    return np.minimum(index.streams["end"] - index.streams["start"], index.streams["size"])


def runs(index: Index) -> list[slice]:
    """Each stream's rows in use."""
    pairs = zip(index.streams["base"].tolist(), used(index).tolist(), strict=True)
    return [slice(base, base + count) for base, count in pairs]


def rows_at(index: Index, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row that each key names. They must all be stored."""
    positions, owners = np.divmod(keys, len(index.streams))
    streams = index.streams[owners]
    return streams["base"] + (positions - streams["start"]) % streams["size"]


def take_counters(index: Index, streams: Any) -> None:
    """Take on the counters of `streams`, whose rows have been copied in, and index those rows."""
    for field in COUNTERS:
        index.streams[field] = streams[field]
    sizes, written = np.maximum(index.streams["size"], 1), streams["end"] - streams["start"]
    index.streams["lap"] = streams["start"] + np.maximum(written - 1, 0) // sizes * sizes
    entry(index_episodes)(index)
    for run in runs(index) if len(index.levels) else ():
        if run.stop > run.start:
            entry(tree.rebuild)(index, run.start, run.stop - 1)


def cleared(index: Index) -> Index:
    """An empty one in the same memory. Positions go on, so no key is used twice."""
    streams, sums = index.streams.copy(), memory.zeros(index.sums.nbytes).view(np.float64)
    streams["start"] = streams["lap"] = streams["end"]
    streams["status"], streams["dropped"] = CLOSED, 0
    return index.but(streams=streams, sums=sums, changes=index.changes + 1)
