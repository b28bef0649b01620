"""The one owner of a buffer's rows, priorities and lock."""

import contextlib
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.devices import dtype_on, find_device
from ..._util.trees import map_leaves, walk
from ...kernels import episodes, select
from ...kernels.eligible import Rule, candidates_for, up_to_date
from ...kernels.tables import LARGEST, WRITES, Ring
from . import forks, layout, memory
from .column import Column, ColumnSetup
from .device import Resident, is_resident
from .differences import Differences
from .external import External
from .index import Priorities, cleared, make_index, rows_at
from .schema import Kind, Leaf, Schema, Trace, check_compressed, check_shifted
from .text import Text

#: What is left to do once the kernel of a change has run. Each cannot fail, and may run twice.
Finish = tuple[Callable[[Ring], None], ...]


class Store:
    """What stands behind `CircularTraces`, whose arguments it takes.

    Attributes:
        schema: empty, and so false, until it is declared or the first push fixes it.
        ring: without rows until then. Growing and clearing replace it whole.
        mutex: what `lock` gives. Whoever touches the ring or the next five holds it.
        busy: held during a call, inside `mutex`, which cannot keep a signal handler out.
        selectors, readers, spare_steps: what has been worked out for this schema, with its memory.
        snapshots: of the saves in progress. Each is told before rows change.
        under_way: during a change of rows, the index's count of writes before it, and its `Finish`.
        hooks: what is called before each use.
        inboxes: one for each client.
        removals: how often it was cleared, or had episodes dropped.
        suspects_resets: whether a step from an ended episode's last state is taken for a mistake.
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
        self.priorities = priorities
        self.streams = self.num_envs or 1
        #: The rows that each stream owns, or None if they grow.
        self.size = self.capacity and -(-self.capacity // self.streams) + 1
        nothing, settings = memory.zeros(0), priorities.settings() if priorities else ()
        self.schema = Schema(None, ())
        self.ring = layout.ring_over(
            nothing, make_index(nothing, nothing, self.streams, 0, settings), (), ()
        )
        self.mutex: Any = threading.RLock()
        self._held, self.busy = threading.Condition(self.mutex), threading.Lock()
        self.selectors, self.readers = memory.Cache(), memory.Cache()
        self.spare_steps: dict[Any, list[Any]] = defaultdict(list)
        self.snapshots: list[Any] = []
        self.under_way: tuple[int, Finish] | None = None
        self.hooks: list[Callable[[], None]] = []
        self.inboxes: list[Any] = []
        self.removals, self.suspects_resets = 0, bool(self.shifted)
        self._warned: set[str] = set()
        #: The depth of the stacks that an agent acts on, and the paddings that restore them.
        self.shown_stacks: tuple[int, list[str]] | None = None
        forks.watch(self)
        weakref.finalize(self, memory.blocks.clear)  # or its batches' memory would stay

    @property
    def lock(self) -> Any:
        """Every call takes it. It is a plain `RLock`, which no Ctrl-C can leave held."""
        for hook in self.hooks:
            hook()
        return self.mutex

    def alone(self) -> Any:
        """What a change holds inside the lock. It cannot begin within another call."""
        if self.busy.locked():
            raise RuntimeError(
                "this has interrupted another call on the same traces, as a signal handler or a "
                "finalizer may, so it cannot change them. Do that on a thread, or set a flag for "
                "your loop."
            )
        return self.busy

    def steady(self, reuses: bool = False) -> Any:
        """What a read holds inside the lock, so that no change begins within it.

        One that `reuses` selectors and readers gets new ones, if another call may be using those.
        """
        if not self.busy.locked():
            return self.busy
        if reuses:
            self.selectors, self.readers = memory.Cache(), memory.Cache()
        self.complete()
        return contextlib.nullcontext()

    def check_free(self, streams: NDArray[np.int64]) -> None:
        """Refuse to write into streams that a live client has."""
        for inbox in self.inboxes:
            inbox.check_free(streams.tolist())

    def show_stacks(self, depth: int, paddings: list[str]) -> None:
        """From now on, refuse a sampler that would stack the states in another way."""
        with self.mutex:
            if self.shown_stacks != (depth, paddings):
                self.readers.clear()  # which are checked only when they are made
            self.shown_stacks = depth, paddings

    def is_held(self) -> bool:
        """Whether this thread holds the lock."""
        try:
            self._held.notify()
        except RuntimeError:
            return False
        return True

    def schema_of(self, declared: Mapping[str, Any]) -> Schema:
        """With the dtypes that the device has."""
        schema = Schema(declared, self.shifted, self.compressed)
        if self.device is None:
            return schema
        traces = map_leaves(lambda x: Trace(x.shape, dtype_on(self.device, x.dtype)), schema.traces)
        return Schema(traces, self.shifted)

    def declare(self, declared: Mapping[str, Any]) -> None:
        """Fix the schema, unless it is fixed already."""
        with self.lock:
            if not self.schema:
                schema = self.schema_of(declared)
                self.schema, self.ring = schema, self.allocate(self.columns_of(schema))

    def widen_text(self, wanted: Mapping[Any, Trace]) -> None:
        """The rows have only numbers, so they stay as they are. Older files' text cannot widen."""

        def wider(path: Any, trace: Trace) -> Trace:
            dtype = wanted.get(path, trace).dtype
            is_wider = dtype.kind == trace.dtype.kind == "U" and dtype > trace.dtype
            return Trace(trace.shape, dtype) if is_wider else trace

        with self.lock:
            if self.schema and self.schema.numbers_text:
                schema = self.schema_of(walk(wider, self.schema.traces))
                for column, leaf in zip(self.ring.columns, schema.leaves, strict=True):
                    if leaf.trace != column.leaf.trace:
                        column.leaf = leaf
                for spare in self.spare_steps.values():
                    spare.clear()
                self.schema, self.readers = schema, memory.Cache()

    def columns_of(self, schema: Schema) -> list[Column]:
        row_bytes = sum(leaf.width for leaf in schema.leaves if is_resident(leaf))

        def make(place: int, leaf: Leaf) -> Column:
            setup = ColumnSetup(place, self.streams, self.directory)
            if self.device is not None and is_resident(leaf):
                return Resident(leaf, setup, self.device, row_bytes)
            if isinstance(leaf.compressed, Kind):
                return leaf.compressed.make_column(leaf, setup)
            if leaf.trace.dtype.kind == "U" and schema.numbers_text:
                return Text(leaf, setup)
            return (Differences if leaf.compressed else Column)(leaf, setup)

        return [make(*each) for each in enumerate(schema.leaves)]

    def allocate(self, columns: list[Column], rows: Any = 0) -> Ring:
        """An empty ring. If it is one that grows, it has room for so many `rows` of each stream."""
        sizes = self.size or np.full(self.streams, 2, np.int64) + rows
        settings = self.ring.index.settings.tolist()
        ring = layout.allocate(columns, self.streams, sizes, settings, self.directory)
        ring.index.changes[:] = self.ring.index.changes  # or a selector's old count might look new
        return layout.resized(ring)

    def with_room(self, ring: Ring, owners: NDArray[np.int64], times: Any) -> Ring:
        """`ring`, or a larger copy, in which each of these streams can take so many more steps."""
        streams = ring.index.streams[owners]
        is_short = (streams["end"] - streams["start"] + 2 * times > streams["size"]).any()
        if ring.index.grows and is_short:
            return layout.grown(ring, owners, times, self.directory)
        return ring

    def make_room(self, owners: NDArray[np.int64], times: Any) -> None:
        """For a write that gives these streams unequal numbers of steps."""
        self.ring = self.with_room(self.ring, owners, times)
        for snapshot in tuple(self.snapshots):
            snapshot.keep_ahead(self.ring, owners, times)

    def change_rows(
        self, rows: NDArray[np.int64], begin: Callable[[], Any], finish: Finish
    ) -> None:
        """Overwrite them in place, all or nothing. `begin` counts a write. Rows of -1 are none."""
        self.check_writable()
        try:
            self.under_way = self.ring.index.changes.item(WRITES), finish
            for snapshot in tuple(self.snapshots):
                snapshot.keep(self.ring, rows[rows >= 0])
            begin()
            self.complete()
        except BaseException:
            self.complete()
            raise
        finally:
            self.under_way = None

    def complete(self) -> None:
        """Finish the change that is under way, if its kernel has run. A signal may come between."""
        writes, finish = self.under_way or (-1, ())
        if finish and self.ring.index.changes.item(WRITES) != writes:
            for each in finish:
                each(self.ring)

    def clear(self) -> None:
        with self.lock, self.alone():
            ring = self.ring.but(index=cleared(self.ring.index))
            self.ring, self.removals = ring, self.removals + 1
            for column in self.ring.columns:
                column.clear()

    def first_time(self, warning: str) -> bool:
        """Whether this kind of warning is due. Traces give each once."""
        due = warning not in self._warned
        self._warned.add(warning)
        return due

    def trust_boundaries(self) -> None:
        """Neither warn of cuts nor suspect autoresets: whoever writes here sees to those."""
        self._warned.add("cut")
        self.suspects_resets = False

    @property
    def max_priority(self) -> float:
        with self.lock:
            return self.ring.index.settings.item(LARGEST) if self.priorities else 1.0

    @max_priority.setter
    def max_priority(self, value: float) -> None:
        with self.lock:
            if self.priorities:
                most = self.priorities.limit
                self.ring.index.settings[LARGEST] = checks.number("max_priority", value, high=most)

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
            steps = np.empty(self.streams, np.int64)
            return select.count_steps(self.ring.index.handle, stack, steps) if self.schema else 0

    def keys(self, rule: Rule = Rule()) -> NDArray[np.int64]:  # noqa: B008 (it is a tuple)
        """Those of the starts, by default of all steps: oldest first, stream after stream."""
        with self.lock, self.steady():
            keys, candidates = np.empty(self.count(), np.int64), candidates_for(rule, self.streams)
            index = self.ring.index
            return keys[: select.list_eligible(index.handle, up_to_date(candidates, index), keys)]

    def episode_totals(self, stack: int, partial: bool) -> NDArray[np.int64]:
        """The running total of the streams' admitted episodes, dropped or not."""
        totals = np.zeros(self.streams, np.int64)
        episodes.count_episodes(self.ring.index.handle, stack, partial, totals)
        return totals

    def episode_starts(self, stack: int = 1, partial: bool = True) -> NDArray[np.int64]:
        """The first key of each episode that `EpisodesSampler` admits."""
        with self.lock, self.steady():
            totals = self.episode_totals(stack, partial)
            keys = np.empty(totals[-1], np.int64)
            count = episodes.list_episodes(self.ring.index.handle, stack, partial, totals, keys)
            return keys[:count]

    def rows_given(self) -> NDArray[np.int64]:
        """How many rows each stream has taken since it was empty, overwritten ones too."""
        streams = self.ring.index.streams
        return streams["end"] - streams["start"]

    def deal(
        self, lengths: Iterable[int] = (0,), among: Any = None, by_rows: bool = False
    ) -> list[int]:
        """For episodes of these lengths in turn, the emptiest stream `among` those.

        That has the fewest steps. Once all overwrite, or `by_rows`, it has been given the fewest
        rows. By default it is one without a client, unless all have one.
        """
        with self.lock:
            if among is None:
                among = np.ones(self.streams, bool)
                among[[x for inbox in self.inboxes for x in inbox.streams]] = False
                among |= not among.any()
            steps = np.empty(self.streams, np.int64)
            select.count_steps(self.ring.index.handle, 1, steps)
            given, owners = self.rows_given()[among], []
        size = 0 if by_rows else self.size or 2**62
        fills = np.where(given < size, steps[among], size + given)
        for length in lengths:
            owners.append(owner := int(fills.argmin()))
            given[owner] += length + 1
            fills[owner] = fills[owner] + length if given[owner] < size else size + given[owner]
        return np.arange(self.streams)[among][owners].tolist()

    def masses(self, keys: NDArray[np.int64]) -> NDArray[np.float64]:
        """The chance of a draw that each of these stored steps has. Without priorities it is 1."""
        index = self.ring.index
        return index.sums[rows_at(index, keys)] if self.priorities else np.ones(len(keys))

    def call_on_keys(self, kernel: Any, keys: NDArray[np.int64], *arguments: Any) -> None:
        """Call a kernel of the index that gives the place of a bad key, or -1."""
        with self.lock:
            if (bad := kernel(self.ring.index.handle, keys, *arguments)) >= 0:
                raise KeyError(f"key {keys[bad]} never named a step of these traces.")

    def external(self) -> list[External]:
        """The kinds of its columns whose values lie elsewhere."""
        kinds = self.compressed.values() if isinstance(self.compressed, dict) else ()
        return [kind for kind in kinds if isinstance(kind, External)]

    def check_writable(self) -> None:
        if not self.ring.memory.flags.writeable:
            raise RuntimeError(
                "these traces are a read-only view of a checkpoint. To change them, load it "
                "without mmap=True, and with directory= if it is larger than memory."
            )
