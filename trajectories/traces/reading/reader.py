"""From a plan to a batch: each column copies its rows into one block of output memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import devices
from ..._util.arrays import is_text
from ..._util.trees import Path, leaves, nester, walk
from ...batch import Batch
from ...errors import NotEnoughData
from ...kernels import address, threads
from ...kernels.extending import Bundles
from ...kernels.gather import Gathered, Made, Outputs, gather
from ...kernels.tables import Windows, make_windows
from ...ragged import Ragged, keep_longest, trusted
from ..storage.column import Later
from ..storage.device import is_resident, to_read
from ..storage.memory import round_up
from ..storage.store import Store
from .outputs import Part, Slabs, empty
from .plans import RaggedPlan, Request, Rows, StepsPlan

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once


class Reader(Slabs):
    """Builds the batches of one request, of up to `size` starts, or if ragged `room` steps."""

    def __init__(self, store: Store, request: Request, size: int, room: int, often: bool) -> None:
        if not store.schema:
            raise NotEnoughData("nothing has been pushed yet.")
        self._plan = plan = request.plan(store, request, size, room)
        paths, outputs = zip(*leaves(plan.outputs), strict=True)
        flat = all(len(path) == 1 for path in paths)
        self._names = list(enumerate(path[0] if flat else i for i, path in enumerate(paths)))
        self._nest, self._full = None if flat else nester(plan.outputs), size
        self._is_trace = [isinstance(output, Rows) for output in outputs]
        if isinstance(plan, RaggedPlan):
            outputs += (plan.offsets,)
        outputs = self._on_host(store, outputs)

        parts, nbytes = _lay_out(store, outputs)
        super().__init__(nbytes, parts, plan.nbytes, often)
        gathered, made, self._sample_bytes = [], {}, 0
        self._encoded: dict[int, list[tuple[NDArray[np.int64], int]]] = {}  # rows, and their place
        for place, (output, part) in enumerate(zip(outputs, parts, strict=True)):
            if not isinstance(output, Rows):
                made[id(output)] = Made(source=np.frombuffer(output, "u1"), target=part.offset)
            elif store.ring.columns[output.column].dense:
                rows, each = output.rows.reshape(-1), math.prod(output.rows.shape[1:])
                gathered.append(
                    Gathered(column=output.column, rows=rows, each=each, target=part.offset)
                )
                self._sample_bytes += each * store.schema.leaves[output.column].width
            else:
                self._encoded.setdefault(output.column, []).append((output.rows, place))
        self._outputs = Outputs(
            gathered=Bundles(sorted(gathered, key=lambda x: x.column)),
            made=Bundles(made.values()),
            chunk=max(_CHUNK_BYTES // max(self._sample_bytes, 1), 1),
        )

    def _on_host(self, store: Store, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """What the block has for each of the plan's outputs."""
        return outputs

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
        ring, (slab, row) = store.ring, self.take()
        self._plan.fill(store, windows, count, used, n, gamma)
        if used * self._sample_bytes < threads.WORTHWHILE:
            gather(ring.handle, self._outputs.handle, 0, used, slab[-1][row])
        else:
            copy = functools.partial(_gather, ring, self._outputs, slab[-1][row])
            threads.share(copy, used, used * self._sample_bytes)
        for column, pairs in self._encoded.items():
            wanted = [(rows[:used], slab[place][row, :used]) for rows, place in pairs]
            ring.columns[column].read(ring, wanted, later)

        traces: dict[Any, Any] = {}
        if self._plan.ragged:
            offsets = slab[-2][row, : count + 1]
            for place, name in self._names:
                if self._is_trace[place]:
                    traces[name] = trusted(slab[place][row, :used], offsets)
                else:
                    traces[name] = slab[place][row, :count]
        else:
            index = row if count == self._full else (row, slice(count))
            for place, name in self._names:
                traces[name] = slab[place][index]
        return Batch(self._nest(iter(traces.values())) if self._nest else traces)


