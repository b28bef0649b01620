"""From a plan to a batch: each column copies its rows into one block of output memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import devices
from ..._util.arrays import is_text
from ..._util.trees import Path, leaves, nester, walk
from ...batch import Batch
from ...errors import NotEnoughData
from ...kernels import address, gather, threads
from ...kernels.native.jit import entry
from ...kernels.tables import Ring, Windows, make_windows
from ...ragged import Ragged, keep_longest, trusted
from ..storage.coded import Coded
from ..storage.device import Resident, to_read
from ..storage.memory import round_up
from ..storage.store import Store
from .outputs import Block, OutputPool, Slot, empty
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

        outputs += (plan.offsets,) if isinstance(plan, RaggedPlan) else ()
        slots, nbytes = _lay_out(store, outputs)
        made, self._sample_bytes = set(), 0
        self._outside: dict[int, list[tuple[NDArray[np.int64], int]]] = {}  # rows, and their slot
        tables: dict[Any, list[tuple[int, ...]]] = {None: []}  # by the kernel that reads them
        for place, (output, slot) in enumerate(zip(outputs, slots, strict=True)):
            if (array := _made(store, output)) is not None:
                made.add((array.ctypes.data, array.nbytes, slot.offset))
            elif isinstance(column := store.ring.kinds[output.column], Coded):
                self._outside.setdefault(output.column, []).append((output.rows, place))
            else:
                each, table = math.prod(output.rows.shape[1:]), tables.setdefault(column.read, [])
                table.append((output.column, output.rows.ctypes.data, each, slot.offset))
                self._sample_bytes += each * column.leaf.width
        super().__init__(nbytes, slots, plan.nbytes)
        shared: Any = {"made": np.array(sorted(made), gather.MADE)}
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
        return Batch(self._nest(iter(traces.values())) if self._nest else traces)

    def _copy(self, ring: Ring, out: NDArray[np.uint8], low: int, high: int) -> None:
        for kernel, outputs in self._passes:
            kernel(ring, outputs, low, high, out)


class DeviceReader(Reader):
    """The block has the small traces, and the rows of the others. It goes up in one copy."""

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        super().__init__(store, request, size, room)
        self._pinned = store.device.type == "cuda"
        self._resident = {
            path: x.column
            for path, x in leaves(self._plan.outputs)
            if isinstance(x, Rows) and _made(store, x) is not None
        }

    def take(self) -> Block:
        return Block(devices.allocate(self._size), self._slots) if self._pinned else super().take()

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
                tensor = store.ring.kinds[self._resident[path]].take(tensor, empty)
            return trusted(tensor, offsets) if type(leaf) is Ragged else tensor

        return walk(output, batch)


def _made(store: Store, output: Any) -> NDArray[Any] | None:
    """The plan's own array that the block has for this output, if any."""
    if not isinstance(output, Rows):
        return output
    return output.rows if isinstance(store.ring.kinds[output.column], Resident) else None


def _lay_out(store: Store, outputs: Sequence[Any]) -> tuple[list[Slot], int]:
    """Each output's slot, and their bytes. Text is last, since it goes to no device."""
    forms = []
    for place, output in enumerate(outputs):
        if (array := _made(store, output)) is None:
            trace = store.schema.leaves[output.column].trace
            forms.append((place, output.rows.shape + trace.shape, trace.dtype))
        else:  # outputs that have the same rows share them
            forms.append(
                (array.ctypes.data if array is not output else place, array.shape, array.dtype)
            )
    offsets, nbytes = {}, 0
    for form in sorted(dict.fromkeys(forms), key=lambda form: form[2].kind == "U"):
        offsets[form], nbytes = nbytes, nbytes + round_up(math.prod(form[1]) * form[2].itemsize)
    return [Slot(*form[1:], offsets[form]) for form in forms], nbytes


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
    later: Later = []
    with store.lock:
        store.call_on_keys(entry(address.place_keys), keys, windows := make_windows(count))
        size = rounded(count) if often else count
        reader = (reader_of if often else _new_reader)(store, request, size, size)
        batch = reader.read(store, windows, count, count, 1, 1.0, later)
    for job in later:
        job()
    return batch


def rounded(count: int) -> int:
    """At most a quarter more than `count`, so that counts that vary share a few layouts."""
    return round_up(count, 1 << max(count.bit_length() - 3, 5))
