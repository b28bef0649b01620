"""Writing steps into the ring, and counting them. It is one call, so nothing can interrupt it."""

from typing import Any

import numpy as np

from .moments import Lessons
from .native.jit import inline, kernel_with_gil
from .native.objects import PRIORITY, WHERE, Intake, find, given, release, release_gil, take_gil
from .native.plugins import call
from .native.raw import at, copy, int64, load, magnitude, prefetch, same, store
from .native.structs import Object, Struct
from .ring import first_slot, following, preceding, row_of
from .tables import (
    CLOSED,
    DROPPED,
    FIRST,
    FLAGGED,
    JOINED,
    JOINING,
    LARGEST,
    LIMIT,
    OPEN,
    RESIZES,
    STEP,
    WRITES,
    Ints,
    Ring,
)
from .tree import mass_of, refresh

DECLINED, UNREADY = -1, -2  # Python must parse the step, or make room
SAW_RESET, CUT = 1, 2

_LARGE = 1 << 22  # bytes, from which other threads run during a write

STEPS, EPISODES = range(2)


class Destination(Struct):
    first: int  # the first stream that is written
    tally: Ints  # the steps and the ended episodes so far, which other buffers may add to as well
    afresh: bool  # whether the first stream begins an episode, whatever came before
    placed: Ints  # if not empty, gets twice each step's position, plus 1 if it begins an episode


@inline
def _stored(ring: Ring, column: Any, row: int) -> int:
    return at(ring.memory, column.offset + row * column.stride, 8 if column.coder else column.width)


@inline
def _input(intake: Intake, place: int, item: int) -> int:
    return given(intake.values[np.uint64(place)], item)  # unsigned, it needs no test for a sign


@inline
def _first_mismatch(ring: Ring, owner: int, intake: Intake, item: int, row: int) -> int:
    """The first shifted column whose x is not the next_x stored in `row`, or `intake.shifted`."""
    for place in range(intake.shifted):
        column, now = ring.columns[place], _input(intake, intake.inputs[place].now, item)
        last = column.latest + owner * column.width if column.coder else _stored(ring, column, row)
        if not same(now, last, column.width, column.dtype):
            return place
    return intake.shifted


@inline
def _append(ring: Ring, owner: int, intake: Intake, item: int, row: int, begins: bool) -> int:
    """Write one step into `row`, and its next_x into the row after, which is returned."""
    stream = ring.index.streams[owner]
    after, first_mark = following(stream, row), STEP | FIRST | JOINED * (stream.status == JOINING)
    for place in range(len(ring.columns)):
        column, shifted = ring.columns[place], place < intake.shifted
        now = _input(intake, intake.inputs[place].now, item)
        later = _input(intake, intake.inputs[place].next, item) if shifted else now
        if column.coder:
            if begins or not shifted:
                reference = call(column.encode, (column.coder, owner, now))
                store(_stored(ring, column, row), reference)
            reference = load(_stored(ring, column, row), np.int64)  # so that every row has one
            if shifted:
                reference = call(column.encode, (column.coder, owner, later))
            store(_stored(ring, column, after), reference)
            continue
        if begins or not shifted:
            copy(_stored(ring, column, row), now, column.width)
        if shifted:
            copy(_stored(ring, column, after), later, column.width)
    if stream.dropped:  # of the rows that it takes, those that are in use may have been dropped
        spare = stream.size - (stream.end - stream.start)
        stream.dropped -= begins and spare <= 0 and ring.index.marks[row] & DROPPED != 0
        stream.dropped -= spare <= begins and ring.index.marks[after] & DROPPED != 0
    if begins:
        stream.episodes += 1
        ring.index.firsts[first_slot(stream, owner, stream.episodes)] = stream.end
    ring.index.changes[RESIZES] += stream.end - stream.start < stream.size
    stream.end += 1 + begins
    if stream.end > stream.lap + stream.size:
        stream.lap += stream.size
    ring.index.marks[row], ring.index.marks[after] = (first_mark if begins else STEP), 0
    ring.index.episodes[row] = ring.index.episodes[after] = stream.episodes
    return after


@inline
def _has_room(ring: Ring, first: int, streams: int, times: int) -> bool:
    for owner in range(first, first + streams * ring.index.grows):
        stream = ring.index.streams[owner]
        if stream.end - stream.start + 2 * times > stream.size:
            return False
    for place in range(len(ring.columns)):
        column = ring.columns[place]
        if column.coder and call(column.has_room, (column.coder, first, streams, times)) == 0:
            return False
    return True


