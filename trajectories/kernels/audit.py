"""Checking that a ring which came from a file is one that pushes could have made."""

from .native.jit import inline, kernel
from .ring import Stream, oldest, row_of
from .tables import CLOSED, FIRST, JOINED, JOINING, STEP, Index
from .tree import MOST_MASS


@inline
def _is_sound(index: Index, stream: Stream) -> bool:
    first = oldest(stream)
    if stream.end - first < 2:
        return stream.end == first and stream.status == CLOSED
    after_step, before = False, 0
    for position in range(first, stream.end):
        row = row_of(stream, position)
        mark, episode = index.marks[row], index.episodes[row]
        begins, goes_on = mark | JOINED == FIRST | STEP | JOINED, mark <= STEP
        if position == first:
            fits = episode > 0 and (
                mark == FIRST | STEP or ((begins or goes_on) and first > stream.start)
            )
        elif after_step:
            fits = goes_on and episode == before
        else:
            fits = begins and episode == before + 1
        if not fits:
            return False
        if len(index.levels) and not 0 <= index.sums[row] <= 2 * MOST_MASS * (mark & STEP):
            return False
        after_step, before = mark & STEP != 0, episode
    return not after_step and before == stream.episodes and stream.status <= JOINING


@kernel
def first_unsound(index: Index) -> int:
    """The first stream whose marks, masses and counters disagree, or -1."""
    for owner in range(len(index.streams)):
        if not _is_sound(index, index.streams[owner]):
            return owner
    return -1
