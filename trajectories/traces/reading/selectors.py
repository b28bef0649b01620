"""Selecting the starts of a batch: at random, or by key."""

import numpy as np
from numpy.typing import NDArray

from ...kernels import select
from ...kernels.cut import cut_windows
from ...kernels.native.jit import entry
from ...kernels.tables import WINDOW_BYTES, Draw, Windows, make_windows
from ..storage.cache import Reusable
from ..storage.store import Store
from .outputs import require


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
        #: The kernels that draw starts, by priority if there are any, and that cut their windows.
        self.at_random = entry(select.by_priority if prioritized else select.uniformly)
        self.cut = entry(cut_windows)
        self.draw = Draw(
            windows=self.windows,
            history=history,
            totals=np.zeros(store.streams, np.int64),
            counted=np.full(1, -1),
            masses=np.zeros(size * prioritized),
            parked=np.zeros(parked),
        )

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
