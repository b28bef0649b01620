"""Which steps can be starts."""

from typing import NamedTuple

import numpy as np

from .native.jit import inline
from .native.structs import Struct
from .ring import (
    Stream,
    first_eligible,
    mark_at,
    oldest,
    row_of,
    step_after,
    step_before,
    steps_ahead,
)
from .tables import RESIZES, STEP, WRITES, Index, Ints


class Rule(NamedTuple):
    """What a start needs."""

    stack: int = 1  # the frames of each step, none of which may have been overwritten
    back: int = 0  # the steps before it that are read if they exist, and so must not be lost either
    ahead: int = 0  # the steps that must exist from it on, or 0 if that is not asked
    cross: bool = False  # whether those two count the steps of its stream, or of its episode


class Candidates(Struct):
    """A `Rule`, and the run of each stream's rows that may meet it."""

    stack: int
    back: int
    ahead: int
    cross: bool
    totals: Ints  # the running total of the runs' lengths. Each ends with its stream's newest step
    counted: Ints  # the index's count of changes when those were made


def candidates_for(rule: Rule, streams: int) -> Candidates:
    totals, counted = np.zeros(streams, np.int64), np.full(1, -1, np.int64)
    return Candidates(**rule._asdict(), totals=totals, counted=counted)


@inline
def count_candidates(index: Index, rule: Candidates) -> int:
    """Bring the runs up to date, and return their rows in all."""
    looks_back = rule.stack + rule.back > 1
    changes = index.changes[WRITES if looks_back else RESIZES]
    if rule.counted[0] != changes:
        total = 0
        for owner in range(len(index.streams)):
            stream = index.streams[owner]
            low = oldest(stream)
            if looks_back:
                low = first_eligible(index, stream, rule.stack, rule.back)
            total += max(stream.end - 1 - low, 0)
            rule.totals[owner] = total
        rule.counted[0] = changes
    return rule.totals[-1]


@inline
def first_candidate(index: Index, rule: Candidates, owner: int) -> int:
    """The position where a stream's run begins, by the last count."""
    return index.streams[owner].end - 1 - rule.totals[owner] + (owner and rule.totals[owner - 1])


@inline
def has_history(index: Index, rule: Candidates, stream: Stream, position: int) -> bool:
    """Whether a step is in its stream's run. It needs no count."""
    if position - oldest(stream) >= rule.stack - 1 + rule.back:
        return True
    return position >= first_eligible(index, stream, rule.stack, rule.back)


@inline
def _can_cross(index: Index, rule: Candidates, stream: Stream, position: int) -> bool:
    """At least every other row is a step, so only near either end is there anything to count."""
    later, earlier = position, position
    for _ in range(rule.ahead - 1 if stream.end - position < 2 * rule.ahead else 0):
        later = step_after(index, stream, later, True)
        if later < 0:
            return False
    if position - oldest(stream) >= 2 * rule.back + rule.stack:
        return True
    whole = first_eligible(index, stream, rule.stack, 0)
    for _ in range(rule.back):
        earlier = step_before(index, stream, earlier, True)
        if earlier < whole:
            return earlier < 0
    return True


@inline
def fits(index: Index, rule: Candidates, owner: int, position: int) -> bool:
    """Whether a row of a stream's run is a start."""
    stream = index.streams[owner]
    if not mark_at(index, stream, position) & STEP:
        return False
    if rule.cross:
        return _can_cross(index, rule, stream, position)
    return steps_ahead(index, owner, row_of(stream, position), rule.ahead) >= rule.ahead