@inline
def _priorities_fit(ring: Ring, intake: Intake, times: int) -> bool:
    where, priority = intake.values[WHERE], intake.values[PRIORITY]
    for item in range(times * intake.streams if priority.stride else 0):
        good = abs(load(given(priority, item), np.float64)) < ring.index.settings[LIMIT]
        if load(given(where, item), np.int8) and not good:
            return False
    return True


@inline
def _append_all(ring: Ring, intake: Intake, to: Destination, times: int) -> tuple[int, int, int]:
    """Returns the steps, the ended episodes, and the outcome."""
    values, inputs = intake.values, intake.inputs
    default_mass = (
        mass_of(ring.index, ring.index.settings[LARGEST]) if len(ring.index.levels) else 0.0
    )
    terminated, truncated = values[inputs[-2].now], values[inputs[-1].now]
    steps, episodes, cut, saw_reset = 0, 0, -1, False
    if to.afresh:
        episodes += ring.index.streams[to.first].status == OPEN
        ring.index.streams[to.first].status = CLOSED

    for time in range(times):
        for owner in range(to.first, to.first + intake.streams):
            item = time * intake.streams + owner - to.first
            if not load(given(values[WHERE], item), np.int8):
                continue
            stream = ring.index.streams[owner]
            row = row_of(stream, stream.end - 1)
            begins = True
            if stream.status == OPEN or stream.status == FLAGGED:
                mismatch = _first_mismatch(ring, owner, intake, item, row)
                if stream.status == OPEN:
                    begins = mismatch < intake.shifted
                    if begins:
                        stream.cuts += 1
                        episodes += 1
                        cut = mismatch if cut < 0 else cut
                elif mismatch >= intake.state > 0:  # it goes on from where an episode ended
                    flag = _stored(ring, ring.columns[-2], preceding(stream, row))
                    saw_reset |= load(flag, np.int8) == 0
                    if intake.reward >= 0:
                        reward = values[intake.reward]
                        saw_reset |= magnitude(given(reward, item), reward.dtype) == 0
            if begins:
                row = following(stream, row)
            after = _append(ring, owner, intake, item, row, begins)
            if len(to.placed):
                to.placed[item] = 2 * (stream.end - 2) + begins

            # With many streams, their next rows are more than the processor can foresee.
            prefetch(_stored(ring, ring.columns[-2], after) + 1, ring.columns[-2].stride)

            ends = load(given(terminated, item), np.int8) | load(given(truncated, item), np.int8)
            stream.status = FLAGGED if ends else OPEN
            steps += 1
            episodes += ends != 0

            if len(ring.index.levels):
                ring.index.sums[row], ring.index.sums[after] = default_mass, 0.0
                chosen = load(given(values[PRIORITY], item), np.float64)
                if (
                    values[PRIORITY].stride and abs(chosen) < ring.index.settings[LIMIT]
                ):  # even in a race
                    ring.index.sums[row] = mass_of(ring.index, chosen)
                    ring.index.settings[LARGEST] = max(ring.index.settings[LARGEST], abs(chosen))
                if after > row:
                    refresh(ring.index, row, after)
                else:
                    refresh(ring.index, row, row)
                    refresh(ring.index, after, after)
    return steps, episodes, SAW_RESET * saw_reset + CUT * (cut + 1)


@kernel_with_gil
def write(
    ring: Ring,
    intake: Intake,
    to: Destination,
    lessons: Lessons,
    step: Object,
    where: Object,
    priority: Object,
) -> int:
    """Append steps to each of the destination's streams that `where` selects, and learn from them.

    Returns a negative number, with nothing changed, or the sum of SAW_RESET if a step suggests a
    mishandled autoreset, and CUT times one more than the column that caused the first cut.
    """
    times = find(intake, int64(step), int64(where), int64(priority))
    if times < 0 or not _priorities_fit(ring, intake, times):
        outcome = DECLINED
    elif not _has_room(ring, to.first, intake.streams, times):
        outcome = UNREADY
    else:
        thread = release_gil() if times * intake.step_bytes >= _LARGE else 0
        steps, episodes, outcome = _append_all(ring, intake, to, times)
        if thread:
            take_gil(thread)
        ring.index.changes[WRITES] += 1
        to.tally[STEPS] += steps
        to.tally[EPISODES] += episodes
        if lessons.learn and steps:
            call(lessons.learn, (lessons, intake))
    release(intake)
    return outcome
