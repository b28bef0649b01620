"""From cut windows to a batch: which kernel copies each trace, and where to."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.trees import leaves, map_leaves
from ..batch import Batch, adopt
from ..errors import SchemaError
from ..kernels import gather, threads
from ..kernels.cut import cut_windows, unroll
from ..kernels.jit import entry
from ..kernels.tables import AFTER, LAST, START, WINDOW_BYTES, Windows, make_windows
from ..ragged import trusted
from .memory import round_up
from .outputs import OutputPool, Slot
from .schema import FLAGS, Schema, Trace
from .selection import Selection
from .store import Store

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once
_INDEX, _FACTOR = Trace((), "int64"), Trace((), "float32")
_FIELDS = {"key": _INDEX, "steps": _INDEX, "discount": _FACTOR, "weight": _FACTOR}
_view = np.ndarray.view


class Request(NamedTuple):
    """What a batch holds of each window. It leaves out `n` and `gamma`, which change no table."""

    fields: tuple[str, ...] = ("key",)  # `weight` comes only if there are priorities
    folded: bool = False  # one n-step transition, not the first step
    ragged: bool = False  # every step
    names: tuple[str, ...] | None = None
    stack: int | None = None
    zero_padding: bool = False


class Gatherer(OutputPool):
    """Builds the batches of one request, of up to `size` windows and `room` entries a trace."""

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        self._request, self._size_of_batch = request, size
        fields = {x: _FIELDS[x] for x in request.fields if x != "weight" or store.priorities}
        traces = _select(store.schema, request, fields)
        self._names, self._structure = [*traces, *fields], traces | fields
        self._flat = all(isinstance(node, Trace) for node in traces.values())
        slots: list[Slot] = []
        nbytes = 0

        def reserve(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
            nonlocal nbytes
            slots.append(Slot(shape, dtype, nbytes))
            nbytes += round_up(math.prod(shape) * dtype.itemsize)
            return slots[-1].offset

        tables: dict[Any, list[tuple[int, int, int]]] = {}
        for path, trace in leaves(traces):
            kernel, row, shape, dtype = _source(store.schema, request, str(path[0]), trace)
            target = reserve((room, *shape), dtype)
            tables.setdefault(kernel, []).append((store.schema.column(path), target, row))
        self._traces, self._entry_bytes = len(slots), nbytes // max(room, 1)
        targets = dict.fromkeys(_FIELDS, -1)
        targets |= {name: reserve((size,), trace.dtype) for name, trace in fields.items()}
        offsets = reserve((size + 1,), _INDEX.dtype) if request.ragged else -1

        super().__init__(nbytes, slots, WINDOW_BYTES * room * request.ragged)
        self._fields, self._describe = (
            gather.Fields(offsets=offsets, **targets),
            entry(gather.describe),
        )
        settings: Any = {
            "stack": request.stack or 1,
            "zero_padding": request.zero_padding,
            "chunk": max(_CHUNK_BYTES // max(self._entry_bytes, 1), 1),
        }
        self._passes = [
            (entry(kernel), gather.Outputs(leaves=np.array(table, gather.OUTPUT), **settings))
            for kernel, table in tables.items()
        ]
        self._steps = make_windows(room * request.ragged)

    def gather(self, store: Store, windows: Windows, count: int, steps: int, gamma: float) -> Batch:
        """The batch of `count` windows, which have `steps` in all. The caller holds the lock."""
        ring, ragged, block = store.ring, self._request.ragged, self.take()
        out, items, entries = block.bytes, windows, count
        if ragged:
            items, entries = self._steps, steps
            entry(unroll)(ring, windows, count, items)
        if entries * self._entry_bytes < threads.WORTHWHILE:
            for kernel, outputs in self._passes:
                kernel(ring, outputs, items, 0, entries, gamma, out)
        else:
            self._copy_in_threads(ring, items, entries, gamma, out)
        beta = 0.0 if store.priorities is None else store.priorities.beta
        self._describe(ring, self._fields, windows, count, gamma, beta, out)

        arrays: Any = block.arrays
        if ragged:
            offsets = arrays[-1][: count + 1]
            traces = [trusted(array[:steps], offsets) for array in arrays[: self._traces]]
            arrays = traces + [array[:count] for array in arrays[self._traces : -1]]
        elif count == self._size_of_batch:
            arrays = map(_view, arrays)
        else:
            arrays = [array[:count] for array in arrays]
        return adopt(dict(zip(self._names, arrays)) if self._flat else self._nest(iter(arrays)))  # noqa: B905

    def _nest(self, arrays: Any) -> dict[str, Any]:
        return map_leaves(lambda _: next(arrays), self._structure)

    def _copy_in_threads(
        self, ring: Any, items: Windows, count: int, gamma: float, out: Any
    ) -> None:
        def work(low: int, high: int) -> None:
            for kernel, outputs in self._passes:
                kernel(ring, outputs, items, low, high, gamma, out)

        threads.share(work, count, count * self._entry_bytes)


def gatherer(store: Store, request: Request, size: int, room: int) -> Gatherer:
    key = request, size, room
    return store.cache.get(key) or store.cache.keep(key, Gatherer(store, request, size, room))


def read(store: Store, keys: NDArray[np.int64], names: tuple[str, ...] | None = None) -> Batch:
    """The steps at `keys`, in memory that is not kept. The caller holds the lock."""
    count = len(keys)
    windows = Selection(store, count, 1).by_key(store, keys)
    entry(cut_windows)(store.ring, windows, count, 1)
    return Gatherer(store, Request(names=names), count, count).gather(store, windows, count, 0, 1.0)


def rounded(count: int) -> int:
    """At most a quarter more than `count`, so that counts that vary share a few layouts."""
    return round_up(count, 1 << max(count.bit_length() - 3, 5))


def _select(schema: Schema, request: Request, fields: dict[str, Trace]) -> dict[str, Any]:
    """The traces to gather, with their structure."""
    step = schema.step
    if request.names is None:
        if request.folded and "reward" not in step:
            raise SchemaError(f"n-step returns need a trace 'reward', but got {list(step)}.")
        return step
    for name in request.names:
        if name not in step and name not in fields:
            raise SchemaError(f"there is no trace {name!r}. A step has {list(step)}.")
    return {name: step[name] for name in request.names if name in step}


def _source(
    schema: Schema, request: Request, name: str, trace: Trace
) -> tuple[Any, int, tuple[int, ...], np.dtype[Any]]:
    """For a leaf of `name`: its kernel, its row in a window, and its entry's shape and dtype."""
    stored = schema.stored_name(name)
    row = START if stored == name else AFTER
    if request.stack and stored == "state":
        return gather.copy_stacks, row, (request.stack, *trace.shape), trace.dtype
    if request.folded:
        if name == "reward":
            dtype = trace.dtype if trace.dtype == np.float64 else _FACTOR.dtype
            return gather.sum_rewards, row, trace.shape, dtype
        if stored == name and (name in FLAGS or name.startswith("next_")):
            row = LAST
    return gather.copy_rows, row, trace.shape, trace.dtype
