"""Finding steps by key. A kernel returns -1, or the index of a key that never named a step."""

from .extending import prefetch
from .jit import entry, kernel
from .ring import episode_span, oldest, row_of, split_key
from .tables import DROPPED, STEP, Index, Ints, Windows


@kernel
def find_rows(index: Index, keys: Ints, rows: Ints) -> int:
    """Each key's row, or -1 if it is not stored."""
    for i in range(len(keys)):
        rows[i] = -1
        if keys[i] != -1:
            owner, position = split_key(index, keys[i])
            stream = index.streams[owner]
            if not 0 <= position < stream.end:
                return i
            if position >= oldest(stream):
                rows[i] = row = row_of(stream, position)
                prefetch(index.marks, row)
    for i in range(len(keys)):
        if rows[i] >= 0 and not index.marks[rows[i]] & STEP:
            if not index.marks[rows[i]] & DROPPED:
                return i
            rows[i] = -1
    return -1


@entry
def rows_of_steps(index: Index, keys: Ints, rows: Ints) -> int:
    return find_rows(index, keys, rows)


@entry
def locate(index: Index, keys: Ints, stream: Ints, before: Ints, after: Ints) -> int:
    """Each step's stream, and the stored steps of its episode on either side, or -1 thrice."""
    bad = find_rows(index, keys, after)
    if bad >= 0:
        return bad
    for i in range(len(keys)):  # apart, so that the cache misses overlap
        before[i] = index.episodes[after[i]] if after[i] >= 0 else -1
    for i in range(len(keys)):
        stream[i] = -1
        if after[i] >= 0:
            stream[i], position = split_key(index, keys[i])
            first, last = episode_span(index, stream[i], before[i])
            before[i], after[i] = position - first, last - position
    return -1


@entry
def place_keys(index: Index, keys: Ints, windows: Windows) -> int:
    """Make each a window. One that is not stored gets a row and a key of -1."""
    bad = find_rows(index, keys, windows.start)
    if bad >= 0:
        return bad
    for i in range(len(keys)):
        windows.key[i] = keys[i] if windows.start[i] >= 0 else -1
        windows.owner[i] = split_key(index, max(keys[i], 0))[0]
    return -1


@entry
def rows_of_keys(index: Index, keys: Ints, rows: Ints) -> None:
    """The row at each key's position, be it a step or not, or -1 if that is not stored."""
    for i in range(len(keys)):
        owner, position = split_key(index, keys[i])
        stream = index.streams[owner]
        rows[i] = row_of(stream, position) if oldest(stream) <= position < stream.end else -1
