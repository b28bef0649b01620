"""Writing steps into the ring, and counting them. It is one call, so nothing can interrupt it.

An *item* is one step of one stream. Those of a write run through its streams, and then on in time.
"""

from typing import Any

import numpy as np

from .extending import Bundle, Bundles, load, prefetch
from .jit import entry, kernel
from .ring import StreamRecord, first_slot, following, key_of, mark_at, row_of
from .tables import (
    CLOSED,
    DROPPED,
    FIRST,
    FLAGGED,
    JOINED,
    JOINING,
    LARGEST,
    OPEN,
    RESIZES,
    STEP,
    WRITES,
    Bytes,
    Index,
    Ints,
    Ring,
)
from .tree import mass_of, refresh
from .values import copy, prefetch_run, same

#: What `write` returns, unless it is the column that caused the first cut.
STORED, NO_ROOM = -1, -2

#: How the episode before an item ends. With JOIN, the item's stacks reach back into it.
GO_ON, END, JOIN = range(3)

STEPS, EPISODES = range(2)

_AHEAD = 4  # streams whose rows are being fetched


class Values(Bundle):
    """One array of a write: the bytes of each item, side by side."""

    data: Bytes
    array: Any  # the same, in its dtype and shape


class Inputs(Bundle):
    """What a write has for the slots of each column."""

    now: Bundles[Values]
    later: Bundles[Values]  # the next_x of the shifted columns, which are the first
    where: Values  # bools
    priority: Values  # float64
    has_priority: bool
    count: int  # of items
    placed: Ints  # if not empty, it gets each item's key, times 2, plus 1 if it begins an episode


class Encoding(Bundle):
    """What a write has for a column that is not dense, and the slots that the column makes of it.

    If it is not shifted, `later` and `later_slots` are `now` and `slots` again.
    """

    now: Values
    later: Values
    slots: Values
    later_slots: Values
    where: Values
    shifted: bool


class Destination(Bundle):
    owners: Ints  # the stream of each item, over and over
    endings: Bytes  # for each of the first items: GO_ON, END or JOIN
    tally: Ints  # the STEPS and the ended EPISODES so far, which other buffers may add to as well


@kernel
def _end_episode(index: Index, stream: StreamRecord, ending: int) -> bool:
    """Returns whether it was open. No stack reaches back into one that was dropped."""
    was_open = stream.status == OPEN
    if (
        ending == JOIN
        and stream.end > stream.start
        and mark_at(index, stream, stream.end - 2) & STEP
    ):
        stream.status = JOINING
    elif stream.status != FLAGGED:
        stream.status = CLOSED
    return was_open


@entry
def end_episodes(index: Index, to: Destination, endings: Bytes) -> None:
    """There is an ending for each of the destination's streams."""
    for i in range(len(endings)):
        if endings[i] != GO_ON:
            to.tally[EPISODES] += _end_episode(index, index.streams[to.owners[i]], endings[i])


@kernel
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


@kernel
def _fetch(ring: Ring, owner: int) -> None:
    """Ask for a stream's newest rows. Those of many streams are more than a processor foresees."""
    stream = ring.index.streams[np.uint64(owner)]
    row, state, flags = row_of(stream, stream.end - 1), ring.slots[0], ring.slots[-2]
    prefetch(ring.index.marks, row)
    prefetch(ring.index.episodes, row + 1)
    prefetch(flags.memory, row * flags.stride)
    prefetch_run(state.memory, row * state.stride, 2 * state.stride)


@kernel
def _first_mismatch(ring: Ring, inputs: Inputs, item: int, row: int) -> int:
    """The first shifted column in which an item's x is not the next_x in `row`, or -1."""
    for column in range(len(inputs.later)):
        slots, now = ring.slots[column], inputs.now[column].data
        width = slots.width
        if not same(now, item * width, slots.memory, row * slots.stride, width, slots.dtype):
            return column
    return -1


@kernel
def _store(ring: Ring, inputs: Inputs, item: int, row: int, after: int, begins: bool) -> None:
    """Unless the item begins an episode, a shifted x is in `row` already, as a next_x."""
    shifted = len(inputs.later)
    for column in range(np.uint64(shifted)):
        slots, later = ring.slots[column], inputs.later[column].data
        copy(slots.memory, after * slots.stride, later, item * slots.width, slots.width)
    for column in range(np.uint64(0 if begins else shifted), np.uint64(len(ring.slots))):
        slots, now = ring.slots[column], inputs.now[column].data
        copy(slots.memory, row * slots.stride, now, item * slots.width, slots.width)


@entry
def write(ring: Ring, inputs: Inputs, to: Destination) -> int:
    """Compare, place and store the items. With NO_ROOM, nothing has changed."""
    index, where, priorities = ring.index, inputs.where.data, inputs.priority.data
    if index.grows:
        for owner in to.owners:
            stream = index.streams[owner]
            if stream.end - stream.start + 2 * (inputs.count // len(to.owners)) > stream.size:
                return NO_ROOM

    terminated, truncated = inputs.now[-2].data, inputs.now[-1].data
    mass = mass_of(index, index.settings[LARGEST]) if len(index.levels) else 0.0
    outcome, steps, episodes, turn = STORED, 0, 0, -1
    for item in range(inputs.count):
        turn = turn + 1 if turn + 1 < len(to.owners) else 0
        if turn + _AHEAD < len(to.owners):
            _fetch(ring, to.owners[np.uint64(turn + _AHEAD)])
        owner = to.owners[np.uint64(turn)]
        stream = index.streams[np.uint64(owner)]
        if item < len(to.endings) and to.endings[item] != GO_ON:
            episodes += _end_episode(index, stream, to.endings[item])
        if not where[item]:
            continue

        row, begins = row_of(stream, stream.end - 1), stream.status != OPEN
        mismatch = -1 if begins else _first_mismatch(ring, inputs, item, row)
        if mismatch >= 0:
            begins = True
            episodes += 1
            stream.cuts += 1
            outcome = mismatch if outcome == STORED else outcome
        row = following(stream, row) if begins else row
        after = _place(index, owner, row, begins)
        _store(ring, inputs, item, row, after, begins)

        ends = terminated[item] != 0 or truncated[item] != 0
        stream.status = FLAGGED if ends else OPEN
        steps, episodes = steps + 1, episodes + ends
        if inputs.has_priority:
            priority = load(priorities, 8 * item, np.float64)
            mass = mass_of(index, priority)
            index.settings[LARGEST] = max(index.settings[LARGEST], abs(priority))
        if len(index.levels):
            index.sums[row], index.sums[after] = mass, 0.0
            refresh(index, row, after)
        if len(inputs.placed):
            inputs.placed[item] = 2 * key_of(index, owner, stream.end - 2) + begins
    index.changes[WRITES] += 1
    to.tally[STEPS] += steps
    to.tally[EPISODES] += episodes
    return outcome
