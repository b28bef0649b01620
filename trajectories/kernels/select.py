"""Selecting the starts of a batch: uniformly, by priority or by key.

Each kernel fills `owner`, `key` and `start` of the windows, and returns how many it has filled.
"""

from typing import Any

import numpy as np

from .eligible import (
    Candidates,
    count_candidates,
    first_candidate,
    fits,
    has_history,
    steps_of,
    too_rare_kernel,
)
from .extending import prefetch
from .jit import entry, kernel
from .random import below, uniform
from .ring import key_of, oldest, position_of, row_of, split_key, stream_at
from .tables import STEP, Index, Ints, Random, Windows
from .tree import descend, total_mass

_REJECTION_ROUNDS = 3
_AHEAD = 32  # keys whose marks are being fetched


@kernel
def _place(index: Index, windows: Windows, i: Any, owner: int, position: int, row: int) -> None:
    """Begin window `i` at `row`, and start fetching its marks."""
    windows.owner[i], windows.key[i], windows.start[i] = owner, key_of(index, owner, position), row
    prefetch(index.marks, row)


@entry
def uniformly(
    index: Index, rule: Candidates, windows: Windows, random: Random, done: int, count: int
) -> int:
    """Draw among the candidates, and again for those that are no step, unless nearly all are."""
    total, spent = count_candidates(index, rule), 0
    while total and done < count and not too_rare_kernel(done, spent):
        spent += count - done
        for i in range(np.uint64(done), np.uint64(count)):  # unsigned: no test for a sign
            number = below(random, total)
            owner = stream_at(rule.totals, number)
            stream = index.streams[np.uint64(owner)]
            position = stream.end - 1 - rule.totals[np.uint64(owner)] + number
            _place(index, windows, i, owner, position, row_of(stream, position))
        for i in range(np.uint64(done), np.uint64(count)):
            row, to = windows.start[i], np.uint64(done)
            windows.owner[to], windows.key[to] = windows.owner[i], windows.key[i]
            windows.start[to] = row
            done += index.marks[np.uint64(row)] & STEP
    return done


@entry
def by_priority(
    index: Index, rule: Candidates, windows: Windows, random: Random, done: int, count: int
) -> int:
    """Draw from the tree, and a few times again for the steps that lack their history."""
    total = total_mass(index)
    if total == 0:
        return done
    for _ in range(_REJECTION_ROUNDS):
        for i in range(done, count):
            windows.masses[i] = uniform(random) * total
        descend(index, windows.masses, windows.start, done, count)
        for i in range(done, count):
            row = windows.start[i]
            owner = stream_at(index.limits, row)
            position = position_of(index.streams[owner], row)
            _place(index, windows, done, owner, position, row)
            done += has_history(index, rule, index.streams[owner], position)
    return done


@kernel
def _fetch_mark(index: Index, key: int) -> None:
    """The key is not checked yet, but a prefetch takes any index."""
    owner, position = split_key(index, key)
    prefetch(index.marks, row_of(index.streams[np.uint64(owner)], position))


@entry
def by_key(
    index: Index, rule: Candidates, windows: Windows, keys: Ints, done: int, count: int
) -> int:
    """Add those of `keys` that are eligible to the `done` windows, up to `count`."""
    if rule.newest:
        count_candidates(index, rule)
    for i in range(min(len(keys), _AHEAD)):
        _fetch_mark(index, keys[i])
    for i in range(np.uint64(len(keys))):
        if i + np.uint64(_AHEAD) < len(keys):
            _fetch_mark(index, keys[i + np.uint64(_AHEAD)])
        owner, position = split_key(index, keys[i])
        stream = index.streams[np.uint64(owner)]
        low = first_candidate(index, rule, owner) if rule.newest else oldest(stream)
        stored = done < count and max(low, oldest(stream)) <= position < stream.end
        is_candidate = stored and has_history(index, rule, stream, position)
        if is_candidate and fits(index, rule, owner, position):
            _place(index, windows, np.uint64(done), owner, position, row_of(stream, position))
            done += 1
    return done


@entry
def list_eligible(index: Index, rule: Candidates, keys: Ints) -> int:
    """Write the keys of all starts, oldest first, stream after stream. Returns how many."""
    if count_candidates(index, rule) == 0:
        return 0
    count = 0
    for owner in range(len(index.streams)):
        for position in range(first_candidate(index, rule, owner), index.streams[owner].end - 1):
            if fits(index, rule, owner, position):
                keys[count] = key_of(index, owner, position)
                count += 1
    return count


@entry
def count_steps(index: Index, stack: int, steps: Ints) -> int:
    """Those that have their stack: each stream's into `steps`, and all of them as the result."""
    count = 0
    for owner in range(len(index.streams)):
        steps[owner] = steps_of(index, index.streams[owner], stack)
        count += steps[owner]
    return count
