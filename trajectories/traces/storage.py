"""Where each leaf's rows lie in the ring's memory.

A row's small leaves share a record, so that a draw costs few cache misses. Each large leaf has a
column of its own, so that a stack of frames is one run of bytes.

    | marks | episode numbers | record 0 | record 1 | ... | frame 0 | frame 1 | ...
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..kernels import tree as sum_tree
from ..kernels.jit import entry
from ..kernels.tables import CLOSED, DTYPES, STREAM, Ring, Tree
from . import memory
from .schema import Leaf, Schema

#: The fields of a stream that do not depend on where its rows lie.
COUNTERS = ("start", "end", "episodes", "status", "cuts")
_LARGE = 1024  # bytes a step, from which a leaf gets its own column


class Place(NamedTuple):
    """Row `r` of a leaf begins at byte `offset + r * stride`."""

    offset: int
    stride: int


class Storage:
    """A ring, and the places of a schema's leaves in it."""

    def __init__(self, schema: Schema, places: Sequence[Place], ring: Ring) -> None:
        self.schema = schema
        self.places = places
        self.ring = ring

    @classmethod
    def allocate(
        cls,
        schema: Schema,
        count: int,
        sizes: int | NDArray[np.int64],
        priorities: Sequence[float],
        directory: Path | None,
    ) -> Self:
        """Empty storage for `count` streams of `sizes` rows, with a tree's settings or none."""
        rows = sizes * count if isinstance(sizes, int) else sum(sizes.tolist())
        episodes = memory.round_up(rows)
        places, nbytes = _lay_out(schema.leaves, rows, episodes + 8 * rows)
        in_ram = (0 if directory else nbytes) + count * STREAM.itemsize
        memory.require(
            in_ram + (8 * sum(_level_sizes(rows)) if priorities else 0),
            f"a buffer of {rows:,} rows",
            "Lower the capacity, use smaller dtypes, or pass directory= to keep the rows on disk.",
        )
        block = memory.mapped(nbytes, directory) if directory else memory.zeros(nbytes)
        return cls(schema, places, make_ring(block, 0, episodes, count, sizes, priorities))

    def place(self, index: int) -> tuple[int, int, int, int]:
        """A leaf's offset, stride, width and dtype, as the kernels' tables begin."""
        leaf = self.schema.leaves[index]
        return (*self.places[index], leaf.width, DTYPES.index(leaf.trace.dtype))

    def columns(self) -> list[NDArray[Any]]:
        """Views of all that is kept per row: marks, episode numbers, each leaf, and any masses."""
        ring, rows = self.ring, len(self.ring.marks)
        views: list[NDArray[Any]] = [ring.marks, ring.episodes]
        for leaf, (offset, stride) in zip(self.schema.leaves, self.places, strict=True):
            views.append(np.ndarray((rows,), f"V{leaf.width}", ring.memory, offset, (stride,)))
        return [*views, ring.tree.sums[:rows]] if self.prioritized else views

    @property
    def prioritized(self) -> bool:
        return len(self.ring.tree.levels) > 0

    @property
    def nbytes(self) -> int:
        return self.ring.memory.nbytes + self.ring.tree.sums.nbytes

    def used(self) -> NDArray[np.int64]:
        """How many rows each stream has in use. They are the first of its rows."""
        streams = self.ring.streams
        return np.minimum(streams["end"] - streams["start"], streams["size"])

    def runs(self) -> list[slice]:
        """Each stream's rows in use."""
        bases = self.ring.streams["base"].tolist()
        return [slice(b, b + used) for b, used in zip(bases, self.used().tolist(), strict=True)]

    def count_steps(self) -> int:
        """The rows in use, less one for each episode that has any."""
        used = self.used()
        streams, used = self.ring.streams[used > 0], used[used > 0]
        oldest = streams["base"] + (streams["end"] - used - streams["start"]) % streams["size"]
        episodes = streams["episodes"] - self.ring.episodes[oldest] + 1
        return int((used - episodes).sum())

    def adopt(self, streams: Any) -> None:
        """Take on the counters of `streams`, whose rows have been copied in, and sum the masses."""
        for field in COUNTERS:
            self.ring.streams[field] = streams[field]
        sizes, written = np.maximum(self.ring.streams["size"], 1), streams["end"] - streams["start"]
        self.ring.streams["lap"] = streams["start"] + np.maximum(written - 1, 0) // sizes * sizes
        if self.prioritized:
            for run in self.runs():
                if run.stop > run.start:
                    entry(sum_tree.rebuild)(self.ring.tree, run.start, run.stop - 1)

    def grown(self, times: int, directory: Path | None) -> "Storage":
        """A copy with room for `times` more steps in every stream, and about as many as it has."""
        used = self.used()
        sizes = used + np.maximum(used, int(used.mean())) // 2 + 2 * times + 64
        settings = self.ring.tree.settings.tolist()
        other = self.allocate(self.schema, len(used), sizes, settings, directory)
        other.ring.streams["end"] = used
        runs = list(zip(other.runs(), self.runs(), strict=True))
        for new, old in zip(other.columns(), self.columns(), strict=True):
            for to, source in runs:
                new[to] = old[source]
        other.adopt(self.ring.streams)
        return other

    def cleared(self) -> "Storage":
        """Empty storage in the same memory. Positions go on, so no key is used twice."""
        streams = self.ring.streams.copy()
        streams["start"] = streams["lap"] = streams["end"]
        streams["status"] = CLOSED
        tree = _make_tree(len(self.ring.marks), self.ring.tree.settings.tolist())
        return Storage(self.schema, self.places, self.ring._replace(streams=streams, tree=tree))


def _lay_out(leaves: Sequence[Leaf], rows: int, begin: int) -> tuple[list[Place], int]:
    """Each leaf's place, from byte `begin` on, and where the last one ends."""
    record = memory.round_up(sum(leaf.width for leaf in leaves if leaf.width < _LARGE), 4)
    places, in_record = [], memory.round_up(begin)
    end = in_record + rows * record
    for leaf in leaves:
        if leaf.width < _LARGE:
            places.append(Place(in_record, record))
            in_record += leaf.width
        else:
            places.append(Place(memory.round_up(end), leaf.width))
            end = places[-1].offset + rows * leaf.width
    return places, end


def make_ring(
    block: NDArray[np.uint8],
    marks: int,
    episodes: int,
    count: int,
    sizes: int | NDArray[np.int64],
    priorities: Sequence[float],
) -> Ring:
    """Empty streams over `block`, whose marks and episode numbers begin at the given bytes."""
    streams = np.zeros(count, STREAM)
    streams["size"] = sizes
    streams["base"] = np.cumsum(streams["size"]) - streams["size"]
    rows = int(streams["size"].sum())
    numbers = block[episodes : episodes + 8 * rows].view(np.int64)
    return Ring(block, block[marks : marks + rows], numbers, streams, _make_tree(rows, priorities))


def _level_sizes(rows: int) -> list[int]:
    sizes = [memory.round_up(max(rows, 1), sum_tree.WIDTH)]
    while sizes[-1] > sum_tree.WIDTH:
        sizes.append(memory.round_up(sizes[-1] // sum_tree.WIDTH, sum_tree.WIDTH))
    return sizes


def _make_tree(rows: int, settings: Sequence[float]) -> Tree:
    """A tree of zero masses, or an empty one if there are no `settings`."""
    sizes = np.array(_level_sizes(rows) if settings else [], np.int64)
    sums = memory.zeros(8 * int(sizes.sum())).view(np.float64)
    return Tree(sums, np.cumsum(sizes) - sizes, np.array(settings, np.float64))
