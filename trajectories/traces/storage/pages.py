"""What both kinds of compressed column stand on: a queue of pages of bytes for each stream.

Bytes are appended to a stream's newest page, and never change. Its oldest pages go as its rows do.
A slot has a *span*, which says where a row's bytes are. So whoever holds a page, as a batch that is
being decoded or a save does, needs no lock.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels.coder import HEAD, SPAN, Logs, Page
from ...kernels.extending import Bundles
from ...kernels.tables import Ring
from . import memory
from .column import ColumnSetup, Encoder, Take
from .schema import Leaf, Trace

_NO_PAGE = Page(data=np.zeros(0, np.uint8))
_LARGEST_PAGE = 1 << 22  # but for one that a few frames need
_LARGEST_MAPPED_PAGE = 1 << 30
_SMALLEST_FILE = 1 << 16
_CHECK_EVERY = 1 << 24  # bytes between looks at the system's free memory
_SWEEP_EVERY = 64  # writes of a column, beside those that add a page


class Pages:
    """Page 0 is none. The pages are in RAM, or in files under `directory`."""

    def __init__(self, streams: int, directory: Any) -> None:
        self.logs = Logs(pages=Bundles([_NO_PAGE]), heads=np.zeros(streams, HEAD))
        self.held = np.zeros(streams, np.int64)  # bytes
        self.queues: dict[int, deque[int]] = defaultdict(deque)  # of each stream, the oldest first
        self._free: list[int] = []
        self._directory, self._file, self._file_used = directory, _NO_PAGE.data, 0
        self._files: dict[int, NDArray[np.uint8]] = {}  # that of each page

    def add(self, owner: int, least: int) -> None:
        """Give a stream a new page to write to. A stream that holds more gets a larger one."""
        size = least * max(min(self.held.item(owner) // 128, _LARGEST_PAGE) // least, 1)
        self.logs.heads[owner] = self.enter(owner, self.room(size)), 0

    def enter(self, owner: int, data: NDArray[np.uint8]) -> int:
        """Queue what `room` has just given, or a mapped checkpoint's bytes. Returns its number."""
        if not self._free:
            count = len(self.logs.pages)
            self.logs.pages = Bundles(self.logs.pages + [_NO_PAGE] * count)
            self._free = list(range(2 * count - 1, count - 1, -1))
        number = self._free.pop()
        self.logs.pages.replace(number, Page(data=data))
        self._files[number] = self._file
        self.held[owner] += len(data)
        self.queues[owner].append(number)
        return number

    def release_before(self, owner: int, number: int) -> None:
        """Let go of a stream's pages that are older than this one."""
        queue = self.queues[owner]
        while queue[0] != number:
            oldest = queue.popleft()
            self.held[owner] -= len(self.logs.pages[oldest].data)
            del self._files[oldest]
            self.logs.pages.replace(oldest, _NO_PAGE)
            self._free.append(oldest)

    def room(self, size: int) -> NDArray[np.uint8]:
        if self._directory is None:
            return np.empty(size, np.uint8)
        if self._file_used + size > len(self._file):
            self._open_file(size)
        self._file_used += size
        return self._file[self._file_used - size : self._file_used]

    def _open_file(self, size: int) -> None:
        """A file goes with its last page. So that a slow stream pins none, its pages move along."""
        live: dict[int, int] = defaultdict(int)
        for number, file in self._files.items():
            live[id(file)] += len(self.logs.pages[number].data)
        disk = sum({id(file): len(file) for file in self._files.values()}.values())
        held, moving = sum(live.values()), []
        if disk > 2 * held:
            moving = [x for x, file in self._files.items() if 2 * live[id(file)] < len(file)]
        moved = sum(len(self.logs.pages[number].data) for number in moving)
        file = memory.mapped(moved + max(size, held // 8, _SMALLEST_FILE), self._directory)
        self._file, self._file_used = file, 0
        for number in moving:
            data = self.room(len(self.logs.pages[number].data))
            data[:] = self.logs.pages[number].data
            self.logs.pages.replace(number, Page(data=data))
            self._files[number] = file


class Paged(Encoder):
    """A column whose slots are spans. In a checkpoint, a row has one number instead."""

    def __init__(self, leaf: Leaf, setup: ColumnSetup) -> None:
        super().__init__(leaf, setup)
        self.slot, self.saved = Trace(4, "uint32"), Trace((), "int64")
        self.pages = Pages(setup.streams, setup.directory)
        self.writes = self._unchecked = 0

    @property
    def nbytes(self) -> int:
        return int(self.pages.held.sum())

    def clear(self) -> None:
        self.pages = Pages(self.setup.streams, self.setup.directory)

    def spans(self, ring: Ring) -> NDArray[Any]:
        return self.slots(ring).view(SPAN)

    def begin_write(self, ring: Ring, owners: NDArray[np.int64], nbytes: int) -> None:
        """It may take so many bytes. Now and then, let old pages go, and see that there is room."""
        self.writes += 1
        if self.writes % _SWEEP_EVERY == 0:
            for owner in set(owners.tolist()):
                self._sweep(ring, owner)
        self._unchecked += nbytes
        if self._unchecked >= _CHECK_EVERY and self.setup.directory is None:
            self._unchecked = 0
            fix = "Lower the capacity, extend in smaller pieces, or pass directory=."
            memory.require(4 * _CHECK_EVERY + nbytes, "going on with compressed traces", fix)

    def add_page(self, ring: Ring, owner: int, least: int) -> None:
        self._sweep(ring, owner)
        self.pages.add(owner, least)

    def _sweep(self, ring: Ring, owner: int) -> None:
        base, size, start, _, end, *_ = ring.index.streams.item(owner)
        if end == start:
            return
        oldest = max(end - start - size, 0)
        for row in base + oldest % size, base + (oldest + 1) % size:
            if self.is_read(ring.index.marks[row]):
                self.pages.release_before(owner, self.spans(ring).item(row)[0])
                break

    def load_pages(self, ring: Ring, take: Take, owner: int, sizes: NDArray[np.int64]) -> Any:
        """Read a stream's next pieces of bytes, each whole into a page. Returns their spans."""
        ends, spans = np.cumsum(sizes), np.zeros(len(sizes), SPAN)
        if sizes.min(initial=0) < 0 or sizes.max(initial=0) > 2**31:
            raise ValueError(f"the frames of trace {label(self.leaf.path)} have no such sizes.")
        size = _LARGEST_MAPPED_PAGE
        if ring.memory.flags.writeable:
            size = np.clip(sizes.sum() // 128, _SMALLEST_FILE, _LARGEST_PAGE)
        breaks = np.flatnonzero(np.diff(ends // size)) + 1
        for low, high in zip([0, *breaks], [*breaks, len(sizes)], strict=True):
            if high > low:
                first = ends[low] - sizes[low]
                data = take("bytes", int(ends[high - 1] - first), self.pages.room)
                spans["page"][low:high] = self.pages.enter(owner, data)
                spans["end"][low:high] = ends[low:high] - first
        spans["begin"] = spans["end"] - sizes
        return spans


def pieces(pages: Sequence[Page], spans: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """The bytes of these spans. Those that lie end to end are one piece."""
    page, begin, end = spans["page"], spans["begin"], spans["end"]
    opens = np.ones(len(spans), bool)
    opens[1:] = (page[1:] != page[:-1]) | (begin[1:] != end[:-1])
    table = np.stack([page[opens], begin[opens], end[np.roll(opens, -1)]], axis=1).tolist()
    return [pages[number].data[low:high] for number, low, high in table]
