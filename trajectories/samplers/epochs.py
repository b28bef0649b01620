"""Going through the starts once each."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from ..errors import NotEnoughData

Item = TypeVar("Item")


class Epoch(Generic[Item]):
    """Batches that have each start once. Every loop over it takes them in the same order.

    A start that has gone meanwhile is skipped, and so is a batch that has none left.
    """

    def __init__(self, count: int, make: Callable[[int], Any], deliver: Any = None) -> None:
        """`make(number)` gives a batch, or raises `NotEnoughData`. `deliver` is like `_in_turn`."""
        self._count, self._make, self._deliver = count, make, deliver or _in_turn

    def through(self, deliver: Any) -> "Epoch[Any]":
        return Epoch(self._count, self._make, deliver)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return self._deliver(self._count, self._make)

    def __repr__(self) -> str:
        return f"Epoch({self._count} batches)"


def _in_turn(count: int, make: Callable[[int], Any]) -> Iterator[Any]:
    for number in range(count):
        try:
            batch = make(number)
        except NotEnoughData:
            continue
        yield batch


def check_part(part: Any) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise TypeError(f"part must be a pair (rank, count), but got {part!r}.")
    count = checks.integer("the count in part", part[1])
    return checks.integer(f"the rank in part={part!r}", part[0], 0, count - 1), count


def share_of(keys: NDArray[np.int64], rank: int, count: int) -> NDArray[np.int64]:
    """One of `count` runs of equal length. What is left over is in none."""
    length = len(keys) // count
    return keys[rank * length : (rank + 1) * length]
