"""Turning a sampler's request into kernel tables, and the kernels' output into a batch."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, adopt
from ..errors import SchemaError
from ..kernels import choose, gather, tables
from ..kernels.jit import entry
from ..nested import leaves, map_leaves
from ..ragged import Ragged
from . import memory, threads
from .blocks import Blocks, Slot
from .schema import BATCH_FIELDS, FLAGS, Trace
from .storage import Storage

_CHUNK_BYTES = 3 << 10  # of output: about what the processor can be fetching at once
_INDEX, _FACTOR = Trace((), "int64"), Trace((), "float32")
_view, _ragged = np.ndarray.view, Ragged._trusted


#: "step": every trace at the start. "folded": the window as one n-step transition.
#: "ragged": every step of the window.
Form = Literal["step", "folded", "ragged"]


class Request(NamedTuple):
    """The shape of a batch. It leaves out `n` and `gamma`, which change no table."""

    form: Form
    size: int
    names: tuple[str, ...] | None = None
    stack: int | None = None
    zero_padding: bool = False
    weighted: bool = True  # whether priorities, if there are any, give the batch a `weight`


class Reader:
    """Builds the batches of one request from one storage. The caller holds the traces' lock."""

    def __init__(self, storage: Storage, request: Request) -> None:
        self._storage, self._request, self._ring = storage, request, storage.ring
        self._ragged = request.form == "ragged"
        self._fields = {"key": _INDEX}
        if request.form != "step":
            self._fields["steps"] = _INDEX
        if request.form == "folded":
            self._fields["discount"] = _FACTOR
        if request.weighted and storage.prioritized:
            self._fields["weight"] = _FACTOR
        self._traces = self._select()
        self._names = [*self._traces, *self._fields]
        self._flat = all(isinstance(node, Trace) for node in self._traces.values())
        self._lay_out(0 if self._ragged else request.size)
        self._draw = self._prepare_draw()
        self._copy_traces, self._describe = entry(gather.copy_traces), entry(gather.describe)
        self._choose: Callable[..., int] | None = None

    def draw(self, random: NDArray[np.uint64], n: int) -> int:
        """Choose the windows at random. Returns their steps, or a negative number if it cannot."""
        if self._choose is None:
            prioritized = self._storage.prioritized
            self._choose = entry(choose.by_priority if prioritized else choose.uniformly)
        return self._choose(self._ring, self._draw, random, n)

    def find(self, keys: NDArray[np.int64], n: int) -> int:
        """Choose the windows that begin at `keys`, and return their steps."""
        steps = entry(choose.by_key)(self._ring, self._draw, keys, n)
        if steps < 0:
            raise KeyError(
                f"key {keys[-1 - steps]} is not eligible: it names no stored step, or one whose "
                "stack of frames was overwritten."
            )
        return steps

    def batch(self, steps: int, gamma: float, beta: float) -> Batch:
        """Gather the chosen windows."""
        ring, windows = self._ring, self._draw.windows
        if self._ragged:
            if steps > self._room:
                self._lay_out(steps + steps // 4)
            entry(gather.unroll)(ring, windows, self._steps)
            items, count = self._steps, steps
        else:
            items, count = windows, self._room
        block, outputs = self._blocks.take(), self._outputs
        out = block.bytes
        if count * self._item_bytes < threads.WORTHWHILE:
            self._copy_traces(ring, outputs, items, 0, count, gamma, out)
        else:
            self._copy_in_threads(items, count, gamma, out)
        self._describe(ring, outputs, windows, gamma, beta, out)

        arrays: Any = map(_view, block.arrays)
        if self._ragged:
            offsets, split = block.arrays[-1].view(), len(outputs.leaves)
            arrays = [_ragged(array[:steps], offsets) for array in block.arrays[:split]]
            arrays += map(_view, block.arrays[split:-1])
        return adopt(dict(zip(self._names, arrays)) if self._flat else self._nest(arrays))  # noqa: B905

    def _copy_in_threads(self, items: Any, count: int, gamma: float, out: Any) -> None:
        def work(low: int, high: int) -> None:
            self._copy_traces(self._ring, self._outputs, items, low, high, gamma, out)

        threads.share(work, count, count * self._item_bytes)

    def _nest(self, arrays: Any) -> dict[str, Any]:
        remaining = iter(arrays)
        return map_leaves(lambda _: next(remaining), self._traces | self._fields)

    def _select(self) -> dict[str, Any]:
        """The traces to gather, with their structure."""
        step, names = self._storage.schema.step, self._request.names
        if names is None:
            if self._request.form == "folded" and "reward" not in step:
                raise SchemaError(f"n-step returns need a trace 'reward', but got {list(step)}.")
            return step
        for name in names:
            if name not in step and name not in self._fields:
                raise SchemaError(f"there is no trace {name!r}. A step has {list(step)}.")
        return {name: step[name] for name in names if name in step}

    def _source(self, name: str, trace: Trace) -> tuple[int, int, Trace]:
        """Which row of a window a leaf of `name` is from, what is done to it, and the result."""
        request, stored = self._request, self._storage.schema.stored_name(name)
        row = tables.START if stored == name else tables.AFTER
        if request.stack and stored == "state":
            return row, tables.STACK, Trace((request.stack, *trace.shape), trace.dtype)
        if request.form == "folded":
            if name == "reward":
                dtype = "float64" if trace.dtype == np.float64 else "float32"
                return row, tables.SUM, Trace(trace.shape, dtype)
            if stored == name and (name in FLAGS or name.startswith("next_")):
                row = tables.LAST
        return row, tables.COPY, trace

    def _lay_out(self, room: int) -> None:
        """Plan a block with `room` entries for each trace, and one a window for the rest."""
        storage, request = self._storage, self._request
        index_of = {leaf.path: i for i, leaf in enumerate(storage.schema.leaves)}
        slots: list[Slot] = []
        nbytes = item_bytes = 0

        def reserve(count: int, trace: Trace) -> int:
            nonlocal nbytes
            slots.append(Slot(nbytes, count, trace))
            nbytes += memory.round_up(count * trace.nbytes)
            return slots[-1].offset

        table = []
        for (name, *rest), trace in leaves(self._traces):
            row, action, result = self._source(str(name), trace)
            index = index_of[(storage.schema.stored_name(str(name)), *rest)]
            table.append((*storage.place(index), reserve(room, result), row, action))
            item_bytes += result.nbytes
        targets = dict.fromkeys(BATCH_FIELDS, -1)
        targets |= {name: reserve(request.size, trace) for name, trace in self._fields.items()}
        offsets = reserve(request.size + 1, _INDEX) if self._ragged else -1

        blocks = Blocks(nbytes, slots)
        terminated = storage.places[index_of[("terminated",)]]
        self._room = -1  # until all that follows is in place, in case of an interrupt
        self._outputs = tables.Outputs(
            leaves=np.array(table, tables.OUTPUT),
            stack=request.stack or 1,
            zero_padding=request.zero_padding,
            chunk=max(_CHUNK_BYTES // max(item_bytes, 1), 1),
            terminated=terminated.offset,
            terminated_stride=terminated.stride,
            offsets=offsets,
            **targets,
        )
        self._steps = np.zeros((tables.WINDOW_FIELDS, room if self._ragged else 0), np.int64)
        self._blocks, self._item_bytes, self._room = blocks, item_bytes, room

    def _prepare_draw(self) -> tables.Draw:
        storage, size, stack = self._storage, self._request.size, self._request.stack or 1
        count = len(self._ring.streams)
        parked = min(count * stack, len(self._ring.marks))
        return tables.Draw(
            windows=np.zeros((tables.WINDOW_FIELDS, size), np.int64),
            stack=stack,
            lows=np.zeros(count, np.int64),
            totals=np.zeros(count, np.int64),
            masses=np.zeros(size + parked if storage.prioritized else 0),
        )
