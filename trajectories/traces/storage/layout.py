"""Where each leaf's rows lie in the ring's memory.

A row's small leaves share a record, so that a draw costs few cache misses. Each large leaf has a
column of its own, so that a stack of frames is one run of bytes. A compressed leaf has only a
reference in the record, and its bytes in `pages`.

    | marks | episode numbers | record 0 | record 1 | ... | frame 0 | frame 1 | ...
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels import tree
from ...kernels.episodes import index_episodes
from ...kernels.native.jit import entry
from ...kernels.tables import CLOSED, COLUMN, STREAM, Ring, code_of
from . import memory
from .pages import Pages
from .schema import Schema

#: The fields of a stream that do not depend on where its rows lie.
COUNTERS = ("start", "end", "episodes", "status", "cuts")
_LARGE = 1024  # bytes a step, from which a leaf gets its own column
_SPARE_BYTES = 1 << 30  # that growing may set aside for streams which did not ask


def allocate(
    schema: Schema,
    count: int,
    sizes: int | NDArray[np.int64],
    priorities: Sequence[float],
    directory: Path | None,
) -> Ring:
    """An empty ring of `count` streams, with a tree's settings or none.

    With one size for all streams it overwrites its oldest rows. With one for each, it grows.
    """
    rows = sizes * count if isinstance(sizes, int) else sum(sizes.tolist())
    episodes = memory.round_up(rows)
    places, nbytes = _lay_out(schema, rows, episodes + 8 * rows)
    in_ram = (0 if directory else nbytes) + count * STREAM.itemsize
    memory.require(
        in_ram + (8 * sum(_level_sizes(rows)) if priorities else 0),
        f"a buffer of {rows:,} rows",
        "Lower the capacity, use smaller dtypes, or pass directory= to keep the rows on disk.",
    )
    block = memory.mapped(nbytes, directory) if directory else memory.zeros(nbytes)
    return ring_over(block, schema, [(0, 1), (episodes, 8), *places], count, sizes, priorities)


def ring_over(
    block: NDArray[np.uint8],
    schema: Schema,
    places: Sequence[tuple[int, int]],
    count: int,
    sizes: int | NDArray[np.int64],
    priorities: Sequence[float],
) -> Ring:
    """Empty streams, given an offset and a stride for marks, episode numbers and each leaf."""
    streams = np.zeros(count, STREAM)
    streams["size"] = sizes
    limits = np.cumsum(streams["size"])
    streams["base"] = limits - streams["size"]
    rows, ((marks, _), (episodes, _), *places) = int(limits[-1]), places
    pages = Pages([leaf.width for leaf in schema.leaves if leaf.compressed], count)
    logs = itertools.count(0, count)
    columns = [
        (*place, leaf.width, code_of(leaf.trace.dtype), next(logs) if leaf.compressed else -1)
        for place, leaf in zip(places, schema.leaves, strict=True)
    ]
    levels = np.array(_level_sizes(rows) if priorities else [], np.int64)
    return Ring(
        memory=block,
        columns=np.array(columns, COLUMN),
        marks=block[marks : marks + rows],
        episodes=block[episodes : episodes + 8 * rows].view(np.int64),
        firsts=np.zeros(rows // 2 + count, np.int64),
        streams=streams,
        limits=limits,
        changes=np.zeros(2, np.int64),
        logs=pages.logs,
        pages=pages,
        grows=not isinstance(sizes, int),
        sums=memory.zeros(8 * int(levels.sum())).view(np.float64),
        levels=np.cumsum(levels) - levels,
        settings=np.array(priorities, np.float64),
    )


def views(ring: Ring) -> list[NDArray[Any]]:
    """Views of all that is kept per row: marks, episode numbers, each leaf, and any masses."""
    rows = len(ring.marks)
    found: list[NDArray[Any]] = [ring.marks, ring.episodes]
    for offset, stride, width, _, log in ring.columns.tolist():
        found.append(
            np.ndarray(
                (rows,), f"V{width}" if log < 0 else np.int64, ring.memory, offset, (stride,)
            )
        )
    return [*found, ring.sums[:rows]] if len(ring.levels) else found


def used(ring: Ring) -> NDArray[np.int64]:
    """How many rows each stream has in use. They are the first of its rows."""
    return np.minimum(ring.streams["end"] - ring.streams["start"], ring.streams["size"])


def runs(ring: Ring) -> list[slice]:
    """Each stream's rows in use."""
    pairs = zip(ring.streams["base"].tolist(), used(ring).tolist(), strict=True)
    return [slice(base, base + count) for base, count in pairs]


