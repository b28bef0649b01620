"""What every kind of column does. The dense kind has its values in the ring, as they are.

Any other kind *encodes* each value as a slot of fixed width, such as the number of a text or the
place of a JPEG. An x that equals the next_x before it must get the same slot. So the write kernel
compares, places and stores all columns alike.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels.tables import DROPPED, GAP, STEP, Ring
from ...kernels.write import Encoding
from .index import runs
from .schema import Leaf, Trace


class ColumnSetup(NamedTuple):
    """What a column is told of its traces."""

    place: int  # among the ring's columns
    streams: int
    directory: Path | None


class Codes:
    """Takes the place of a write's values, for a column that can store `items` as they are."""

    def __init__(self, items: Any) -> None:
        self.items, self.shape = items, (len(items),)

    def __len__(self) -> int:
        return len(self.items)


#: `take(name, count=None, room=…)` gives the next `count` items, or all, of an array in a
#: checkpoint: a view of the file if that is mapped, and else in the bytes that `room` gives.
Take = Callable[..., NDArray[Any]]

#: Arrays of a batch: the rows that each has of a column, with -1 for zeros, and the array to fill.
Wanted = Sequence[tuple[NDArray[np.int64], NDArray[Any]]]

#: What is left to do to a batch, such as decoding its pictures, once the lock is let go.
Later = list[Callable[[], None]]

#: Takes the slots in use, with zeros for those that nothing reads, and the streams' table. Gives
#: what a checkpoint has for each row, and the pieces of each array in `Column.saves`.
Saver = Callable[[NDArray[Any], NDArray[Any]], tuple[NDArray[Any], dict[str, list[NDArray[Any]]]]]


class Column:
    """One array of each row. It knows nothing of episodes.

    Attributes:
        slot: what each row has in the ring.
        saved: what each row has in a checkpoint.
    """

    #: The dtype of each flat array that a checkpoint has of it, beside the rows.
    saves: ClassVar[dict[str, str]] = {}

    #: Whether it may give other values than it got. Then it has the methods of `Coded`.
    lossy = False

    def __init__(self, leaf: Leaf, setup: ColumnSetup) -> None:
        self.leaf, self.setup = leaf, setup
        self.slot = self.saved = leaf.trace

    @property
    def dense(self) -> bool:
        """Whether its slots are its values."""
        return self.slot is self.leaf.trace

    @property
    def nbytes(self) -> int:
        """What it holds beside the slots."""
        return 0

    def slots(self, ring: Ring, form: Trace | None = None) -> NDArray[Any]:
        """A view of them, each as one item. With a `form`, of so many of their first bytes."""
        slots, nbytes = ring.slots[self.setup.place], (form or self.slot).nbytes
        return np.ndarray((len(ring.index.marks),), f"V{nbytes}", slots.memory, 0, (slots.stride,))

    def typed_slots(self, ring: Ring) -> NDArray[Any]:
        return self.slots(ring).view((self.slot.dtype, self.slot.shape))

    def is_read(self, marks: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Whether a batch can have the value of each row with such a mark."""
        return marks & (DROPPED | GAP) == 0 if self.leaf.shifted else marks & STEP != 0

    def overwriter(
        self, ring: Ring, rows: NDArray[np.int64], values: Any
    ) -> Callable[[Ring], None]:
        """What gives these rows other values, skipping -1. It cannot fail, and may run twice."""
        slots, stored = self.slots(ring), rows >= 0
        items = np.frombuffer(values, slots.dtype)
        if not stored.all():
            rows, items = rows[stored], items[stored]
        return lambda _: slots.__setitem__(rows, items)

    def resized(self, rows: int, moves: Sequence[tuple[slice, slice]]) -> Self:
        """The column of a new ring of so many rows. Each of `moves` is new rows, and their old."""
        return self

    def clear(self) -> None:
        """The rows are all unused now."""

    def saved_rows(self, ring: Ring) -> Any:
        """Where the rows of a checkpoint go, and without a `saver` come from."""
        return self.slots(ring, self.saved)

    def saver(self) -> Saver | None:
        """It keeps what the slots refer to now, whatever is written later."""
        return None

    def load(self, ring: Ring, take: Take) -> None:
        """Read the arrays in `saves`, once the rows are in. Raise ValueError for what is wrong."""
        if self.slot.dtype.kind == "U":
            letters = f"({self.slot.nbytes // 4},)u4"
            for run in runs(ring.index.streams):
                if self.slots(ring)[run].view(letters).max(initial=0) > sys.maxunicode:
                    raise ValueError(f"trace {label(self.leaf.path)} has a letter that is no text.")


class Encoder(Column):
    """A column whose slots stand for its values. A slot of zeros stands for none."""

    def encode(self, ring: Ring, given: Encoding, owners: NDArray[np.int64]) -> None:
        """Fill the slots of a write, whose items go to `owners` over and over.

        The write may yet be refused, so nothing that the stored slots refer to may change.
        """
        raise NotImplementedError

    def read(self, ring: Ring, wanted: Wanted, later: Later) -> None:
        """Fill one array of a batch, or two if it is shifted, now or `later`."""
        raise NotImplementedError


def places_by_row(wanted: Wanted, trace: Trace) -> dict[int, list[NDArray[Any]]]:
    """Where each row goes in a batch, so that it is decoded once. Those of -1 get their zeros."""
    places: dict[int, list[NDArray[Any]]] = {}
    for rows, out in wanted:
        values = out.reshape(rows.size, *trace.shape)
        for i, row in enumerate(rows.ravel().tolist()):
            places.setdefault(row, []).append(values[i, ...])
    for place in places.pop(-1, []):
        place[...] = 0
    return places
