"""Choosing a batch's windows: uniformly, by priority or by key.

Each kernel fills `draw.windows` and returns the number of steps in them, or a negative number
if it cannot.
"""

from .jit import inline, kernel
from .random import below, uniform
from .raw import at, prefetch
from .ring import (
    first_eligible,
    following,
    key_of,
    oldest,
    position_of,
    row_of,
    split_key,
    walk_forward,
)
from .tables import AFTER, KEY, LAST, LENGTH, OWNER, START, STEP, Draw, Ints, Random, Ring
from .tree import descend, swap_ineligible, total_mass

NOTHING_ELIGIBLE = -1

_REJECTION_ROUNDS = 3


@inline
def _place(ring: Ring, draw: Draw, i: int, owner: int, position: int, row: int) -> None:
    """Begin window `i` at `row`, and start fetching its marks."""
    draw.windows[OWNER, i] = owner
    draw.windows[KEY, i] = key_of(ring, owner, position)
    draw.windows[START, i] = row
    prefetch(at(ring.marks, row, 1), 1)


@inline
def _cut(ring: Ring, draw: Draw, n: int) -> int:
    """Cut every window after `n` steps or at its episode's end."""
    windows, total = draw.windows, 0
    for i in range(windows.shape[1]):
        stream = ring.streams[windows[OWNER, i]]
        length, last = walk_forward(ring, stream, windows[START, i], n)
        windows[LENGTH, i] = length
        windows[LAST, i] = last
        windows[AFTER, i] = following(stream, last)
        total += length
    return total


@inline
def _stream_at(totals: Ints, index: int) -> int:
    """The first stream whose running total is above `index`."""
    owner, span = 0, len(totals)
    while span > 1:
        half = span >> 1
        owner += half * (totals[owner + half - 1] <= index)
        span -= half
    return owner


@kernel
def uniformly(ring: Ring, draw: Draw, random: Random, n: int) -> int:
    """Draw among the rows that have their history, and again for those that are no step.

    At least half of those rows are steps, so a few rounds are enough.
    """
    windows, total = draw.windows, 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        low = oldest(stream) if draw.stack == 1 else first_eligible(ring, stream, draw.stack)
        draw.lows[owner] = low - total
        total += max(stream.end - 1 - low, 0)
        draw.totals[owner] = total
    if total == 0:
        return NOTHING_ELIGIBLE

    done, count = 0, windows.shape[1]
    while done < count:
        for i in range(done, count):
            index = below(random, total)
            owner = _stream_at(draw.totals, index)
            position = draw.lows[owner] + index
            _place(ring, draw, i, owner, position, row_of(ring.streams[owner], position))
        for i in range(done, count):
            row = windows[START, i]
            windows[OWNER, done], windows[KEY, done] = windows[OWNER, i], windows[KEY, i]
            windows[START, done] = row
            done += ring.marks[row] & STEP
    return _cut(ring, draw, n)


@kernel
def by_priority(ring: Ring, draw: Draw, random: Random, n: int) -> int:
    """Draw from the tree, and again for starts that lack history.

    Those may hold nearly all the mass, so the last round takes them out of the tree while it draws.
    """
    windows, streams = draw.windows, ring.streams
    for owner in range(len(streams)):
        draw.totals[owner] = streams[owner].base + streams[owner].size
    done, count = 0, windows.shape[1]
    for attempt in range(_REJECTION_ROUNDS + 1):
        if attempt == _REJECTION_ROUNDS:
            swap_ineligible(ring, draw.stack, draw.masses[count:])
        total = total_mass(ring.tree)
        if total > 0:
            for i in range(done, count):
                draw.masses[i] = uniform(random) * total
            descend(ring.tree, draw.masses[done:count], windows[START, done:])
            for i in range(done, count):
                row = windows[START, i]
                owner = _stream_at(draw.totals, row)
                stream = streams[owner]
                position = position_of(stream, row)
                _place(ring, draw, done, owner, position, row)
                near_oldest = position - oldest(stream) < draw.stack - 1
                done += not near_oldest or position >= first_eligible(ring, stream, draw.stack)
        if attempt == _REJECTION_ROUNDS:
            swap_ineligible(ring, draw.stack, draw.masses[count:])
        if done == count:
            return _cut(ring, draw, n)
    return NOTHING_ELIGIBLE


@kernel
def by_key(ring: Ring, draw: Draw, keys: Ints, n: int) -> int:
    """If `keys[i]` is not eligible, returns -1 - i."""
    for owner in range(len(ring.streams)):
        draw.lows[owner] = first_eligible(ring, ring.streams[owner], draw.stack)
    for i in range(len(keys)):
        owner, position = split_key(ring, keys[i])
        stream = ring.streams[owner]
        row = row_of(stream, position)
        if not (draw.lows[owner] <= position < stream.end and ring.marks[row] & STEP):
            return -1 - i
        _place(ring, draw, i, owner, position, row)
    return _cut(ring, draw, n)


@kernel
def list_eligible(ring: Ring, stack: int, keys: Ints) -> int:
    """Write the keys of all eligible steps, oldest first, stream after stream. Returns how many."""
    count = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        for position in range(first_eligible(ring, stream, stack), stream.end):
            if ring.marks[row_of(stream, position)] & STEP:
                keys[count] = key_of(ring, owner, position)
                count += 1
    return count
