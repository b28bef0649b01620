"""Handing checked arrays to the write kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.jit import entry
from ..kernels.push import FROZEN_BYTES, Tables, freeze, push
from ..kernels.tables import INPUT, Inputs
from ..kernels.write import write
from ..nested import Path, leaves
from .convert import Lead
from .schema import twin
from .staging import KIND_ADDRESSES, Staging
from .storage import Storage

#: Told how many steps were written and how many episodes ended, while the lock is held.
Report = Callable[[int, int], None] | None


class Writer:
    """What pushing into one storage needs, worked out once."""

    def __init__(self, storage: Storage, lead: Lead, grows: bool) -> None:
        stored = storage.schema.leaves
        self._source_of = {path: i for i, (path, _) in enumerate(leaves(storage.schema.step))}
        table = []
        for i, (path, _, shifted) in enumerate(stored):
            following = self._source_of[(twin(str(path[0])), *path[1:])] if shifted else -1
            table.append((*storage.place(i), self._source_of[path], following))
        rewards = [i for i, x in enumerate(stored) if x.path == ("reward",) and not x.trace.shape]

        self.ring, self.write = storage.ring, entry(write)
        self.staging = Staging(storage.schema, lead)
        #: The step that `staging` was last given.
        self.staged = Inputs(
            leaves=np.array(table, INPUT),
            sources=self.staging.sources,
            tally=np.zeros(2, np.int64),
            shifted=sum(leaf.shifted for leaf in stored),
            state=sum(leaf.path[0] == "state" for leaf in stored),
            reward=rewards[0] if rewards else -1,
            grows=grows,
        )
        self.push, self.frozen = entry(push), np.zeros(FROZEN_BYTES, np.uint8)
        tables = Tables(self.staging.expected, KIND_ADDRESSES, self.ring, self.staged)
        entry(freeze)(tables, self.frozen)
        #: How many names a step has, if `push` can take it, which is if none is a structure.
        self.flat_size = len(self._source_of) if max(map(len, self._source_of)) == 1 else -1

    def report_late(self, report: Report) -> None:
        """Report a write whose result was lost, since Python raises a Ctrl-C as the kernel ends."""
        if report is not None and self.staged.tally[0]:
            report(*self.staged.tally.tolist())

    def inputs(self, arrays: Mapping[Path, NDArray[Any]]) -> Inputs:
        """Inputs that point at `arrays`, which `staging` then keeps alive."""
        self.staging.alive = arrays
        sources = [(arrays[path].ctypes.data, arrays[path].nbytes) for path in self._source_of]
        return self.staged._replace(sources=np.array(sources, np.int64))
