"""Writing steps into the ring, and counting them. It is one call, so nothing can interrupt it."""

from typing import Any

import numpy as np

from .moments import Lessons
from .native.jit import inline, kernel_with_gil
from .native.objects import PRIORITY, WHERE, Intake, find, given, release, release_gil, take_gil
from .native.plugins import call
from .native.raw import at, copy, int64, load, magnitude, prefetch, prefetch_line, same, store
from .native.structs import Object, Struct
from .native.vectors import SCRATCH, scratch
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
    Index,
    Ints,
    Ring,
)
from .tree import mass_of, refresh

DECLINED, UNREADY = -1, -2  # Python must parse the step, or make room
SAW_RESET, CUT = 1, 2

_LARGE = 1 << 22  # bytes, from which other threads run during a write
_CHUNK_BYTES = 1 << 14  # of input that is placed at once, and is still in cache when it is copied
_AHEAD = 4  # streams whose rows are being fetched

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
def _source(flags: Any) -> tuple[int, int]:
    """Read once. In a loop that writes bytes, the compiler would read a table's fields again."""
    return flags.address, flags.stride


@inline
def _is_set(flags: tuple[int, int], item: int) -> bool:
    return load(flags[0] + item * flags[1], np.int8) != 0


@inline
def _mismatch(ring: Ring, intake: Intake, owner: int, row: int, item: int, before: int) -> int:
    """The first shifted column whose x is not the next_x before it, or `intake.shifted`.

    That is in the item `before`, which is not copied yet, or if that is -1 stored in `row`.
    """
    for place in range(np.uint64(intake.shifted)):
        column, inputs = ring.columns[place], intake.inputs[place]
        if before >= 0:
            last = _input(intake, inputs.next, before)
        else:
            last = (
                column.latest + owner * column.width if column.coder else _stored(ring, column, row)
            )
        if not same(_input(intake, inputs.now, item), last, column.width, column.dtype):
            return int64(place)
    return intake.shifted


@inline
def _is_a_reset(ring: Ring, intake: Intake, row: int, item: int, before: int) -> bool:
    """Whether a step that goes on from where an episode ended, in `row`, looks like no step."""
    terminated = _stored(ring, ring.columns[-2], row)
    if before >= 0:
        terminated = _input(intake, intake.inputs[-2].now, before)
    if load(terminated, np.int8) == 0:
        return True
    reward = intake.values[max(intake.reward, 0)]
    return intake.reward >= 0 and magnitude(given(reward, item), reward.dtype) == 0


@inline
def _place(index: Index, owner: int, row: int, begins: bool) -> int:
    """Make `row` a stream's newest step, and return the row after it."""
    stream = index.streams[np.uint64(owner)]
    after, mark, episode = following(stream, row), STEP, stream.episodes + begins
    end, size, spare = stream.end, stream.size, stream.size - (stream.end - stream.start)
    if stream.dropped:  # of the rows that it takes, those that are in use may have been dropped
        stream.dropped -= begins and spare <= 0 and index.marks[row] & DROPPED != 0
        stream.dropped -= spare <= begins and index.marks[after] & DROPPED != 0
    if begins:
        index.firsts[first_slot(stream, owner, episode)] = end
        index.episodes[row], stream.episodes = episode, episode
        mark |= FIRST | JOINED * (stream.status == JOINING)
    if spare > 0:
        index.changes[RESIZES] += 1
    stream.end = end = end + 1 + begins
    if end > stream.lap + size:
        stream.lap += size
    index.episodes[np.uint64(after)] = episode
    index.marks[np.uint64(row)], index.marks[np.uint64(after)] = mark, 0
    return after


@inline
def _prioritize(index: Index, row: int, after: int, mass: float, priority: Any, item: int) -> None:
    chosen = load(given(priority, item), np.float64)
    if (
        priority.stride and abs(chosen) < index.settings[LIMIT]
    ):  # another thread may have changed it
        mass, index.settings[LARGEST] = (
            mass_of(index, chosen),
            max(index.settings[LARGEST], abs(chosen)),
        )
    index.sums[row], index.sums[after] = mass, 0.0
    if after > row:
        refresh(index, row, after)
    else:
        refresh(index, row, row)
        refresh(index, after, after)


@inline
def _fetch(ring: Ring, owner: int) -> None:
    """Ask for a stream's newest rows. Those of many streams are more than a processor foresees."""
    index, stream = ring.index, ring.index.streams[np.uint64(owner)]
    row = max(row_of(stream, stream.end - 1), 0)
    prefetch_line(at(index.marks, row, 1))
    prefetch_line(int64(index.episodes.ctypes.data) + 8 * row + 8)
    prefetch_line(_stored(ring, ring.columns[-2], row))
    column = ring.columns[0]
    prefetch(_stored(ring, column, row), column.stride)
    prefetch(_stored(ring, column, row) + column.stride, column.stride)


