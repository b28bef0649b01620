"""The one owner of a buffer's rows, priorities and lock."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.devices import find_device
from ...kernels import episodes, select
from ...kernels.eligible import Rule, candidates_for
from ...kernels.native.jit import entry
from ...kernels.native.objects import Intake
from ...kernels.tables import LARGEST, Ring
from . import forks, layout, memory
from .cache import Cache
from .column import Column, Site
from .device import Resident, is_resident
from .differences import Differences
from .index import cleared, make_index, rows_at
from .priorities import Priorities
from .schema import Kind, Leaf, Schema, check_compressed, check_shifted


class Store:
    """What stands behind `CircularTraces`, whose arguments it takes.

    Attributes:
        schema: empty, and so false, until it is declared or the first push fixes it.
        ring: without rows until then. Growing and clearing replace it whole.
        lock: re-entrant. Whoever touches the ring or the next three holds it.
        selectors, readers, intakes: what those have worked out for this schema, with their memory.
        removals: how often it was cleared, or had episodes dropped.
    """

    def __init__(
        self,
        capacity: int | None,
        num_envs: int | None,
        shifted: str | Iterable[str],
        directory: str | os.PathLike[str] | None,
        priorities: Priorities | None,
        compressed: Any,
        transitions: bool,
        device: Any = None,
    ) -> None:
        self.capacity = None if capacity is None else checks.integer("capacity", capacity)
        self.num_envs = None if num_envs is None else checks.integer("num_envs", num_envs)
        self.shifted = check_shifted(shifted, transitions)
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.compressed = check_compressed(compressed)
        if device is not None and (self.compressed or self.directory):
            raise ValueError(
                f"device={device!r} keeps the rows as plain tensors there, so it takes neither "
                "compressed= nor directory=."
            )
        self.device: Any = None if device is None else find_device(device)
        self.priorities = p = priorities
        self.streams = self.num_envs or 1
        #: The rows that each stream owns, or None if they grow.
        self.size = self.capacity and -(-self.capacity // self.streams) + 1
        nothing, settings = memory.zeros(0), () if p is None else (p.alpha, p.eps, 1.0, p.limit)
        self.schema = Schema(None, ())
        self.ring = layout.ring_over(
            nothing, make_index(nothing, nothing, self.streams, 0, settings), (), ()
        )
        self.lock: Any = threading.RLock()
        self.selectors, self.readers = Cache(), Cache()
        self.intakes: dict[tuple[tuple[int, ...], bool], Intake] = {}
        self.removals = 0
        self._warned: set[str] = set()
        forks.watch(self)

    def schema_of(self, declared: Mapping[str, Any]) -> Schema:
        return Schema(declared, self.shifted, self.compressed)

    def declare(self, declared: Mapping[str, Any]) -> None:
        """Fix the schema, unless it is fixed already."""
        with self.lock:
            if not self.schema:
                self.make_room(self.schema_of(declared), slice(0, 0), 0)

    def columns_of(self, schema: Schema) -> list[Column]:
        row_bytes = sum(leaf.width for leaf in schema.leaves if is_resident(leaf))

        def make(place: int, leaf: Leaf) -> Column:
            site = Site(place, self.streams, self.directory)
            if self.device is not None and is_resident(leaf):
                return Resident(leaf, site, self.device, row_bytes)
            if isinstance(leaf.compressed, Kind):
                return leaf.compressed.make_column(leaf, site)
            return (Differences if leaf.compressed else Column)(leaf, site)

        return [make(*each) for each in enumerate(schema.leaves)]

    def allocate(self, columns: list[Column], rows: NDArray[np.int64]) -> Ring:
        """An empty ring. If it is one that grows, its streams have so many `rows` at first."""
        sizes, settings = self.size or rows, self.ring.index.settings.tolist()
        ring = layout.allocate(columns, self.streams, sizes, settings, self.directory)
        ring.index.changes[:] = self.ring.index.changes  # or a selector's old count might look new
        return layout.resized(ring)

    def make_room(self, schema: Schema, owners: slice, times: int) -> None:
        """See that these streams can take so many more steps. Only then is a new schema fixed."""
        ring = self.ring
        if not self.schema:
            ring = self.allocate(self.columns_of(schema), np.full(self.streams, 2, np.int64))
        streams = ring.index.streams[owners]
        if (
            ring.index.grows
            and (streams["end"] - streams["start"] + 2 * times > streams["size"]).any()
        ):
            ring = layout.grown(ring, owners, times, self.directory)
        for column in ring.kinds:
            column.make_room(ring, range(owners.start, owners.stop), times)
        self.schema, self.ring = schema, ring

    def clear(self) -> None:
        with self.lock:
            self.ring, self.removals = (
                self.ring.but(index=cleared(self.ring.index)),
                self.removals + 1,
            )
            for column in self.ring.kinds:
                column.clear()

    def first_time(self, warning: str) -> bool:
        """Whether this kind of warning is due. Traces give each once."""
        due = warning not in self._warned
        self._warned.add(warning)
        return due

    def trust_boundaries(self) -> None:
        """Give no `BoundaryWarning` of cuts and resets: whoever writes here sees to those."""
        self._warned.update(("cut", "reset"))

    @property
    def max_priority(self) -> float:
        return self.ring.index.settings.item(LARGEST) if self.priorities else 1.0

    @max_priority.setter
    def max_priority(self, value: float) -> None:
        with self.lock:
            if self.priorities:
                most = self.priorities.limit
                self.ring.index.settings[LARGEST] = checks.number("max_priority", value, high=most)

    def written(self) -> int:
        """The steps that have ever gone in: a row each, and one more an episode."""
        return int((self.ring.index.streams["end"] - self.ring.index.streams["episodes"]).sum())

    def newest_keys(self) -> NDArray[np.int64]:
        """That of each stream's last step. A later one's is larger."""
        return (self.ring.index.streams["end"] - 2) * self.streams + np.arange(self.streams)

    def oldest_keys(self, stack: int) -> NDArray[np.int64]:
        """For each stream, a key from which on all its steps surely have their `stack`."""
        start, end, size = (self.ring.index.streams[x] for x in ("start", "end", "size"))
        first = np.where(end - size > start, end - size + stack - 1, start)
        return first * self.streams + np.arange(self.streams)

    def count(self, stack: int = 1) -> int:
        """The steps that still have their `stack` of frames."""
        with self.lock:
            return entry(select.count_steps)(self.ring.index, stack) if self.schema else 0

    def keys(self, rule: Rule = Rule()) -> NDArray[np.int64]:  # noqa: B008 (it is a tuple)
        """Those of the starts, by default of all steps: oldest first, stream after stream."""
        with self.lock:
            keys, rows = np.empty(self.count(), np.int64), candidates_for(rule, self.streams)
            return keys[: entry(select.list_eligible)(self.ring.index, rows, keys)]

    def episode_totals(self, stack: int, partial: bool) -> NDArray[np.int64]:
        """The running total of the streams' admitted episodes, dropped or not."""
        totals = np.zeros(self.streams, np.int64)
        entry(episodes.count_episodes)(self.ring.index, stack, partial, totals)
        return totals

    def episode_starts(self, stack: int = 1, partial: bool = True) -> NDArray[np.int64]:
        """The first key of each episode that `EpisodesSampler` admits."""
        with self.lock:
            totals = self.episode_totals(stack, partial)
            keys = np.empty(totals[-1], np.int64)
            return keys[
                : entry(episodes.list_episodes)(self.ring.index, stack, partial, totals, keys)
            ]

    def deal(self, lengths: Iterable[int] = (0,)) -> list[int]:
        """For episodes of these lengths in turn, the stream that is then the emptiest.

        That has the fewest steps, or once all overwrite, has been given the fewest rows.
        """
        with self.lock:
            streams, steps = self.ring.index.streams, np.empty(self.streams, np.int64)
            entry(select.count_by_stream)(self.ring.index, steps)
            given, size, owners = streams["end"] - streams["start"], self.size or 2**62, []
        fills = np.where(given < size, steps, size + given)
        for length in lengths:
            owners.append(owner := int(fills.argmin()))
            given[owner] += length + 1
            fills[owner] = fills[owner] + length if given[owner] < size else size + given[owner]
        return owners

    def masses(self, keys: NDArray[np.int64]) -> NDArray[np.float64]:
        """The chance of a draw that each of these stored steps has. Without priorities it is 1."""
        index = self.ring.index
        return index.sums[rows_at(index, keys)] if self.priorities else np.ones(len(keys))

    def call_on_keys(self, kernel: Any, keys: NDArray[np.int64], *arguments: Any) -> None:
        """Call a kernel of the index that gives the place of a bad key, or -1."""
        with self.lock:
            if (bad := kernel(self.ring.index, keys, *arguments)) >= 0:
                raise KeyError(f"key {keys[bad]} never named a step of these traces.")

    def check_writable(self) -> None:
        if not self.ring.memory.flags.writeable:
            raise RuntimeError(
                "these traces are a read-only view of a checkpoint. To change them, load it "
                "without mmap=True, and with directory= if it is larger than memory."
            )
