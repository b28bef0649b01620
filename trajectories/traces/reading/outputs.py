"""Memory for batches.

Making an array costs more than filling a small one. So several small batches share a *slab*, and
each gets one row of its arrays. Fresh pages cost more than filling them. So a large slab is used
again once nothing refers to it.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage import memory
from ..storage.cache import BUDGET, Cache, Reusable

_MOST_BLOCKS = 32  # of one pool
_SMALL = 1 << 17  # bytes, below which the system's allocator reuses memory by itself
_SLAB_BYTES, _MOST_IN_A_SLAB = 1 << 19, 16

#: Where it is set, batches are gathered into the bytes that it gives, and it sees to their reuse.
allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar(
    "allocator", default=None
)


class Part(NamedTuple):
    """One array of a batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class _Lease:
    """Every array in a block leads back to this, and so keeps it alive."""

    def __init__(self, block: NDArray[np.uint8], interface: dict[str, Any]) -> None:
        self.block, self.__array_interface__ = block, interface


class Pool(Reusable):
    """Blocks of one size. It needs no lock."""

    def __init__(self, size: int) -> None:
        self._size, self._most = size, min(max(BUDGET // max(size, 1), 3), _MOST_BLOCKS)
        self._leases: dict[weakref.ref[_Lease], tuple[Any, ...]] = {}

    def block(self) -> NDArray[np.uint8]:
        if self._size < _SMALL:
            return np.empty(self._size, np.uint8)
        leases = list(self._leases)
        free = (self._leases.pop(lease, None) for lease in reversed(leases) if lease() is None)
        known = next(filter(None, free), None)
        if known is None:
            known = (block := memory.zeros(self._size)), block.__array_interface__
            if len(leases) >= self._most:  # the user keeps batches: forget the oldest
                self._leases.pop(leases[0], None)
            else:
                self.nbytes += self._size
                self.claim(self._size)
        lease = _Lease(*known)
        self._leases[weakref.ref(lease)] = known
        return np.asarray(lease)


class Slabs(Pool):
    """For batches of `size` bytes, and a reader that needs `scratch` bytes beside them."""

    def __init__(self, size: int, parts: Sequence[Part], scratch: int, often: bool) -> None:
        require(size + scratch)
        self._rows = min(max(_SLAB_BYTES // max(size, 1), 1), _MOST_IN_A_SLAB) if often else 1
        super().__init__(self._rows * size)
        self.nbytes, self._batch_bytes, self._left = scratch, size, 0
        self._forms = []
        for shape, dtype, offset in [*parts, Part((size,), np.dtype(np.uint8), 0)]:
            strides = [math.prod(shape[i + 1 :]) * dtype.itemsize for i in range(len(shape))]
            self._forms.append((shape, dtype, offset, (size, *strides)))

    def take(self) -> tuple[list[NDArray[Any]], int]:
        """A slab's arrays, with its bytes last, and the row of them that is the next batch's."""
        if (allocate := allocator.get()) is not None:
            return self.carve(allocate(self._batch_bytes), 1), 0
        if self._left == 0:
            self._slab, self._left = self.carve(self.block(), self._rows), self._rows
        slab, self._left = self._slab, self._left - 1
        if self._left == 0:
            self._slab = []
        return slab, self._left

    def carve(self, block: NDArray[np.uint8], rows: int) -> list[NDArray[Any]]:
        return [
            np.ndarray((rows, *shape), dtype, block, offset, strides)
            for shape, dtype, offset, strides in self._forms
        ]


_results = Cache()  # of transforms, which belong to no store


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty` of numbers for a result, in reused memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALL:
        return np.empty(shape, dtype)
    size = memory.round_up(nbytes, 1 << (nbytes.bit_length() - 4))  # ragged batches vary
    pool = _results.get(size) or _results.keep(size, Pool(size))
    return np.ndarray(shape, dtype, pool.block())


def require(nbytes: int) -> None:
    memory.require(nbytes, "this batch", "Lower batch_size, n or stack.")
