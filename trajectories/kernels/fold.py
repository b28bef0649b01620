"""N-step returns, summed where the rewards lie."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .cut import Transitions
from .native.jit import inline, kernel
from .native.raw import at, int64, itemsize, load, prefetch_line, read_number, store
from .native.structs import Struct
from .ring import following
from .tables import FLOAT32, FLOAT64, Ints, Ring, Singles, Windows, rows_of, table

#: A column of rewards, and the address of its sums: float64 if it is, and else float32.
SUM = table("column", "target")

_CHUNK = 16  # windows that are summed while the next so many are fetched


class Returns(Struct):
    cut: Transitions
    sums: Annotated[NDArray[Any], rows_of(SUM)]
    discount: Singles


@inline
def _sum(ring: Ring, owners: Ints, low: int, high: int, gamma: float, cut: Any, leaf: Any) -> None:
    """Σ gamma**j * reward[t + j] over each of these windows, summed in float64."""
    column, target = ring.columns[leaf.column], leaf.target
    dtype, stride, size = column.dtype, column.stride, itemsize(column.dtype)
    elements = column.width // size
    for element in range(elements):
        offset = column.offset + element * size
        for i in range(np.uint64(low), np.uint64(high)):
            row, total, factor = cut.start[i], 0.0, 1.0
            wraps = cut.last[i] < row  # only then is there need to look at its stream
            for _ in range(cut.steps[i]):
                address = at(ring.memory, offset + row * stride, size)
                usual = dtype == FLOAT32
                total += factor * (
                    load(address, np.float32) if usual else read_number(address, dtype)
                )
                factor *= gamma
                row = following(ring.index.streams[owners[i]], row) if wraps else row + 1
            if dtype == FLOAT64:
                store(target + 8 * (int64(i) * elements + element), total)
            else:
                store(target + 4 * (int64(i) * elements + element), np.float32(total))


@kernel
def fold(ring: Ring, windows: Windows, count: int, gamma: float, out: Returns) -> None:
    """Each window's sums of rewards, and its discount. A scalar reward lies beside the flags."""
    cut, terminated, length, power = out.cut, ring.columns[-2], 0, 1.0
    offset, stride = terminated.offset, terminated.stride
    for low in range(-_CHUNK, count, _CHUNK):
        high = min(low + _CHUNK, count)
        for i in range(np.uint64(high), np.uint64(min(high + _CHUNK, count))):
            for row in range(cut.start[i], cut.start[i] + min(cut.steps[i], _CHUNK)):
                prefetch_line(int64(ring.memory.ctypes.data) + offset + row * stride)
        for leaf in range(len(out.sums)):
            _sum(ring, windows.owner, max(low, 0), high, gamma, cut, out.sums[leaf])
        for i in range(np.uint64(max(low, 0)), np.uint64(high)):
            if cut.steps[i] != length:
                length, power = cut.steps[i], gamma ** cut.steps[i]
            out.discount[i] = (
                0.0 if ring.memory[np.uint64(offset + cut.last[i] * stride)] else power
            )
