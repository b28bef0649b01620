"""What readers keep from one batch to the next, under one budget for the whole process."""

import itertools
import weakref
from typing import Any

#: What the process keeps for later batches, unless the newest needs over a sixth of it.
BUDGET = 1 << 28
_MOST_LAYOUTS = 32  # of one store

_caches: weakref.WeakValueDictionary[int, "Cache"] = weakref.WeakValueDictionary()
_clock = itertools.count()
_unchecked = 0  # bytes claimed since the budget was last checked


class Reusable:
    """Memory that a `Cache` keeps, and may forget."""

    nbytes = 0
    _grown = 0

    def claim(self, more: int) -> None:
        """Having grown by `more` bytes, make room by forgetting what grew longest ago."""
        global _unchecked
        self._grown, _unchecked = next(_clock), _unchecked + more
        if _unchecked < BUDGET // 64:
            return
        _unchecked = 0
        caches = [cache for ref in _caches.valuerefs() if (cache := ref())]
        kept = [(each, cache, key) for cache in caches for key, each in cache.copy().items()]
        total = 0
        for each, cache, key in sorted(kept, key=lambda entry: entry[0].age()):
            total += each.nbytes
            if total > max(BUDGET, 6 * more) and each is not self:
                cache.pop(key, None)

    def age(self) -> int:
        return -self._grown


class Cache(dict[Any, Any]):
    """One store's `Reusable`s."""

    def __init__(self) -> None:
        _caches[id(self)] = self

    def keep(self, key: Any, reusable: Any) -> Any:
        for old in list(self)[:-_MOST_LAYOUTS]:
            self.pop(old, None)
        self[key] = reusable
        reusable.claim(reusable.nbytes)
        return reusable