def rows_at(ring: Ring, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row that each key names. They must all be stored."""
    positions, owners = np.divmod(keys, len(ring.streams))
    streams = ring.streams[owners]
    return streams["base"] + (positions - streams["start"]) % streams["size"]


def adopt(ring: Ring, streams: Any) -> None:
    """Take on the counters of `streams`, whose rows have been copied in, and index those rows."""
    for field in COUNTERS:
        ring.streams[field] = streams[field]
    sizes, written = np.maximum(ring.streams["size"], 1), streams["end"] - streams["start"]
    ring.streams["lap"] = streams["start"] + np.maximum(written - 1, 0) // sizes * sizes
    entry(index_episodes)(ring)
    for run in runs(ring) if len(ring.levels) else ():
        if run.stop > run.start:
            entry(tree.rebuild)(ring, run.start, run.stop - 1)


def grown(ring: Ring, schema: Schema, owners: slice, times: int, directory: Path | None) -> Ring:
    """A copy with room for `times` more steps in these streams, and half as many as each has.

    The other streams' turn often comes next, so they get that room too, within reason.
    """
    counts = used(ring)
    spare = max(_SPARE_BYTES * len(ring.marks) // len(ring.memory), 2 * int(counts.sum()))
    room = np.full(len(counts), min(2 * times, spare // len(counts)))
    room[owners] = 2 * times
    sizes = counts + np.maximum(counts, int(counts.mean())) // 2 + room + 64
    other = allocate(schema, len(counts), sizes, ring.settings.tolist(), directory)
    other.streams["end"], other.changes[:] = counts, ring.changes
    pairs = list(zip(runs(other), runs(ring), strict=True))
    for new, old in zip(views(other), views(ring), strict=True):
        for to, source in pairs:
            new[to] = old[source]
    adopt(other, ring.streams)
    return other.but(logs=ring.logs, pages=ring.pages)


def cleared(ring: Ring) -> Ring:
    """An empty ring in the same memory. Positions go on, so no key is used twice."""
    streams, sums = ring.streams.copy(), memory.zeros(ring.sums.nbytes).view(np.float64)
    streams["start"] = streams["lap"] = streams["end"]
    streams["status"] = CLOSED
    pages = ring.pages.emptied()
    return ring.but(
        streams=streams, sums=sums, changes=ring.changes + 1, logs=pages.logs, pages=pages
    )


def _lay_out(schema: Schema, rows: int, begin: int) -> tuple[list[tuple[int, int]], int]:
    """Each leaf's offset and stride, from byte `begin` on, and where the last one ends."""
    record = memory.round_up(sum(x.row_bytes for x in schema.leaves if x.row_bytes < _LARGE), 4)
    places, in_record = [], memory.round_up(begin)
    end = in_record + rows * record
    for leaf in schema.leaves:
        if leaf.row_bytes < _LARGE:
            places.append((in_record, record))
            in_record += leaf.row_bytes
        else:
            places.append((memory.round_up(end), leaf.width))
            end = memory.round_up(end) + rows * leaf.width
    return places, end


def _level_sizes(rows: int) -> list[int]:
    sizes = [memory.round_up(max(rows, 1), tree.WIDTH)]
    while sizes[-1] > tree.WIDTH:
        sizes.append(memory.round_up(sizes[-1] // tree.WIDTH, tree.WIDTH))
    return sizes
