"""Memory for batches. Fresh pages cost more than filling them, so large blocks are used again."""

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage import memory
from ..storage.cache import BUDGET, Cache, Reusable

_MOST_BLOCKS = 32  # of one pool
_SMALL = 1 << 17  # bytes, below which the system's allocator reuses memory by itself

#: Where it is set, batches are gathered into the bytes that it gives, and it sees to their reuse.
allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar(
    "allocator", default=None
)


class _Lease:
    """Every array in a block leads back to this, and so keeps it alive."""

    def __init__(self, block: NDArray[np.uint8], interface: dict[str, Any]) -> None:
        self.block, self.__array_interface__ = block, interface


class Pool(Reusable):
    """Blocks of one size. It needs no lock."""

    def __init__(self, size: int) -> None:
        self.size, self._most = size, min(max(BUDGET // max(size, 1), 3), _MOST_BLOCKS)
        self._leases: dict[weakref.ref[_Lease], tuple[Any, ...]] = {}

    def block(self) -> NDArray[np.uint8]:
        """One that nothing refers to."""
        if self.size < _SMALL:
            return np.empty(self.size, np.uint8)
        leases = list(self._leases)
        free = (self._leases.pop(lease, None) for lease in reversed(leases) if lease() is None)
        known = next(filter(None, free), None)
        if known is None:
            known = (block := memory.zeros(self.size)), block.__array_interface__
            if len(leases) >= self._most:  # the user keeps batches: forget the oldest
                self._leases.pop(leases[0], None)
            else:
                self.nbytes += self.size
                self.claim(self.size)
        lease = _Lease(*known)
        self._leases[weakref.ref(lease)] = known
        return np.asarray(lease)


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
