"""The kind of column whose values stay outside the traces, such as frames in a video."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...kernels.tables import Ring
from ...kernels.write import Encoding
from .column import Codes, ColumnSetup, Encoder, Later, Wanted, places_by_row
from .schema import Kind, Leaf, Trace


class External(Kind):
    """Values that lie elsewhere, each under a positive number. A write gives those as `Codes`.

    A pickle of the traces has this object, and a checkpoint cannot.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def fetch(self, numbers: list[int], places: list[NDArray[Any]]) -> None:
        """Put the values of these sorted numbers there. Several threads may call it at once."""
        raise NotImplementedError

    def refuse(self, what: str) -> NoReturn:
        raise RuntimeError(
            f"these traces {what}, since they only refer to {self}. Copy them to traces of your "
            "own with extend_from, which decodes them."
        )

    def make_column(self, leaf: Leaf, setup: ColumnSetup) -> "_Numbers":
        return _Numbers(leaf, setup, self)


class _Numbers(Encoder):
    lossy = True  # so that a copy to traces of the same kind carries the numbers

    def __init__(self, leaf: Leaf, setup: ColumnSetup, kind: External) -> None:
        super().__init__(leaf, setup)
        self.slot = self.saved = Trace((), "int64")
        self._kind = kind

    def encode(self, ring: Ring, given: Encoding, owners: NDArray[np.int64]) -> None:
        for values, slots in (given.now, given.slots), (given.later, given.later_slots):
            if not isinstance(values.array, Codes):
                self._kind.refuse("take no pushes")
            slots.array.reshape(-1)[:] = values.array.items

    def codes_at(self, ring: Ring, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.typed_slots(ring)[rows]

    def last_pushed(self, ring: Ring, owner: int) -> None:
        """Nothing was."""

    def read(self, ring: Ring, wanted: Wanted, later: Later) -> None:
        places = places_by_row(wanted, self.leaf.trace)
        ordered = sorted(
            zip(self.codes_at(ring, np.array([*places], "i8")).tolist(), places, strict=True)
        )

        def fetch() -> None:
            self._kind.fetch([x for x, _ in ordered], [places[row][0] for _, row in ordered])
            for first, *others in places.values():
                for other in others:
                    other[...] = first

        later.append(fetch)
