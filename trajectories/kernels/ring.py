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
"""

from typing import Any

from .native.jit import inline
from .native.raw import at
from .tables import FIRST, JOINED, STEP, Ints, Ring

Stream = Any  # one record of `Ring.streams`


@inline
def oldest(stream: Stream) -> int:
    """The oldest position that is still stored."""
    return max(stream.start, stream.end - stream.size)


@inline
def row_of(stream: Stream, position: int) -> int:
    """The row of a position that is still stored."""
    slot = position - stream.lap
    return stream.base + slot + (stream.size if slot < 0 else 0)


@inline
def position_of(stream: Stream, row: int) -> int:
    position = stream.lap + row - stream.base
    return position if position < stream.end else position - stream.size


@inline
def following(stream: Stream, row: int) -> int:
    return row + 1 if row + 1 < stream.base + stream.size else stream.base


@inline
def preceding(stream: Stream, row: int) -> int:
    return row - 1 if row > stream.base else stream.base + stream.size - 1


@inline
def key_of(ring: Ring, owner: int, position: int) -> int:
    return position * len(ring.streams) + owner


@inline
def split_key(ring: Ring, key: int) -> tuple[int, int]:
    """The stream and the position that a key names."""
    count = len(ring.streams)
    return (0, key) if count == 1 else (key % count, key // count)


@inline
def log_of(ring: Ring, column: Any, owner: int) -> Any:
    return ring.logs.table[column.log + owner]


@inline
def latest_frame(ring: Ring, column: Any, owner: int) -> int:
    """The address of a whole copy of the last frame that a stream put into a compressed column."""
    return at(ring.logs.latest, log_of(ring, column, owner).latest, column.width)


@inline
def stream_at(totals: Ints, index: int) -> int:
    """The first stream whose running total is above `index`. Often all have equal shares."""
    if len(totals) == 1:
        return 0
    guess = min(int(index * (len(totals) / totals[-1])), len(totals) - 1)
    if totals[guess] > index and (guess == 0 or totals[guess - 1] <= index):
        return guess
    owner, span = 0, len(totals)
    while span > 1:
        half = span >> 1
        owner += half * (totals[owner + half - 1] <= index)
        span -= half
    return owner


@inline
def first_slot(stream: Stream, owner: int, episode: int) -> int:
    """Where `Ring.firsts` has an episode. All but the oldest take two rows or more."""
    return (stream.base >> 1) + owner + episode % ((stream.size >> 1) + 1)


@inline
def episode_span(ring: Ring, owner: int, episode: int) -> tuple[int, int]:
    """The positions of an episode's oldest stored step and of its newest."""
    stream = ring.streams[owner]
    first, end = ring.firsts[first_slot(stream, owner, episode)], stream.end
    if episode < stream.episodes:
        end = ring.firsts[first_slot(stream, owner, episode + 1)]
    return max(first, oldest(stream)), end - 2


@inline
def walk_forward(ring: Ring, stream: Stream, row: int, n: int) -> tuple[int, int]:
    """The steps from `row` to its episode's end, at most `n`, and the last one's row.

    step    0 1 2 3 . 0 1 .
    n = 3   3 3 2 1   2 1
    """
    length = 1
    while length < n and ring.marks[following(stream, row)] & STEP:
        row = following(stream, row)
        length += 1
    return length, row


@inline
def walk_back(ring: Ring, stream: Stream, row: int, stack: int) -> tuple[int, int]:
    """The frames of its episode up to `row`, at most `stack`, and the first one's row.

    step        0 1 2 3 . 0 1 .
    stack = 3   1 2 3 3 3 1 2 3
    """
    frames = 1
    while frames < stack and ring.marks[row] & (FIRST | JOINED) != FIRST:
        row = preceding(stream, row)
        frames += 1
    return frames, row


@inline
def first_eligible(ring: Ring, stream: Stream, history: int) -> int:
    """The oldest step that has its history, or `stream.end`. Later steps all have theirs."""
    first = position = oldest(stream)
    while position < stream.end:
        mark = ring.marks[row_of(stream, position)]
        if mark & STEP and (mark & (FIRST | JOINED) == FIRST or position - first >= history - 1):
            break
        position += 1
    return position
