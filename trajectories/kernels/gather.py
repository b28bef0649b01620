"""Copying the chosen windows out of the ring, into one output block."""

from typing import Any

import numpy as np

from .jit import inline, kernel
from .raw import at, copy, itemsize, memcpy, prefetch, read_number, store
from .ring import following, walk_back
from .tables import (
    AFTER,
    COPY,
    FLOAT64,
    KEY,
    LAST,
    LENGTH,
    OWNER,
    STACK,
    START,
    Bytes,
    Ints,
    Outputs,
    Ring,
    Windows,
)


@inline
def _copy_rows(
    ring: Ring, leaf: Any, width: int, rows: Ints, low: int, high: int, out: Bytes
) -> None:
    """Copy `rows[low:high]`. Each copy fetches a row of the next chunk, so the two overlap."""
    offset, stride, target = leaf.offset, leaf.stride, leaf.target
    now, ahead = rows[low:high], rows[high:]
    for i in range(len(now)):
        if i < len(ahead):
            prefetch(at(ring.memory, offset + ahead[i] * stride, width), width)
        source = at(ring.memory, offset + now[i] * stride, width)
        copy(at(out, target + (low + i) * width, width), source, width)


@inline
def _copy_stack(
    ring: Ring, outputs: Outputs, leaf: Any, windows: Windows, i: int, out: Bytes
) -> None:
    """The last `stack` frames up to the leaf's row, oldest first, padded in front."""
    stream, width = ring.streams[windows[OWNER, i]], leaf.width
    frames, row = walk_back(ring, stream, windows[leaf.row, i], outputs.stack)
    padding = outputs.stack - frames
    for place in range(outputs.stack):
        target = leaf.target + (i * outputs.stack + place) * width
        if place < padding and outputs.zero_padding:
            out[target : target + width] = 0
        else:
            source = at(ring.memory, leaf.offset + row * leaf.stride, width)
            memcpy(at(out, target, width), source, width)
        if place >= padding:
            row = following(stream, row)


@inline
def _sum_rewards(
    ring: Ring, leaf: Any, windows: Windows, low: int, high: int, gamma: float, out: Bytes
) -> None:
    """Σ gamma**j * reward[t + j] over each window, summed in float64."""
    dtype, stride, size = leaf.dtype, leaf.stride, itemsize(leaf.dtype)
    elements = leaf.width // size
    for element in range(elements):
        offset = leaf.offset + element * size
        for i in range(low, high):
            stream, row = ring.streams[windows[OWNER, i]], windows[START, i]
            ahead = i + high - low
            if ahead < windows.shape[1]:
                first = at(ring.memory, offset + windows[START, ahead] * stride, size)
                for step in range(windows[LENGTH, ahead]):
                    prefetch(first + step * stride, 1)
            total, factor = 0.0, 1.0
            for _ in range(windows[LENGTH, i]):
                total += factor * read_number(at(ring.memory, offset + row * stride, size), dtype)
                factor *= gamma
                row = following(stream, row)
            if dtype == FLOAT64:
                store(at(out, leaf.target + 8 * (i * elements + element), 8), total)
            else:
                store(at(out, leaf.target + 4 * (i * elements + element), 4), np.float32(total))


@kernel
def copy_traces(
    ring: Ring, outputs: Outputs, windows: Windows, low: int, high: int, gamma: float, out: Bytes
) -> None:
    """Gather every leaf for the windows `low` to `high`. Threads may share a batch this way."""
    for index in range(len(outputs.leaves)):
        leaf = outputs.leaves[index]
        for row in windows[leaf.row, low : min(low + outputs.chunk, high)]:
            prefetch(at(ring.memory, leaf.offset + row * leaf.stride, leaf.width), leaf.width)
    for begin in range(low, high, outputs.chunk):
        end = min(begin + outputs.chunk, high)
        for index in range(len(outputs.leaves)):
            leaf = outputs.leaves[index]
            if leaf.action == COPY:
                rows = windows[leaf.row, :high]
                # A constant width turns the copy into a single move.
                if leaf.width == 1:
                    _copy_rows(ring, leaf, 1, rows, begin, end, out)
                elif leaf.width == 4:
                    _copy_rows(ring, leaf, 4, rows, begin, end, out)
                else:
                    _copy_rows(ring, leaf, leaf.width, rows, begin, end, out)
            elif leaf.action == STACK:
                for i in range(begin, end):
                    _copy_stack(ring, outputs, leaf, windows, i, out)
            else:
                _sum_rewards(ring, leaf, windows, begin, end, gamma, out)


@kernel
def describe(
    ring: Ring, outputs: Outputs, windows: Windows, gamma: float, beta: float, out: Bytes
) -> None:
    """Write what a batch says of each window as a whole: key, steps, offsets, discount, weight."""
    count = windows.shape[1]
    for i in range(count):
        store(at(out, outputs.key + 8 * i, 8), windows[KEY, i])
    if outputs.steps >= 0:
        for i in range(count):
            store(at(out, outputs.steps + 8 * i, 8), windows[LENGTH, i])
    if outputs.offsets >= 0:
        total = 0
        for i in range(count + 1):
            store(at(out, outputs.offsets + 8 * i, 8), np.int64(total))
            total += windows[LENGTH, i] if i < count else 0
    if outputs.discount >= 0:
        for i in range(count):
            flag = outputs.terminated + windows[LAST, i] * outputs.terminated_stride
            discount = 0.0 if ring.memory[flag] else gamma ** windows[LENGTH, i]
            store(at(out, outputs.discount + 4 * i, 4), np.float32(discount))
    if outputs.weight >= 0:
        masses, smallest = ring.tree.sums, np.inf
        for row in windows[START]:
            smallest = min(smallest, masses[row])
        for i in range(count):
            mass = masses[windows[START, i]]
            weight = (smallest / mass) ** beta if mass > smallest else 1.0
            store(at(out, outputs.weight + 4 * i, 4), np.float32(weight))


@kernel
def unroll(ring: Ring, windows: Windows, steps: Windows) -> None:
    """Make each step of each window a window of its own, to gather a ragged batch."""
    step = 0
    for i in range(windows.shape[1]):
        owner, row = windows[OWNER, i], windows[START, i]
        stream = ring.streams[owner]
        for _ in range(windows[LENGTH, i]):
            steps[OWNER, step] = owner
            steps[START, step] = row
            row = following(stream, row)
            steps[AFTER, step] = row
            step += 1
