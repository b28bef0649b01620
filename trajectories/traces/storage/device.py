"""The kind of column whose rows are a torch tensor, on any device.

    place   0       1       2      ...   rows       rows + 1
            zeros   row 0   row 1  ...   last row   trash

Row -1 reads the zeros, and writes the trash. So no call depends on how many there are, and none
waits for the device.
"""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import as_numpy, indexable, on_device, put_rows
from ..._util.devices import torch_dtype
from ...kernels.tables import Ring
from . import memory
from .column import Column, ColumnSetup
from .schema import FLAGS, Leaf, Trace


def is_resident(leaf: Leaf) -> bool:
    """Whether it lies on the device. Kernels read the flags and rewards, and torch has no text."""
    return leaf.path[0] not in ("reward", *FLAGS) and leaf.trace.dtype.kind != "U"


def to_read(rows: NDArray[np.int64]) -> None:
    """Turn rows into the places that `Resident.take` reads."""
    rows += 1


def to_write(ring: Ring, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """The places of these rows for `Resident.put`."""
    return np.where(rows < 0, len(ring.index.marks), rows) + 1


class Resident(Column):
    """`row_bytes` is what a row has on the device, in all such columns.

    Its slot is only a stand-in: True for an x that is not the next_x before it, and else False.
    A device's writer and reader see to all such columns at once, so that it is waited for once.
    """

    def __init__(self, leaf: Leaf, setup: ColumnSetup, device: Any, row_bytes: int) -> None:
        super().__init__(leaf, setup)
        self.slot = Trace((), "bool")
        self.device, self._row_bytes = device, row_bytes
        self._elements, self._dtype = math.prod(leaf.trace.shape), torch_dtype(leaf.trace.dtype)
        self._rows: Any = None

    @property
    def nbytes(self) -> int:
        return int(self._rows.nbytes)

    def resized(self, rows: int, moves: Sequence[tuple[slice, slice]]) -> Self:
        other, torch = copy.copy(self), sys.modules["torch"]
        shape, nbytes = (rows + 2, self._elements), (rows + 2) * self._row_bytes
        try:
            with torch.inference_mode(False):  # or no push outside that mode could change it
                if self.device.type == "cpu":  # numpy's pages are larger, and come when first used
                    memory.require(nbytes, "a buffer", "")
                    new = torch.from_numpy(np.zeros(shape, self.leaf.trace.dtype))
                else:
                    new = torch.zeros(shape, dtype=self._dtype, device=self.device)
                vars(other)["_rows"] = new = indexable(new)
        except (MemoryError, torch.OutOfMemoryError):
            raise MemoryError(
                f"a buffer of {rows:,} rows needs {nbytes:,} bytes on "
                f"{self.device}, which has less free. Lower the capacity, use smaller dtypes, or "
                "leave device= out."
            ) from None
        for to, source in moves:
            new[1:][to] = self._rows[1:][source]
        return other

    def take(self, places: Any) -> Any:
        """A tensor with the shape of `places` before the trace's own."""
        torch, out = sys.modules["torch"], None
        if self.device.type == "cpu":
            room = memory.empty((places.numel(), self._elements), self.leaf.trace.dtype)
            out = indexable(torch.from_numpy(room))
        taken = torch.index_select(self._rows, 0, places.view(-1), out=out)
        return taken.view(self._dtype).view(places.shape + self.leaf.trace.shape)

    def put(self, places: Any, values: Any) -> None:
        """It allocates nothing, if `values` are contiguous. Only the trash may come twice."""
        put_rows(self._rows, places, indexable(values).view(len(places), self._elements))

    def overwriter(
        self, ring: Ring, rows: NDArray[np.int64], values: Any
    ) -> Callable[[Ring], None]:
        """On a device any of duplicates might win, so all but the last go to the trash."""
        distinct, last = np.unique(rows[::-1], return_index=True)
        chosen = np.full(len(rows), -1, np.int64)
        chosen[::-1][last] = distinct
        places = on_device(to_write(ring, chosen), self.device)
        return lambda _: self.put(places, values)

    def saved_rows(self, ring: Ring) -> Any:
        return _OnHost(self._rows[1:], np.dtype(f"V{self.leaf.width}"))


class _OnHost:
    """Rows as `Column.slots` has them, for a slice or an array of indices. They cross each time."""

    def __init__(self, rows: Any, dtype: np.dtype[Any]) -> None:
        self._bytes = rows.view(sys.modules["torch"].uint8)
        self.dtype, self.itemsize = dtype, dtype.itemsize

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        return as_numpy(self._bytes[self._index(rows)]).view(self.dtype)[:, 0]

    def __setitem__(self, rows: Any, items: NDArray[Any]) -> None:
        given = sys.modules["torch"].from_numpy(items[:, None].view(np.uint8))
        self._bytes[self._index(rows)] = given.to(self._bytes.device)

    def _index(self, rows: Any) -> Any:
        return rows if isinstance(rows, slice) else on_device(rows, self._bytes.device)
