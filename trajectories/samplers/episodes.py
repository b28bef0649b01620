"""Whole episodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import built_in
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import episodes, random
from ..kernels.jit import entry
from ..kernels.tables import Windows
from ..traces.circular import CircularTraces, check_traces
from ..traces.gather import Request
from ..traces.selection import selection
from ..traces.store import Store
from .base import Names, Padding, WindowSampler


@built_in
class EpisodesSampler(WindowSampler):
    """Gives episodes, each as one window of a ragged batch, with `steps` and its first `key`.

    Priorities play no part. The other arguments are those of `BatchSampler`.

    Args:
        batch_size: how many to draw, uniformly and with replacement. None gives all, in order.
        partial: also admit open episodes, and what is left of half-overwritten ones.
    """

    _form = Request(("key", "steps"), ragged=True)
    _n = 2**62

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        partial: bool = False,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        self._partial = checks.flag("partial", partial)

    @property
    def partial(self) -> bool:
        """Whether open and half-overwritten episodes are admitted."""
        return self._partial

    def sample(self, traces: CircularTraces) -> Batch:
        """All admitted episodes, or `batch_size` of them."""
        with (store := check_traces(traces)).lock:
            keys = self._first_keys(store, self._size)
            if len(keys) == 0:
                raise NotEnoughData(self._why_none(store))
            return WindowSampler.gather(self, traces, keys)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The key of each admitted episode's first step."""
        with (store := check_traces(traces)).lock:
            return self._first_keys(store, 0)

    def _select_keys(self, store: Store, keys: NDArray[np.int64], size: int) -> Windows:
        check = entry(episodes.first_unadmitted)
        if (bad := check(store.filled_ring(), self.stack or 1, self._partial, keys)) >= 0:
            raise KeyError(f"key {keys[bad]} is not eligible: no admitted episode begins there.")
        return super()._select_keys(store, keys, size)

    def _first_keys(self, store: Store, draws: int) -> NDArray[np.int64]:
        """Of so many admitted episodes at random, or with 0 of all."""
        totals, rule = np.zeros(store.streams, np.int64), (self.stack or 1, self._partial)
        if store.ring is not None:
            entry(episodes.count_episodes)(store.ring, *rule, totals)
        if totals[-1] == 0:
            return totals[:0]
        if draws:
            selection(store, draws, self.stack or 1)  # which refuses a batch that cannot fit
            keys = np.empty(draws, np.int64)
            entry(random.fill_below)(self.random_stream, totals[-1], keys)
        else:
            keys = np.arange(totals[-1], dtype=np.int64)
        entry(episodes.find_episodes)(store.ring, *rule, totals, keys)
        return keys

    def _check_size(self, value: Any) -> int:
        return 0 if value is None else super()._check_size(value)

    def _why_none(self, store: Store) -> str:
        if self._partial or store.count() == 0:
            return super()._why_none(store)
        return (
            f"no finished episode is stored whole ({store.count()} steps stored). "
            "Pass partial=True to sample open and half-overwritten ones."
        )
