"""Lossless compression of a column whose rows resemble the row before, as an emulator's frames do.

Each stream appends its frames to a log, in groups. A group is one whole frame, and then for each
further frame only the 8-byte words that differ from the frame before:

    | whole frame | count, (gap, word) × count | count, (gap, word) × count | ...

A gap is one byte: how many words lie between this one and the one before. A row holds a reference
to its frame: where its group begins, times 256, plus its place in that group.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .gather import Outputs, blank, row_at
from .native.jit import inline, kernel
from .native.raw import at, int64, load, memcpy, prefetch, store, within
from .native.structs import Struct
from .native.vectors import scratch
from .ring import oldest, row_of, stream_at
from .tables import Bytes, Ints, Ring, rows_of, table

_COUNT, _ENTRY = 4, 9  # bytes
_BLOCK = 8  # words that are compared at once
_LONGEST_GAP = 255 - _BLOCK
_MOST_IN_A_GROUP = 64
_REMEMBERED = 128  # frames of a batch
_LONGEST_GROUP = 5  # in whole frames' bytes, which bounds the work of reading any one

#: Coding a frame may write so many bytes more than the frame has.
OVERSHOOT = _COUNT + (_BLOCK + 1) * _ENTRY

#: One stream's frames.
LOG = table(
    "head",  # the address where the next goes
    "lease",  # from this address on, Python wants to give it a new page
    "limit",  # the end of its page
    "patience",  # the frames that may come before Python looks at its tail again
    "newest",  # the reference of the last frame in this page, or 0
)


class Logs(Struct):
    table: Annotated[NDArray[Any], rows_of(LOG)]
    width: int  # of a frame
    bases: Ints  # the address that each stream's references count from
    latest: Bytes  # each stream's last frame, whole


@inline
def _differences(frame: int, latest: int, width: int, target: int) -> int:
    """Write what turns `latest` into `frame`. Returns its bytes, or -1 if it would save little."""
    words, size, before = (width + 7) >> 3, _COUNT, -1
    for block in range(0, words, _BLOCK):
        if block + _BLOCK < words:
            changed = 0
            for offset in range(0, 8 * _BLOCK, 8):
                new = load(frame + 8 * block + offset, np.int64)
                changed |= new ^ load(latest + 8 * block + offset, np.int64)
            if changed == 0:
                continue
        while block - before > _LONGEST_GAP:  # bridged by a word that has not changed
            before += _LONGEST_GAP
            store(target + size, np.uint8(_LONGEST_GAP - 1))
            store(target + size + 1, load(frame + 8 * before, np.int64))
            size += _ENTRY
        for word in range(block, min(block + _BLOCK, words)):
            offset = min(8 * word, width - 8)  # the last word may overlap the one before
            new = load(frame + offset, np.int64)
            store(target + size, np.uint8(word - before - 1))
            store(target + size + 1, new)
            differs = int64(new != load(latest + offset, np.int64))
            size, before = size + _ENTRY * differs, before + (word - before) * differs
        if size > width - (width >> 2):
            return -1
    store(target, np.uint32((size - _COUNT) // _ENTRY))
    return size


@inline
def _patch(frame: int, width: int, source: int) -> int:
    """Apply the differences at `source`, and return where they end."""
    end, offset = source + _COUNT + _ENTRY * int64(load(source, np.uint32)), -8
    for entry in range(source + _COUNT, end, _ENTRY):
        offset += 8 * int64(load(entry, np.uint8)) + 8
        store(frame + min(offset, width - 8), load(entry + 1, np.int64))
    return end


@kernel
def has_room(logs: Logs, first: int, streams: int, times: int) -> int:
    """1 if these streams' logs can take so many steps with no help from Python, else 0."""
    for owner in range(first, first + streams):
        log, need = logs.table[owner], 2 * times * logs.width + OVERSHOOT
        if log.limit - log.head < need or log.head >= log.lease or log.patience <= 0:
            return 0
    return 1


