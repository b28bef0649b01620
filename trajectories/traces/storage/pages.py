"""The memory of compressed columns: pages that are added at a log's head and dropped at its tail.

A page begins with a whole frame, so no frame depends on another page. Nothing is ever moved.
"""

import mmap
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels import coder
from ...kernels.native.plugins import address_of
from ...kernels.tables import LOG, Logs, Ring
from . import memory

_LARGEST_PAGE = 1 << 20  # but for one that a single extend needs
_PATIENCE = 512  # frames between looks at a log's tail
_CHECK_EVERY = 1 << 24  # bytes between looks at the system's free memory
_FIX = "Lower the capacity, or extend in smaller pieces."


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


def new_page(size: int) -> Page:
    """Straight from the system, which supplies it as it is written and gets it back at once."""
    try:
        mapping = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"compressed traces need {size:,} more bytes: {error}. {_FIX}") from None
    return Page(np.frombuffer(mapping, np.uint8), 0, mapping)


class Pages:
    """For each compressed column in turn, each stream's pages, oldest first.

    Attributes:
        logs: what the kernels know of them.
    """

    def __init__(self, widths: Sequence[int], streams: int) -> None:
        self._widths, self._streams, self._unchecked = widths, streams, 0
        self.of_log: list[deque[Page]] = [deque() for _ in range(len(widths) * streams)]
        table, sizes = np.zeros(len(self.of_log), LOG), np.repeat(np.array(widths, int), streams)
        table["latest"] = np.cumsum(sizes) - sizes
        self.logs = Logs(
            table=table,
            latest=memory.zeros(int(sizes.sum())),
            encode=address_of(coder.encode) if widths else 0,
            has_room=address_of(coder.has_room) if widths else 0,
        )

    def emptied(self) -> "Pages":
        return Pages(self._widths, self._streams)

    @property
    def nbytes(self) -> int:
        self._note_use(range(len(self.of_log)))
        held = sum(page.used - page.released for pages in self.of_log for page in pages)
        return held + self.logs.latest.nbytes

    def make_room(self, ring: Ring, owners: range, times: int) -> None:
        """Let these streams' logs take `times` steps, however badly those compress."""
        table = self.logs.table
        for column in ring.columns[ring.columns["log"] >= 0]:
            width, first = int(column["width"]), int(column["log"])
            need, logs = (
                2 * times * width + coder.OVERSHOOT,
                table[first:][owners.start : owners.stop],
            )
            full = (logs["limit"] - logs["head"] < need) | (logs["head"] >= logs["lease"])
            for i in np.flatnonzero(full | (logs["patience"] <= 0)).tolist():
                owner = owners[i]
                self._drop_tail(first + owner, self._tail(ring, column, owner))
                if full[i]:
                    share = int(ring.streams["size"][owner]) * width // 64
                    size = min(max(share, 8 * width, mmap.PAGESIZE), _LARGEST_PAGE)
                    self._add_page(first + owner, size, need)
                logs["patience"][i] = _PATIENCE

    def live(self, ring: Ring, column: Any, owner: int) -> list[NDArray[np.uint8]]:
        """The bytes that one stream's stored rows of a column need, in order."""
        index, tail = int(column["log"]) + owner, self._tail(ring, column, owner)
        self._drop_tail(index, tail)
        self._note_use([index])
        return [
            page.data[tail - page.address if page.holds(tail) else 0 : page.used]
            for page in self.of_log[index]
            if tail and page.used
        ]

    def _tail(self, ring: Ring, column: Any, owner: int) -> int:
        """The address of the group of a stream's oldest row, or 0 if it has none."""
        base, size, start, _, end, *_ = ring.streams[owner].tolist()
        if end == start:
            return 0
        offset = column["offset"] + (base + max(end - start - size, 0) % size) * column["stride"]
        reference = ring.memory[offset : offset + 8].view(np.int64).item()
        return (reference >> 8) + self.logs.table["base"].item(column["log"] + owner)

    def _drop_tail(self, index: int, tail: int) -> None:
        pages = self.of_log[index]
        while tail and not pages[0].holds(tail):
            pages.popleft()
        if tail:
            pages[0].release_before(tail)

    def _note_use(self, indices: Sequence[int]) -> None:
        for index in indices:
            head = self.logs.table["head"].item(index)
            for page in reversed(self.of_log[index]) if head else ():
                if page.holds(head):
                    page.used = head - page.address
                    break

    def _add_page(self, index: int, size: int, need: int) -> None:
        self._unchecked += size + need // 2  # bytes that do not shrink take half of `need`
        if self._unchecked >= _CHECK_EVERY:
            memory.require(4 * _CHECK_EVERY + need // 2, "going on with compressed traces", _FIX)
            self._unchecked = 0
        self._note_use([index])
        self.of_log[index].append(page := new_page(size + need))
        fields = page.address, page.address + size, page.address + len(page.data), 0
        self.logs.table[["head", "lease", "limit", "newest"]][index] = fields
