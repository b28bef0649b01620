"""Finding steps by key, and overwriting their values.

Each kernel returns -1, or changes nothing stored and returns the index of a key that never named
a step.
"""

from .native.jit import inline, kernel, kernel_with_gil
from .native.objects import data_of, tuple_item
from .native.raw import at, copy, int64, prefetch, prefetch_line
from .native.structs import ContiguousEach
from .ring import episode_span, key_of, oldest, row_of, split_key
from .tables import DROPPED, STEP, Index, Ints, Ring, Windows


@inline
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
                prefetch_line(at(index.marks, row, 1))
    for i in range(len(keys)):
        if rows[i] >= 0 and not index.marks[rows[i]] & STEP:
            if not index.marks[rows[i]] & DROPPED:
                return i
            rows[i] = -1
    return -1


@kernel
def locate(index: Index, keys: Ints, stream: Ints, before: Ints, after: Ints) -> int:
    """Each step's stream, and the stored steps of its episode on either side, or -1 thrice."""
    bad = find_rows(index, keys, after)
    for i in range(len(keys) if bad < 0 else 0):  # apart, so that the cache misses overlap
        before[i] = index.episodes[after[i]] if after[i] >= 0 else -1
    for i in range(len(keys) if bad < 0 else 0):
        stream[i] = -1
        if after[i] >= 0:
            stream[i], position = split_key(index, keys[i])
            first, last = episode_span(index, stream[i], before[i])
            before[i], after[i] = position - first, last - position
    return bad


@kernel
def place_keys(index: Index, keys: Ints, windows: Windows) -> int:
    """Make each a window. One that is not stored gets a row and a key of -1."""
    bad = find_rows(index, keys, windows.start)
    for i in range(len(keys) if bad < 0 else 0):
        windows.key[i] = keys[i] if windows.start[i] >= 0 else -1
        windows.owner[i] = split_key(index, max(keys[i], 0))[0]
    return bad


@kernel
def advance(index: Index, keys: Ints, steps: Ints, out: Ints) -> int:
    """The keys so many steps on, within the stored part of the episode, or -1."""
    bad = find_rows(index, keys, out)
    for i in range(len(keys) if bad < 0 else 0):
        if out[i] >= 0:
            owner, position = split_key(index, keys[i])
            first, last = episode_span(index, owner, index.episodes[out[i]])
            step = min(max(steps[i], first - position), last - position)
            out[i] = key_of(index, owner, position + step)
    return bad


@kernel_with_gil
def overwrite(
    index: Index, keys: Ints, ring: Ring, rows: Ints, columns: Ints, arrays: ContiguousEach
) -> int:
    """For each of `columns`, a tuple has a contiguous array with a value for each key."""
    bad = find_rows(index, keys, rows)
    for place in range(len(columns) if bad < 0 else 0):
        column, source = ring.columns[columns[place]], data_of(tuple_item(int64(arrays), place))
        offset, stride, width = column.offset, column.stride, column.width
        for i in range(len(keys)):
            if i + 16 < len(keys):
                prefetch(at(ring.memory, offset + max(rows[i + 16], 0) * stride, width), width)
            if rows[i] >= 0:
                copy(at(ring.memory, offset + rows[i] * stride, width), source + i * width, width)
    return bad


@kernel
def rows_placed(index: Index, first: int, streams: int, placed: Ints, rows: Ints) -> None:
    """Three runs of rows for what a write has `placed`, with -1 for none, or one that has gone.

    They are each step's own row, that again if it begins an episode, and the row after it.
    """
    count = len(placed)
    for item in range(count):
        stream, position = index.streams[first + item % streams], placed[item] >> 1
        own = row_of(stream, position) if position >= oldest(stream) else -1
        after = row_of(stream, position + 1) if position + 1 >= max(oldest(stream), 1) else -1
        rows[item], rows[count + item] = own, own if placed[item] & 1 else -1
        rows[2 * count + item] = after
