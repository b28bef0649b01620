"""The kind of column that keeps how each frame differs from the one before.

`kernels/coder.py` has the code.
"""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...errors import SchemaError
from ...kernels import coder, threads
from ...kernels.coder import SPAN, Coder, Logs, Page
from ...kernels.extending import Bundles
from ...kernels.tables import Ring, code_of
from ...kernels.write import Encoding
from . import memory
from .column import ColumnSetup, Later, Saver, Take, Wanted
from .index import laps, runs
from .pages import Paged, pieces
from .schema import Leaf

_WIDEST = 1 << 28  # bytes of a frame, so that a page's offsets fit a span
_FRAMES_IN_A_PAGE = 8  # at least, since each page begins with a whole one


class Differences(Paged):
    """A checkpoint has each stream's groups end to end, and for each row a *reference*: where its
    group begins, times 256, plus its place in that. It is -1 for a row that nothing reads.
    """

    saves: ClassVar = {"sizes": "int64", "bytes": "uint8"}

    def __init__(self, leaf: Leaf, setup: ColumnSetup) -> None:
        super().__init__(leaf, setup)
        if leaf.width > _WIDEST:
            raise SchemaError(
                f"trace {label(leaf.path)} has {leaf.width:,} bytes a step, but a compressed one "
                f"may have {_WIDEST:,}."
            )
        self._coder = self._coder_of(self.pages.logs)

    def _coder_of(self, logs: Logs) -> Coder:
        return Coder(
            logs=logs,
            width=self.leaf.width,
            dtype=code_of(self.leaf.trace.dtype),
            latest=np.zeros(len(logs.heads), coder.LATEST),
            frames=memory.zeros(len(logs.heads) * self.leaf.width),
        )

    def clear(self) -> None:
        emptied = Differences(self.leaf, self.setup)
        self.pages, self._coder = emptied.pages, emptied._coder

    def encode(self, ring: Ring, given: Encoding, owners: NDArray[np.int64]) -> None:
        count, done = given.where.array.size, 0
        self.begin_write(ring, owners, count * self.leaf.width)
        stored = ring.index.handle, ring.slots[self.setup.place].handle, owners, self.writes
        while (
            done := coder.encode(self._coder.handle, given.handle, *stored, done, count)
        ) < count:
            least = _FRAMES_IN_A_PAGE * self.leaf.width + coder.OVERSHOOT
            self.add_page(ring, owners.item(done % len(owners)), max(least, 1 << 12))

    def read(self, ring: Ring, wanted: Wanted, later: Later) -> None:
        count, nbytes = len(wanted[0][0]), sum(out.nbytes for _, out in wanted)
        if count:
            rows = [each.reshape(count, -1) for each, _ in wanted] + [np.empty((count, 0), "i8")]
            targets = [np.frombuffer(out, np.uint8) for _, out in wanted] * 2
            handles = self._coder.handle, ring.slots[self.setup.place].handle
            decode = functools.partial(coder.decode, *handles, tuple(rows[:2]), tuple(targets[:2]))
            threads.share(decode, count, nbytes)

    def saver(self) -> Saver:
        return functools.partial(self._save, list(self.pages.logs.pages))

    def _save(self, pages: list[Page], slots: NDArray[Any], streams: NDArray[Any]) -> Any:
        spans, references = slots.view(SPAN), np.full(len(slots), -1, np.int64)
        sizes, data = np.zeros(len(streams), np.int64), []
        for owner, (first, oldest, end) in enumerate(laps(streams)):
            rows = np.concatenate([np.arange(oldest, end), np.arange(first, oldest)])
            rows = rows[spans["page"][rows] > 0]
            kept = self._self_contained(pages, spans[rows])
            opens = _opens_group(kept)
            groups = kept[np.roll(opens, -1)]  # a group's last frame spans all of it
            lengths = (groups["end"] - groups["begin"]).astype(np.int64)
            begins = (np.cumsum(lengths) - lengths)[np.cumsum(opens) - 1]
            references[rows], sizes[owner] = 256 * begins + kept["place"], lengths.sum()
            data += pieces(pages, groups)
        return references, {"sizes": [sizes], "bytes": data}

    def _self_contained(self, pages: list[Page], spans: NDArray[Any]) -> NDArray[Any]:
        """Code those frames again that depend on one which has gone, into further `pages`."""
        opens, places = _opens_group(spans), spans["place"].astype(np.int64)
        skips = places > np.where(opens, 0, np.roll(places, 1) + 1)
        numbers = np.arange(len(spans))
        last_skip = np.maximum.accumulate(np.where(skips, numbers, -1))
        broken = np.flatnonzero(last_skip >= np.maximum.accumulate(numbers * opens))
        for run in np.split(broken, np.flatnonzero(np.diff(np.cumsum(opens)[broken])) + 1):
            if len(run):
                spans[run] = self._recoded(pages, spans[run])
        return spans

    def _recoded(self, pages: list[Page], spans: NDArray[Any]) -> NDArray[Any]:
        """Frames of one group, in a new page."""
        width, source = self.leaf.width, pages[spans["page"][0]]
        room = Page(data=np.empty(len(spans) * width + coder.OVERSHOOT, np.uint8))
        heads = np.array([(2, 0)], coder.HEAD)
        again = self._coder_of(Logs(pages=Bundles([room, source, room]), heads=heads))
        spans["page"] = 1
        coder.recode(again.handle, spans, np.empty(width, np.uint8))
        spans["page"] = len(pages)
        pages.append(Page(data=room.data[: heads["used"][0]].copy()))
        return spans

    def load(self, ring: Ring, take: Take) -> None:
        streams, spans = ring.index.streams, self.spans(ring)
        sizes, saved = take("sizes", len(streams)).tolist(), self.saved_rows(ring).view(np.int64)
        for owner, (run, (first, oldest, _)) in enumerate(
            zip(runs(streams), laps(streams), strict=True)
        ):
            rows = np.roll(np.arange(run.start, run.stop), first - oldest)
            references = saved[rows]
            given = (references != -1) | self.is_read(ring.index.marks[rows])
            found = self._load_stream(ring, take, owner, references[given], sizes[owner])
            if found is None:
                raise ValueError(
                    f"the compressed bytes of trace {label(self.leaf.path)} in stream {owner} are "
                    "damaged."
                )
            spans[run] = np.zeros((), SPAN)
            spans[rows[given]] = found

    def _load_stream(self, ring: Ring, take: Take, owner: int, references: Any, size: int) -> Any:
        """Their spans, or None unless they go through its `size` bytes in order."""
        begins, groups = np.unique(references >> 8, return_inverse=True)
        bounds = np.append(begins, size)
        lengths = np.diff(bounds)
        if bounds[0] != 0 or (np.diff(references) < 0).any() or (lengths <= 0).any():
            return None
        whole = self.load_pages(ring, take, owner, lengths)
        spans = whole[groups]
        spans["place"] = references & 255
        if not coder.find_ends(self._coder.handle, spans):
            return None
        ends = spans["end"][np.roll(_opens_group(spans), -1)]
        return spans if np.array_equal(ends, whole["end"]) else None


def _opens_group(spans: NDArray[Any]) -> NDArray[np.bool_]:
    opens = np.ones(len(spans), bool)
    opens[1:] = (np.diff(spans["page"]) != 0) | (np.diff(spans["begin"]) != 0)
    return opens
