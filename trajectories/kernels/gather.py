"""Copying the chosen windows out of the ring, into one output block.

The kernels for traces all take the windows `low` to `high`, so threads may share a batch.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .native.jit import inline, kernel
from .native.raw import (
    at,
    copy,
    int64,
    itemsize,
    load,
    memcpy,
    prefetch,
    prefetch_line,
    read_number,
    store,
)
from .native.structs import Struct
from .ring import following, walk_back
from .tables import FIRST, FLOAT32, FLOAT64, Bytes, Ints, Ring, Windows, rows_of, table

#: A column to gather, into the output block at `target`. `row` is START, LAST or AFTER.
OUTPUT = table("column", "target", "row", "summed")

#: A trace of a sequence in the output block, and its bytes for one place.
PLACED = table("target", "width")


class Outputs(Struct):
    """What one kernel gathers."""

    leaves: Annotated[NDArray[Any], rows_of(OUTPUT)]
    stack: int
    zero_padding: bool
    chunk: int  # how many windows are copied while the next so many are fetched


class Fields(Struct):
    """Where in the output block each of these goes (-1: nowhere)."""

    key: int
    steps: int
    discount: int
    weight: int
    offsets: int
    valid: int
    first: int
    step_key: int
    placed: Annotated[NDArray[Any], rows_of(PLACED)]


@inline
def _copy_chunk(
    ring: Ring, leaf: Any, width: int, rows: Ints, low: int, high: int, limit: int, out: Bytes
) -> None:
    """Copy `rows[low:high]`. Each copy fetches a row of the next chunk, so the two overlap."""
    column, target = ring.columns[leaf.column], leaf.target
    offset, stride, ahead = column.offset, column.stride, high - low
    for i in range(low, high):
        if i + ahead < limit:
            prefetch(at(ring.memory, offset + rows[np.uint64(i + ahead)] * stride, width), width)
        source = at(ring.memory, offset + rows[np.uint64(i)] * stride, width)
        copy(at(out, target + i * width, width), source, width)


@inline
def _sum_chunk(
    ring: Ring,
    leaf: Any,
    windows: Windows,
    low: int,
    high: int,
    limit: int,
    gamma: float,
    out: Bytes,
) -> None:
    """Σ gamma**j * reward[t + j] over each of these windows, summed in float64."""
    column, ahead = ring.columns[leaf.column], high - low
    dtype, stride, size = column.dtype, column.stride, itemsize(column.dtype)
    elements, usual = column.width // size, dtype == FLOAT32
    for element in range(elements):
        offset = column.offset + element * size
        for i in range(low, high):
            if i + ahead < limit:
                first = at(ring.memory, offset + windows.start[np.uint64(i + ahead)] * stride, 1)
                for step in range(windows.length[np.uint64(i + ahead)]):
                    prefetch_line(first + step * stride)
            stream, row = ring.streams[windows.owner[np.uint64(i)]], windows.start[np.uint64(i)]
            total, factor = 0.0, 1.0
            for _ in range(windows.length[np.uint64(i)]):
                address = at(ring.memory, offset + row * stride, size)
                reward = load(address, np.float32) if usual else read_number(address, dtype)
                total += factor * reward
                factor *= gamma
                row = following(stream, row)
            if dtype == FLOAT64:
                store(at(out, leaf.target + 8 * (i * elements + element), 8), total)
            else:
                store(at(out, leaf.target + 4 * (i * elements + element), 4), np.float32(total))


@kernel
def copy_rows(
    ring: Ring, outputs: Outputs, windows: Windows, low: int, high: int, gamma: float, out: Bytes
) -> None:
    """One row of each window, or the sum of its rewards. Their cache misses overlap."""
    for index in range(len(outputs.leaves)):
        leaf = outputs.leaves[index]
        column, rows = ring.columns[leaf.column], windows.rows[leaf.row * len(windows.start) :]
        for i in range(low, min(low + outputs.chunk, high)):
            width = column.width
            prefetch(at(ring.memory, column.offset + rows[i] * column.stride, width), width)
    for begin in range(low, high, outputs.chunk):
        end = min(begin + outputs.chunk, high)
        for index in range(len(outputs.leaves)):
            leaf = outputs.leaves[index]
            width, rows = (
                ring.columns[leaf.column].width,
                windows.rows[leaf.row * len(windows.start) :],
            )
            if leaf.summed:
                _sum_chunk(ring, leaf, windows, begin, end, high, gamma, out)
            elif width == 1:  # a constant width turns the copy into a single move
                _copy_chunk(ring, leaf, 1, rows, begin, end, high, out)
            elif width == 4:
                _copy_chunk(ring, leaf, 4, rows, begin, end, high, out)
            else:
                _copy_chunk(ring, leaf, width, rows, begin, end, high, out)


@kernel
def copy_stacks(
    ring: Ring, outputs: Outputs, windows: Windows, low: int, high: int, gamma: float, out: Bytes
) -> None:
    """The last `stack` frames up to one row of each window, oldest first, padded in front."""
    for i in range(low, high):
        stream = ring.streams[windows.owner[i]]
        for index in range(len(outputs.leaves)):
            leaf = outputs.leaves[index]
            column = ring.columns[leaf.column]
            frames, row = walk_back(
                ring, stream, windows.rows[leaf.row * len(windows.start) + i], outputs.stack
            )
            padding, width = outputs.stack - frames, column.width
            for place in range(outputs.stack):
                target = leaf.target + (i * outputs.stack + place) * width
                if place < padding and outputs.zero_padding:
                    out[target : target + width] = 0
                else:
                    source = at(ring.memory, column.offset + row * column.stride, width)
                    memcpy(at(out, target, width), source, width)
                if place >= padding:
                    row = following(stream, row)


@kernel
def describe(fields: Fields, windows: Windows, count: int, out: Bytes) -> None:
    """Write each window's key and, if they are wanted, its steps and its offset."""
    memcpy(at(out, fields.key, 8 * count), windows.key.ctypes.data, 8 * count)
    if fields.steps >= 0:
        memcpy(at(out, fields.steps, 8 * count), windows.length.ctypes.data, 8 * count)
    if fields.offsets >= 0:
        total = 0
        for i in range(count):
            store(at(out, fields.offsets + 8 * i, 8), int64(total))
            total += windows.length[i]
        store(at(out, fields.offsets + 8 * count, 8), int64(total))


