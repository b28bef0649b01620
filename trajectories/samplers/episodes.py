"""Whole episodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import built_in
from ..errors import NotEnoughData
from ..kernels import episodes, random
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.plans import RaggedPlan, Request
from ..traces.reading.selectors import Starts
from ..traces.storage.store import Store
from .base import Names, Padding, WindowSampler


@built_in
class EpisodesSampler(WindowSampler):
    """Gives episodes, each as one window of a ragged batch, with `steps` and its first `key`.

    Priorities play no part. The other arguments are those of `BatchSampler`.

    Args:
        batch_size: how many to draw, uniformly and with replacement. None gives all, in order.
            Where nearly all episodes were dropped, each batch lists those that are left.
        partial: also admit open episodes, and what is left of half-overwritten ones.
    """

    _form = Request(RaggedPlan, weighted=False)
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

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The key of each admitted episode's first step."""
        return check_traces(traces).episode_starts(self._rule.stack, self._partial)

    def select_starts(self, store: Store, starts: Starts) -> int:
        admitted, size = (self._rule.stack, self._partial), self._size
        if size is not None:
            starts.reserve(size)  # which refuses a batch that cannot fit
            totals, keys = store.episode_totals(*admitted), np.empty(size, np.int64)
            arguments = *admitted, totals, self.random_stream, keys
            if episodes.draw_episodes(store.ring.index.handle, *arguments) == size:
                return starts.by_key(store, keys)
        every = store.episode_starts(*admitted)
        if len(every) == 0:
            raise NotEnoughData(self._why_none(store))
        if size is None:
            return starts.by_key(store, every)
        random.fill_below(self.random_stream, len(every), keys)  # nearly all were dropped
        return starts.by_key(store, every[keys])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_newest" not in state:  # before format 3, 0 stood for all
            self._size = self._size or None

    def _select_remaining(self, keys: NDArray[np.int64], store: Store, starts: Starts) -> int:
        keys = keys.copy()
        episodes.mark_admitted(store.ring.index.handle, self._rule.stack, self._partial, keys)
        return starts.by_key(store, keys)

    def _why_not(self) -> str:
        return "no admitted episode begins there."

    def _check_size(self, value: Any) -> int | None:
        return None if value is None else super()._check_size(value)

    def _why_none(self, store: Store) -> str:
        if self._partial or store.count() == 0:
            return super()._why_none(store)
        return (
            f"no finished episode is stored whole ({store.count()} steps stored). "
            "Pass partial=True to sample open and half-overwritten ones."
        )
