"""Memory for batches. Fresh pages cost more than filling them, so large blocks are used again."""

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage import memory

_SMALL = 1 << 17  # bytes, below which the system's allocator reuses memory by itself
_MOST_BLOCKS = 64


class _Lease:
    """Every array in a block leads back to this, and so keeps it alive."""

    def __init__(self, block: NDArray[np.uint8]) -> None:
        self.block, self.__array_interface__ = block, block.__array_interface__


#: The blocks of the whole process, the least recently used first. They need no lock.
blocks: dict[weakref.ref[_Lease], NDArray[np.uint8]] = {}


def free_block(nbytes: int) -> NDArray[np.uint8]:
    """At least so many bytes, which nothing refers to."""
    if nbytes < _SMALL:
        return np.empty(nbytes, np.uint8)
    size = memory.round_up(nbytes, 1 << (nbytes.bit_length() - 4))  # ragged batches vary
    known = list(blocks.copy().items())[::-1]
    for old, block in known:
        if old() is None and len(block) == size and blocks.pop(old, None) is not None:
            break
    else:
        block, held = memory.zeros(size), size
        for count, (old, other) in enumerate(known):
            held += len(other)
            if held > max(memory.BUDGET, 6 * size) or count >= _MOST_BLOCKS:
                blocks.pop(old, None)
    lease = _Lease(block)
    blocks[weakref.ref(lease)] = block
    return np.asarray(lease)


#: What gives the bytes that batches are gathered into.
allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar(
    "allocator", default=None
)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty` of numbers for a result, in reused memory."""
    return np.ndarray(shape, dtype, free_block(math.prod(shape) * dtype.itemsize))


def require(nbytes: int) -> None:
    memory.require(nbytes, "this batch", "Lower batch_size, n or stack.")