def _gather(ring: Any, outputs: Outputs, block: NDArray[np.uint8], low: int, high: int) -> None:
    gather(ring.handle, outputs.handle, low, high, block)


class DeviceReader(Reader):
    """The block has the small traces, and the rows of the others. It goes up in one copy."""

    def _on_host(self, store: Store, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        def resides(output: Any) -> bool:
            return isinstance(output, Rows) and is_resident(store.schema.leaves[output.column])

        self._pinned = store.device.type == "cuda"
        self._resident = {path: x.column for path, x in leaves(self._plan.outputs) if resides(x)}
        return tuple(output.rows if resides(output) else output for output in outputs)

    def take(self) -> tuple[list[NDArray[Any]], int]:
        if self._pinned:
            return self.carve(devices.allocate(self._batch_bytes), 1), 0
        return super().take()

    def read(self, store: Store, *arguments: Any) -> Batch:
        batch = super().read(store, *arguments)
        arrays: dict[Any, NDArray[Any]] = {}  # by where they lie, so each goes once
        keys, offsets = {}, None
        for path, leaf in leaves(batch):
            array = leaf.values if type(leaf) is Ragged else leaf
            if not is_text(array):
                keys[path] = key = array.ctypes.data, array.shape, array.dtype
                if key not in arrays and path in self._resident:
                    to_read(array)
                arrays[key] = array
                if array is not leaf:
                    arrays["offsets"] = offsets = leaf.offsets
        sent = dict(zip(arrays, devices.upload([*arrays.values()], store.device), strict=True))
        offsets = None if offsets is None else keep_longest(offsets, sent["offsets"])

        def output(path: Path, leaf: Any) -> Any:
            if path not in keys:
                return leaf
            tensor = sent[keys[path]]
            if path in self._resident:
                tensor = store.ring.columns[self._resident[path]].take(tensor, empty)
            return trusted(tensor, offsets) if type(leaf) is Ragged else tensor

        return walk(output, batch)


def _lay_out(store: Store, outputs: Sequence[Any]) -> tuple[list[Part], int]:
    """Each output's part, and their bytes. Text is last, since it goes to no device."""
    forms = {}  # by identity, since a device's outputs that have the same rows share them
    for output in outputs:
        if isinstance(output, Rows):
            trace = store.schema.leaves[output.column].trace
            forms[id(output)] = output.rows.shape + trace.shape, trace.dtype
        else:
            forms[id(output)] = output.shape, output.dtype
    parts, nbytes = {}, 0
    for key, (shape, dtype) in sorted(forms.items(), key=lambda x: x[1][1].kind == "U"):
        parts[key] = Part(shape, dtype, nbytes)
        nbytes += round_up(math.prod(shape) * dtype.itemsize)
    return [parts[id(output)] for output in outputs], nbytes


def _new_reader(store: Store, request: Request, size: int, room: int, often: bool) -> Reader:
    return (Reader if store.device is None else DeviceReader)(store, request, size, room, often)


def reader_of(store: Store, request: Request, size: int, room: int) -> Reader:
    key = request, size, room
    return store.readers.get(key) or store.readers.keep(key, _new_reader(store, *key, True))


def read(
    store: Store, keys: NDArray[np.int64], names: tuple[Any, ...] | None = None, often: bool = False
) -> Batch:
    """The steps at `keys`, and zeros where none is stored. With `often`, memory is kept."""
    request, count = Request(StepsPlan, names=names, weighted=False), len(keys)
    windows, later = make_windows(count), Later()
    with store.lock:
        store.call_on_keys(address.place_keys, keys, windows.handle)
        if often:
            reader = reader_of(store, request, rounded(count), rounded(count))
        else:
            reader = _new_reader(store, request, count, count, False)
        batch = reader.read(store, windows, count, count, 1, 1.0, later)
    for job in later:
        job()
    return batch


def rounded(count: int) -> int:
    """At most a quarter more than `count`, so that counts that vary share a few layouts."""
    return round_up(count, 1 << max(count.bit_length() - 3, 5))
