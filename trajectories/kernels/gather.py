"""Copying planned rows out of the ring, into one output block.

A kernel of this kind takes the samples `low` to `high`, so that threads may share a batch.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .native.jit import inline, kernel
from .native.raw import at, copy, int64, load, memcpy, prefetch
from .native.structs import Struct
from .tables import Bytes, Ring, rows_of, table

#: A column, the address of its rows, how many `each` sample has, and its place in the block.
OUTPUT = table("column", "rows", "each", "target")

#: An array that the plan has made: its address, its bytes, and its place in the block.
MADE = table("source", "nbytes", "target")


class Outputs(Struct):
    """What one kernel gathers."""

    leaves: Annotated[NDArray[Any], rows_of(OUTPUT)]
    made: Annotated[NDArray[Any], rows_of(MADE)]
    chunk: int  # how many samples are copied while the next so many are fetched


@inline
def row_at(leaf: Any, i: int) -> int:
    return load(leaf.rows + 8 * i, np.int64)


@inline
def blank(out: Bytes, begin: int, width: int) -> None:
    for byte in range(np.uint64(begin), np.uint64(begin + width)):
        out[byte] = 0


@inline
def _copy_chunk(
    ring: Ring, leaf: Any, width: int, low: int, high: int, limit: int, out: Bytes
) -> None:
    """Each copy fetches a row of the next chunk, so the two overlap."""
    column, target, rows = ring.columns[leaf.column], leaf.target, leaf.rows
    offset, stride, ahead, limit = column.offset, column.stride, high - low, limit * leaf.each
    for i in range(low, high):
        if i + ahead < limit:
            later = load(rows + 8 * (i + ahead), np.int64)
            prefetch(int64(ring.memory.ctypes.data) + offset + later * stride, width)
        row = load(rows + 8 * i, np.int64)
        if row < 0:
            blank(out, target + i * width, width)
        else:
            copy(
                at(out, target + i * width, width),
                at(ring.memory, offset + row * stride, width),
                width,
            )


@kernel
def copy_rows(ring: Ring, outputs: Outputs, low: int, high: int, out: Bytes) -> None:
    """The rows of dense columns, whose cache misses overlap, and what the plan has made."""
    for place in range(len(outputs.leaves)):
        leaf = outputs.leaves[place]
        column = ring.columns[leaf.column]
        for i in range(low * leaf.each, min(low + outputs.chunk, high) * leaf.each):
            row = max(row_at(leaf, i), 0)
            prefetch(at(ring.memory, column.offset + row * column.stride, 1), column.width)
    for place in range(len(outputs.made) if low == 0 else 0):
        made = outputs.made[place]
        memcpy(at(out, made.target, made.nbytes), made.source, made.nbytes)
    for sample in range(low, high, outputs.chunk):
        for place in range(len(outputs.leaves)):
            leaf = outputs.leaves[place]
            begin, end = sample * leaf.each, min(sample + outputs.chunk, high) * leaf.each
            width = ring.columns[leaf.column].width
            if width == 1:  # a constant width turns the copy into a single move
                _copy_chunk(ring, leaf, 1, begin, end, high, out)
            elif width == 4:
                _copy_chunk(ring, leaf, 4, begin, end, high, out)
            else:
                _copy_chunk(ring, leaf, width, begin, end, high, out)
