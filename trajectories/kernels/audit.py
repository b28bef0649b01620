"""Checking that a ring which came from a file is one that pushes could have made."""

from .jit import entry, kernel
from .ring import Stream, oldest, row_of
from .tables import CLOSED, DROPPED, FIRST, GAP, JOINED, JOINING, STEP, Index
from .tree import MOST_MASS


@kernel
def _is_sound(index: Index, stream: Stream) -> bool:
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
    ends_well = stream.status <= (CLOSED if was_gone else JOINING)
    return not after_step and before == stream.episodes and ends_well


@entry
def first_unsound(index: Index) -> int:
    """The first stream whose marks, masses and counters disagree, or -1."""
    for owner in range(len(index.streams)):
        if not _is_sound(index, index.streams[owner]):
            return owner
    return -1
