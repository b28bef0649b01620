"""Lossless compression of a column whose rows resemble the row before, as an emulator's frames do.

Each stream appends its frames to a page, in groups. A group is one whole frame, and then for each
further frame only the 8-byte words that differ from the frame before:

    | whole frame | count, (gap, word) × count | count, (gap, word) × count | ...

A gap is one byte: how many words lie between this one and the one before. A row's slot has the
*span* of its frame: the page, its place in its group, where that begins, and where the frame ends.
"""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from .extending import Bundle, Bundles, load, move, store
from .jit import entry, kernel
from .ring import row_of
from .tables import Bytes, Index, Ints, Slots, int64, rows_of, table
from .values import blank, prefetch_run, same
from .write import Encoding

Span = tuple[int, int, int, int]
SPAN = np.dtype([(field, np.uint32) for field in ("page", "place", "begin", "end")])
Spans = Annotated[NDArray[Any], rows_of(SPAN)]
_SPAN_BYTES = SPAN.itemsize

#: For `x` and for `next_x`, the rows that each sample has of it, and the bytes that they go to.
TwinRows = Annotated[Any, numba.types.UniTuple(numba.int64[:, ::1], 2)]
Targets = Annotated[Any, numba.types.UniTuple(numba.uint8[::1], 2)]

_COUNT, _ENTRY = 4, 9  # bytes
_BLOCK = 8  # words that are compared at once
_LONGEST_GAP = 255 - _BLOCK
_MOST_IN_A_GROUP = 64
_LONGEST_GROUP = 5  # in whole frames' bytes, which bounds the work of reading any one
_REMEMBERED = 128  # frames of a batch

#: Coding a frame may write so many bytes more than the frame has.
OVERSHOOT = _COUNT + (_BLOCK + 1) * _ENTRY

#: The page that a stream writes to, and how many of its bytes are used. Page 0 has none.
HEAD = table("page", "used")

#: The span of a stream's latest frame, and the number of the write that last looked at it.
LATEST = table("page", "place", "begin", "end", "write")


class Page(Bundle):
    data: Bytes


class Logs(Bundle):
    pages: Bundles[Page]
    heads: Annotated[NDArray[Any], rows_of(HEAD)]


class Coder(Bundle):
    logs: Logs
    width: int  # of a frame
    dtype: int
    latest: Annotated[NDArray[Any], rows_of(LATEST)]
    frames: Bytes  # each stream's latest, whole


@kernel
def _load_span(source: Bytes, at: int) -> Span:
    page, place = int64(load(source, at, np.uint32)), int64(load(source, at + 4, np.uint32))
    begin, end = load(source, at + 8, np.uint32), load(source, at + 12, np.uint32)
    return page, place, int64(begin), int64(end)


@kernel
def _store_span(target: Bytes, item: int, latest: Any) -> None:
    store(target, item * _SPAN_BYTES, np.uint32(latest.page))
    store(target, item * _SPAN_BYTES + 4, np.uint32(latest.place))
    store(target, item * _SPAN_BYTES + 8, np.uint32(latest.begin))
    store(target, item * _SPAN_BYTES + 12, np.uint32(latest.end))


