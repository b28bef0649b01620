"""Whole episodes: finding them, dropping them, and checking those that came from a file."""

from . import ring, tables
from .eligible import too_rare_kernel
from .jit import entry, kernel
from .random import below
from .ring import (
    StreamRecord,
    first_eligible,
    key_of,
    mark_at,
    oldest,
    row_of,
    split_key,
    stream_at,
)
from .tables import CLOSED, DROPPED, FIRST, GAP, JOINED, STEP, Index, Ints, Random
from .tree import MOST_MASS, refresh


@entry
def index_episodes(index: Index) -> None:
    """Fill `index.firsts`, and count the dropped steps, for rows that were copied in."""
    for owner in range(len(index.streams)):
        stream = index.streams[owner]
        for position in range(oldest(stream), stream.end):
            row = row_of(stream, position)
            stream.dropped += index.marks[row] & DROPPED != 0
            if index.marks[row] & FIRST:
                index.firsts[ring.first_slot(stream, owner, index.episodes[row])] = position


@kernel
def _admitted(index: Index, owner: int, stack: int, partial: bool) -> tuple[int, int, int]:
    """The oldest eligible position, the number of the first admitted episode, and how many are.

    Dropped ones are among them.
    """
    stream = index.streams[owner]
    low = first_eligible(index, stream, stack, 0)
    if low == stream.end:
        return low, 0, 0
    row = row_of(stream, low)
    first, last = index.episodes[row], stream.episodes
    if not partial:
        first += not index.marks[row] & FIRST
        last -= stream.status == tables.OPEN
    return low, first, max(last - first + 1, 0)


@entry
def count_episodes(index: Index, stack: int, partial: bool, totals: Ints) -> None:
    """The running total of the streams' admitted episodes."""
    total = 0
    for owner in range(len(index.streams)):
        total += _admitted(index, owner, stack, partial)[2]
        totals[owner] = total


@kernel
def _first_key(index: Index, stack: int, partial: bool, totals: Ints, number: int) -> int:
    """That of an admitted episode, counted stream after stream, or -1 if it was dropped."""
    owner = stream_at(totals, number)
    low, first, count = _admitted(index, owner, stack, partial)
    position = max(ring.episode_span(index, owner, first + count - totals[owner] + number)[0], low)
    stream = index.streams[owner]
    is_gone = stream.dropped and mark_at(index, stream, position) & DROPPED
    return -1 if is_gone else key_of(index, owner, position)


@entry
def list_episodes(index: Index, stack: int, partial: bool, totals: Ints, keys: Ints) -> int:
    """Write the first key of each admitted episode, and return how many there are."""
    done = 0
    for number in range(totals[-1]):
        keys[done] = _first_key(index, stack, partial, totals, number)
        done += keys[done] >= 0
    return done


@entry
def draw_episodes(
    index: Index, stack: int, partial: bool, totals: Ints, random: Random, keys: Ints
) -> int:
    """Likewise, at random. It gives up if nearly all were dropped."""
    done, spent = 0, 0
    while totals[-1] and done < len(keys) and not too_rare_kernel(done, spent):
        keys[done] = _first_key(index, stack, partial, totals, below(random, totals[-1]))
        done, spent = done + (keys[done] >= 0), spent + 1
    return done


@entry
def mark_admitted(index: Index, stack: int, partial: bool, keys: Ints) -> None:
    """Turn into -1 each key at which no admitted episode begins."""
    for i in range(len(keys)):
        owner, position = split_key(index, keys[i])
        low, first, count = _admitted(index, owner, stack, partial)
        begins = False
        if low <= position < index.streams[owner].end:
            row = row_of(index.streams[owner], position)
            begins = position == low or index.marks[row] & FIRST != 0
            begins &= index.marks[row] & STEP != 0 and first <= index.episodes[row] < first + count
        keys[i] = keys[i] if begins else -1


@entry
def drop(index: Index, firsts: Ints) -> None:
    """Drop the episodes whose first stored steps have these keys."""
    for i in range(len(firsts)):
        owner, first = split_key(index, firsts[i])
        stream = index.streams[owner]
        last = ring.episode_span(index, owner, index.episodes[row_of(stream, first)])[1]
        for position in range(first, last + 2):
            row = row_of(stream, position)
            index.marks[row] = DROPPED | (index.marks[row] & FIRST) if position <= last else GAP
            if len(index.levels):
                index.sums[row] = 0.0
                refresh(index, row, row)
        stream.dropped += last + 1 - first
        if last + 2 == stream.end:
            stream.status = CLOSED
        else:
            index.marks[row_of(stream, last + 2)] &= ~JOINED
    index.changes[tables.WRITES] += 1
    index.changes[tables.RESETS] += 1


@kernel
def _is_sound(index: Index, stream: StreamRecord) -> bool:
    first = oldest(stream)
    if stream.end - first < 2:
        return stream.end == first and stream.status == CLOSED
    after_step, before, was_gone = False, 0, False
    for position in range(first, stream.end):
        row = row_of(stream, position)
        mark, episode = int(index.marks[row]), index.episodes[row]
        gone, mass = mark & (DROPPED | GAP) != 0, 2 * MOST_MASS * (mark & STEP)
        if gone and not (mark == GAP or mark | FIRST == DROPPED | FIRST):
            return False
        mark = (mark & FIRST) + (mark != GAP) if gone else mark  # as it was before the drop
        begins, goes_on = mark | JOINED == FIRST | STEP | JOINED, mark <= STEP
        if position == first:
            fits = episode > 0 and (
                mark == FIRST | STEP or ((begins or goes_on) and first > stream.start)
            )
        elif after_step:
            fits = goes_on and episode == before and gone == was_gone
        else:
            fits = begins and episode == before + 1 and not (was_gone and mark & JOINED)
        if not fits:
            return False
        if len(index.levels) and not 0 <= index.sums[row] <= mass:
            return False
        after_step, before, was_gone = mark & STEP != 0, episode, gone
    ends_well = stream.status <= (CLOSED if was_gone else tables.JOINING)
    return not after_step and before == stream.episodes and ends_well


@entry
def first_unsound(index: Index) -> int:
    """For a ring from a file: the first stream that no pushes could have made, or -1."""
    for owner in range(len(index.streams)):
        if not _is_sound(index, index.streams[owner]):
            return owner
    return -1
