"""A sum tree whose nodes have eight children: one cache line of float64.

A leaf holds its row's mass, (|priority| + eps) ** alpha, or 0 if the row is no step. A parent is
always recomputed from its children, never adjusted, so rounding errors cannot build up.
"""

import numpy as np

from .address import find_rows
from .native.jit import inline, kernel
from .native.raw import prefetch_line
from .ring import first_eligible, oldest, row_of
from .tables import ALPHA, EPS, LARGEST, LIMIT, STEP, Floats, Ints, Ring

WIDTH, _BITS = 8, 3

#: Priorities and masses stay below this, so that no sum of them overflows.
MOST_MASS = 1e280


@inline
def mass_of(ring: Ring, priority: float) -> float:
    size = abs(priority) + ring.settings[EPS]
    return size ** ring.settings[ALPHA] if size else 0.0  # also where 0 ** 0 would be 1


@inline
def _at(sums: Floats, i: int) -> float:
    """`sums[i]`, without the test for a negative index, which costs as much as the sum."""
    return sums[np.uint64(i)]


@inline
def _sum_of(sums: Floats, i: int) -> float:
    low = (_at(sums, i) + _at(sums, i + 1)) + (_at(sums, i + 2) + _at(sums, i + 3))
    return low + ((_at(sums, i + 4) + _at(sums, i + 5)) + (_at(sums, i + 6) + _at(sums, i + 7)))


@inline
def total_mass(ring: Ring) -> float:
    return _sum_of(ring.sums, ring.levels[-1])


@inline
def mass_between(ring: Ring, first: int, last: int) -> float:
    """That of the leaves `first` to `last`, from the highest nodes that cover them."""
    mass, end = 0.0, last + 1
    for level in range(len(ring.levels)):
        begin, is_top = ring.levels[level], level == len(ring.levels) - 1
        while first < end and (first % WIDTH or is_top):
            mass, first = mass + ring.sums[begin + first], first + 1
        while first < end and end % WIDTH:
            mass, end = mass + ring.sums[begin + end - 1], end - 1
        first, end = first // WIDTH, end // WIDTH
    return mass


@inline
def _recompute(ring: Ring, level: int, node: int) -> None:
    children = ring.levels[level - 1] + WIDTH * node
    ring.sums[ring.levels[level] + node] = _sum_of(ring.sums, children)


@inline
def refresh(ring: Ring, first: int, last: int) -> None:
    """Recompute all that lies above the leaves `first` to `last`."""
    for level in range(1, len(ring.levels)):
        first, last = first // WIDTH, last // WIDTH
        for node in range(first, last + 1):
            _recompute(ring, level, node)


@kernel
def rebuild(ring: Ring, first: int, last: int) -> None:
    refresh(ring, first, last)


@inline
def swap_ineligible(ring: Ring, history: int, parked: Floats) -> None:
    """Swap the masses of the steps that lack history with those in `parked`.

    With zeros there, one call takes those steps out of the tree, and a second puts them back.
    """
    i = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        for position in range(oldest(stream), first_eligible(ring, stream, history)):
            row = row_of(stream, position)
            if ring.marks[row] & STEP:
                ring.sums[row], parked[i] = parked[i], ring.sums[row]
                refresh(ring, row, row)
                i += 1


@inline
def _pass(child: int, target: float, mass: float, count: int) -> tuple[int, float]:
    """Move past `count` children if the target lies beyond their `mass`.

    A branch here would be a coin toss, and any choice between floats compiles to one. So it
    chooses between their bits, which for a negative difference are the larger.
    """
    kept, reduced = np.float64(target).view(np.uint64), np.float64(target - mass).view(np.uint64)
    return child + count * (mass <= target), np.uint64(min(kept, reduced)).view(np.float64)


@inline
def descend(ring: Ring, targets: Floats, rows: Ints) -> None:
    """For each target in [0, total), find the row where the running sum of masses passes it.

    All go down together, level by level, so that their cache misses overlap.
    """
    sums = ring.sums
    for i in range(len(rows)):
        rows[i] = 0
    for level in range(len(ring.levels) - 1, -1, -1):
        begin = ring.levels[level]
        below = np.int64(sums.ctypes.data) + 8 * ring.levels[max(level - 1, 0)]
        for i in range(len(rows)):
            first = child = begin + WIDTH * rows[i]
            target = targets[i]
            left = _at(sums, child) + _at(sums, child + 1)
            left += _at(sums, child + 2) + _at(sums, child + 3)
            child, target = _pass(child, target, left, 4)
            child, target = _pass(child, target, _at(sums, child) + _at(sums, child + 1), 2)
            child, target = _pass(child, target, _at(sums, child), 1)
            while _at(sums, child) == 0 and child > first:  # rounding carried it past the end
                child -= 1
            targets[i], rows[i] = target, child - begin
            if level:
                prefetch_line(below + 8 * WIDTH * rows[i])


@kernel
def update_priorities(ring: Ring, keys: Ints, priorities: Floats, rows: Ints) -> int:
    """Apply priorities to the keys that are still stored, with `rows` as scratch.

    Returns -1, or changes nothing and returns the index of a bad key or priority.
    """
    for i in range(len(keys)):
        if keys[i] != -1 and not abs(priorities[i]) < ring.settings[LIMIT]:
            return i
    bad = find_rows(ring, keys, rows)
    if bad >= 0:
        return bad

    # Going backwards, the last of duplicates claims its leaf first.
    for i in range(len(keys) - 1, -1, -1):
        if rows[i] >= 0 and ring.sums[rows[i]] < 0:
            rows[i] = -1
        elif rows[i] >= 0:
            ring.sums[rows[i]] = -1.0
    for i in range(len(keys)):
        if rows[i] >= 0:
            ring.sums[rows[i]] = mass_of(ring, priorities[i])
            ring.settings[LARGEST] = max(ring.settings[LARGEST], abs(priorities[i]))
    for level in range(1, len(ring.levels)):
        sums, below, here = ring.sums, ring.levels[level - 1], ring.levels[level]
        nodes = (here - below) // WIDTH
        for i in range(min(nodes, len(keys))):  # near the top, all nodes are fewer than the keys
            node = i if nodes <= len(keys) else max(rows[i], 0) >> _BITS * level
            sums[np.uint64(here + node)] = _sum_of(sums, below + WIDTH * node)
    return -1


@kernel
def eligible_mass(ring: Ring, history: int, parked: Floats) -> float:
    """The mass of the steps that have their history. `parked` holds a zero for each other step.

    Those may hold nearly all the mass, so they leave the tree for a moment: subtracting them
    would round the rest away.
    """
    swap_ineligible(ring, history, parked)
    mass = total_mass(ring)
    swap_ineligible(ring, history, parked)
    return mass
