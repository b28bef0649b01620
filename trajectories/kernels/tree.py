"""A sum tree whose nodes have eight children: one cache line of float64.

A leaf holds its row's mass, (|priority| + eps) ** alpha, or 0 if the row is no step. A parent is
always recomputed from its children, never adjusted, so rounding errors cannot build up.
"""

import numpy as np

from .address import find_rows
from .extending import prefetch
from .jit import entry, kernel
from .tables import ALPHA, EPS, LARGEST, LIMIT, UPDATES, Floats, Index, Ints

WIDTH, _BITS = 8, 3

#: Priorities and masses stay below this, so that no sum of them overflows.
MOST_MASS = 1e280


@kernel
def mass_of(index: Index, priority: float) -> float:
    size = abs(priority) + index.settings[EPS]
    return size ** index.settings[ALPHA] if size else 0.0  # also where 0 ** 0 would be 1


@kernel
def _at(sums: Floats, i: int) -> float:
    """`sums[i]`, without the test for a negative index, which costs as much as the sum."""
    return sums[np.uint64(i)]


@kernel
def _sum_of(sums: Floats, i: int) -> float:
    low = (_at(sums, i) + _at(sums, i + 1)) + (_at(sums, i + 2) + _at(sums, i + 3))
    return low + ((_at(sums, i + 4) + _at(sums, i + 5)) + (_at(sums, i + 6) + _at(sums, i + 7)))


@kernel
def total_mass(index: Index) -> float:
    return _sum_of(index.sums, index.levels[-1])


@kernel
def refresh(index: Index, one: int, other: int) -> None:
    """Recompute all that lies above two leaves."""
    for level in range(1, len(index.levels)):
        one, other = one >> _BITS, other >> _BITS
        below, here = index.levels[level - 1], index.levels[level]
        index.sums[here + one] = _sum_of(index.sums, below + WIDTH * one)
        if other != one:
            index.sums[here + other] = _sum_of(index.sums, below + WIDTH * other)


@entry
def rebuild(index: Index, first: int, last: int) -> None:
    """Likewise above all leaves from `first` to `last`."""
    for level in range(1, len(index.levels)):
        first, last = first >> _BITS, last >> _BITS
        below, here = index.levels[level - 1], index.levels[level]
        for node in range(first, last + 1):
            index.sums[here + node] = _sum_of(index.sums, below + WIDTH * node)


@kernel
def _pass(child: int, target: float, mass: float, count: int) -> tuple[int, float]:
    """Move past `count` children if the target lies beyond their `mass`.

    A branch here would be a coin toss, and any choice between floats compiles to one. So it
    chooses between their bits, which for a negative difference are the larger.
    """
    kept, reduced = np.float64(target).view(np.uint64), np.float64(target - mass).view(np.uint64)
    return child + count * (mass <= target), np.uint64(min(kept, reduced)).view(np.float64)


@kernel
def descend(index: Index, targets: Floats, rows: Ints, low: int, high: int) -> None:
    """For each of these targets in [0, total), the row where the running sum of masses passes it.

    All go down together, level by level, so that their cache misses overlap.
    """
    sums = index.sums
    for i in range(low, high):
        rows[i] = 0
    for level in range(len(index.levels) - 1, -1, -1):
        begin = index.levels[level]
        below = index.levels[max(level - 1, 0)]
        for i in range(np.uint64(low), np.uint64(high)):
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
                prefetch(sums, below + WIDTH * rows[i])


@entry
def update_priorities(index: Index, keys: Ints, priorities: Floats, rows: Ints) -> int:
    """Apply priorities to the keys that are still stored, with `rows` as scratch.

    Returns -1, or changes nothing and returns the index of a bad key or priority.
    """
    for i in range(len(keys)):
        if keys[i] != -1 and not abs(priorities[i]) < index.settings[LIMIT]:
            return i
    bad = find_rows(index, keys, rows)
    if bad >= 0:
        return bad

    # Going backwards, the last of duplicates claims its leaf first.
    for i in range(len(keys) - 1, -1, -1):
        if rows[i] >= 0 and index.sums[rows[i]] < 0:
            rows[i] = -1
        elif rows[i] >= 0:
            index.sums[rows[i]] = -1.0
    for i in range(len(keys)):
        if rows[i] >= 0:
            index.sums[rows[i]] = mass_of(index, priorities[i])
            index.settings[LARGEST] = max(index.settings[LARGEST], abs(priorities[i]))
            index.updated[index.changes[UPDATES] & (len(index.updated) - 1)] = rows[i]
            index.changes[UPDATES] += 1
    for level in range(1, len(index.levels)):
        sums, below, here = index.sums, index.levels[level - 1], index.levels[level]
        nodes = (here - below) // WIDTH
        for i in range(min(nodes, len(keys))):  # near the top, all nodes are fewer than the keys
            node = i if nodes <= len(keys) else max(rows[i], 0) >> _BITS * level
            sums[np.uint64(here + node)] = _sum_of(sums, below + WIDTH * node)
    return -1
