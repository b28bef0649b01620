"""The one owner of a buffer's rows, priorities and lock."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ...errors import NotEnoughData
from ...kernels import episodes, select, tree
from ...kernels.native.jit import entry
from ...kernels.tables import Ring
from . import forks, layout
from .cache import Cache
from .priorities import Priorities
from .schema import Schema, check_shifted


class Store:
    """What stands behind `CircularTraces`, whose arguments it takes.

    Attributes:
        schema: None until it is declared, or the first push fixes it.
        ring: None until then too. Growing and clearing replace it whole.
        lock: re-entrant. Whoever touches the ring or the cache holds it.
        cache: what readers have worked out for this schema, with their memory.
        intakes: what writers have worked out for it.
        warned: the kinds of `BoundaryWarning` that were given, or are not wanted.
        clears: how often it was cleared.
    """

    def __init__(
        self,
        capacity: int | None,
        num_envs: int | None,
        shifted: str | Iterable[str],
        directory: str | os.PathLike[str] | None,
        priorities: Priorities | None,
        compressed: Any,
    ) -> None:
        self.capacity = None if capacity is None else checks.integer("capacity", capacity)
        self.num_envs = None if num_envs is None else checks.integer("num_envs", num_envs)
        self.shifted = check_shifted(shifted)
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.compressed = checks.paths("compressed", () if compressed is None else compressed)
        if self.compressed and self.directory is not None:
            raise ValueError(
                "compressed traces are kept in memory, so they take no directory=. Leave one of "
                "the two out. A checkpoint of them can stay on disk, with load(path, mmap=True)."
            )
        self.priorities: Any = priorities
        self.streams = self.num_envs or 1
        #: The rows that each stream owns, or None if they grow.
        self.size = self.capacity and -(-self.capacity // self.streams) + 1
        self.schema: Any = None
        self.ring: Any = None
        self.lock: Any = threading.RLock()
        self.cache = Cache()
        self.intakes: dict[Any, Any] = {}
        self.warned: set[str] = set()
        self.clears = 0
        forks.watch(self)

    def tree_settings(self) -> tuple[float, ...]:
        p = self.priorities
        return () if p is None else (p.alpha, p.eps, p.largest, p.limit)

    def schema_of(self, declared: Mapping[str, Any]) -> Schema:
        return Schema(declared, self.shifted, self.compressed)

    def allocate(self, schema: Schema) -> None:
        sizes = self.size or np.full(self.streams, 2)
        ring = layout.allocate(schema, self.streams, sizes, self.tree_settings(), self.directory)
        self.schema, self.ring = schema, ring

    def make_room(self, owners: slice, times: int) -> None:
        """See that these streams can take so many more steps."""
        streams = self.ring.streams[owners]
        if (
            self.ring.grows
            and (streams["end"] - streams["start"] + 2 * times > streams["size"]).any()
        ):
            self.ring = layout.grown(self.ring, self.schema, owners, times, self.directory)
        self.ring.pages.make_room(self.ring, range(owners.start, owners.stop), times)

    def clear(self) -> None:
        with self.lock:
            if self.ring is not None:
                self.clears += 1
                self.ring = layout.cleared(self.ring)

    def held(self) -> bool:
        """Whether this thread holds the lock, and so must not wait for another that needs it."""
        return self.lock._is_owned()  # noqa: SLF001 (Python has no other way to ask)

    def filled_ring(self) -> Ring:
        if self.ring is None:
            raise NotEnoughData("nothing has been pushed yet.")
        return self.ring

    def count(self, history: int = 1) -> int:
        """The steps that still have so many rows of their episode, their own included."""
        with self.lock:
            return 0 if self.ring is None else entry(select.count_steps)(self.ring, history)

    def keys(self, history: int = 1) -> NDArray[np.int64]:
        """The keys of those steps: oldest first, stream after stream."""
        with self.lock:
            keys = np.empty(self.count(history), np.int64)
            if len(keys):
                entry(select.list_eligible)(self.ring, history, keys)
            return keys

    def episode_starts(
        self, stack: int = 1, partial: bool = True, choose: Callable[[int], Any] = np.arange
    ) -> NDArray[np.int64]:
        """The first keys of the episodes that `choose(how many there are)` gives by index."""
        with self.lock:
            totals = np.zeros(self.streams, np.int64)
            if self.ring is not None:
                entry(episodes.count_episodes)(self.ring, stack, partial, totals)
            if totals[-1] == 0:
                return totals[:0]
            keys = choose(int(totals[-1])).astype(np.int64, copy=False)
            entry(episodes.find_episodes)(self.ring, stack, partial, totals, keys)
            return keys

    def mass(self, history: int) -> float:
        """Their chances of a draw in all. Without priorities each has 1."""
        with self.lock:
            if self.priorities is None or self.ring is None:
                return float(self.count(history))
            parked = np.zeros(self.count() - self.count(history))
            return entry(tree.eligible_mass)(self.ring, history, parked)

    def masses(self, keys: NDArray[np.int64]) -> NDArray[np.float64]:
        """That of each of these stored steps."""
        if self.priorities is None or len(keys) == 0:
            return np.ones(len(keys))
        return self.ring.sums[layout.rows_at(self.ring, keys)]

    def call_on_keys(self, kernel: Any, keys: NDArray[np.int64], *arguments: Any) -> bool:
        """Call a kernel that gives the index of a bad key or -1. False: there is no ring yet."""
        with self.lock:
            if self.ring is None:
                bad = next(iter(np.flatnonzero(keys != -1)), -1)
            else:
                bad = kernel(self.ring, keys, *arguments)
            if bad >= 0:
                raise KeyError(f"key {keys[bad]} never named a step of these traces.")
            return self.ring is not None

    def update_priorities(self, keys: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        try:
            self.call_on_keys(entry(tree.update_priorities), keys, values, np.empty_like(keys))
        except KeyError:
            self.priorities.check(values[keys != -1])
            raise

    def check_writable(self) -> None:
        if not self.ring.memory.flags.writeable:
            raise RuntimeError(
                "these traces are a read-only view of a checkpoint. To change them, load it "
                "without mmap=True, and with directory= if it is larger than memory."
            )
