"""Output memory that is used again once the user has let go of it.

Fresh pages cost more than filling them. So a batch's arrays are views of one block, and a block
is free again when nothing refers to it: every view, however derived, refers to the block itself,
and every tensor to a view.
"""

from collections.abc import Sequence
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import memory
from .schema import Trace

_MOST_BLOCKS = 32
_MOST_BYTES = 1 << 28


class Slot(NamedTuple):
    """One array of a block: `length` entries like `trace`."""

    offset: int
    length: int
    trace: Trace


class Block:
    __slots__ = ("arrays", "bytes", "idle", "owner")

    def __init__(self, nbytes: int, slots: Sequence[Slot]) -> None:
        self.bytes = memory.zeros(nbytes)
        self.owner = self.bytes.base
        #: Templates. Users get views of them, so that reshaping one in place harms no later batch.
        self.arrays: list[NDArray[Any]] = [
            np.ndarray((count, *trace.shape), trace.dtype, self.bytes, offset)
            for offset, count, trace in slots
        ]
        self.idle = getrefcount(self.owner)


class Blocks:
    """Blocks of one layout."""

    def __init__(self, nbytes: int, slots: Sequence[Slot]) -> None:
        memory.require(nbytes, "this batch", "Lower batch_size, n or stack.")
        self._nbytes, self._slots = nbytes, slots
        self._most = min(max(_MOST_BYTES // max(nbytes, 1), 3), _MOST_BLOCKS)
        self._blocks: list[Block] = []

    def take(self) -> Block:
        for block in self._blocks:
            if getrefcount(block.owner) == block.idle:
                return block
        if len(self._blocks) == self._most:  # the user keeps batches: forget the oldest
            del self._blocks[0]
        self._blocks.append(Block(self._nbytes, self._slots))
        return self._blocks[-1]
