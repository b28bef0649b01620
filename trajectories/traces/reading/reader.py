"""From a plan to a batch: each column copies its rows into one block of output memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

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
from ..storage.memory import allocator, free_block, require_for_batch, round_up
from ..storage.store import Store
from .plans import Picks, Request, StepsPlan

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once
_OFFSETS = None  # the name of a ragged batch's, which no trace can have

#: An array of a batch: its shape, its dtype, and where in the block it begins.
Region = tuple[tuple[int, ...], np.dtype[Any], int]


class Reader:
    """Builds the batches of one request, of up to `size` starts, or if ragged `room` steps."""

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        if not store.schema:
            raise NotEnoughData("nothing has been pushed yet.")
        self._plan = plan = request.plan(store, request, size, room)
        paths, outputs = zip(*leaves(plan.outputs), strict=True)
        is_flat = all(len(path) == 1 for path in paths)
        self._names = [path[0] for path in paths] if is_flat else range(len(paths))
        self._nest, self._full = None if is_flat else nester(plan.outputs), size
        self._allocate: Callable[[int], NDArray[np.uint8]] = free_block
        self._is_trace = [isinstance(output, Picks) for output in outputs]
        outputs = self._on_host(store, outputs + ((plan.offsets,) if plan.ragged else ()))

        parts, nbytes = _lay_out(store, outputs)
        require_for_batch(nbytes + plan.nbytes)
        self.nbytes, self._size, self._record = plan.nbytes, nbytes, _record_of(parts, nbytes)
        names = [*self._names, _OFFSETS] if plan.ragged else self._names
        self._fields = [(name, str(place)) for place, name in enumerate(names)]

        gathered, made, self._sample_bytes = [], {}, 0
        self._encoded: dict[int, list[tuple[Any, NDArray[np.int64]]]] = {}  # names, and rows
        for (name, _), output, (_, _, at) in zip(self._fields, outputs, parts, strict=True):
            if not isinstance(output, Picks):
                made[id(output)] = Made(source=np.frombuffer(output, "u1"), target=at)
            elif (column := store.ring.columns[output.column]).dense:
                rows, each = output.rows.reshape(-1), math.prod(output.rows.shape[1:])
                gathered.append(Gathered(column=output.column, rows=rows, each=each, target=at))
                self._sample_bytes += each * column.leaf.width
            else:
                self._encoded.setdefault(output.column, []).append((name, output.rows))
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
        ring, block = store.ring, (allocator.get() or self._allocate)(self._size)
        self._plan.fill(store, windows, count, used, n, gamma)
        if used * self._sample_bytes < threads.WORTHWHILE:
            gather(ring.handle, self._outputs.handle, 0, used, block)
        else:
            copy = functools.partial(_gather, ring, self._outputs, block)
            threads.share(copy, used, used * self._sample_bytes)

        record, arrays = self._record(block), {}
        for name, field in self._fields:
            arrays[name] = record[field]
        for column in self._encoded:
            wanted = [(rows[:used], arrays[name][:used]) for name, rows in self._encoded[column]]
            ring.columns[column].read(ring, wanted, later)
        if self._plan.ragged:
            offsets = arrays.pop(_OFFSETS)[: count + 1]
            for name, is_trace in zip(self._names, self._is_trace, strict=True):
                array = arrays[name]
                arrays[name] = trusted(array[:used], offsets) if is_trace else array[:count]
        elif count != self._full:
            arrays = {name: array[:count] for name, array in arrays.items()}
        return Batch(self._nest(iter(arrays.values())) if self._nest else arrays)


def _gather(ring: Any, outputs: Outputs, block: NDArray[np.uint8], low: int, high: int) -> None:
    gather(ring.handle, outputs.handle, low, high, block)


class DeviceReader(Reader):
    """The block has the small traces, and the rows of the others. It goes up in one copy."""

    def _on_host(self, store: Store, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        def resides(output: Any) -> bool:
            return isinstance(output, Picks) and is_resident(store.schema.leaves[output.column])

        if store.device.type == "cuda":
            self._allocate = devices.allocate
        self._resident = {path: x.column for path, x in leaves(self._plan.outputs) if resides(x)}
        return tuple(output.rows if resides(output) else output for output in outputs)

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
                tensor = store.ring.columns[self._resident[path]].take(tensor)
            return trusted(tensor, offsets) if type(leaf) is Ragged else tensor

        return walk(output, batch)


def _lay_out(store: Store, outputs: Sequence[Any]) -> tuple[list[Region], int]:
    """Each output's part, and their bytes. Text is last, since it goes to no device."""
    forms = {}  # by identity, since a device's outputs that have the same rows share them
    for output in outputs:
        if isinstance(output, Picks):
            trace = store.schema.leaves[output.column].trace
            forms[id(output)] = output.rows.shape + trace.shape, trace.dtype
        else:
            forms[id(output)] = output.shape, output.dtype
    parts, nbytes = {}, 0
    for key, (shape, dtype) in sorted(forms.items(), key=lambda x: x[1][1].kind == "U"):
        parts[key] = shape, dtype, nbytes
        nbytes += round_up(math.prod(shape) * dtype.itemsize)
    return [parts[id(output)] for output in outputs], nbytes


def _record_of(parts: list[Region], nbytes: int) -> Callable[[NDArray[np.uint8]], Any]:
    """What gives the arrays in a block, under "0", "1" and so on.

    Taking a record's field is four times as quick as making an array, but records end at 2 GB.
    """
    if nbytes >= 2**31:
        return lambda block: {str(i): np.ndarray(*x[:2], block, x[2]) for i, x in enumerate(parts)}
    fields: Any = {str(i): ((dtype, shape), at) for i, (shape, dtype, at) in enumerate(parts)}
    return functools.partial(cast(Any, np.ndarray), (), np.dtype(fields))


def _new_reader(store: Store, request: Request, size: int, room: int) -> Reader:
    return (Reader if store.device is None else DeviceReader)(store, request, size, room)


def reader_of(store: Store, request: Request, size: int, room: int) -> Reader:
    key = request, size, room
    return store.readers.get(key) or store.readers.keep(key, _new_reader(store, *key))


def read(
    store: Store, keys: NDArray[np.int64], names: tuple[Any, ...] | None = None, often: bool = False
) -> Batch:
    """The steps at `keys`, and zeros where none is stored. With `often`, memory is kept."""
    request, count = Request(StepsPlan, names=names, weighted=False), len(keys)
    windows, later = make_windows(count), Later()
    with store.lock, store.steady(reuses=often):
        store.call_on_keys(address.place_keys, keys, windows.handle)
        if often:
            reader = reader_of(store, request, rounded(count), rounded(count))
        else:
            reader = _new_reader(store, request, count, count)
        batch = reader.read(store, windows, count, count, 1, 1.0, later)
    for job in later:
        job()
    return batch


def rounded(count: int) -> int:
    """At most a quarter more than `count`, so that counts that vary share a few layouts."""
    return round_up(count, 1 << max(count.bit_length() - 3, 5))
