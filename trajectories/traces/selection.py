"""Selecting the starts of a batch: at random, or by key."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels import select
from ..kernels.jit import entry
from ..kernels.tables import WINDOW_BYTES, Draw, Ring, Windows, make_windows
from .outputs import Reusable, require
from .store import Store


class Selection(Reusable):
    """Room for `size` windows whose starts have their `history`. The caller holds the lock."""

    def __init__(self, store: Store, size: int, history: int) -> None:
        store.filled_ring()
        prioritized = store.priorities is not None
        # Traces that grow overwrite nothing, so no step of theirs lacks its history.
        parked = store.streams * min(history, store.size or 0) * prioritized
        self.nbytes = (WINDOW_BYTES + 8 * prioritized) * size + 8 * (store.streams + parked)
        require(self.nbytes)
        self.windows = make_windows(size)
        self.draw = Draw(
            windows=self.windows,
            history=history,
            totals=np.zeros(store.streams, np.int64),
            counted=np.full(1, -1),
            masses=np.zeros(size * prioritized),
            parked=np.zeros(parked),
        )

    @functools.cached_property
    def _kernel(self) -> Any:
        return entry(select.by_priority if len(self.draw.masses) else select.uniformly)

    def at_random(self, ring: Ring, random: NDArray[np.uint64], count: int) -> bool:
        """Draw so many starts, by priority if there are any. False: none is eligible."""
        return self._kernel(ring, self.draw, random, count)

    def by_key(self, store: Store, keys: NDArray[np.int64]) -> Windows:
        if (bad := entry(select.by_key)(store.ring, self.draw, keys)) >= 0:
            raise KeyError(
                f"key {keys[bad]} is not eligible: it names no stored step, or one whose stack of "
                "frames or burn-in was overwritten."
            )
        return self.windows


def selection(store: Store, size: int, history: int) -> Selection:
    key = size, history
    return store.cache.get(key) or store.cache.keep(key, Selection(store, size, history))
