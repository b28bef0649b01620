"""Which steps can be starts."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .extending import Bundle
from .jit import entry, kernel
from .ring import (
    StreamRecord,
    episode_span,
    first_eligible,
    mark_at,
    oldest,
    row_of,
    step_after,
    step_before,
    steps_ahead,
)
from .tables import RESETS, RESIZES, STEP, WRITES, Index, Ints, rows_of, table

_RARE = 32  # if fewer than one draw in so many finds a start, it is quicker to find them all
_EVIDENCE = 256  # draws that it takes to tell

#: The positions from `low` to just before `high` hold so many `steps`.
RECENT = table("low", "high", "steps")


class Rule(NamedTuple):
    """What a start needs."""

    stack: int = 1  # the frames of each step, none of which may have been overwritten
    back: int = 0  # the steps before it that are read if they exist, and so must not be lost either
    ahead: int = 0  # the steps that must exist from it on, or 0 if that is not asked
    cross: bool = False  # whether those two count the steps of its stream, or of its episode
    before: int = 0  # the stored steps of its episode that must come before it, if `ahead` is asked
    newest: int = 0  # it must be among so many of the newest steps, shared among the streams, or 0


class Candidates(Bundle):
    """A `Rule`, and the run of each stream's rows that may meet it."""

    stack: int
    back: int
    ahead: int
    cross: bool
    before: int
    newest: int  # whoever changes it must also reset `counted`
    recent: Annotated[NDArray[Any], rows_of(RECENT)]  # for each stream, if that is not 0
    lows: Ints  # where each stream's run begins. If it is empty, that is at the oldest row
    totals: Ints  # the running total of the runs' lengths. Each ends with its stream's newest step
    counted: Ints  # the index's count of changes when those were made, and of RESETS


def candidates_for(rule: Rule, streams: int) -> Candidates:
    return Candidates(
        **rule._asdict(),
        recent=np.zeros(streams if rule.newest else 0, RECENT),
        lows=np.zeros(streams if rule.stack > 1 or rule.back or rule.newest else 0, np.int64),
        totals=np.zeros(streams, np.int64),
        counted=np.full(2, -1, np.int64),
    )


def up_to_date(candidates: Candidates, index: Index) -> int:
    """Their handle, for a kernel that selects."""
    if len(candidates.lows):
        find_lows(index.handle, candidates.handle)
    return candidates.handle


def too_rare(done: int, spent: int) -> bool:
    """Whether to give up drawing, having found `done` starts in `spent` draws."""
    return spent >= _EVIDENCE and spent >= _RARE * done


too_rare_kernel = kernel(too_rare)  # the same, for kernels


@kernel
def steps_of(index: Index, stream: StreamRecord, stack: int) -> int:
    """How many have their stack: the rows from the first of them on, less one for each episode."""
    low = first_eligible(index, stream, stack, 0)
    if low == stream.end:
        return 0
    episodes = stream.episodes - index.episodes[row_of(stream, low)] + 1
    return stream.end - low - episodes - stream.dropped


@kernel
def _move_recent(index: Index, stream: StreamRecord, wanted: int, recent: Any, fresh: bool) -> None:
    """To a stream's newest steps, from where they were last. `low` is -1 if those are all."""
    low, high, steps = recent.low, recent.high, recent.steps
    if fresh or low < oldest(stream) or steps < wanted:
        stored = steps_of(index, stream, 1)
        if stored <= wanted:
            recent.low = -1
            return
        if fresh or low < oldest(stream):  # begin at the nearer end
            high = stream.end - 1
            low, steps = (oldest(stream), stored) if 2 * wanted > stored else (high, 0)
    for position in range(high, stream.end - 1):
        steps += mark_at(index, stream, position) & STEP
    while steps < wanted:
        low -= 1
        steps += mark_at(index, stream, low) & STEP
    while steps > wanted or not mark_at(index, stream, low) & STEP:
        steps -= mark_at(index, stream, low) & STEP
        low += 1
    recent.low, recent.high, recent.steps = low, stream.end - 1, steps


@entry
def find_lows(index: Index, rule: Candidates) -> None:
    """Where each stream's run begins, for a rule that looks back or has a `newest`."""
    if rule.counted[0] == index.changes[WRITES]:
        return
    wanted = -(-rule.newest // len(index.streams))
    fresh, rule.counted[1] = rule.counted[1] != index.changes[RESETS], index.changes[RESETS]
    for owner in range(len(index.streams)):
        stream = index.streams[owner]
        rule.lows[owner] = first_eligible(index, stream, rule.stack, rule.back)
        if wanted:
            _move_recent(index, stream, wanted, rule.recent[owner], fresh)
            rule.lows[owner] = max(rule.lows[owner], rule.recent[owner].low)


@kernel
def count_candidates(index: Index, rule: Candidates) -> int:
    """Bring the runs up to date, and return their rows in all."""
    changes = index.changes[WRITES if len(rule.lows) else RESIZES]
    if rule.counted[0] != changes:
        total = 0
        for owner in range(len(index.streams)):
            stream = index.streams[owner]
            low = rule.lows[owner] if len(rule.lows) else oldest(stream)
            if low < stream.end:
                total += stream.end - 1 - low
            rule.totals[owner] = total
        rule.counted[0] = changes
    return rule.totals[-1]


@kernel
def first_candidate(index: Index, rule: Candidates, owner: int) -> int:
    """The position where a stream's run begins, by the last count."""
    before = rule.totals[owner - 1] if owner else 0
    return index.streams[owner].end - 1 - (rule.totals[owner] - before)


@kernel
def has_history(index: Index, rule: Candidates, stream: StreamRecord, position: int) -> bool:
    """Whether a step has lost nothing that is read with it. It needs no count."""
    if position - oldest(stream) >= rule.stack - 1 + rule.back:
        return True
    return position >= first_eligible(index, stream, rule.stack, rule.back)


@kernel
def _can_cross(index: Index, rule: Candidates, stream: StreamRecord, position: int) -> bool:
    """Every other row or more is a step, so there is nothing to count but near an end or a gap."""
    later, earlier = position, position
    if stream.dropped or stream.end - position < 2 * rule.ahead:
        for _ in range(rule.ahead - 1):
            later = step_after(index, stream, later, rule.cross)
            if later < 0:
                return False
    if position - oldest(stream) >= 2 * rule.back + rule.stack:
        return True
    whole = first_eligible(index, stream, rule.stack, 0)
    for _ in range(rule.back):
        earlier = step_before(index, stream, earlier, rule.cross)
        if earlier < whole:
            return earlier < 0
    return True


@kernel
def fits(index: Index, rule: Candidates, owner: int, position: int) -> bool:
    """Whether a row of a stream's run is a start."""
    stream = index.streams[owner]
    if not mark_at(index, stream, position) & STEP:
        return False
    if not rule.ahead:
        return True
    if rule.cross:
        return _can_cross(index, rule, stream, position)
    row = row_of(stream, position)
    if rule.before and position - episode_span(index, owner, index.episodes[row])[0] < rule.before:
        return False
    return steps_ahead(index, owner, row, rule.ahead) >= rule.ahead