@inline
def _copy_values(
    ring: Ring, column: Any, width: int, source: int, stride: int, rows: Any, count: int
) -> None:
    """Into each of `rows` but -1, the values that lie `stride` apart."""
    offset, apart = column.offset, column.stride
    for i in range(count):
        if rows[i] >= 0:
            copy(at(ring.memory, offset + rows[i] * apart, width), source + i * stride, width)


@inline
def _write_column(
    ring: Ring, intake: Intake, place: int, first: int, count: int, chunk: Any
) -> None:
    """One column of `count` items from the `first` on, which the index has placed."""
    owners, rows, begins, afters = chunk
    column, shifted = ring.columns[place], place < intake.shifted
    now, later = intake.values[intake.inputs[place].now], intake.values[intake.inputs[place].next]
    source, stride, width = given(now, first), now.stride, column.width
    if column.coder:
        for i in range(count):
            if rows[i] >= 0:
                if begins[i] or not shifted:
                    code = call(column.encode, (column.coder, owners[i], source + i * stride))
                    store(_stored(ring, column, rows[i]), code)
                code = load(_stored(ring, column, rows[i]), np.int64)  # so that every row has one
                if shifted:
                    code = call(column.encode, (column.coder, owners[i], given(later, first + i)))
                store(_stored(ring, column, afters[i]), code)
    elif shifted:
        offset, apart, after = column.offset, column.stride, given(later, first)
        for i in range(count):
            if rows[i] >= 0:
                if begins[i]:
                    copy(_stored(ring, column, rows[i]), source + i * stride, width)
                copy(at(ring.memory, offset + afters[i] * apart, width), after + i * stride, width)
    elif width == 4:  # a constant width turns the copy into a single move
        _copy_values(ring, column, 4, source, stride, rows, count)
    elif width == 1:
        _copy_values(ring, column, 1, source, stride, rows, count)
    else:
        _copy_values(ring, column, width, source, stride, rows, count)


@inline
def _append_all(ring: Ring, intake: Intake, to: Destination, times: int) -> tuple[int, int, int]:
    """Returns the steps, the ended episodes, and the outcome.

    An item is one step of one stream. The index places a few, and then each column copies those.
    """
    index, values, inputs, streams = ring.index, intake.values, intake.inputs, intake.streams
    default_mass = mass_of(index, index.settings[LARGEST]) if len(index.levels) else 0.0
    where, terminated = _source(values[WHERE]), _source(values[inputs[-2].now])
    truncated = _source(values[inputs[-1].now])
    steps, episodes, cut, saw_reset = 0, 0, -1, False
    if to.afresh:
        episodes += index.streams[to.first].status == OPEN
        index.streams[to.first].status = CLOSED
    chunk = scratch(np.int64), scratch(np.int64), scratch(np.int64), scratch(np.int64)
    (owners, rows, begun, afters), owner, end = chunk, to.first - 1, to.first + streams
    size = min(max(_CHUNK_BYTES * streams // intake.step_bytes, 1), SCRATCH)

    for first in range(0, times * streams, size):
        count = min(size, times * streams - first)
        for i in range(count):
            item, owner, rows[i] = first + i, owner + 1 if owner + 1 < end else to.first, -1
            if owner + _AHEAD < end:
                _fetch(ring, owner + _AHEAD)
            if not _is_set(where, item):
                continue
            stream, earlier = index.streams[np.uint64(owner)], i - streams
            while earlier >= 0 and rows[earlier] < 0:
                earlier -= streams
            row, before = row_of(stream, stream.end - 1), first + earlier if earlier >= 0 else -1
            begins = stream.status != OPEN
            if stream.status == OPEN or stream.status == FLAGGED:
                mismatch = _mismatch(ring, intake, owner, row, item, before)
                if begins and mismatch >= intake.state > 0:
                    saw_reset |= _is_a_reset(ring, intake, preceding(stream, row), item, before)
                elif not begins and mismatch < intake.shifted:
                    begins, episodes, cut = True, episodes + 1, mismatch if cut < 0 else cut
                    stream.cuts += 1
            row = following(stream, row) if begins else row
            after = _place(index, owner, row, begins)
            owners[i], rows[i], begun[i], afters[i] = owner, row, begins, after
            if len(to.placed):
                to.placed[item] = 2 * (stream.end - 2) + begins
            ends = _is_set(terminated, item) | _is_set(truncated, item)
            stream.status = FLAGGED if ends else OPEN
            steps, episodes = steps + 1, episodes + ends
            if len(index.levels):
                _prioritize(index, row, after, default_mass, values[PRIORITY], item)
        for place in range(len(ring.columns)):
            _write_column(ring, intake, place, first, count, chunk)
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
