"""Where each column's slots lie in the ring's memory.

A row's small slots share a record, so that a draw costs few cache misses. Large ones lie apart, so
that a stack of frames is one run of bytes. Where the record is wide, rewards, flags and other
scalars share a second, so that those of many rows stay in cache.

    | marks | episode numbers | record 0 | record 1 | ... | frame 0 | frame 1 | ...
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.extending import Bundles
from ...kernels.tables import STREAM, Index, Ring, Slots, code_of
from . import memory
from .column import Column
from .index import by_row, make_index, runs, take_counters, tree_levels, used

_LARGE = 1024  # bytes, from which a slot is in no record
_WIDE = 256  # bytes of a record, beyond which its scalars get one of their own
_SHARED, _SCALARS = -1, -2  # those records. A large slot's is its column's place.
_SPARE_BYTES = 1 << 30  # of memory, that growing may set aside for streams which did not ask


def allocate(
    columns: Sequence[Column],
    count: int,
    sizes: int | NDArray[np.int64],
    priorities: Sequence[float],
    directory: Path | None,
) -> Ring:
    """An empty ring. The three arguments in the middle are those of `make_index`."""
    rows = sizes * count if isinstance(sizes, int) else sum(sizes.tolist())
    episodes = memory.round_up(rows)
    places, nbytes = _lay_out([x.slot.nbytes for x in columns], rows, episodes + 8 * rows)
    in_ram = (0 if directory else nbytes) + count * STREAM.itemsize
    memory.require(
        in_ram + (8 * sum(tree_levels(rows)) if priorities else 0),
        f"a buffer of {rows:,} rows",
        "Lower the capacity, use smaller dtypes, or pass directory= to keep the rows on disk.",
    )
    block = memory.mapped(nbytes, directory) if directory else memory.zeros(nbytes)
    index = make_index(block, block[episodes:], count, sizes, priorities)
    return ring_over(block, index, columns, [(block[at:], stride) for at, stride in places])


def ring_over(
    block: NDArray[np.uint8],
    index: Index,
    columns: Sequence[Column],
    places: Sequence[tuple[NDArray[np.uint8], int]],
) -> Ring:
    """`places` has each column's bytes from its first slot on, and its stride."""
    slots = Bundles(
        Slots(memory=data, stride=stride, width=x.slot.nbytes, dtype=code_of(x.slot.dtype))
        for (data, stride), x in zip(places, columns, strict=True)
    )
    return Ring(index=index, slots=slots, columns=tuple(columns), memory=block)


def resized(ring: Ring, moves: Sequence[tuple[slice, slice]] = ()) -> Ring:
    """A new ring, with columns that have as many rows as it has."""
    rows = len(ring.index.marks)
    return ring.but(columns=tuple(column.resized(rows, moves) for column in ring.columns))


def grown(ring: Ring, owners: NDArray[np.int64], times: Any, directory: Path | None) -> Ring:
    """A copy with room for `times` more steps in these streams, and half as many as each has.

    The emptiest streams' turn often comes next, so they get that room too, within reason. Memory
    that is set aside costs nothing until it is used, but disk and a device do.
    """
    index, counts = ring.index, used(ring.index.streams)
    on_device = sum(max(x.saved.nbytes - x.slot.nbytes, 0) for x in ring.columns)
    row_bytes = len(ring.memory) // len(index.marks) + on_device
    spare = max(0 if directory or on_device else _SPARE_BYTES // row_bytes, int(counts.sum()) // 2)
    room = np.clip((1 << 16) // row_bytes, 2, 64)
    asked, most = np.zeros(len(counts), np.int64), int(np.max(times))
    asked[np.argsort(counts, kind="stable")[: spare // (2 * most)]] = most
    asked[owners] = times
    sizes = counts + np.maximum(counts, int(counts.mean())) // 2 + room + 2 * asked

    other = allocate(ring.columns, len(counts), sizes, index.settings.tolist(), directory)
    other.index.streams["end"], other.index.changes[:] = counts, index.changes
    pairs = list(zip(runs(other.index.streams), runs(index.streams), strict=True))
    views = ([*by_row(x.index).values(), *(c.slots(x) for c in x.columns)] for x in (other, ring))
    for new, old in zip(*views, strict=True):
        for to, source in pairs:
            new[to] = old[source]
    take_counters(other.index, index.streams)
    return resized(other, pairs)


def _lay_out(widths: list[int], rows: int, begin: int) -> tuple[list[tuple[int, int]], int]:
    """Each column's offset and stride, from byte `begin` on, and where the last one ends."""
    is_wide = sum(width for width in widths if width < _LARGE) > _WIDE
    records: dict[int, list[int]] = {}
    for place, width in enumerate(widths):
        if width >= _LARGE:
            record = place
        elif is_wide and width <= 8:
            record = _SCALARS
        else:
            record = _SHARED
        records.setdefault(record, []).append(place)
    places, end = [(0, 0)] * len(widths), begin
    for record, members in records.items():
        stride = memory.round_up(sum(widths[place] for place in members), 4 if record < 0 else 1)
        offset = memory.round_up(end)
        end = offset + rows * stride
        for place in members:
            places[place], offset = (offset, stride), offset + widths[place]
    return places, end
