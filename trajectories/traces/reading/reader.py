"""From cut windows to a batch: which kernel copies each trace, and where to."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import Path, leaves, nester
from ...batch import Batch, adopt
from ...errors import SchemaError
from ...kernels import coder, gather, sequences, threads
from ...kernels.cut import cut_windows, unroll
from ...kernels.native.jit import entry
from ...kernels.tables import AFTER, LAST, START, WINDOW_BYTES, Windows, make_windows
from ...ragged import trusted
from ..storage.memory import round_up
from ..storage.schema import FLAGS, Schema, Trace
from ..storage.store import Store
from .outputs import OutputPool, Slot
from .selectors import Selection

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once
_INDEX, _FACTOR = Trace((), "int64"), Trace((), "float32")
_FIELDS = {"key": _INDEX, "steps": _INDEX, "discount": _FACTOR, "weight": _FACTOR}
_PLACE_FIELDS = {"valid": Trace((), "bool"), "first": Trace((), "bool"), "step_key": _INDEX}


class Sequence(NamedTuple):
    """As `SequenceSampler` takes them."""

    n: int
    burn_in: int
    ends: str
    once: tuple[Any, ...]


class Request(NamedTuple):
    """What a batch holds of each window: by default its first step. `gamma` changes no table."""

    fields: tuple[str, ...] = ("key",)  # `weight` comes only if there are priorities
    folded: bool = False  # one n-step transition
    ragged: bool = False  # every step
    sequence: Sequence | None = None  # every place
    names: tuple[Any, ...] | None = None
    stack: int | None = None
    zero_padding: bool = False


class Gatherer(OutputPool):
    """Builds the batches of one request, of up to `size` windows, or if ragged `room` steps.

    Ragged windows and sequences are first unrolled into entries of one step each.
    """

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        store.filled_ring()
        sequence, self._ragged, self._full = request.sequence, request.ragged, size
        self._length = sequence.burn_in + sequence.n if sequence else 0
        lead = (size, self._length) if sequence else (room,)
        fields = {x: _FIELDS[x] for x in request.fields if x != "weight" or store.priorities}
        placed = _PLACE_FIELDS if sequence else {}
        traces = _select(store.schema, request, fields | placed)
        once = [path for path, _ in leaves(store.schema.pick(sequence.once))] if sequence else []
        paths = [path for path, _ in leaves(traces | placed | fields)]
        self._blank: dict[Any, Any] = dict.fromkeys(
            x[0] if len(x) == 1 else i for i, x in enumerate(paths)
        )
        self._places = list(enumerate(self._blank))
        self._nest = None if _is_flat(traces) else nester(traces | placed | fields)
        slots: list[Slot] = []
        nbytes = 0

        def reserve(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
            nonlocal nbytes
            slots.append(Slot(shape, dtype, nbytes))
            nbytes += round_up(math.prod(shape) * dtype.itemsize)
            return slots[-1].offset

        tables: dict[tuple[Any, bool, int], list[tuple[int, int, int, bool]]] = {}
        blanked = []
        for path, trace in leaves(traces):
            kernel, row, shape, dtype = _source(store.schema, request, path, trace)
            if path in once:
                row, target = AFTER if row == AFTER else LAST, reserve((size, *shape), dtype)
            else:
                target = reserve(lead + shape, dtype)
                blanked.append((target, math.prod(shape) * dtype.itemsize))
            stack = shape[0] if len(shape) > len(trace.shape) else 1
            entries = tables.setdefault((kernel, path in once, stack), [])
            summed = request.folded and path[0] == "reward"
            entries.append((store.schema.column(path), target, row, summed))
        self._traces, self._entry_bytes = len(slots), sum(width for _, width in blanked)
        targets: Any = dict.fromkeys([*_FIELDS, *_PLACE_FIELDS], -1)
        targets |= {name: reserve(lead, trace.dtype) for name, trace in placed.items()}
        targets |= {name: reserve((size,), trace.dtype) for name, trace in fields.items()}
        targets["offsets"] = reserve((size + 1,), _INDEX.dtype) if request.ragged else -1

        unrolled = math.prod(lead) if sequence or request.ragged else 0
        super().__init__(nbytes, slots, WINDOW_BYTES * unrolled)
        self._entries, self._describe = make_windows(unrolled), entry(gather.describe)
        self._discount = entry(gather.discount) if "discount" in fields else None
        self._weigh = entry(gather.weigh) if "weight" in fields else None
        self._fields = gather.Fields(placed=np.array(blanked, gather.PLACED), **targets)
        self.shape: Any = sequence and shape_of(request)
        settings: Any = {
            "zero_padding": request.zero_padding,
            "chunk": max(_CHUNK_BYTES // max(self._entry_bytes, 1), 1),
        }
        self._passes: list[tuple[Any, gather.Outputs]] = []
        self._passes_once: list[tuple[Any, gather.Outputs]] = []
        for (kernel, is_once, stack), table in tables.items():
            table.sort(key=lambda leaf: (leaf[0], leaf[2]))  # by column, and then by row
            outputs = gather.Outputs(leaves=np.array(table, gather.OUTPUT), stack=stack, **settings)
            (self._passes_once if is_once else self._passes).append((entry(kernel), outputs))

    def gather(self, store: Store, windows: Windows, count: int, steps: int, gamma: float) -> Batch:
        """The batch of `count` windows, which have `steps` in all. The caller holds the lock."""
        ring, block = store.ring, self.take()
        out, entries, many = block.bytes, windows, count
        if self._ragged:
            entries, many = self._entries, steps
            entry(unroll)(ring, windows, count, entries)
        elif self._length:
            entries, many = self._entries, count * self._length
            entry(sequences.lay_out)(ring, self.shape, windows, count, entries)
        if (cost := many * self._entry_bytes) < threads.WORTHWHILE:
            for kernel, outputs in self._passes:
                kernel(ring, outputs, entries, 0, many, gamma, out)
        else:
            self._copy_in_threads(ring, entries, many, cost, gamma, out)
        if self._length:
            for kernel, outputs in self._passes_once:
                kernel(ring, outputs, windows, 0, count, gamma, out)
            entry(gather.describe_places)(ring, self._fields, entries, many, out)
        self._describe(self._fields, windows, count, out)
        if self._discount:
            self._discount(ring, self._fields, windows, count, gamma, out)
        if self._weigh:
            self._weigh(ring, self._fields, windows, count, store.priorities.beta, out)

        arrays, traces = block.arrays, self._blank.copy()
        if self._ragged:
            offsets, part = arrays[-1][: count + 1], slice(steps)
            for place, name in self._places[: self._traces]:
                traces[name] = trusted(arrays[place][part], offsets)
            for place, name in self._places[self._traces :]:
                traces[name] = arrays[place][:count]
        elif count == self._full:
            for place, name in self._places:
                traces[name] = arrays[place].view()
        else:
            for place, name in self._places:
                traces[name] = arrays[place][:count]
        return adopt(self._nest(iter(traces.values())) if self._nest else traces)

    def _copy_in_threads(
        self, ring: Any, entries: Windows, count: int, cost: int, gamma: float, out: Any
    ) -> None:
        def work(low: int, high: int) -> None:
            for kernel, outputs in self._passes:
                kernel(ring, outputs, entries, low, high, gamma, out)

        threads.share(work, count, cost)


def shape_of(request: Request) -> sequences.Shape:
    assert request.sequence is not None
    n, burn_in, ends, _ = request.sequence
    ending = sequences.ENDS.index(ends)
    return sequences.Shape(n=n, burn_in=burn_in, ends=ending, stack=request.stack or 1)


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


def _is_flat(traces: dict[str, Any]) -> bool:
    return all(isinstance(node, Trace) for node in traces.values())


def _select(schema: Schema, request: Request, fields: dict[str, Trace]) -> dict[str, Any]:
    """The traces to gather, with their structure."""
    traces = schema.step
    if request.names is not None:
        traces = schema.pick([x for x in request.names if x in traces or x not in fields])
    elif request.folded and "reward" not in traces:
        raise SchemaError(f"n-step returns need a trace 'reward', but got {list(traces)}.")
    for name in traces.keys() & fields:
        raise SchemaError(
            f"trace {name!r} cannot be in a batch of sequences, which has a {name!r} of its own. "
            "Leave it out with names=."
        )
    return traces


def _source(
    schema: Schema, request: Request, path: Path, trace: Trace
) -> tuple[Any, int, tuple[int, ...], np.dtype[Any]]:
    """For a leaf: its kernel, its row in a window, and its entry's shape and dtype."""
    stored = schema.stored_name(name := str(path[0]))
    row = START if stored == name else AFTER
    decode = coder.decode_rows if schema.leaves[schema.column(path)].compressed else None
    if request.stack and stored == "state":
        return decode or gather.copy_stacks, row, (request.stack, *trace.shape), trace.dtype
    if request.folded:
        if name == "reward":
            if trace.dtype.kind == "U":
                raise SchemaError(f"n-step returns sum the rewards, but trace 'reward' is {trace}.")
            dtype = trace.dtype if trace.dtype == np.float64 else _FACTOR.dtype
            return gather.copy_rows, row, trace.shape, dtype
        if stored == name and (name in FLAGS or name.startswith("next_")):
            row = LAST
    return decode or gather.copy_rows, row, trace.shape, trace.dtype
