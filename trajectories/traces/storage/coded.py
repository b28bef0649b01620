"""The kind of column that codes each frame by itself, and keeps a string of bytes for each row."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels import threads
from ...kernels.tables import Ring
from . import memory
from .column import Outside, Placed, Site, Take, last_rows
from .index import runs
from .schema import Leaf

_SLOWER = 16  # than copying, which is what `threads` counts in


class Codes:
    """Frames that stay coded, on their way to a column of the same kind."""

    def __init__(self, codes: NDArray[np.object_]) -> None:
        self.codes, self.shape = codes, codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Codes":
        return Codes(self.codes[index])

    def reshape(self, *shape: Any) -> "Codes":
        return Codes(self.codes.reshape(*shape))


class Coded(Outside):
    """A subclass has `encode` and `decode`, which several threads call at once.

    The code may lose something, so a step follows from the one before if the *pushed* frames have
    equal bytes. In a checkpoint a slot has the length of its row's code.
    """

    saves: ClassVar = {"bytes": "uint8", "follows": "uint8", "latest": "uint8"}

    def __init__(self, leaf: Leaf, site: Site) -> None:
        super().__init__(leaf, site)
        self._codes, self._supply = np.empty(0, object), memory.Supply(site.directory)
        self._latest: dict[int, tuple[bytearray, Any]] = {}  # a stream's last frame, and its code

    def encode(self, frame: NDArray[Any]) -> bytes:
        raise NotImplementedError

    def decode(self, code: Any, frame: NDArray[Any]) -> None:
        """Fill `frame`, or raise ValueError. `code` is any buffer, and may be damaged."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return int(self._lengths(self._codes).sum())

    def resized(self, rows: int, moves: Sequence[tuple[slice, slice]]) -> Self:
        other, codes = copy.copy(self), np.empty(rows, object)
        for to, source in moves:
            codes[to] = self._codes[source]
        vars(other)["_codes"] = codes
        return other

    def stage(
        self, now: Any, later: Any, first: int, where: NDArray[np.bool_]
    ) -> tuple[Any, Callable[[Placed], None]]:
        """Do all of a write that can fail, and change nothing.

        `now`, and `later` if it is shifted, have the axes of `where`: time, and the streams from
        `first` on. Returns the stand-in, and what stores the steps. That may be called twice.
        """
        differs, latest = np.zeros(where.shape, np.int64), {}
        if isinstance(now, Codes):  # whoever copies these ends their episodes by hand
            codes = [self._kept(code) for each in (now, later) if each for code in each.codes.flat]
            own = list(range(where.size))
            after = [where.size + item for item in own]
        else:
            codes, own, after = [], [0] * where.size, [0] * where.size
            for item in np.flatnonzero(where).tolist():
                time, stream = divmod(item, where.shape[1])
                if later is not None:
                    if stream not in latest:
                        pushed, code = self._latest.get(first + stream, (bytearray(), None))
                        latest[stream] = pushed, _append(codes, code)
                    pushed, own[item] = latest[stream]
                    differs[time, stream] = pushed != now[time, stream].data  # which copies nothing
                    after[item] = _append(codes, later[time, stream])
                    latest[stream] = bytearray(later[time, stream].data), after[item]
                if later is None or differs[time, stream]:
                    own[item] = _append(codes, now[time, stream])
            self._encode_all(codes)

        def store(placed: Placed) -> None:
            rows = placed.own if later is None else placed.first
            for item, (row, next_row) in enumerate(
                zip(rows.tolist(), placed.after.tolist(), strict=True)
            ):
                if row >= 0:
                    self._codes[row] = codes[own[item]]
                if next_row >= 0:
                    self._codes[next_row] = None if later is None else codes[after[item]]
            if placed.after.max(initial=-1) >= 0:
                self._latest.update(
                    {first + i: (x, codes[code]) for i, (x, code) in latest.items()}
                )

        return differs, store

    def fetch(self, outputs: list[tuple[NDArray[np.int64], NDArray[Any]]]) -> Callable[[], None]:
        """For pairs of rows and their output, what fills them in. That needs no lock."""
        targets: dict[int, list[NDArray[Any]]] = {}
        for rows, out in outputs:
            frames = out.reshape(rows.size, *self.leaf.trace.shape)
            for i, row in enumerate(rows.ravel().tolist()):
                targets.setdefault(row, []).append(frames[i, ...])
        blanks = targets.pop(-1, [])
        work = [(self._codes[row], frames) for row, frames in targets.items()]

        def decode(i: int) -> None:
            code, (frame, *copies) = work[i]
            try:
                self.decode(code or b"", frame)
            except ValueError as error:
                raise ValueError(
                    f"a frame of trace {label(self.leaf.path)} is damaged: {error}"
                ) from None
            for other in copies:
                other[...] = frame

        for frame in blanks:
            frame[...] = 0
        return functools.partial(self._each, decode, len(work))

    def codes_at(self, rows: NDArray[np.int64]) -> Codes:
        return Codes(self._codes[rows])

    def go_on_from(self, other: "Coded", ring: Ring, stream: int) -> None:
        """A stream's open episode has been copied, so it follows from the same pushed frame."""
        if pushed := other.last_pushed(stream):
            self._latest[stream] = pushed, self._codes[last_rows(ring)[stream]]

    def last_pushed(self, stream: int) -> bytearray:
        return self._latest.get(stream, (bytearray(), None))[0]

    def forget(self, ring: Ring, rows: NDArray[np.int64]) -> None:
        self._codes[rows] = None

    def clear(self) -> None:
        self._latest.clear()
        self._codes.fill(None)

    def save(self, ring: Ring) -> tuple[NDArray[Any], dict[str, list[NDArray[Any]]]]:
        codes = [code for run in runs(ring.index) for code in self._codes[run] if code]
        follows, latest, rows = np.zeros(self.site.streams, np.uint8), [], last_rows(ring)
        for stream, (pushed, code) in sorted(self._latest.items()):
            if code is self._codes[rows[stream]]:
                follows[stream] = 1
                latest.append(np.frombuffer(pushed, np.uint8))
        arrays = {"bytes": [np.frombuffer(code, np.uint8) for code in codes]}
        return self._lengths(self._codes), arrays | {"follows": [follows], "latest": latest}

    def load(self, ring: Ring, take: Take) -> None:
        """The codes come a few megabytes at a time, and each is a view of its piece."""
        slots = self.slots(ring).view(np.int64)
        for run in runs(ring.index):
            lengths = slots[run].copy()
            if lengths.min(initial=0) < 0 or lengths.max(initial=0) > 2**32:
                raise ValueError(f"the frames of trace {label(self.leaf.path)} have no such sizes.")
            pieces = np.flatnonzero(np.diff(np.cumsum(lengths) // memory.PIECE_BYTES)) + 1
            for rows in np.split(np.arange(len(lengths)), pieces):
                data, end = take("bytes", int(lengths[rows].sum()), self._supply.take).data, 0
                for row, length in zip(rows.tolist(), lengths[rows].tolist(), strict=True):
                    self._codes[run.start + row] = data[end : end + length] if length else None
                    end += length
            if slots.flags.writeable:
                slots[run] = 0
        rows = last_rows(ring)
        for stream in np.flatnonzero(take("follows", self.site.streams)).tolist():
            self._latest[stream] = (
                bytearray(take("latest", self.leaf.width).data),
                self._codes[rows[stream]],
            )

    def _encode_all(self, items: list[Any]) -> None:
        """Put its code in the place of each frame."""
        places = [i for i, item in enumerate(items) if isinstance(item, np.ndarray | np.generic)]

        def encode(i: int) -> None:
            items[places[i]] = self.encode(items[places[i]])

        self._each(encode, len(places))
        for place in places:
            items[place] = self._kept(items[place])

    def _kept(self, code: Any) -> Any:
        if self.site.directory is None:
            self._supply.expect(len(code))
            return bytes(code)
        room = self._supply.take(len(code)).data
        room[:] = code
        return room

    def _each(self, work: Callable[[int], None], count: int) -> None:
        def run(low: int, high: int) -> None:
            for i in range(low, high):
                work(i)

        cost = count * self.leaf.width * _SLOWER
        if count > 1 and cost >= threads.WORTHWHILE:
            threads.share(run, count, cost)
        else:
            run(0, count)

    @staticmethod
    def _lengths(codes: NDArray[np.object_]) -> NDArray[np.int64]:
        return np.fromiter((len(code or b"") for code in codes), np.int64, len(codes))


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1
