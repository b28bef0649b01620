"""Sequences of one length: which starts are eligible, and the row of each place."""

from .native.jit import inline, kernel
from .native.structs import Struct
from .ring import (
    Stream,
    episode_span,
    first_eligible,
    following,
    key_of,
    oldest,
    row_of,
    split_key,
    walk_forward,
)
from .tables import FIRST, STEP, Ints, Ring, Windows
from .tree import mass_between

ENDS = ("inside", "pad", "cross")
INSIDE, PAD, CROSS = range(3)


class Shape(Struct):
    n: int
    burn_in: int
    ends: int
    stack: int


@inline
def _can_cross(ring: Ring, shape: Shape, stream: Stream, position: int) -> bool:
    """Whether a stream has `n` steps from `position` on, and has lost none of its burn-in.

    At least every other row is a step, so only near either end is there anything to count.
    """
    if stream.end - position < 2 * shape.n:
        ahead = 0
        for later in range(position, stream.end):
            ahead += ring.marks[row_of(stream, later)] & STEP
        if ahead < shape.n:
            return False
    low, missing = oldest(stream), shape.burn_in
    if low == stream.start or position - low >= 2 * missing + shape.stack:
        return True
    while missing and position > low:
        position -= 1
        missing -= ring.marks[row_of(stream, position)] & STEP
    return missing == 0 and position >= first_eligible(ring, stream, shape.stack)


@inline
def _fits(ring: Ring, shape: Shape, key: int) -> bool:
    """Whether a step that has its history in its own episode can start a sequence."""
    owner, position = split_key(ring, key)
    stream = ring.streams[owner]
    if shape.ends == CROSS:
        return _can_cross(ring, shape, stream, position)
    if shape.ends == PAD:
        return True
    return walk_forward(ring, stream, row_of(stream, position), shape.n)[0] == shape.n


@inline
def _starts(ring: Ring, shape: Shape, owner: int, position: int) -> bool:
    is_step = ring.marks[row_of(ring.streams[owner], position)] & STEP != 0
    return is_step and _fits(ring, shape, key_of(ring, owner, position))


@kernel
def keep_fitting(ring: Ring, shape: Shape, keys: Ints, count: int, kept: Ints, done: int) -> int:
    """Add those of the first `count` keys that fit to the `done` that are kept, up to all.

    Returns how many are kept now. The two arrays may be one.
    """
    for i in range(count):
        if done < len(kept):
            kept[done] = key = keys[i]
            done += _fits(ring, shape, key)
    return done


@inline
def _mass_of_run(ring: Ring, stream: Stream, low: int, high: int) -> float:
    """That of the steps from position `low` to `high`, which are both steps."""
    if high < low:
        return 0.0
    first, last = row_of(stream, low), row_of(stream, high)
    if len(ring.levels) == 0:
        return float(high + 1 - low - (ring.episodes[last] - ring.episodes[first]))
    if first <= last:
        return mass_between(ring, first, last)
    end = stream.base + stream.size - 1
    return mass_between(ring, first, end) + mass_between(ring, stream.base, last)


@kernel
def fitting_mass(ring: Ring, shape: Shape) -> float:
    """The mass of all starts: one run of each episode with "inside", or else of each stream."""
    mass = 0.0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        low, high = first_eligible(ring, stream, shape.stack + shape.burn_in), stream.end - 2
        if shape.ends == INSIDE and low <= high:
            for episode in range(ring.episodes[row_of(stream, low)], stream.episodes + 1):
                first, last = episode_span(ring, owner, episode)
                mass += _mass_of_run(ring, stream, max(first, low), last + 1 - shape.n)
            continue
        while low <= high and not _starts(ring, shape, owner, low):
            low += 1
        while low <= high and not _starts(ring, shape, owner, high):
            high -= 1
        mass += _mass_of_run(ring, stream, low, high)
    return mass


@kernel
def lay_out(ring: Ring, shape: Shape, windows: Windows, count: int, places: Windows) -> None:
    """Make each place of each sequence a window of its own, with key -1 if it holds no step.

    A sequence's `last` and `after` become the rows of its first valid place.
    """
    length, streams = shape.burn_in + shape.n, len(ring.streams)
    for i in range(count):
        owner, start = windows.owner[i], i * length + shape.burn_in
        stream, begin = ring.streams[owner], split_key(ring, windows.key[i])[1]
        position, row, first = begin, windows.start[i], start
        while first > start - shape.burn_in:
            begins = ring.marks[row] & FIRST
            if begins and (shape.ends != CROSS or position == stream.start):
                break
            position -= 2 if begins else 1
            row, first = row_of(stream, position), first - 1
        windows.last[i], windows.after[i], windows.length[i] = row, following(stream, row), 0
        holds = True
        for place in range(i * length, (i + 1) * length):
            after = following(stream, row)
            places.owner[place], places.start[place], places.after[place] = owner, row, after
            places.key[place] = position * streams + owner if holds and place >= first else -1
            if holds and place >= first:
                windows.length[i] += place >= start
                if ring.marks[after] & STEP:
                    position, row = position + 1, after
                elif shape.ends == CROSS and position + 2 < stream.end:
                    position, row = position + 2, following(stream, after)
                else:
                    holds = False