@kernel
def encode(logs: Logs, owner: int, frame: int) -> int:
    """Append the frame at an address to a log, which has room. Returns its reference."""
    log, width = logs.table[owner], logs.width
    latest = at(logs.latest, owner * width, width)
    target, size = within(log.head, log.limit - log.head, 0, width + OVERSHOOT), -1
    joins = log.newest & 255 < _MOST_IN_A_GROUP - 1
    if log.newest and joins and log.head - (log.newest >> 8) < _LONGEST_GROUP * width:
        size = _differences(frame, latest, width, target)
    if size < 0:
        memcpy(target, frame, width)
        log.newest, size = target << 8, width
    else:
        log.newest += 1
    memcpy(latest, frame, width)
    log.head += size
    log.patience -= 1
    return log.newest


@inline
def _decode(target: int, width: int, wanted: int, known: int, frame: int, source: int) -> int:
    """Write the `wanted` frame, and return where its differences end.

    It goes on from the `known` one, at `frame` and ending at `source`, if that is on the way.
    """
    if known >> 8 != wanted >> 8 or known > wanted:
        known, frame = wanted & ~255, wanted >> 8
        source = frame + width
    memcpy(target, frame, width)
    for _ in range(wanted - known):
        source = _patch(target, width, source)
    return source


@inline
def _reference(ring: Ring, column: Any, logs: Logs, row: int) -> int:
    stored = load(at(ring.memory, column.offset + row * column.stride, 8), np.int64)
    return stored + (logs.bases[stream_at(ring.index.limits, row)] << 8)


@kernel
def decode_rows(logs: Logs, ring: Ring, outputs: Outputs, low: int, high: int, out: Bytes) -> None:
    """As `copy_rows`, for one column. A frame that was decoded just before is copied from there."""
    column, known, frame, source = ring.columns[outputs.leaves[0].column], 0, 0, 0
    width, references, copies = column.width, scratch(np.int64), scratch(np.int64)
    for slot in range(_REMEMBERED):
        references[slot] = 0
    for sample in range(low, high):
        ahead = row_at(outputs.leaves[0], min(sample + 1, high - 1) * outputs.leaves[0].each)
        if ahead >= 0:
            prefetch(_reference(ring, column, logs, ahead) >> 8, width)
        for place in range(len(outputs.leaves)):
            leaf = outputs.leaves[place]
            for i in range(sample * leaf.each, (sample + 1) * leaf.each):
                if row_at(leaf, i) < 0:
                    blank(out, leaf.target + i * width, width)
                    continue
                wanted = _reference(ring, column, logs, row_at(leaf, i))
                target = at(out, leaf.target + i * width, width)
                slot = (wanted + (wanted >> 8)) % _REMEMBERED
                if references[slot] == wanted:
                    memcpy(target, copies[slot], width)
                else:
                    source = _decode(target, width, wanted, known, frame, source)
                    known, frame = wanted, target
                references[slot], copies[slot] = wanted, target


@inline
def _skip(begin: int, size: int, offset: int, width: int) -> int:
    """Where the differences at `offset` in a log end, or -1 if they leave it or their frame."""
    if offset < 0 or offset + _COUNT > size:
        return -1
    end, words = offset + _COUNT + _ENTRY * int64(load(begin + offset, np.uint32)), 0
    for entry in range(offset + _COUNT, end if end <= size else 0, _ENTRY):
        words += int64(load(begin + entry, np.uint8)) + 1
    return end if end <= size and words <= (width + 7) >> 3 else -1


@kernel
def first_damaged(logs: Logs, ring: Ring, place: int, sizes: Ints) -> int:
    """The first stream whose references do not go through its log of `sizes` in order, or -1.

    For logs that came from a file. It also gives each its latest frame.
    """
    column = ring.columns[place]
    for owner in range(len(ring.index.streams)):
        stream, begin, known, end = ring.index.streams[owner], logs.bases[owner], -1, 0
        for position in range(oldest(stream), stream.end):
            row = column.offset + row_of(stream, position) * column.stride
            wanted = load(at(ring.memory, row, 8), np.int64)
            if wanted >> 8 == end:
                known, end = wanted & ~255, end + column.width
            if wanted < 0 or wanted >> 8 != known >> 8 or wanted < known:
                return owner
            for _ in range(wanted - known):
                end = _skip(begin, sizes[owner], end, column.width)
            known = wanted
            if not 0 <= end <= sizes[owner]:
                return owner
        if end != sizes[owner]:
            return owner
        if end:
            none, latest = int64(0), at(logs.latest, owner * logs.width, logs.width)
            _decode(latest, column.width, known + (begin << 8), none, none, none)
    return -1
