"""N-step returns, summed where the rewards lie."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .cut import Transitions
from .native.jit import inline, kernel
from .native.raw import at, itemsize, load, prefetch_line, read_number, store
from .native.structs import Struct
from .ring import following
from .tables import FLOAT32, FLOAT64, Ring, Singles, Windows, rows_of, table

#: A column of rewards, and the address of its sums: float64 if it is, and else float32.
SUM = table("column", "target")

_AHEAD = 16  # windows whose rewards are being fetched


class Returns(Struct):
    cut: Transitions
    sums: Annotated[NDArray[Any], rows_of(SUM)]
    discount: Singles


@inline
def _sum(
    ring: Ring, windows: Windows, count: int, gamma: float, cut: Transitions, leaf: Any
) -> None:
    """Σ gamma**j * reward[t + j] over each window, summed in float64."""
    column = ring.columns[leaf.column]
    dtype, stride, size = column.dtype, column.stride, itemsize(column.dtype)
    elements, usual = column.width // size, dtype == FLOAT32
    for i in range(-_AHEAD, count):
        if i + _AHEAD < count:
            first = at(ring.memory, column.offset + cut.start[np.uint64(i + _AHEAD)] * stride, 1)
            for step in range(min(cut.steps[np.uint64(i + _AHEAD)], _AHEAD)):
                prefetch_line(first + step * stride)
        for element in range(elements if i >= 0 else 0):
            stream, row = ring.index.streams[windows.owner[np.uint64(i)]], cut.start[np.uint64(i)]
            total, factor = 0.0, 1.0
            for _ in range(cut.steps[np.uint64(i)]):
                address = at(ring.memory, column.offset + element * size + row * stride, size)
                total += factor * (
                    load(address, np.float32) if usual else read_number(address, dtype)
                )
                factor *= gamma
                row = following(stream, row)
            if dtype == FLOAT64:
                store(leaf.target + 8 * (i * elements + element), total)
            else:
                store(leaf.target + 4 * (i * elements + element), np.float32(total))


@kernel
def fold(ring: Ring, windows: Windows, count: int, gamma: float, out: Returns) -> None:
    """Each window's sums of rewards, and its discount."""
    for leaf in range(len(out.sums)):
        _sum(ring, windows, count, gamma, out.cut, out.sums[leaf])
    terminated, length, power = ring.columns[-2], 0, 1.0
    for i in range(np.uint64(count)):
        if out.cut.steps[i] != length:
            length, power = out.cut.steps[i], gamma ** out.cut.steps[i]
        ends = ring.memory[np.uint64(terminated.offset + out.cut.last[i] * terminated.stride)]
        out.discount[i] = 0.0 if ends else power
