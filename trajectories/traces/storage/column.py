"""What every kind of column does. The plain kind has its rows in the ring, as they are."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...kernels.tables import Ring
from .index import runs
from .schema import Leaf, Trace


class Site(NamedTuple):
    """Where a column stands."""

    place: int  # among the ring's columns
    streams: int
    directory: Path | None


class Take(Protocol):
    """Gives the next `count` items, or all, of an array in a checkpoint.

    They are a view of the file if that is mapped, and else in the bytes that `room` gives.
    """

    def __call__(
        self, name: str, count: int | None = None, room: Callable[[int], Any] = ...
    ) -> NDArray[Any]: ...


class Column:
    """One array of each row. It knows nothing of episodes.

    Attributes:
        given: what the write kernel is given of each step.
        slot: what each row has in the ring's own memory.
        hooks: the last fields of its row in `Ring.columns`.
        read: a kernel like `copy_rows` for this column alone, or None if that one serves.
    """

    #: The dtype of each flat array that a checkpoint has of it, beside the slots.
    saves: ClassVar[dict[str, str]] = {}

    def __init__(self, leaf: Leaf, site: Site) -> None:
        self.leaf, self.site = leaf, site
        self.given = self.slot = leaf.trace
        self.hooks: tuple[int, ...] = 0, 0, 0, 0
        self.read: Callable[..., None] | None = None

    @property
    def nbytes(self) -> int:
        """What it holds beside the slots."""
        return 0

    @property
    def saved(self) -> Trace:
        """What each row has in a checkpoint."""
        return self.slot

    def slots(self, ring: Ring) -> NDArray[Any]:
        """A view of them, each as one item."""
        offset, stride, *_ = ring.columns[self.site.place].tolist()
        rows, dtype = len(ring.index.marks), f"V{self.slot.nbytes}"
        return np.ndarray((rows,), dtype, ring.memory, offset, (stride,))

    def resized(self, rows: int, moves: Sequence[tuple[slice, slice]]) -> Self:
        """The column of a new ring of so many rows. Each of `moves` is new rows, and their old."""
        return self

    def make_room(self, ring: Ring, owners: range, times: int) -> None:
        """Get whatever a write of so many steps to these streams may need."""

    def forget(self, ring: Ring, rows: NDArray[np.int64]) -> None:
        """These rows were dropped, and nothing reads them again."""
        slots = self.slots(ring)
        slots[rows] = np.zeros((), slots.dtype)

    def clear(self) -> None:
        """The rows are all unused now."""

    def saved_rows(self, ring: Ring) -> Any:
        """Where the rows of a checkpoint go, and by default come from."""
        return self.slots(ring)

    def save(self, ring: Ring) -> tuple[NDArray[Any], dict[str, list[NDArray[Any]]]]:
        """The slots as a checkpoint has them, and the pieces of each array in `saves`."""
        return self.saved_rows(ring), {}

    def load(self, ring: Ring, take: Take) -> None:
        """Read those arrays, once the slots are in. Raise ValueError for whatever is wrong."""
        if self.slot.dtype.kind == "U":
            letters = f"({self.slot.nbytes // 4},)u4"
            for run in runs(ring.index):
                if self.slots(ring)[run].view(letters).max(initial=0) > sys.maxunicode:
                    raise ValueError(f"trace {label(self.leaf.path)} has a letter that is no text.")


def last_rows(ring: Ring, owners: slice = slice(None)) -> NDArray[np.int64]:
    """The newest row of each of these streams. For an empty stream it is any."""
    streams = ring.index.streams[owners]
    written, sizes = streams["end"] - streams["start"], np.maximum(streams["size"], 1)
    return np.minimum(streams["base"] + (written - 1) % sizes, len(ring.index.marks) - 1)


class Placed(NamedTuple):
    """Where a write has put each of its steps, or -1 if nowhere or if that row has gone again."""

    own: NDArray[np.int64]
    first: NDArray[np.int64]  # `own`, for the steps that begin an episode
    after: NDArray[np.int64]  # the row that holds its next_x


class Outside(Column):
    """A column whose rows no kernel sees. The index places, selects and cuts for it all the same.

    The write kernel is given a stand-in: a number that is 1 where a step's x is not the next_x
    before it, with a next_x of 0. So it finds the cuts as it does for any other column.
    """

    def __init__(self, leaf: Leaf, site: Site) -> None:
        super().__init__(leaf, site)
        self.given = self.slot = Trace((), "int64")
