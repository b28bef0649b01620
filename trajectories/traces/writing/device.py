"""A write to traces on a device, which waits for it once.

device   convert ─ which steps follow on? ─┐                      ┌─ index_copy_
                    flags, rewards, where ─┴─ one copy ┐   ┌ rows ┘
host                                                   └ kernel
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import indexable, on_device, tensors_differ
from ..._util.devices import download, is_ordinary
from ..._util.trees import Path
from ...kernels.tables import Ring
from ..storage.column import Column
from ..storage.device import is_resident, to_read, to_write
from ..storage.index import Priorities, last_rows, rows_at
from ..storage.schema import Schema, Trace, twin_path
from ..storage.store import Finish
from .packers import Packer
from .steps import Steps
from .values import Lead, Mask, as_tensor


class _TensorPacker(Packer):
    def reshape(self, lead: Lead) -> None:
        self.lead, self.copy, self.dtype, self.limits = lead, None, None, {}

    def pack(self, value: Any, steps: Any) -> None:
        value = self.filled(value, steps)
        tensor = as_tensor(value, self.trace, self.path, self.lead, steps.device, steps.mask)
        self.borrow(tensor, steps)


class DeviceSteps(Steps):
    """The tensors that the host needs wait, and come down together."""

    def __init__(
        self, schema: Schema, priorities: Priorities | None, columns: Sequence[Column], device: Any
    ) -> None:
        self.device, self.waiting = device, list[tuple[Packer, Any]]()
        self._resident = {x.path: i for i, x in enumerate(schema.leaves) if is_resident(x)}
        super().__init__(schema, priorities, columns)
        self._encodings = [x for x in self._encodings if x[0] not in self._resident.values()]

    def _packer(self, path: Path, trace: Trace, now: Packer | None) -> Packer:
        kind = _TensorPacker if (now.path if now else path) in self._resident else Packer
        return kind(path, trace, now)

    def defers(self, packer: Packer, value: Any) -> bool:
        if is_there := is_ordinary(value) and value.device == self.device:
            self.waiting.append((packer, value))
        return is_there

    def _download(self) -> None:
        waiting, self.waiting = self.waiting, []
        for (packer, _), array in zip(waiting, download([x for _, x in waiting]), strict=True):
            packer.pack(array, self)

    def mask(self) -> Mask:
        if self.waiting and self.waiting[0][0] is self.where:
            self._download()
        return super().mask()

    def may_lack(self) -> NDArray[np.bool_]:
        self._download()
        return super().may_lack()

    def encode(self, ring: Ring, owners: NDArray[np.int64]) -> Finish:
        """It also allocates all that `_put` needs."""
        torch, shifted = sys.modules["torch"], []
        for path, place in self._resident.items():
            self.slots[path].values.array[()] = False
            if self.schema.leaves[place].shifted:
                self.slots[twin_path(path)].values.array[()] = False
                shifted.append(path)
        if shifted and self.count:
            self._compare(ring, owners, shifted)
        self._download()
        super().encode(ring, owners)
        self.inputs.placed = np.full(self.count, -1, np.int64)
        self._pinned, shape = self.device.type == "cuda", (3, self.count)
        self._sent = torch.empty(shape, dtype=torch.int64, device=self.device)
        self._places = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self._pinned)
        return (self._put,)

    def _compare(self, ring: Ring, owners: NDArray[np.int64], paths: list[Path]) -> None:
        """A stand-in is True where a step's x is not the next_x of its stream's step before."""
        to_read(rows := last_rows(ring.index, owners))
        newest, earlier = on_device(rows, self.device), None
        if self.count > len(np.unique(owners)):
            self.mask()
            earlier = on_device(_earlier(owners, self.where.values.array), self.device)
        for path in paths:
            now, later = (self._tensor(x).view(self.count, -1) for x in (path, twin_path(path)))
            before = ring.columns[self._resident[path]].take(newest).view(len(owners), -1)
            if earlier is not None:
                both = sys.modules["torch"].cat([indexable(before), indexable(later)])
                before = both.index_select(0, earlier).view(now.dtype)
            differs = tensors_differ(now, before, (self.count,))
            self.waiting.append((self.slots[path], differs.view(self.lead)))

    def _tensor(self, path: Path) -> Any:
        return self.packers[path].values.array

    def _put(self, ring: Ring) -> None:
        placed, streams = self.inputs.placed, len(ring.index.streams)
        own = rows_at(ring.index, placed >> 1)
        first = np.where(placed & 1, own, -1)
        after = np.where(placed < 0, -1, rows_at(ring.index, (placed >> 1) + streams))
        self._places.numpy()[...] = to_write(ring, np.stack([own, first, after]))
        own, first, after = self._sent.copy_(self._places, non_blocking=self._pinned)
        for path, place in self._resident.items():
            column = ring.columns[place]
            column.put(first if column.leaf.shifted else own, self._tensor(path))
            if column.leaf.shifted:
                column.put(after, self._tensor(twin_path(path)))


def _earlier(owners: NDArray[np.int64], where: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The place of each item's step before: among the owners' newest, and after those the items."""
    earlier = np.arange(where.size) % len(owners)
    items = np.flatnonzero(where)
    items = items[np.argsort(owners[earlier[items]], kind="stable")]
    follows = np.diff(owners[earlier[items]]) == 0
    earlier[items[1:][follows]] = len(owners) + items[:-1][follows]
    return earlier
