"""Dense sequences of one length, for recurrent agents and world models."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import built_in
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import random, sequences
from ..kernels.native.jit import entry
from ..kernels.tables import Windows
from ..traces import address
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.reader import Request, Sequence, gatherer, shape_of
from ..traces.storage.store import Store
from .base import Names, Padding, WindowSampler

Ends = Literal["inside", "pad", "cross"]

_CANDIDATES = 1024  # that a later round draws at least
_HOPELESS = 4096  # draws without a start, after which it looks whether there is any


@built_in
class SequenceSampler(WindowSampler):
    """Gives every trace as a dense array `[batch_size, burn_in + n, …]`.

    The drawn step, the start, is at index `burn_in`. Places that hold no step are zeros.

        episodes   a b c | x y      n = 3, burn_in = 1, "." holds no step
        inside     .abc
        pad        .abc  abc.  bc..  .xy.  xy..
        cross      .abc  abcx  bcxy

    For each place, `valid` says whether it holds a step, `first` whether that begins its episode,
    and `step_key` is its key or -1. `steps` counts the valid places from the start on. The other
    arguments are those of `BatchSampler`.

    Args:
        n: the places from the start on.
        ends: "inside" draws only starts with `n` steps left in their episode (TD-MPC2, action
            chunks). "pad" draws any, and fills up with zeros (R2D2). "cross" goes on into the
            stream's next episode (Dreamer).
        burn_in: the places before the start: earlier steps of its episode, or with "cross" of
            its stream. A start is not drawn if one of them was overwritten.
        once: traces that come as `[batch_size, …]`, from the first valid place, such as a stored
            recurrent state.
    """

    _form = Request(("key", "steps", "weight"))

    def __init__(
        self,
        *,
        n: int,
        batch_size: int,
        ends: Ends = "inside",
        burn_in: int = 0,
        once: Names = (),
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        if not isinstance(ends, str) or ends not in sequences.ENDS:
            raise ValueError(f"ends must be 'inside', 'pad' or 'cross', but got {ends!r}.")
        self._ends, self._once = ends, checks.paths("once", () if once is None else once)
        self._burn_in = checks.integer("burn_in", burn_in, least=0, most=2**40)
        self.n = n

    @property
    def n(self) -> int:
        """The places from the start on. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n = checks.integer("n", value, most=2**40)
        sequence = Sequence(self._n, self._burn_in, self._ends, self._once)
        self._request = self._request._replace(sequence=sequence)

    @property
    def ends(self) -> Ends:
        """What happens at an episode's end."""
        return self._ends

    @property
    def burn_in(self) -> int:
        """The places before the start."""
        return self._burn_in

    @property
    def once(self) -> tuple[Any, ...]:
        """The traces that come from the first valid place only."""
        return self._once

    def sample(self, traces: CircularTraces) -> Batch:
        """Draw a batch, with replacement: uniformly, or by priority if the traces have them."""
        store, count, request = check_traces(traces), self._size, self._request
        with store.lock:
            if store.ring is None:
                raise NotEnoughData(self._why_none(store))
            reader, chosen = gatherer(store, request, count, count), self._selection(store, count)
            keys = chosen.windows.key
            if not self._draw_fitting(store, reader.shape, keys):
                keys[:] = self._draw_listed(store, count)
            return reader.gather(store, chosen.by_key(store, keys), count, 0, 1.0)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The keys that can be drawn, in the order of `traces[name]`."""
        return self._listed(check_traces(traces))

    def eligible_mass(self, store: Store) -> float:
        with store.lock:
            mass = entry(sequences.fitting_mass)
            return 0.0 if store.ring is None else mass(store.ring, shape_of(self._request))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.n = self._n

    def _history(self) -> int:
        return (self.stack or 1) + self._burn_in

    def _draw_fitting(self, store: Store, shape: sequences.Shape, keys: NDArray[np.int64]) -> bool:
        """Draw steps and keep those that fit, unless listing all that do would be quicker."""
        draws = len(keys) + len(keys) // 4 + 8
        pool, keep = self._selection(store, max(draws, _CANDIDATES)), entry(sequences.keep_fitting)
        done, spent, most = 0, 0, math.inf
        while spent < most and pool.at_random(store.ring, pool.draw, self.random_stream, draws):
            done = keep(store.ring, shape, pool.windows.key, draws, keys, done)
            if done == len(keys):
                return True
            if not done and spent <= _HOPELESS < spent + draws and not self.eligible_mass(store):
                break
            if spent <= store.streams < spent + draws:  # only now is a look at each worth its time
                most = _CANDIDATES + store.count() + 8 * len(keys)
            spent, draws = spent + draws, min(2 * draws, len(pool.windows.key))
        return False

    def _draw_listed(self, store: Store, count: int) -> NDArray[np.int64]:
        if not self.eligible_mass(store):
            raise NotEnoughData(self._why_none(store))
        keys = self._listed(store)
        totals = np.cumsum(store.masses(keys))
        entry(random.fill_below)(self.random_stream, 2**52, draws := np.empty(count, np.int64))
        return keys[np.searchsorted(totals / totals[-1], draws / 2**52, side="right")]

    def _listed(self, store: Store) -> NDArray[np.int64]:
        with store.lock:
            keys = store.keys(self._history())
            return keys[: self._keep(store, keys, keys)] if len(keys) else keys

    def _keep(self, store: Store, keys: NDArray[np.int64], kept: NDArray[np.int64]) -> int:
        keep, shape = entry(sequences.keep_fitting), shape_of(self._request)
        return keep(store.ring, shape, keys, len(keys), kept, 0)

    def _select_keys(self, store: Store, keys: NDArray[np.int64], size: int) -> Windows:
        windows, kept = super()._select_keys(store, keys, size), np.full_like(keys, -1)
        if (count := self._keep(store, keys, kept)) < len(keys):
            bad = keys[np.flatnonzero(np.append(keys[:count] != kept[:count], True))[0]]
            raise KeyError(
                f"key {bad} is not eligible: it lacks {self._n} stored steps from it on, or its "
                "burn-in was overwritten."
            )
        return windows

    def _batch(self, store: Store, windows: Windows, count: int, size: int) -> Batch:
        return gatherer(store, self._request, size, size).gather(store, windows, count, 0, 1.0)

    def _why_none(self, store: Store) -> str:
        if store.priorities and not store.priorities.eps and len(self._listed(store)):
            return super()._why_none(store)
        where, crosses = address.locate(store, store.episode_starts()), self._ends == "cross"
        runs = np.bincount(where.stream, where.after + 1) if crosses else where.after + 1
        longest, rows = int(runs.max(initial=0)), self._history() + self._n
        lost = " whose burn-in and stacks are still stored" if self._burn_in or self.stack else ""
        cure = " Lower n, or pass ends='pad'." if longest < self._n and self._ends != "pad" else ""
        if store.size and store.size < rows:
            cure = f" Each stream has only {store.size} rows: raise the capacity."
        return (
            f"there is no start of a sequence of n={self._n} steps{lost}: the longest stored run "
            f"of one {'stream' if crosses else 'episode'} has {longest} steps." + cure
        )
