"""Writing the columns that lie outside the ring: stage, let the kernel place, and then store."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._util.trees import Path, part_at, walk
from ...kernels.address import rows_placed
from ...kernels.native.jit import entry
from ..storage.coded import Coded
from ..storage.column import Outside, Placed
from ..storage.schema import twin_path
from ..storage.store import Store
from .steps import Steps


class Staged:
    """Parsed steps, of which all that can fail is done.

    Attributes:
        values: those for the write kernel, with stand-ins.
        placed: for that kernel to fill.
    """

    def __init__(self, store: Store, steps: Steps, times: int, streams: range) -> None:
        self._store, self._streams, self._stores = store, streams, list[Callable[[Placed], None]]()
        where = np.ones(steps.lead, bool) if steps.where is None else steps.where
        where = where.reshape(times, len(streams))
        self.placed, stand_ins = np.full(where.size, -1, np.int64), {}

        def by_item(path: Path) -> Any:
            value = part_at(steps.values, path)
            return value.reshape(*where.shape, *value.shape[len(steps.lead) :])

        for column in store.ring.kinds:
            if isinstance(column, Outside):
                path, shifted = column.leaf.path, column.leaf.shifted
                if isinstance(column, Coded):
                    both = by_item(path), by_item(twin_path(path)) if shifted else None
                    differs, stores = column.stage(*both, streams.start, where)
                    self._stores.append(stores)
                else:
                    differs = steps.arrival.differs[path]
                stand_ins[path] = differs.reshape(steps.lead)
                if shifted:
                    stand_ins[twin_path(path)] = np.zeros(steps.lead, differs.dtype)
        if steps.arrival:
            self._stores.append(steps.arrival.store)
        self.values = walk(stand_ins.get, steps.values)

    def store(self) -> None:
        """Put the steps where the kernel has placed them, if it has."""
        rows, streams = np.empty(3 * len(self.placed), np.int64), self._streams
        entry(rows_placed)(self._store.ring.index, streams.start, len(streams), self.placed, rows)
        for stores in self._stores:
            stores(Placed(*rows.reshape(3, len(self.placed))))
