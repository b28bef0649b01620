"""From starts to rows: the kernels of the plans. A row of -1 is a place that holds zeros.

Those that cut all take the same arguments, and fill a bundle of their own.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .extending import Bundle, prefetch
from .jit import entry
from .ring import (
    episode_span,
    following,
    key_of,
    mark_at,
    row_of,
    split_key,
    step_after,
    step_before,
    steps_ahead,
    stream_at,
    walk_back,
)
from .tables import FIRST, Bytes, Index, Ints, Singles, Windows, rows_of, table

_AHEAD = np.uint64(16)  # windows whose marks are being fetched


class Transitions(Bundle):
    key: Ints
    start: Ints  # the row of each window's first step
    last: Ints  # that of its last
    after: Ints  # that which holds the last step's next_x
    steps: Ints


@entry
def cut_transitions(index: Index, windows: Windows, count: int, n: int, out: Transitions) -> None:
    """Cut each window after `n` steps or at its episode's end."""
    for i in range(np.uint64(count)):
        if i + _AHEAD < count:
            prefetch(index.marks, windows.start[i + _AHEAD])
        owner, row = windows.owner[i], windows.start[i]
        stream, length = index.streams[np.uint64(owner)], steps_ahead(index, owner, row, n)
        last = row + length - 1
        last -= stream.size * (last >= stream.base + stream.size)
        out.key[i], out.start[i], out.steps[i] = windows.key[i], row, length
        out.last[i], out.after[i] = last, following(stream, last) if row >= 0 else -1


@entry
def measure(index: Index, windows: Windows, count: int, n: int) -> int:
    """Give each window that length, and return the steps in all."""
    total = 0
    for i in range(count):
        windows.length[i] = steps_ahead(index, windows.owner[i], windows.start[i], n)
        total += windows.length[i]
    return total


class Unrolled(Bundle):
    key: Ints
    steps: Ints
    offsets: Ints
    start: Ints  # the row of every step, window after window
    after: Ints


@entry
def unroll(index: Index, windows: Windows, count: int, n: int, out: Unrolled) -> None:
    """The windows have been measured."""
    step = 0
    for i in range(count):
        stream, row = index.streams[windows.owner[i]], windows.start[i]
        for _ in range(windows.length[i]):
            out.start[np.uint64(step)] = row
            row = out.after[np.uint64(step)] = following(stream, row)
            step += 1
        out.key[i], out.steps[i], out.offsets[i + 1] = windows.key[i], windows.length[i], step


class Places(Bundle):
    n: int
    burn_in: int
    cross: bool
    key: Ints
    steps: Ints
    earliest: Ints  # the row of each sequence's first valid place
    latest: Ints  # that of its last
    after_latest: Ints
    # These have an entry for each place of each sequence.
    start: Ints
    after: Ints
    step_key: Ints
    valid: Bytes
    first: Bytes


@entry
def lay_out(index: Index, windows: Windows, count: int, n: int, out: Places) -> None:
    """Sequences of `burn_in` places before each start, and `n` from it on."""
    length = out.burn_in + out.n
    for i in range(count):
        owner, position = split_key(index, windows.key[i])
        stream, empty, steps = index.streams[owner], out.burn_in, 0
        while empty and step_before(index, stream, position, out.cross) >= 0:
            position, empty = step_before(index, stream, position, out.cross), empty - 1
        row = out.earliest[i] = row_of(stream, position)
        for place in range(length):
            to, valid = np.uint64(i * length + place), place >= empty and position >= 0
            out.start[to] = out.after[to] = out.step_key[to] = -1
            out.valid[to], out.first[to] = valid, False
            if valid:
                row = out.start[to] = row_of(stream, position)
                out.after[to] = following(stream, row)
                out.step_key[to] = key_of(index, owner, position)
                out.first[to] = mark_at(index, stream, position) & FIRST != 0
                steps += place >= out.burn_in
                position = step_after(index, stream, position, out.cross)
        out.key[i], out.steps[i] = windows.key[i], steps
        out.latest[i], out.after_latest[i] = row, following(stream, row)


#: One trace's offsets: where they begin in `distances`, and how many. A twin's rows are 1 later.
GROUP = table("first", "length", "later")


class Offsets(Bundle):
    groups: Annotated[NDArray[Any], rows_of(GROUP)]
    distances: Ints
    zero_padding: bool
    key: Ints
    start: Ints
    after: Ints
    # For one group after another, these have `[len(key), its length]` entries.
    rows: Ints
    valid: Bytes


@entry
def reach_out(index: Index, windows: Windows, count: int, n: int, out: Offsets) -> None:
    """The steps at these distances from each start, or else the nearest of its episode."""
    for i in range(count):  # apart, so that the cache misses overlap
        windows.length[i] = index.episodes[windows.start[i]]
    for i in range(count):
        owner, position = split_key(index, windows.key[i])
        stream, row = index.streams[owner], windows.start[i]
        first, last = episode_span(index, owner, windows.length[i])
        out.key[i], out.start[i], out.after[i] = windows.key[i], row, following(stream, row)
        for number in range(len(out.groups)):
            group = out.groups[number]
            begin = group.first * len(out.key) + i * group.length
            for place in range(group.length):
                wanted = position + out.distances[np.uint64(group.first + place)]
                nearest, to = min(max(wanted, first), last), np.uint64(begin + place)
                out.valid[to] = valid = nearest == wanted
                is_blank = out.zero_padding and not valid
                out.rows[to] = -1 if is_blank else row_of(stream, nearest + group.later)


class Stacks(Bundle):
    stack: int
    zero_padding: bool
    each: int  # how many of `newest` a sample has
    newest: Ints  # rows
    frames: Ints  # for each of those, the rows of its stack, oldest first


@entry
def stack_up(index: Index, count: int, out: Stacks) -> None:
    """Before an episode's first frame come copies of it, or zeros."""
    for i in range(count * out.each):
        row, frames = out.newest[i], 0
        stream = index.streams[stream_at(index.limits, max(row, 0))]
        if row >= 0:
            frames, row = walk_back(index, stream, row, out.stack)
        for place in range(out.stack):
            is_padding = place < out.stack - frames
            out.frames[np.uint64(i * out.stack + place)] = (
                -1 if is_padding and out.zero_padding else row
            )
            row = row if is_padding else following(stream, row)


@entry
def weigh(index: Index, windows: Windows, count: int, beta: float, weights: Singles) -> None:
    smallest = np.inf
    for i in range(count):
        smallest = min(smallest, index.sums[windows.start[i]])
    for i in range(count):
        mass = index.sums[windows.start[i]]
        weights[i] = (smallest / mass) ** beta if mass > smallest else 1.0
