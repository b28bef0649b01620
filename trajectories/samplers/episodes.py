"""Whole episodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import episodes, random
from ..kernels.jit import entry
from ..traces.circular import CircularTraces
from ..traces.convert import convert_keys
from .base import Names, Padding, WindowSampler, check_traces


class EpisodesSampler(WindowSampler):
    """Gives episodes, each as one window of a ragged batch, with `steps` and its first `key`.

    Priorities play no part. The other arguments are those of `BatchSampler`.

    Args:
        batch_size: how many to draw, uniformly and with replacement. None gives all, in order.
        partial: also admit open episodes, and what is left of half-overwritten ones.
    """

    _form = "ragged"
    _weighted = False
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
        with check_traces(traces)._lock:
            count, size = self._count(traces), self._request.size
            if count == 0:
                raise NotEnoughData(self._why_none(traces))
            if size:
                traces._reader(self._request)  # which refuses a batch that cannot fit
                indices = np.empty(size, np.int64)
                entry(random.fill_below)(self._random, count, indices)
            else:
                indices = np.arange(count, dtype=np.int64)
            return super().gather(traces, self._first_keys(traces, indices))

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The key of each admitted episode's first step."""
        with check_traces(traces)._lock:
            return self._first_keys(traces, np.arange(self._count(traces), dtype=np.int64))

    def gather(self, traces: CircularTraces, keys: Any) -> Batch:
        """The episodes that begin at `keys`. One that is not eligible raises `KeyError`."""
        keys = convert_keys(keys)
        with check_traces(traces)._lock:
            bad = keys[~np.isin(keys, self.eligible(traces))]
            if len(bad):
                raise KeyError(f"key {bad[0]} is not eligible: no admitted episode begins there.")
            return super().gather(traces, keys)

    def _count(self, traces: CircularTraces) -> int:
        if traces._bound is None:
            return 0
        ring = traces._storage().ring
        return entry(episodes.count_episodes)(ring, self.stack or 1, self._partial)

    def _first_keys(self, traces: CircularTraces, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        order, found, keys = np.argsort(indices), np.empty_like(indices), np.empty_like(indices)
        if len(indices):
            ring, find = traces._storage().ring, entry(episodes.find_episodes)
            find(ring, self.stack or 1, self._partial, indices[order], found)
        keys[order] = found
        return keys

    def _check_size(self, value: Any) -> int:
        return 0 if value is None else super()._check_size(value)

    def _why_none(self, traces: CircularTraces) -> str:
        if self._partial or len(traces) == 0:
            return super()._why_none(traces)
        return (
            f"no finished episode is stored whole ({len(traces)} steps stored). "
            "Pass partial=True to sample open and half-overwritten ones."
        )
