"""A write to traces on a device, which waits for it once.

device   convert ─ which steps follow on? ─┐                      ┌─ index_copy_
                    flags, rewards, where ─┴─ one copy ┐   ┌ rows ┘
host                                                   └ kernel
"""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import indexable, on_device, tensors_differ
from ..._util.devices import download, is_ordinary
from ..._util.trees import Path, part_at, walk
from ..storage.column import Placed, last_rows
from ..storage.device import is_resident, to_read, to_write
from ..storage.schema import Schema, Trace, twin_path
from ..storage.store import Store
from .steps import Steps, conformed, parse_where
from .tensors import as_tensor
from .values import Lead, Mask, convert


class Arrival:
    """Checks an `outline`, and allocates all that storing it takes. Hold the lock until then.

    Attributes:
        steps: checked, with a tensor for each array that lies on the device.
        priority: as given, but on the host.
        differs: the stand-in of each such array.
    """

    def __init__(
        self, store: Store, streams: slice, axis: Lead, steps: Steps, where: Any, priority: Any
    ) -> None:
        schema: Any = steps.schema
        self._store, self._streams, lead, device = store, streams, steps.lead, store.device
        self._count, self._each = math.prod(lead), streams.stop - streams.start

        @functools.cache
        def mask() -> Mask:
            return None if where is None else parse_where(where, lead, axis)

        def on_its_device(value: Any, trace: Trace, path: Path) -> Any:
            if _resides(schema, path):
                return as_tensor(value, trace, path, lead, device, mask)
            given.append(value)
            return value

        def on_host(value: Any, trace: Trace, path: Path) -> Any:
            return value if _resides(schema, path) else convert(value, trace, path, lead, mask())

        given = [where, priority]  # what the host needs
        values = conformed(steps, mask, on_its_device)
        self._columns = [
            (
                place,
                part_at(values, x.path),
                part_at(values, twin_path(x.path)) if x.shifted else None,
            )
            for place, x in enumerate(schema.leaves)
            if is_resident(x)
        ]
        differs = self._compare(mask() if self._count > self._each else None)

        given = [x for x in (*given, *differs.values()) if is_ordinary(x) and x.device == device]
        arrays = dict(zip(map(id, given), download(given), strict=True))
        where, self.priority = (arrays.get(id(x), x) for x in (where, priority))
        values = walk(lambda _, x: arrays.get(id(x), x), values)
        values = conformed(steps._replace(values=values), mask, on_host)
        self.steps = steps._replace(values=values, where=mask())
        self.differs: dict[Path, NDArray[np.bool_]] = {
            schema.leaves[place].path: arrays.get(id(differs.get(place)), np.zeros(lead, bool))
            for place, *_ in self._columns
        }

        torch, shape = sys.modules["torch"], (len(Placed._fields), self._count)
        self._sent = torch.empty(shape, dtype=torch.int64, device=device)
        self._pinned = device.type == "cuda"
        self._places = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self._pinned)

    def _compare(self, where: Mask) -> dict[int, Any]:
        """For each shifted column, which steps' x is not the next_x of the stream's step before."""
        store, torch, found = self._store, sys.modules["torch"], {}
        shifted = [each for each in self._columns if each[2] is not None and self._count]
        if shifted and store.schema:
            to_read(rows := last_rows(store.ring, self._streams))
            newest = on_device(rows, store.device)
        if shifted and where is not None:  # the place of the step before, among `newest` and these
            places = np.arange(-self._each, self._count).reshape(-1, self._each) + self._each
            places[1:][~where.reshape(-1, self._each)] = 0
            earlier = on_device(np.maximum.accumulate(places)[:-1].ravel(), store.device)
        for place, *both in shifted:
            now, later = (indexable(x).view(self._count, -1) for x in both)
            before = now[: self._each]
            if store.schema:
                before = indexable(store.ring.kinds[place].take(newest)).view(self._each, -1)
            if self._count > self._each:
                before = torch.cat([before, later])
                before = before[: self._count] if where is None else before.index_select(0, earlier)
            found[place] = tensors_differ(now, before, (self._count,))
        return found

    def store(self, placed: Placed) -> None:
        ring = self._store.ring
        self._places.numpy()[...] = to_write(ring, np.stack(placed))
        own, first, after = self._sent.copy_(self._places, non_blocking=self._pinned)
        for place, now, later in self._columns:
            ring.kinds[place].put(own if later is None else first, now)
            if later is not None:
                ring.kinds[place].put(after, later)


def _resides(schema: Schema, path: Path) -> bool:
    return is_resident(schema.leaves[schema.column(path)])
