"""Handing checked arrays to the write kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.jit import entry
from ..kernels.tables import INPUT, Inputs
from ..kernels.write import write
from ..nested import Path
from .convert import Lead
from .schema import twin
from .staging import Staging
from .storage import Storage

_MOST_STAGED = 1 << 18  # bytes a push; above it the extra copy costs more than it saves


class Writer:
    """What pushing into one storage needs, worked out once."""

    def __init__(self, storage: Storage, lead: Lead, grows: bool) -> None:
        leaves = self._leaves = storage.schema.leaves
        table = np.array([(*storage.place(i), 0, 0, 0) for i in range(len(leaves))], INPUT)
        rewards = [i for i, x in enumerate(leaves) if x.path == ("reward",) and not x.trace.shape]
        self._inputs = Inputs(
            leaves=table,
            shifted=sum(leaf.shifted for leaf in leaves),
            state=sum(leaf.path[0] == "state" for leaf in leaves),
            reward=rewards[0] if rewards else -1,
            grows=grows,
        )
        self.ring = storage.ring
        self.write = entry(write)
        #: Copies a step to where `staged` points, and says whether it could.
        self.stage: Callable[[dict[str, Any]], bool] = lambda step: False
        if sum(leaf.width for leaf in leaves) * len(storage.ring.streams) <= _MOST_STAGED:
            staging = Staging(storage.schema, lead)
            self.stage, self.staged = staging.put, self.inputs(staging.arrays)

    def inputs(self, arrays: Mapping[Path, NDArray[Any]]) -> Inputs:
        """A table that points at `arrays`, which the caller must keep alive while it is in use."""
        table = self._inputs.leaves.copy()
        table["source"] = [arrays[leaf.path].ctypes.data for leaf in self._leaves]
        table["nbytes"] = [arrays[leaf.path].nbytes for leaf in self._leaves]
        table["next_source"][: self._inputs.shifted] = [
            arrays[(twin(str(leaf.path[0])), *leaf.path[1:])].ctypes.data
            for leaf in self._leaves
            if leaf.shifted
        ]
        return self._inputs._replace(leaves=table)
