"""Knowing from a reference count that nobody uses an array's memory any more.

Every view, however derived, refers to the array that owns the memory, and every tensor to a view.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .probes import probe


class Watched:
    """The memory under a view. The views of it that exist by now are not counted as users."""

    __slots__ = ("_idle", "_owner")

    def __init__(self, view: NDArray[Any]) -> None:
        self._owner = view.base
        self._idle = sys.getrefcount(self._owner)

    def users(self) -> int:
        """Another thread may make this too high for a moment, but never too low."""
        return sys.getrefcount(self._owner) - self._idle


@probe("each view of an array counts as a reference to it", "each batch takes fresh memory")
def views_are_counted() -> bool:
    room = np.zeros(64, np.uint8)[8:]
    template = np.ndarray((2, 3), np.float32, room, 8)
    watched = Watched(room)
    views = [template.view(), template[:1].T[1:], np.ndarray(2, np.int8, room), template[0].data]
    counted = watched.users() == len(views)
    views.clear()
    return counted and watched.users() == 0
