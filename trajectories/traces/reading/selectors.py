"""Selecting the starts of a batch: at random, or by key."""

import numpy as np
from numpy.typing import NDArray

from ...kernels import select, sieve
from ...kernels.eligible import Rule, candidates_for, too_rare, up_to_date
from ...kernels.tables import WINDOW_BYTES, Index, Random, make_windows
from ..storage.index import empty_tree
from ..storage.memory import require_for_batch
from ..storage.store import Store

_POOL = 1024  # steps that a later round draws at least, where not all are starts


class Starts:
    """The starts that one `Rule` admits. The caller holds the lock.

    Each selector puts its choice into `windows`, and returns how many it chose.
    """

    def __init__(self, store: Store, rule: Rule) -> None:
        self.rule, self._candidates = rule, candidates_for(rule, store.streams)
        self._draw = select.by_priority if store.priorities else select.uniformly
        #: Where not every step is a start, it draws steps and keeps those that are.
        self._steps: Starts | None = None
        if rule.ahead:
            self._steps = Starts(store, Rule(rule.stack, rule.back, newest=rule.newest))
        self._sifts = bool(store.priorities and rule.newest)  # older steps may have all the mass
        self._sieve: sieve.Sieve | None = None
        self.windows, self._size, self.nbytes = make_windows(0), 0, 0

    def set_newest(self, newest: int) -> None:
        """From one number above 0 to another. What it knows of the streams stays."""
        self._candidates.counted[0] = -1
        self._candidates.newest = newest
        if self._steps is not None:
            self._steps.set_newest(newest)
        self.rule = self.rule._replace(newest=newest)

    def reserve(self, count: int) -> None:
        """Have so many windows, or refuse a batch that cannot fit."""
        if count > self._size:
            require_for_batch(2 * WINDOW_BYTES * count)  # a plan takes about as much again
            self.windows, self._size, self.nbytes = make_windows(count), count, WINDOW_BYTES * count

    def at_random(self, store: Store, random: Random, count: int) -> int:
        """With replacement, by priority if there are any. It chooses fewer if there is no start."""
        if count > self._size:
            self.reserve(count)
        candidates, windows = up_to_date(self._candidates, store.ring.index), self.windows.handle
        if self._sifts:
            done = 0
        elif self._steps is None:
            done = self._draw(store.ring.index.handle, candidates, windows, random, 0, count)
        else:
            done = self._from_steps(self._steps, store, random, count)
        if done < count:
            tree = self._tree(store)
            return select.by_priority(tree.handle, candidates, windows, random, done, count)
        return done

    def by_key(self, store: Store, keys: NDArray[np.int64]) -> int:
        """Those that are eligible, in order."""
        self.reserve(len(keys))
        return self._add(store, np.array(keys, np.int64), 0, len(keys))

    def _add(self, store: Store, keys: NDArray[np.int64], done: int, count: int) -> int:
        index, candidates = store.ring.index, up_to_date(self._candidates, store.ring.index)
        return select.by_key(index.handle, candidates, self.windows.handle, keys, done, count)

    def mass(self, store: Store) -> float:
        """Their chances of a draw in all. Without priorities each has 1."""
        if not store.priorities and self.rule == Rule(self.rule.stack):
            return float(store.count(self.rule.stack))
        tree = store.ring.index if self.rule == Rule() else self._tree(store)
        return float(tree.sums[tree.levels[-1] :].sum())

    def _from_steps(self, steps: "Starts", store: Store, random: Random, count: int) -> int:
        done, spent, draws = 0, 0, count + count // 4 + 8
        most = max(draws, _POOL)
        while done < count and not too_rare(done, spent):
            drawn = steps.at_random(store, random, draws)
            done = self._add(store, steps.windows.key[:drawn], done, count)
            spent, draws = spent + draws, min(2 * draws, most)
        return done

    def _tree(self, store: Store) -> Index:
        """The index, with a tree in which only these starts have mass."""
        index, known = store.ring.index, self._sieve
        if known is None or known.tree.streams is not index.streams:
            lows, ends = np.full((2, store.streams), 2**62, np.int64)  # nothing has been sifted
            tree, seen = index.but(**empty_tree(len(index.marks))), index.changes.copy()
            known = self._sieve = sieve.Sieve(tree=tree, seen=seen, lows=lows, ends=ends)
        sieve.catch_up(index.handle, up_to_date(self._candidates, index), known.handle)
        return known.tree


def starts_of(store: Store, rule: Rule, sampler: object = None) -> Starts:
    """Samplers share them, unless they have a `newest`, which each may keep changing."""
    key = (rule[:-1], id(sampler)) if rule.newest else rule
    starts = store.selectors.get(key) or store.selectors.keep(key, Starts(store, rule))
    if starts.rule.newest != rule.newest:
        starts.set_newest(rule.newest)
    return starts