@kernel
def discount(
    ring: Ring, fields: Fields, windows: Windows, count: int, gamma: float, out: Bytes
) -> None:
    terminated, length, power = ring.columns[-2], 0, 1.0
    for i in range(count):
        if windows.length[i] != length:
            length, power = windows.length[i], gamma ** windows.length[i]
        ends = ring.memory[terminated.offset + windows.last[i] * terminated.stride]
        store(at(out, fields.discount + 4 * i, 4), np.float32(0.0 if ends else power))


@kernel
def weigh(
    ring: Ring, fields: Fields, windows: Windows, count: int, beta: float, out: Bytes
) -> None:
    smallest = np.inf
    for i in range(count):
        smallest = min(smallest, ring.sums[windows.start[i]])
    for i in range(count):
        mass = ring.sums[windows.start[i]]
        weight = (smallest / mass) ** beta if mass > smallest else 1.0
        store(at(out, fields.weight + 4 * i, 4), np.float32(weight))


@kernel
def describe_places(ring: Ring, fields: Fields, places: Windows, count: int, out: Bytes) -> None:
    """Write what a batch of sequences says of each place, and blank those that hold no step."""
    memcpy(at(out, fields.step_key, 8 * count), places.key.ctypes.data, 8 * count)
    for i in range(count):
        valid = places.key[i] >= 0
        out[fields.valid + i] = valid
        out[fields.first + i] = valid and ring.marks[places.start[i]] & FIRST != 0
        for index in range(0 if valid else len(fields.placed)):
            target, width = fields.placed[index].target, fields.placed[index].width
            out[target + i * width : target + (i + 1) * width] = 0
