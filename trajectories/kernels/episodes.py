"""Finding whole episodes."""

from .native.jit import inline, kernel
from .ring import (
    episode_span,
    first_eligible,
    first_slot,
    key_of,
    oldest,
    row_of,
    split_key,
    stream_at,
)
from .tables import FIRST, OPEN, Index, Ints


@kernel
def index_episodes(index: Index) -> None:
    """Fill `index.firsts` for rows that were copied in."""
    for owner in range(len(index.streams)):
        stream = index.streams[owner]
        for position in range(oldest(stream), stream.end):
            row = row_of(stream, position)
            if index.marks[row] & FIRST:
                index.firsts[first_slot(stream, owner, index.episodes[row])] = position


@inline
def _admitted(index: Index, owner: int, stack: int, partial: bool) -> tuple[int, int, int]:
    """The oldest eligible position, the number of the first admitted episode, and how many are."""
    stream = index.streams[owner]
    low = first_eligible(index, stream, stack, 0)
    if low == stream.end:
        return low, 0, 0
    row = row_of(stream, low)
    first, last = index.episodes[row], stream.episodes
    if not partial:
        first += not index.marks[row] & FIRST
        last -= stream.status == OPEN
    return low, first, max(last - first + 1, 0)


@kernel
def count_episodes(index: Index, stack: int, partial: bool, totals: Ints) -> None:
    """The running total of the streams' admitted episodes."""
    total = 0
    for owner in range(len(index.streams)):
        total += _admitted(index, owner, stack, partial)[2]
        totals[owner] = total


@kernel
def find_episodes(index: Index, stack: int, partial: bool, totals: Ints, indices: Ints) -> None:
    """Turn the index of each admitted episode, counted stream after stream, into its first key."""
    for i in range(len(indices)):
        owner = stream_at(totals, indices[i])
        low, first, count = _admitted(index, owner, stack, partial)
        position = episode_span(index, owner, first + count - totals[owner] + indices[i])[0]
        indices[i] = key_of(index, owner, max(position, low))


@kernel
def first_unadmitted(index: Index, stack: int, partial: bool, keys: Ints) -> int:
    """The index of the first key at which no admitted episode begins, or -1."""
    for i in range(len(keys)):
        owner, position = split_key(index, keys[i])
        low, first, count = _admitted(index, owner, stack, partial)
        if not low <= position < index.streams[owner].end:
            return i
        row = row_of(index.streams[owner], position)
        begins = position == low or index.marks[row] & FIRST
        if not (begins and first <= index.episodes[row] < first + count):
            return i
    return -1
