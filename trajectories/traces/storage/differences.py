"""The kind of column that keeps how each frame differs from the one before, in a log per stream.

`kernels/coder.py` has the code. A log's pages are added at its head and dropped at its tail.
A page begins with a whole frame, so no frame depends on another page. Nothing is ever moved.
"""

import functools
import mmap
from collections import deque
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels import coder
from ...kernels.native.jit import entry
from ...kernels.native.plugins import address_of
from ...kernels.tables import Ring
from . import memory
from .column import Column, Site, Take
from .index import runs
from .schema import Leaf, Trace

_LARGEST_PAGE = 1 << 20  # but for one that a single extend needs
_PATIENCE = 512  # frames between looks at a log's tail


class Page:
    """Bytes of one log, of which `used` are written, and the first `released` were given back."""

    def __init__(
        self, data: NDArray[np.uint8], used: int, mapping: mmap.mmap | None = None
    ) -> None:
        self.data, self.address, self.used, self.released = data, data.ctypes.data, used, 0
        self._mapping = mapping

    def holds(self, address: int) -> bool:
        return self.address <= address < self.address + len(self.data)

    def release_before(self, address: int) -> None:
        """Where the system cannot take part of a page back, it goes later, whole."""
        size = (address - self.address) // mmap.PAGESIZE * mmap.PAGESIZE
        if self._mapping is not None and size > self.released and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED, self.released, size - self.released)
            self.released = size


class Differences(Column):
    """A slot holds a reference to its frame. A checkpoint has the logs' bytes as they are."""

    saves: ClassVar = {"sizes": "int64", "bytes": "uint8"}

    def __init__(self, leaf: Leaf, site: Site) -> None:
        super().__init__(leaf, site)
        self._pages: list[deque[Page]] = [deque() for _ in range(site.streams)]
        self._table, self._supply = np.zeros(site.streams, coder.LOG), memory.Supply(site.directory)
        bases, latest = np.zeros(site.streams, np.int64), memory.zeros(site.streams * leaf.width)
        self._logs = logs = coder.Logs(
            table=self._table, width=leaf.width, bases=bases, latest=latest
        )
        kernels = map(address_of, (coder.has_room, coder.encode))
        self.slot, self.hooks = Trace((), "int64"), (logs.address, *kernels, latest.ctypes.data)
        self.read = lambda *arguments: entry(coder.decode_rows)(logs, *arguments)

    @property
    def nbytes(self) -> int:
        for owner in range(len(self._pages)):
            self._note_use(owner)
        return sum(page.used - page.released for pages in self._pages for page in pages)

    def make_room(self, ring: Ring, owners: range, times: int) -> None:
        """However badly the steps compress."""
        width, logs = self.leaf.width, self._table[owners.start : owners.stop]
        need = 2 * times * width + coder.OVERSHOOT
        full = (logs["limit"] - logs["head"] < need) | (logs["head"] >= logs["lease"])
        for i in np.flatnonzero(full | (logs["patience"] <= 0)).tolist():
            self._drop_tail(ring, owners[i])
            if full[i]:
                share = int(ring.index.streams["size"][owners[i]]) * width // 64
                size = min(max(share, 8 * width, mmap.PAGESIZE), _LARGEST_PAGE)
                self._add_page(owners[i], size, need)
            logs["patience"][i] = _PATIENCE

    def forget(self, ring: Ring, rows: NDArray[np.int64]) -> None:
        """Their frames stay in the log, since later ones may depend on them."""

    def clear(self) -> None:
        self._table[:], self._pages = 0, [deque() for _ in self._pages]

    def save(self, ring: Ring) -> tuple[NDArray[Any], dict[str, list[NDArray[Any]]]]:
        """In the file, each stream's references count from 0."""
        references, pieces = self.slots(ring).view(np.int64).copy(), []
        sizes = np.zeros(len(self._pages), np.int64)
        for owner, run in enumerate(runs(ring.index)):
            tail = self._drop_tail(ring, owner)
            self._note_use(owner)
            if live := [
                page.data[tail - page.address if page.holds(tail) else 0 : page.used]
                for page in self._pages[owner]
                if tail and page.used
            ]:
                starts, lengths = np.array([(x.ctypes.data, len(x)) for x in live], np.int64).T
                starts -= self._logs.bases[owner]
                order, moves = np.argsort(starts), np.cumsum(lengths) - lengths - starts
                pages = np.searchsorted(starts[order], references[run] >> 8, side="right") - 1
                references[run] += moves[order[pages]] << 8
                sizes[owner] = lengths.sum()
                pieces += live
        return references, {"sizes": [sizes], "bytes": pieces}

    def load(self, ring: Ring, take: Take) -> None:
        """Each log gets one page. In memory, the references then become addresses."""
        sizes, bases = np.array(take("sizes", len(self._pages))), self._logs.bases
        for owner, size in enumerate(sizes.tolist()):
            data = take("bytes", size, functools.partial(self._load_page, owner))
            if not self._pages[owner]:  # it is in the file
                self._pages[owner].append(Page(data, size))
            bases[owner] = self._pages[owner][0].address
        if (stream := entry(coder.first_damaged)(self._logs, ring, self.site.place, sizes)) >= 0:
            path = label(self.leaf.path)
            raise ValueError(
                f"the compressed bytes of trace {path} in stream {stream} are damaged."
            )
        for owner, run in enumerate(runs(ring.index) if ring.memory.flags.writeable else ()):
            self.slots(ring).view(np.int64)[run] += bases[owner] << 8
            bases[owner] = 0

    def _load_page(self, owner: int, size: int) -> NDArray[np.uint8]:
        self._pages[owner].append(page := self._new_page(size))
        page.used = size
        return page.data[:size]

    def _drop_tail(self, ring: Ring, owner: int) -> int:
        """Let go of all before the group of a stream's oldest row. Returns its address, or 0."""
        base, size, start, _, end, *_ = ring.index.streams[owner].tolist()
        if end == start:
            return 0
        reference = self.slots(ring).view(np.int64).item(base + max(end - start - size, 0) % size)
        tail, pages = (reference >> 8) + self._logs.bases.item(owner), self._pages[owner]
        while not pages[0].holds(tail):
            pages.popleft()
        pages[0].release_before(tail)
        return tail

    def _note_use(self, owner: int) -> None:
        head = self._table["head"].item(owner)
        for page in reversed(self._pages[owner]) if head else ():
            if page.holds(head):
                page.used = head - page.address
                break

    def _add_page(self, owner: int, size: int, need: int) -> None:
        if self.site.directory:  # unused disk is not free, so a page is at least half filled
            size += need
        else:
            self._supply.expect(size + need // 2)  # bytes that do not shrink take half of `need`
        self._note_use(owner)
        self._pages[owner].append(page := self._new_page(size + need))
        self._table[owner] = page.address, page.address + size, page.address + len(page.data), 0, 0

    def _new_page(self, size: int) -> Page:
        """RAM comes straight from the system, which supplies it as it is written."""
        if self.site.directory:
            return Page(self._supply.take(size), 0)
        try:
            mapping = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(
                f"compressed traces need {size:,} more bytes: {error}. Lower the capacity, or "
                "extend in smaller pieces."
            ) from None
        return Page(np.frombuffer(mapping, np.uint8), 0, mapping)
