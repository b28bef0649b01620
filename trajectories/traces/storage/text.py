"""The kind of column that keeps each text once, and its number in the rows."""

import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels.tables import Ring
from ...kernels.write import Encoding
from .column import ColumnSetup, Encoder, Later, Saver, Take, Wanted
from .index import runs
from .schema import Leaf, Trace


class Text(Encoder):
    """Number 0 is the empty text. A checkpoint has them as JSON, with null for a free number."""

    saves: ClassVar = {"texts": "uint8"}

    def __init__(self, leaf: Leaf, setup: ColumnSetup) -> None:
        super().__init__(leaf, setup)
        self.slot = self.saved = Trace(leaf.trace.shape, "int32")
        self._take_on(np.array([""], object), 0)

    def _take_on(self, texts: NDArray[np.object_], rows: int) -> None:
        numbers = {text: number for number, text in enumerate(texts.tolist()) if text is not None}
        free = np.flatnonzero(np.equal(texts, None))[::-1].tolist()  # type: ignore[call-overload]
        most = 2 * len(numbers) + rows // 16 + 64  # so that looking for unused ones costs little
        self._texts, self._numbers, self._free, self._most = texts, numbers, free, most

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._numbers))

    def encode(self, ring: Ring, given: Encoding, owners: NDArray[np.int64]) -> None:
        self._forget_unused(ring)
        given.slots.array[...] = self._numbered(given.now.array)
        if given.shifted:
            given.later_slots.array[...] = self._numbered(given.later.array)

    def overwriter(
        self, ring: Ring, rows: NDArray[np.int64], values: Any
    ) -> Callable[[Ring], None]:
        self._forget_unused(ring)
        return super().overwriter(ring, rows, self._numbered(values))

    def _numbered(self, texts: NDArray[np.str_]) -> NDArray[np.int32]:
        """A text that repeats is looked up once."""
        flat = texts.reshape(-1)
        changes = np.ones(len(flat), bool)
        changes[1:] = flat[1:] != flat[:-1]
        numbers = np.array([self._number(text) for text in flat[changes].tolist()], np.int32)
        return numbers[np.cumsum(changes) - 1].reshape(texts.shape)

    def _number(self, text: str) -> int:
        if text not in self._numbers:
            if not self._free:
                count = len(self._texts)
                self._texts = np.concatenate([self._texts, np.full(count, None)])
                self._free = list(range(2 * count - 1, count - 1, -1))
            number = self._free.pop()
            self._texts[number], self._numbers[text] = text, number
        return self._numbers[text]

    def _forget_unused(self, ring: Ring) -> None:
        if len(self._numbers) > self._most:
            slots = self.typed_slots(ring)
            self._take_on(_only(self._texts, slots), slots.size)

    def read(self, ring: Ring, wanted: Wanted, later: Later) -> None:
        slots = self.typed_slots(ring)
        for rows, out in wanted:
            numbers = slots[rows]
            numbers[rows < 0] = 0
            out[...] = self._texts[numbers]

    def saver(self) -> Saver:
        texts = self._texts.copy()

        def save(slots: NDArray[Any], streams: NDArray[Any]) -> Any:
            data = json.dumps(_only(texts, slots.view(np.int32)).tolist()).encode()
            return slots, {"texts": [np.frombuffer(data, np.uint8)]}

        return save

    def load(self, ring: Ring, take: Take) -> None:
        texts, width = json.loads(take("texts").tobytes()), self.leaf.trace.dtype.itemsize // 4
        known = [text for text in texts if text is not None]
        fit = all(isinstance(text, str) and len(text) <= width for text in known)
        if not (
            fit and isinstance(texts, list) and texts[:1] == [""] and len(set(known)) == len(known)
        ):
            raise ValueError(f"the texts of trace {label(self.leaf.path)} are damaged.")
        exists = np.array([text is not None for text in texts] + [False])
        for run in runs(ring.index.streams):
            numbers = self.typed_slots(ring)[run]
            if not exists[np.clip(numbers, -1, len(texts))].all():
                raise ValueError(f"trace {label(self.leaf.path)} has the number of no text.")
        self._take_on(np.array(texts, object), len(ring.index.marks))


def _only(texts: NDArray[np.object_], numbers: NDArray[np.int32]) -> NDArray[np.object_]:
    """`texts`, with None for those whose number is not among these."""
    used = np.zeros(len(texts), bool)
    used[numbers] = used[0] = True
    return np.where(used, texts, np.array(None))
