"""Output memory that is used again once the user has let go of it.

Fresh pages cost more than filling them. So a batch's arrays are views of one block, and a block
is free again when nothing refers to it.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.native.references import Watched, views_are_counted
from ..storage import memory
from ..storage.cache import BUDGET, Cache, Reusable

_MOST_BLOCKS = 32  # of one layout
_SMALL = 1 << 17  # bytes, below which the system's allocator reuses memory by itself

#: Where it is set, batches are gathered into the bytes that it gives, and it sees to their reuse.
allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar(
    "allocator", default=None
)


class Slot(NamedTuple):
    """One array of a block."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class Block(Watched):
    __slots__ = ("arrays", "bytes")

    def __init__(self, room: NDArray[np.uint8], slots: Sequence[Slot]) -> None:
        self.bytes = room
        #: Templates. Users get views of them, so that reshaping one in place harms no later batch.
        self.arrays: list[NDArray[Any]] = [
            np.ndarray(shape, dtype, self.bytes, offset) for shape, dtype, offset in slots
        ]
        super().__init__(room)


class OutputPool(Reusable):
    """Blocks of one layout, for a reader that needs `scratch` bytes beside them."""

    def __init__(self, size: int, slots: Sequence[Slot], scratch: int) -> None:
        require(size + scratch)
        self._size, self._slots, self.nbytes = size, slots, scratch
        self._most = min(max(BUDGET // max(size, 1), 3), _MOST_BLOCKS) if views_are_counted() else 0
        self._blocks: list[Block] = []

    def take(self) -> Block:
        if (allocate := allocator.get()) is not None:
            return Block(allocate(self._size), self._slots)
        for block in self._blocks:
            if block.users() == 0:
                return block
        self._blocks.append(block := Block(memory.zeros(self._size), self._slots))
        if len(self._blocks) > self._most:  # the user keeps batches: forget the oldest
            del self._blocks[0]
        else:
            self.nbytes += self._size
            self.claim(self._size)
        return block


_results = Cache()  # of transforms, which belong to no store


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty` of numbers for a result, in reused memory. It takes no lock."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALL:
        return np.empty(shape, dtype)
    size = memory.round_up(nbytes, 1 << (nbytes.bit_length() - 4))  # ragged batches vary
    pool = _results.get(size) or _results.keep(size, OutputPool(size, (), 0))
    block = pool.take()
    array = np.ndarray(shape, dtype, block.bytes)
    # Of two threads that took the same block, at least the later sees the other's array.
    return array if block.users() == 1 else np.empty(shape, dtype)


def require(nbytes: int) -> None:
    memory.require(nbytes, "this batch", "Lower batch_size, n or stack.")
