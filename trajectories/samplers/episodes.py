"""Whole episodes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import built_in
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import episodes, random
from ..kernels.native.jit import entry
from ..kernels.tables import Windows
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.reader import Request
from ..traces.storage.store import Store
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
            choose = functools.partial(self._draw_indices, store)
            keys = store.episode_starts(self._history(), self._partial, choose)
            if len(keys) == 0:
                raise NotEnoughData(self._why_none(store))
            return WindowSampler.gather(self, traces, keys)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The key of each admitted episode's first step."""
        return check_traces(traces).episode_starts(self._history(), self._partial)

    def _select_keys(self, store: Store, keys: NDArray[np.int64], size: int) -> Windows:
        check = entry(episodes.first_unadmitted)
        if (bad := check(store.filled_ring(), self.stack or 1, self._partial, keys)) >= 0:
            raise KeyError(f"key {keys[bad]} is not eligible: no admitted episode begins there.")
        return super()._select_keys(store, keys, size)

    def _draw_indices(self, store: Store, count: int) -> NDArray[np.int64]:
        if not self._size:
            return np.arange(count)
        self._selection(store, self._size)  # which refuses a batch that cannot fit
        entry(random.fill_below)(
            self.random_stream, count, indices := np.empty(self._size, np.int64)
        )
        return indices

    def _check_size(self, value: Any) -> int:
        return 0 if value is None else super()._check_size(value)

    def _why_none(self, store: Store) -> str:
        if self._partial or store.count() == 0:
            return super()._why_none(store)
        return (
            f"no finished episode is stored whole ({store.count()} steps stored). "
            "Pass partial=True to sample open and half-overwritten ones."
        )
