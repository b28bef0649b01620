"""Selecting the starts of a batch's windows: uniformly, by priority or by key.

Each kernel fills `owner`, `key` and `start` of the first `count` windows.
"""

import numpy as np

from .native.jit import inline, kernel
from .native.raw import at, prefetch_line
from .random import below, uniform
from .ring import first_eligible, key_of, oldest, position_of, row_of, split_key, stream_at
from .tables import RESIZES, STEP, WRITES, Draw, Ints, Random, Ring, Windows
from .tree import descend, swap_ineligible, total_mass

_REJECTION_ROUNDS = 3


@inline
def _place(ring: Ring, windows: Windows, i: int, owner: int, position: int, row: int) -> None:
    """Begin window `i` at `row`, and start fetching its marks."""
    windows.owner[i], windows.key[i], windows.start[i] = owner, key_of(ring, owner, position), row
    prefetch_line(at(ring.marks, row, 1))


@inline
def _count_candidates(ring: Ring, draw: Draw) -> int:
    """The rows that have their history, but for each stream's newest. At least half are steps."""
    changes = ring.changes[RESIZES if draw.history == 1 else WRITES]
    if draw.counted[0] != changes:
        total = 0
        for owner in range(len(ring.streams)):
            stream = ring.streams[owner]
            low = oldest(stream)
            if draw.history > 1:
                low = first_eligible(ring, stream, draw.history)
            total += max(stream.end - 1 - low, 0)
            draw.totals[owner] = total
        draw.counted[0] = changes
    return draw.totals[-1]


@kernel
def uniformly(ring: Ring, draw: Draw, random: Random, count: int) -> bool:
    """Draw among the candidate rows, and again for those that are no step. False: there is none."""
    windows, total, done = draw.windows, _count_candidates(ring, draw), 0
    while total and done < count:
        for i in range(np.uint64(done), np.uint64(count)):  # unsigned: no test for a sign
            index = below(random, total)
            owner = stream_at(draw.totals, index)
            stream = ring.streams[np.uint64(owner)]
            position = stream.end - 1 - draw.totals[np.uint64(owner)] + index
            _place(ring, windows, i, owner, position, row_of(stream, position))
        for i in range(np.uint64(done), np.uint64(count)):
            row, to = windows.start[i], np.uint64(done)
            windows.owner[to], windows.key[to] = windows.owner[i], windows.key[i]
            windows.start[to] = row
            done += ring.marks[np.uint64(row)] & STEP
    return total > 0


@inline
def _has_history(ring: Ring, owner: int, position: int, history: int) -> bool:
    stream = ring.streams[owner]
    if position - oldest(stream) >= history - 1:
        return True
    return position >= first_eligible(ring, stream, history)


@kernel
def by_priority(ring: Ring, draw: Draw, random: Random, count: int) -> bool:
    """Draw from the tree, and again for starts that lack history. False: nothing has any mass.

    Those may hold nearly all the mass, so the last round takes them out of the tree while it draws.
    """
    windows, done = draw.windows, 0
    for attempt in range(_REJECTION_ROUNDS + 1):
        if attempt == _REJECTION_ROUNDS:
            swap_ineligible(ring, draw.history, draw.parked)
        total = total_mass(ring)
        if total > 0:
            for i in range(done, count):
                draw.masses[i] = uniform(random) * total
            descend(ring, draw.masses[done:count], windows.start[done:count])
            for i in range(done, count):
                row = windows.start[i]
                owner = stream_at(ring.limits, row)
                position = position_of(ring.streams[owner], row)
                _place(ring, windows, done, owner, position, row)
                done += _has_history(ring, owner, position, draw.history)
        if attempt == _REJECTION_ROUNDS:
            swap_ineligible(ring, draw.history, draw.parked)
        if done == count:
            return True
    return False


@kernel
def by_key(ring: Ring, draw: Draw, keys: Ints) -> int:
    """Returns the index of the first key that is not eligible, or -1."""
    for i in range(len(keys)):
        owner, position = split_key(ring, keys[i])
        stream = ring.streams[owner]
        row = row_of(stream, position)
        stored = oldest(stream) <= position < stream.end and ring.marks[row] & STEP
        if not (stored and _has_history(ring, owner, position, draw.history)):
            return i
        _place(ring, draw.windows, i, owner, position, row)
    return -1


@kernel
def list_eligible(ring: Ring, history: int, keys: Ints) -> int:
    """Write the keys of all eligible steps, oldest first, stream after stream. Returns how many."""
    count = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        for position in range(first_eligible(ring, stream, history), stream.end):
            if ring.marks[row_of(stream, position)] & STEP:
                keys[count] = key_of(ring, owner, position)
                count += 1
    return count


@kernel
def count_steps(ring: Ring, history: int) -> int:
    """How many are eligible: the rows from the first of them on, less one for each episode."""
    count = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        low = first_eligible(ring, stream, history)
        if low < stream.end:
            count += stream.end - low - (stream.episodes - ring.episodes[row_of(stream, low)] + 1)
    return count
