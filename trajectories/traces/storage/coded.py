"""The kind of column that codes each frame by itself, as a string of bytes."""

import functools
import struct
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels import threads
from ...kernels.coder import SPAN, Page
from ...kernels.tables import Ring
from ...kernels.write import Encoding
from .column import Codes, ColumnSetup, Later, Saver, Take, Wanted, places_by_row
from .index import laps, runs
from .pages import Paged, pieces
from .schema import Leaf

_SPAN: Any = struct.Struct("4I")
_SLOWER = 16  # than copying, which is what `threads` counts in
_CODES_IN_A_PAGE = 16  # at least, so that the unused end of one is small
_ROWS_AT_ONCE = 1 << 16  # of a load


@dataclass
class _Frame:
    """A frame of a write, or the stored one that the write goes on from."""

    owner: int
    value: Any  # an array, or only its bytes once it is stored
    span: tuple[int, ...] = (0, 0, 0, 0)

    def bytes(self) -> bytearray:
        return self.value if type(self.value) is bytearray else bytearray(self.value.data)


class Coded(Paged):
    """A subclass has `compress` and `expand`, which several threads call at once.

    The code may lose something, so a step follows from the one before if the *pushed* frames have
    equal bytes. In a checkpoint, a row has the length of its code.
    """

    saves: ClassVar = {"bytes": "uint8", "follows": "uint8", "latest": "uint8"}
    lossy = True

    def __init__(self, leaf: Leaf, setup: ColumnSetup) -> None:
        super().__init__(leaf, setup)
        #: For each stream, the last next_x that is stored, and that of a write which may not be.
        self._pushed: dict[int, dict[tuple[int, ...], bytearray]] = {}

    def compress(self, frame: NDArray[Any]) -> bytes:
        raise NotImplementedError

    def expand(self, code: Any, frame: NDArray[Any]) -> None:
        """Fill `frame`, or raise ValueError. `code` is any buffer, and may be damaged."""
        raise NotImplementedError

    def clear(self) -> None:
        self._pushed = {}
        super().clear()

    def encode(self, ring: Ring, given: Encoding, owners: NDArray[np.int64]) -> None:
        count, are_codes = given.where.array.size, isinstance(given.now.array, Codes)
        now, later = (
            x.array.items if are_codes else x.array.reshape(count, *self.leaf.trace.shape)
            for x in (given.now, given.later)
        )
        latest: dict[int, _Frame] = {}  # each stream's last next_x
        new, targets = [], []
        for item in given.where.array.ravel().nonzero()[0].tolist():
            frame = _Frame(owner := owners.item(item % len(owners)), now[item])
            before = None
            if given.shifted:
                before = latest.get(owner) or self._newest(ring, owner, are_codes)
            if before is not None and before.bytes() == frame.value.data:  # which copies nothing
                frame = before
            else:
                new.append(frame)
            targets.append((given.slots, item, frame))
            if given.shifted:
                latest[owner] = _Frame(owner, later[item])
                new.append(latest[owner])
                targets.append((given.later_slots, item, latest[owner]))

        self._store(ring, owners, new, are_codes)
        for slots, item, frame in targets:
            _SPAN.pack_into(slots.data, item * _SPAN.size, *frame.span)
        if not are_codes:
            for owner, frame in latest.items():
                self._pushed[owner] = self._pushed.get(owner, {}) | {frame.span: frame.bytes()}

    def _newest(self, ring: Ring, owner: int, as_code: bool) -> _Frame | None:
        """A stream's last next_x as it was pushed, or as its code, if that is known."""
        span = self._newest_span(ring, owner)
        pushed = self._pushed.get(owner, {}).get(span)
        self._pushed[owner] = {} if pushed is None else {span: pushed}
        value = self._code(span) if as_code and span[0] else pushed
        return None if value is None else _Frame(owner, value, span)

    def _newest_span(self, ring: Ring, owner: int) -> tuple[int, ...]:
        base, size, start, _, end, *_ = ring.index.streams.item(owner)
        if end == start:
            return 0, 0, 0, 0
        slots = ring.slots[self.setup.place]
        return _SPAN.unpack_from(slots.memory, (base + (end - 1 - start) % size) * slots.stride)

    def last_pushed(self, ring: Ring, owner: int) -> NDArray[Any] | None:
        """A stream's last next_x, without the code's loss."""
        newest, trace = self._newest(ring, owner, False), self.leaf.trace
        if newest is None:
            return None
        return np.frombuffer(newest.value, trace.dtype).reshape(trace.shape)

    def remember(self, ring: Ring, owner: int, pushed: NDArray[Any]) -> None:
        """Let that be a stream's `last_pushed`."""
        self._pushed[owner] = {self._newest_span(ring, owner): bytearray(pushed.data)}

    def _store(self, ring: Ring, owners: Any, frames: list[_Frame], are_codes: bool) -> None:
        """Append each one's code to its stream's pages, and give it its span."""
        codes = [frame.value for frame in frames]

        def compress(i: int) -> None:
            codes[i] = np.frombuffer(self.compress(codes[i]), np.uint8)

        if not are_codes:
            threads.share_each(compress, range(len(codes)), self.leaf.width * _SLOWER)
        self.begin_write(ring, owners, sum(map(len, codes)))
        logs = self.pages.logs
        for frame, code in zip(frames, codes, strict=True):
            page, begin = logs.heads.item(frame.owner)
            if not page or begin + len(code) > len(logs.pages[page].data):
                self.add_page(ring, frame.owner, min(_CODES_IN_A_PAGE * len(code) + 1, 2**31))
                page, begin = logs.heads.item(frame.owner)
            logs.heads[frame.owner] = page, (end := begin + len(code))
            logs.pages[page].data[begin:end] = code
            frame.span = page, 0, begin, end

    def codes_at(self, ring: Ring, rows: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        return [self._code(span) for span in self.spans(ring)[rows].tolist()]

    def _code(self, span: tuple[int, ...]) -> NDArray[np.uint8]:
        page, _, begin, end = span
        return self.pages.logs.pages[page].data[begin:end]

    def read(self, ring: Ring, wanted: Wanted, later: Later) -> None:
        targets = places_by_row(wanted, self.leaf.trace)
        work = list(
            zip(self.codes_at(ring, np.array([*targets], "i8")), targets.values(), strict=True)
        )

        def expand(item: Any) -> None:
            code, (frame, *copies) = item
            try:
                self.expand(code.data, frame)
            except ValueError as error:
                raise ValueError(
                    f"a frame of trace {label(self.leaf.path)} is damaged: {error}"
                ) from None
            for other in copies:
                other[...] = frame

        later.append(functools.partial(threads.share_each, expand, work, self.leaf.width * _SLOWER))

    def saver(self) -> Saver:
        return functools.partial(_save, list(self.pages.logs.pages), dict(self._pushed))

    def load(self, ring: Ring, take: Take) -> None:
        streams, spans = ring.index.streams, self.spans(ring)
        lengths = self.saved_rows(ring).view(np.int64)
        for owner, (run, (first, oldest, _)) in enumerate(
            zip(runs(streams), laps(streams), strict=True)
        ):
            queue, middle = self.pages.queues[owner], run.start + oldest - first
            for low, high in (run.start, middle), (middle, run.stop):
                newer = len(queue)  # in the end, the pages of the rows before the oldest
                for begin in range(low, high, _ROWS_AT_ONCE):
                    rows = slice(begin, min(begin + _ROWS_AT_ONCE, high))
                    spans[rows] = self.load_pages(ring, take, owner, lengths[rows].copy())
            queue.rotate(-newer)
        for owner in np.flatnonzero(take("follows", len(streams))).tolist():
            self.remember(ring, owner, take("latest", self.leaf.width))


def _save(pages: list[Page], pushed: Any, slots: NDArray[Any], streams: NDArray[Any]) -> Any:
    spans, follows, latest = slots.view(SPAN), np.zeros(len(streams), np.uint8), []
    for owner, (first, oldest, end) in enumerate(laps(streams)):
        newest = (oldest if oldest > first else end) - 1
        if end > first and (frame := pushed.get(owner, {}).get(spans.item(newest))) is not None:
            follows[owner] = 1
            latest.append(np.frombuffer(frame, np.uint8))
    arrays = {"bytes": pieces(pages, spans[spans["page"] > 0]), "follows": [follows]}
    return (spans["end"] - spans["begin"]).astype(np.int64), arrays | {"latest": latest}
