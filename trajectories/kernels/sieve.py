"""A second sum tree, in which only the starts of one rule have mass: theirs, or else 1.

Drawing any step and trying again is quicker, until starts are rare. This tree is brought up to date
from what has changed, and is then the same as a new one would be, so a resume draws the same.
"""

from .eligible import Candidates, count_candidates, first_candidate, fits
from .extending import Bundle
from .jit import entry, kernel
from .ring import oldest, position_of, row_of, stream_at
from .tables import RESETS, UPDATES, Index, Ints
from .tree import refresh


class Sieve(Bundle):
    tree: Index  # the index, with other sums
    seen: Ints  # its `changes` at the last look
    lows: Ints  # where each stream's run of candidates began then
    ends: Ints  # and where the stream ended


@kernel
def _sift(index: Index, rule: Candidates, sieve: Sieve, owner: int, low: int, high: int) -> None:
    """Set the leaves of the stored positions from `low` to just before `high`."""
    stream, first = index.streams[owner], first_candidate(index, rule, owner)
    for position in range(max(low, oldest(stream)), min(high, stream.end)):
        row, mass = row_of(stream, position), 0.0
        if position >= first and fits(index, rule, owner, position):
            mass = index.sums[row] if len(index.levels) else 1.0
        if sieve.tree.sums[row] != mass:
            sieve.tree.sums[row] = mass
            refresh(sieve.tree, row, row)


@entry
def catch_up(index: Index, rule: Candidates, sieve: Sieve) -> None:
    count_candidates(index, rule)
    changes, seen = index.changes, sieve.seen
    missed = changes[UPDATES] - seen[UPDATES] > len(index.updated)
    missed |= changes[RESETS] != seen[RESETS]
    for owner in range(len(index.streams)):
        low, end = first_candidate(index, rule, owner), index.streams[owner].end
        if missed:
            sieve.ends[owner] = min(low, sieve.lows[owner])
        if low != sieve.lows[owner] or end != sieve.ends[owner]:
            # What is overwritten changes the starts near the oldest, and a push those near the end.
            reach = max(low, sieve.lows[owner]) + 2 * rule.back + rule.stack + rule.before
            _sift(index, rule, sieve, owner, min(low, sieve.lows[owner]), reach)
            _sift(index, rule, sieve, owner, sieve.ends[owner] - 2 * rule.ahead - 1, end)
            sieve.lows[owner], sieve.ends[owner] = low, end
    if not missed:
        for update in range(seen[UPDATES], changes[UPDATES]):
            row = index.updated[update & (len(index.updated) - 1)]
            owner = stream_at(index.limits, row)
            position = position_of(index.streams[owner], row)
            _sift(index, rule, sieve, owner, position, position + 1)
    seen[UPDATES], seen[RESETS] = changes[UPDATES], changes[RESETS]
