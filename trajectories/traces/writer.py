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
        leaves = storage.schema.leaves
        self._leaves = [
            (storage.place(i), path, (twin(str(path[0])), *path[1:]) if shifted else None)
            for i, (path, _, shifted) in enumerate(leaves)
        ]
        rewards = [i for i, x in enumerate(leaves) if x.path == ("reward",) and not x.trace.shape]
        shifted = sum(leaf.shifted for leaf in leaves)
        state = sum(leaf.path[0] == "state" for leaf in leaves)
        self._roles = shifted, state, rewards[0] if rewards else -1, grows
        self.ring = storage.ring
        self.write = entry(write)
        #: Copies a step to where `staged` points, and says whether it could.
        self.stage: Callable[[dict[str, Any]], bool] = lambda step: False
        if sum(leaf.width for leaf in leaves) * len(storage.ring.streams) <= _MOST_STAGED:
            staging = Staging(storage.schema, lead)
            self.stage, self.staged = staging.put, self.inputs(staging.arrays)

    def inputs(self, arrays: Mapping[Path, NDArray[Any]]) -> Inputs:
        """A table that points at `arrays`, which the caller must keep alive while it is in use."""
        table = []
        for place, path, next_path in self._leaves:
            next_source = arrays[next_path].ctypes.data if next_path else 0
            table.append((*place, arrays[path].ctypes.data, next_source, arrays[path].nbytes))
        return Inputs(np.array(table, INPUT), *self._roles)
