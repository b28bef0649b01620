"""One moment of a store, which can be read at leisure while the store goes on.

It copies the marks and the priorities at once. Any other row it reads where it lies, unless that
has changed since: whoever is about to change a row first has the snapshot `keep` it.

The reader needs no lock. It reads the ring first and the kept rows after that, so a row that was
being overwritten meanwhile has been kept by then.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import spread
from ...kernels.tables import Ring
from ..storage.index import by_row, runs, used
from ..storage.memory import PIECE_BYTES
from ..storage.store import Store

_AHEAD_BYTES = 1 << 18  # of rows that are kept before pushes come to them, so that few must look

#: Some of the rows in use: their places in a file, and in the ring.
Piece = tuple[slice, slice | NDArray[np.int64]]


def pieces_of(streams: NDArray[Any], row_bytes: int) -> Iterator[Piece]:
    """All rows in use, a few megabytes at a time."""
    counts, step = used(streams), max(2 * PIECE_BYTES // row_bytes, 1)
    ends = np.cumsum(counts)
    total, gaps = int(ends[-1]), streams["base"] - (ends - counts)
    for begin in range(0, total, step):
        end = min(begin + step, total)
        low, high = gaps[np.searchsorted(ends, [begin, end - 1], side="right")].tolist()
        if low == high:
            yield slice(begin, end), slice(begin + low, end + low)
        else:
            places = np.arange(begin, end)
            yield slice(begin, end), places + gaps[np.searchsorted(ends, places, side="right")]


class Snapshot:
    """Make it and add it to the store's `snapshots` under one lock, and `close` it in the end.

    Attributes:
        copied: the marks and any masses of the rows in use, stream after stream.
        savers: the `Column.saver` of each column that has one, by its place.
    """

    def __init__(self, store: Store) -> None:
        ring, in_use = store.ring, runs(store.ring.index.streams)
        self.columns, self.streams = ring.columns, ring.index.streams.copy()
        self._views = dict[Any, Any](by_row(ring.index))
        self.copied = {
            name: np.concatenate([view[run] for run in in_use])
            for name in ("marks", "masses")
            if (view := self._views.pop(name, None)) is not None
        }
        self.savers = {}
        for place, column in enumerate(ring.columns):
            if (saver := column.saver()) is not None:
                self.savers[place] = saver
            self._views[place] = column.slots(ring) if saver else column.saved_rows(ring)
        self.row_bytes = sum(view.itemsize for view in self._views.values())

        self._memory, self._limits = ring.memory, ring.index.limits
        self._ends = self.streams["base"] + used(self.streams)
        self._block_rows = max(4 * PIECE_BYTES // self.row_bytes, 1)
        self._blocks: list[dict[Any, NDArray[Any]]] = []  # of kept rows
        self._places = np.zeros(len(ring.index.marks), np.int64)  # of each row in those, from 1 on
        self._kept = self._passed = 0
        self._watched: Any = None
        self._others = store.snapshots

    def close(self) -> None:
        if self in self._others:
            self._others.remove(self)
        self._blocks = []

    def keep_ahead(self, ring: Ring, owners: NDArray[np.int64], times: Any) -> None:
        """These streams are about to get so many steps each."""
        streams = ring.index.streams
        if streams is not self._watched:  # clearing begins at their first rows again
            self._watched, self._safe = streams, streams["end"].copy()
        needed = streams["end"][owners] + 2 * times
        if (needed <= self._safe[owners]).all():
            return
        mine = streams[owners]
        lows = np.maximum(self._safe[owners], mine["end"])
        highs = needed + _AHEAD_BYTES // (self.row_bytes * len(owners))
        which, later = spread(np.clip(highs - lows, 0, mine["size"]))
        slots = (lows[which] + later - mine["start"][which]) % mine["size"][which]
        self.keep(ring, mine["base"][which] + slots)
        self._safe[owners] = np.maximum(lows, highs)

    def keep(self, ring: Ring, rows: NDArray[np.int64]) -> None:
        """These rows are about to change. The caller holds the lock."""
        if ring.memory is not self._memory:  # it has grown, and the old one stays as it is
            return
        in_use = rows < self._ends[np.searchsorted(self._limits, rows, side="right")]
        rows = rows[in_use & (rows >= self._passed) & (self._places[rows] == 0)]
        blocks, size = self._blocks, self._block_rows
        while len(rows):
            number, at = divmod(self._kept, size)
            while number >= len(blocks):
                blocks.append({name: np.empty(size, x.dtype) for name, x in self._views.items()})
            part, rows = rows[: size - at], rows[size - at :]
            for name, view in self._views.items():
                blocks[number][name][at : at + len(part)] = view[part]
            self._kept += len(part)
            self._places[part] = np.arange(self._kept - len(part), self._kept) + 1

    def read(self, names: list[Any], rows: slice | NDArray[np.int64]) -> list[NDArray[Any]]:
        """Copies of these rows as they were, for "episodes" and for the places of columns."""
        arrays = [np.array(self._views[name][rows]) for name in names]
        places = np.array(self._places[rows])
        changed = np.flatnonzero(places)
        numbers, places = np.divmod(places[changed] - 1, self._block_rows)
        for number in np.unique(numbers).tolist():
            here = numbers == number
            for name, array in zip(names, arrays, strict=True):
                array[changed[here]] = self._blocks[number][name][places[here]]
        return arrays

    def pass_by(self, rows: slice | NDArray[np.int64]) -> None:
        """Nothing up to the last of these rows is read again, so none of that need be kept."""
        self._passed = rows.stop if isinstance(rows, slice) else int(rows[-1]) + 1