@kernel
def _differences(coder: Coder, owner: int, frames: Bytes, at: int, page: Bytes, to: int) -> int:
    """Write what turns the latest frame into this. Returns its bytes, or -1 if it saves little."""
    width, latest, latest_at = coder.width, coder.frames, owner * coder.width
    words, size, before = (width + 7) >> 3, _COUNT, -1
    for block in range(0, words, _BLOCK):
        if block + _BLOCK < words:
            changed = 0
            for offset in range(8 * block, 8 * (block + _BLOCK), 8):
                new = load(frames, at + offset, np.int64)
                changed |= new ^ load(latest, latest_at + offset, np.int64)
            if changed == 0:
                continue
        while block - before > _LONGEST_GAP:  # bridged by a word that has not changed
            before += _LONGEST_GAP
            store(page, to + size, np.uint8(_LONGEST_GAP - 1))
            store(page, to + size + 1, load(frames, at + 8 * before, np.int64))
            size += _ENTRY
        for word in range(block, min(block + _BLOCK, words)):
            offset = min(8 * word, width - 8)  # the last word may overlap the one before
            new = load(frames, at + offset, np.int64)
            store(page, to + size, np.uint8(word - before - 1))
            store(page, to + size + 1, new)
            differs = new != load(latest, latest_at + offset, np.int64)
            size, before = size + _ENTRY * differs, before + (word - before) * differs
        if size > width - (width >> 2):
            return -1
    store(page, to, np.uint32((size - _COUNT) // _ENTRY))
    return size


@kernel
def _append(coder: Coder, owner: int, frames: Bytes, at: int) -> bool:
    """Make this a stream's latest frame, if its page has room."""
    head, latest, width = coder.logs.heads[owner], coder.latest[owner], coder.width
    page, size = coder.logs.pages[head.page].data, -1
    if len(page) - head.used < width + OVERSHOOT:
        return False
    is_last = latest.page == head.page and latest.end == head.used
    is_short = (
        latest.place + 1 < _MOST_IN_A_GROUP and latest.end - latest.begin < _LONGEST_GROUP * width
    )
    if is_last and is_short:
        size = _differences(coder, owner, frames, at, page, head.used)
    if size < 0:
        move(page, head.used, frames, at, width)
        latest.page, latest.place, latest.begin, size = head.page, -1, head.used, width
    head.used += size
    latest.place, latest.end = latest.place + 1, head.used
    move(coder.frames, owner * width, frames, at, width)
    return True


@kernel
def _patch(target: Bytes, to: int, width: int, page: Bytes, at: int, end: int) -> None:
    """Apply the differences that lie from `at` to `end`."""
    while at < end:
        first, offset = at + _COUNT, -8
        at = first + _ENTRY * int64(load(page, at, np.uint32))
        for entry_at in range(first, at, _ENTRY):
            offset += 8 * int64(load(page, entry_at, np.uint8)) + 8
            store(target, to + min(offset, width - 8), load(page, entry_at + 1, np.int64))


@kernel
def _go_on_from(coder: Coder, owner: int, span: Span) -> None:
    """Make a stored frame the latest. It is not, after a load or a write that was refused."""
    latest, width = coder.latest[owner], coder.width
    if span != (latest.page, latest.place, latest.begin, latest.end):
        latest.page, latest.place, latest.begin, latest.end = span
        if latest.page:
            page = coder.logs.pages[latest.page].data
            move(coder.frames, owner * width, page, latest.begin, width)
            _patch(coder.frames, owner * width, width, page, latest.begin + width, latest.end)


@entry
def encode(
    coder: Coder,
    given: Encoding,
    index: Index,
    slots: Slots,
    owners: Ints,
    write: int,
    first: int,
    count: int,
) -> int:
    """Give spans to the items from `first` on. It stops at one whose stream needs a new page.

    An x that equals the next_x before it gets that one's span, which is how it is seen to follow.
    """
    width = coder.width
    for item in range(first, count):
        if not given.where.data[item]:
            continue
        owner, at = owners[item % len(owners)], item * width
        stream, latest, follows = index.streams[owner], coder.latest[owner], False
        if given.shifted:
            if latest.write != write:
                latest.write, span = write, (0, 0, 0, 0)
                if stream.end > stream.start:
                    span = _load_span(slots.memory, row_of(stream, stream.end - 1) * slots.stride)
                _go_on_from(coder, owner, span)
            if latest.page:
                follows = same(given.now.data, at, coder.frames, owner * width, width, coder.dtype)
        if not (follows or _append(coder, owner, given.now.data, at)):
            return item
        _store_span(given.slots.data, item, latest)
        if given.shifted:
            if not _append(coder, owner, given.later.data, at):
                return item
            _store_span(given.later_slots.data, item, latest)
    return count


@entry
def decode(
    coder: Coder, slots: Slots, rows: TwinRows, targets: Targets, low: int, high: int
) -> None:
    """The samples from `low` to `high`. A frame that was just decoded is copied from there."""
    width, pages = coder.width, coder.logs.pages
    remembered = np.zeros((_REMEMBERED, 4), np.int64)  # a frame's page and end, and where it is
    known, known_side, known_at = (0, 0, 0, 0), 0, 0
    for sample in range(low, high):
        if sample + 1 < high and rows[0][sample + 1, 0] >= 0:
            page, _, begin, _ = _load_span(slots.memory, rows[0][sample + 1, 0] * slots.stride)
            prefetch_run(pages[page].data, begin, width)
        for side in range(2):
            target, each = targets[side], rows[side].shape[1]
            for i in range(each):
                row, to = rows[side][sample, i], (sample * each + i) * width
                if row < 0:
                    blank(target, to, width)
                    continue
                span = page, place, begin, end = _load_span(slots.memory, row * slots.stride)
                memory = remembered[(page + begin + place) % _REMEMBERED]
                if memory[0] == page and memory[1] == end:
                    move(target, to, targets[memory[2]], memory[3], width)
                    continue
                if known[0] == page and known[2] == begin and known[3] < end:  # it is on the way
                    move(target, to, targets[known_side], known_at, width)
                    _patch(target, to, width, pages[page].data, known[3], end)
                else:
                    move(target, to, pages[page].data, begin, width)
                    _patch(target, to, width, pages[page].data, begin + width, end)
                memory[0], memory[1], memory[2], memory[3] = page, end, side, to
                known, known_side, known_at = span, side, to


@entry
def recode(coder: Coder, spans: Spans, frame: Bytes) -> None:
    """Append these frames to the page of stream 0, which has room, and give them new spans."""
    for i in range(len(spans)):
        span, latest = spans[i], coder.latest[0]
        page, begin = coder.logs.pages[span.page].data, int64(span.begin)
        move(frame, 0, page, begin, coder.width)
        _patch(frame, 0, coder.width, page, begin + coder.width, int64(span.end))
        _append(coder, 0, frame, 0)
        span.place, span.begin, span.end = latest.place, latest.begin, latest.end


@entry
def find_ends(coder: Coder, spans: Spans) -> bool:
    """For a stream's spans from a file, in order. False if one leads outside page or frame."""
    group, place, end = (0, 0), 0, 0
    for i in range(len(spans)):
        span = spans[i]
        page = coder.logs.pages[span.page].data
        if (int64(span.page), int64(span.begin)) != group:
            group = int64(span.page), int64(span.begin)
            place, end = 0, group[1] + coder.width
        while place < span.place and end + _COUNT <= len(page):
            first, words = end + _COUNT, 0
            place, end = place + 1, first + _ENTRY * int64(load(page, end, np.uint32))
            for entry_at in range(first, min(end, len(page)), _ENTRY):
                words += page[entry_at] + 1
            if words > (coder.width + 7) >> 3:
                return False
        if place != span.place or end > len(page):
            return False
        span.end = end
    return True
