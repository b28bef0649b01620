"""Where a stream's rows are, and the boundary rule: how far forward and back an episode goes.

Each stream numbers the rows that it writes with ever-growing positions. An episode of T steps
takes T + 1 of them, because its last next_state needs a row too:

    position   0  1  2  3  4  5  6
    state      a  b  c  d  x  y  z      two episodes, a→b→c→d and x→y→z
    STEP       1  1  1  .  1  1  .      "." holds only the next_x of the row before
    FIRST      1  .  .  .  1  .  .

An open episode looks like a finished one, so the write head needs no rule of its own. Only where an
environment kept its stack from one episode to the next, as after a lost life, does a stack go on
back past a FIRST row: that row is JOINED too.

A dropped episode keeps its rows and its number until the ring comes round, but has no STEP.
"""

from typing import Any

import numpy as np

from .jit import kernel
from .tables import DROPPED, FIRST, GAP, JOINED, STEP, Index, Ints

StreamRecord = Any  # one record of `Index.streams`

_LONGEST_WALK = 64  # steps, beyond which looking the episode up is quicker than following its marks


@kernel
def oldest(stream: StreamRecord) -> int:
    """The oldest position that is still stored."""
    return max(stream.start, stream.end - stream.size)


@kernel
def row_of(stream: StreamRecord, position: int) -> int:
    """The row of a position that is still stored."""
    slot = position - stream.lap
    return stream.base + slot + (stream.size & slot >> 63)  # a branch would be a coin toss


@kernel
def mark_at(index: Index, stream: StreamRecord, position: int) -> int:
    return index.marks[np.uint64(row_of(stream, position))]


@kernel
def position_of(stream: StreamRecord, row: int) -> int:
    position = stream.lap + row - stream.base
    return position if position < stream.end else position - stream.size


@kernel
def following(stream: StreamRecord, row: int) -> int:
    return row + 1 if row + 1 < stream.base + stream.size else stream.base


@kernel
def preceding(stream: StreamRecord, row: int) -> int:
    return row - 1 if row > stream.base else stream.base + stream.size - 1


@kernel
def key_of(index: Index, owner: int, position: int) -> int:
    return position * len(index.streams) + owner


@kernel
def split_key(index: Index, key: int) -> tuple[int, int]:
    """The stream and the position that a key names."""
    count = len(index.streams)
    return (0, key) if count == 1 else (key % count, key // count)


@kernel
def stream_at(totals: Ints, number: int) -> int:
    """The first stream whose running total is above `number`. Often all have equal shares."""
    if len(totals) == 1:
        return 0
    guess = min(int(number * (len(totals) / totals[-1])), len(totals) - 1)
    if totals[guess] > number and (guess == 0 or totals[guess - 1] <= number):
        return guess
    owner, span = 0, len(totals)
    while span > 1:
        half = span >> 1
        owner += half * (totals[owner + half - 1] <= number)
        span -= half
    return owner


@kernel
def first_slot(stream: StreamRecord, owner: int, episode: int) -> int:
    """Where `Index.firsts` has an episode. All but the oldest take two rows or more."""
    return (stream.base >> 1) + owner + episode % ((stream.size >> 1) + 1)


@kernel
def episode_span(index: Index, owner: int, episode: int) -> tuple[int, int]:
    """The positions of an episode's oldest stored step and of its newest."""
    stream = index.streams[owner]
    first, end = index.firsts[first_slot(stream, owner, episode)], stream.end
    if episode < stream.episodes:
        end = index.firsts[first_slot(stream, owner, episode + 1)]
    return max(first, oldest(stream)), end - 2


@kernel
def steps_ahead(index: Index, owner: int, row: int, n: int) -> int:
    """The steps from `row` to its episode's end, at most `n`.

    step    0 1 2 3 . 0 1 .
    n = 3   3 3 2 1   2 1
    """
    stream, length = index.streams[np.uint64(owner)], 1
    if n > _LONGEST_WALK:
        last = episode_span(index, owner, index.episodes[row])[1]
        return min(last - position_of(stream, row) + 1, n)
    while length < n and index.marks[np.uint64(following(stream, row))] & STEP:
        row, length = following(stream, row), length + 1
    return length


@kernel
def step_after(index: Index, stream: StreamRecord, position: int, cross: bool) -> int:
    """The position of its episode's next step, or with `cross` of its stream's, or -1."""
    if mark_at(index, stream, position + 1) & STEP:
        return position + 1
    goes_on = cross and position + 2 < stream.end and mark_at(index, stream, position + 2) & STEP
    return position + 2 if goes_on else -1


@kernel
def step_before(index: Index, stream: StreamRecord, position: int, cross: bool) -> int:
    """Likewise the step before, which may have been overwritten."""
    if not mark_at(index, stream, position) & FIRST:
        return position - 1
    after_gap = position > oldest(stream) and mark_at(index, stream, position - 1) & GAP
    return position - 2 if cross and position > stream.start and not after_gap else -1


@kernel
def walk_back(index: Index, stream: StreamRecord, row: int, stack: int) -> tuple[int, int]:
    """The frames of its episode up to `row`, at most `stack`, and the first one's row.

    step        0 1 2 3 . 0 1 .
    stack = 3   1 2 3 3 3 1 2 3
    """
    frames = 1
    while frames < stack and index.marks[row] & (FIRST | JOINED) != FIRST:
        row = preceding(stream, row)
        frames += 1
    return frames, row


@kernel
def first_eligible(index: Index, stream: StreamRecord, stack: int, back: int) -> int:
    """The oldest step that has lost none of its `stack`, nor of the `back` steps before it.

    Later steps have lost none either. It is `stream.end` if there is no such step. It stops at a
    dropped one, since nothing reaches back past those.
    """
    first = position = oldest(stream)
    while position < stream.end:
        mark = mark_at(index, stream, position)
        has_stack = mark & (FIRST | JOINED) == FIRST or position - first >= stack - 1
        if mark & DROPPED or (mark & STEP and has_stack):
            break
        position += 1
    whole = position
    while position < stream.end:
        mark = mark_at(index, stream, position)
        if mark & DROPPED or (mark & STEP and (mark & FIRST or position - whole >= back)):
            break
        position += 1
    return position
