"""From a plan to a batch: each column copies its rows into one block of output memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import leaves, nester
from ...batch import Batch, batch_of
from ...errors import NotEnoughData
from ...kernels import address, gather, threads
from ...kernels.native.jit import entry
from ...kernels.tables import Ring, Windows, make_windows
from ...ragged import trusted
from ..storage.column import Outside
from ..storage.memory import round_up
from ..storage.store import Store
from .outputs import OutputPool, Slot
from .plans import RaggedPlan, Request, Rows, StepsPlan

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once

#: What is left to do to a batch, such as decoding its pictures, once the lock is let go.
Later = list[Callable[[], None]]


class Reader(OutputPool):
    """Builds the batches of one request, of up to `size` starts, or if ragged `room` steps."""

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        if not store.schema:
            raise NotEnoughData("nothing has been pushed yet.")
        self._plan = plan = request.plan(store, request, size, room)
        paths, outputs = zip(*leaves(plan.outputs), strict=True)
        flat = all(len(path) == 1 for path in paths)
        self._names = list(enumerate(path[0] if flat else i for i, path in enumerate(paths)))
        self._blank: Any = dict.fromkeys(name for _, name in self._names)
        self._nest, self._full = None if flat else nester(plan.outputs), size
        self._is_trace = [isinstance(output, Rows) for output in outputs]

        slots, made, nbytes, self._sample_bytes = [], [], 0, 0
        self._outside: dict[int, list[tuple[NDArray[np.int64], int]]] = {}  # rows, and their slot
        tables: dict[Any, list[tuple[int, ...]]] = {None: []}  # by the kernel that reads them
        for output in outputs + ((plan.offsets,) if isinstance(plan, RaggedPlan) else ()):
            if isinstance(output, Rows):
                column, rows = store.ring.kinds[output.column], output.rows
                trace, each = column.leaf.trace, math.prod(rows.shape[1:])
                slots.append(Slot(rows.shape + trace.shape, trace.dtype, nbytes))
                if isinstance(column, Outside):
                    self._outside.setdefault(output.column, []).append((rows, len(slots) - 1))
                else:
                    table = tables.setdefault(column.read, [])
                    table.append((output.column, rows.ctypes.data, each, nbytes))
                    self._sample_bytes += each * trace.nbytes
            else:
                slots.append(Slot(output.shape, output.dtype, nbytes))
                made.append((output.ctypes.data, output.nbytes, nbytes))
            nbytes += round_up(math.prod(slots[-1].shape) * slots[-1].dtype.itemsize)
        super().__init__(nbytes, slots, plan.nbytes)
        shared: Any = {"made": np.array(made, gather.MADE)}
        shared["chunk"] = max(_CHUNK_BYTES // max(self._sample_bytes, 1), 1)
        self._passes = [
            (
                read or entry(gather.copy_rows),
                gather.Outputs(leaves=np.array(sorted(table), gather.OUTPUT), **shared),
            )
            for read, table in tables.items()
        ]

    def read(
        self,
        store: Store,
        windows: Windows,
        count: int,
        used: int,
        n: int,
        gamma: float,
        later: Later,
    ) -> Batch:
        """The batch of `count` windows. `used` is that too, or if they are ragged their steps."""
        ring, block = store.ring, self.take()
        self._plan.fill(store, windows, count, used, n, gamma)
        if used * self._sample_bytes < threads.WORTHWHILE:
            for kernel, outputs in self._passes:
                kernel(ring, outputs, 0, used, block.bytes)
        else:
            threads.share(
                functools.partial(self._copy, ring, block.bytes), used, used * self._sample_bytes
            )

        arrays, traces = block.arrays, self._blank.copy()
        if self._outside:
            for column, pairs in self._outside.items():
                later.append(
                    ring.kinds[column].fetch([(x[:used], arrays[i][:used]) for x, i in pairs])
                )
        if self._plan.ragged:
            offsets = arrays[-1][: count + 1]
            for place, name in self._names:
                is_trace, array = self._is_trace[place], arrays[place]
                traces[name] = trusted(array[:used], offsets) if is_trace else array[:count]
        elif count == self._full:
            for place, name in self._names:
                traces[name] = arrays[place].view()
        else:
            for place, name in self._names:
                traces[name] = arrays[place][:count]
        return batch_of(self._nest(iter(traces.values())) if self._nest else traces)

    def _copy(self, ring: Ring, out: NDArray[np.uint8], low: int, high: int) -> None:
        for kernel, outputs in self._passes:
            kernel(ring, outputs, low, high, out)


def reader_of(store: Store, request: Request, size: int, room: int) -> Reader:
    key = request, size, room
    return store.readers.get(key) or store.readers.keep(key, Reader(store, *key))


def read(
    store: Store, keys: NDArray[np.int64], names: tuple[Any, ...] | None = None, often: bool = False
) -> Batch:
    """The steps at `keys`, and zeros where none is stored. With `often`, memory is kept."""
    request, count = Request(StepsPlan, names=names, weighted=False), len(keys)
    later: Later = []
    with store.lock:
        store.call_on_keys(entry(address.place_keys), keys, windows := make_windows(count))
        size = rounded(count) if often else count
        reader = (reader_of if often else Reader)(store, request, size, size)
        batch = reader.read(store, windows, count, count, 1, 1.0, later)
    for job in later:
        job()
    return batch


def rounded(count: int) -> int:
    """At most a quarter more than `count`, so that counts that vary share a few layouts."""
    return round_up(count, 1 << max(count.bit_length() - 3, 5))
