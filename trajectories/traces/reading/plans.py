"""Plans: from starts to the rows of each array in a batch, and to what else it holds."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import Path, leaves, walk
from ...errors import SchemaError
from ...kernels import cut, fold
from ...kernels.extending import Bundles
from ...kernels.tables import Windows
from ..storage.memory import require_for_batch
from ..storage.schema import FLAGS, Trace, check_transitions
from ..storage.store import Store


class Request(NamedTuple):
    """What a batch holds of each start."""

    plan: type["Plan"]
    shape: tuple[Any, ...] = ()  # the plan's own arguments
    names: tuple[Any, ...] | None = None
    stack: int | None = None
    zero_padding: bool = False
    weighted: bool = True  # whether it has `weight`, if there are priorities


def check_stacks(stack: int | None, padding: str, depth: int, paddings: list[str]) -> None:
    if stack != depth or padding not in paddings:
        raise ValueError(
            f"the sampler has stack={stack} and padding={padding!r}, so its states would differ "
            f"from the stacks that the environment shows. Pass stack={depth}, "
            f"padding={paddings[0]!r}, or names= without the states."
        )


class Picks:
    """An array of a batch, as the row of a column for each place in its first axes. -1 is zeros."""

    def __init__(self, column: int, rows: NDArray[np.int64]) -> None:
        self.column, self.rows = column, rows


class Plan:
    """For up to `size` starts, or if it is ragged `room` steps. A subclass has `_lay_out`.

    Attributes:
        outputs: the batch, with `Picks` or an array that the plan fills in the place of each array.
        nbytes: of all its arrays.
    """

    ragged = False
    offsets: NDArray[np.int64]  # of a ragged one's windows
    _kernel: Any  # of `kernels/cut.py`
    _filled: Any  # the bundle that this fills

    def __init__(self, store: Store, request: Request, size: int, room: int) -> None:
        self._schema, self._request, self.nbytes = store.schema, request, 0
        self._stacks: dict[int, tuple[cut.Stacks, NDArray[np.int64]]] = {}
        self.outputs = self._lay_out(size, room, *request.shape)
        if self._stacks and store.shown_stacks:
            padding = "zero" if request.zero_padding else "repeat"
            check_stacks(request.stack, padding, *store.shown_stacks)
        self._weights = None
        if store.priorities and request.weighted:
            self._weights = self.outputs["weight"] = self._array(size, dtype="f4")

    def _lay_out(self, size: int, room: int, *shape: Any) -> dict[str, Any]:
        raise NotImplementedError

    def fill(
        self, store: Store, windows: Windows, count: int, used: int, n: int, gamma: float
    ) -> None:
        """Work out the batch of `count` windows, whose arrays of rows are `used` so far."""
        index = store.ring.index.handle
        self._kernel(index, windows.handle, count, n, self._filled.handle)
        for stacks, _ in self._stacks.values():
            cut.stack_up(index, used, stacks.handle)
        if self._weights is not None and store.priorities:
            cut.weigh(index, windows.handle, count, store.priorities.beta, self._weights)

    def _array(self, *shape: int, dtype: str = "i8") -> NDArray[Any]:
        self.nbytes += math.prod(shape) * np.dtype(dtype).itemsize
        require_for_batch(self.nbytes)
        return np.zeros(shape, dtype)

    def _fills(self, kernel: Any, bundle: Any, **fields: Any) -> None:
        flat = {k: x.reshape(-1) if isinstance(x, np.ndarray) else x for k, x in fields.items()}
        self._kernel, self._filled = kernel, bundle(**flat)

    def _named(self, *own: str, names: Any = None) -> dict[str, Any]:
        """The traces to gather, with their structure, for a batch that has `own` names too."""
        traces, own = self._schema.step, (*own, "key", "weight")
        if (names := self._request.names if names is None else names) is not None:
            traces = self._schema.pick([x for x in names if x in traces or x not in own])
        for name in traces.keys() & own:
            raise SchemaError(
                f"trace {name!r} cannot be in this sampler's batch, which has a {name!r} of its "
                "own. Leave it out with names=."
            )
        return traces

    def _rows(self, path: Path, own: NDArray[np.int64], after: NDArray[np.int64]) -> Picks:
        """A trace at its `own` rows, or if it is a twin at those `after`, and stacked if asked."""
        stored, stack = self._schema.stored_name(str(path[0])), self._request.stack
        rows = own if stored == path[0] else after
        if stack and stored == "state":
            if id(rows) not in self._stacks:
                frames = self._array(*rows.shape, stack)
                stacks = cut.Stacks(
                    stack=stack,
                    zero_padding=self._request.zero_padding,
                    each=math.prod(rows.shape[1:]),
                    newest=rows.reshape(-1),
                    frames=frames.reshape(-1),
                )
                self._stacks[id(rows)] = stacks, frames
            rows = self._stacks[id(rows)][1]
        return Picks(self._schema.column(path), rows)


class StepsPlan(Plan):
    """The step at each start."""

    def _lay_out(self, size: int, room: int, *shape: Any) -> dict[str, Any]:
        arrays = {x: self._array(size) for x in ("key", "start", "last", "after", "steps")}
        self._kernel, self._filled = cut.cut_transitions, cut.Transitions(**arrays)
        return self._outputs(self._filled)

    def _outputs(self, rows: cut.Transitions) -> dict[str, Any]:
        traces = walk(lambda path, _: self._rows(path, rows.start, rows.after), self._named())
        return traces | {"key": rows.key}


class FoldedPlan(StepsPlan):
    """Each window as one n-step transition. Its shape names who needs a `next_state`, if any."""

    def _outputs(self, rows: cut.Transitions) -> dict[str, Any]:
        for who in self._request.shape:
            check_transitions(self._schema.shifted, who)
        traces, size, sums = self._named("steps", "discount"), len(rows.key), []
        if self._request.names is None and "reward" not in traces:
            raise SchemaError(f"n-step returns need a trace 'reward', but got {list(traces)}.")

        def output(path: Path, trace: Trace) -> Any:
            if path[0] != "reward":
                is_late = path[0] in FLAGS or _is_next(path)
                return self._rows(path, rows.last if is_late else rows.start, rows.after)
            if trace.dtype.kind == "U":
                raise SchemaError(f"n-step returns sum the rewards, but trace 'reward' is {trace}.")
            array = self._array(size, *trace.shape, dtype="f8" if trace.dtype == "f8" else "f4")
            sums.append(
                fold.Sums(column=self._schema.column(path), target=np.frombuffer(array, "u1"))
            )
            return array

        traces, discount = walk(output, traces), self._array(size, dtype="f4")
        self._returns = fold.Returns(cut=rows, sums=Bundles(sums), discount=discount)
        return traces | {"key": rows.key, "steps": rows.steps, "discount": discount}

    def fill(
        self, store: Store, windows: Windows, count: int, used: int, n: int, gamma: float
    ) -> None:
        Plan.fill(self, store, windows, count, used, n, gamma)
        fold.fold(store.ring.handle, windows.handle, count, gamma, self._returns.handle)


class RaggedPlan(Plan):
    """Every step of each window. The `offsets` say where each begins."""

    ragged = True

    def _lay_out(self, size: int, room: int, *shape: Any) -> dict[str, Any]:
        fields = {"key": self._array(size), "steps": self._array(size)}
        start, after, self.offsets = self._array(room), self._array(room), self._array(size + 1)
        self._fills(
            cut.unroll, cut.Unrolled, start=start, after=after, offsets=self.offsets, **fields
        )
        return walk(lambda path, _: self._rows(path, start, after), self._named("steps")) | fields


class SequencesPlan(Plan):
    """Every place of each sequence. Its shape is `n`, `burn_in`, whether to cross, and `once`."""

    def _lay_out(self, size: int, room: int, *shape: Any) -> dict[str, Any]:
        n, burn_in, cross, once = shape
        masks = {x: self._array(size, burn_in + n, dtype="u1") for x in ("valid", "first")}
        fields = {"step_key": self._array(size, burn_in + n)}
        fields |= {"key": self._array(size), "steps": self._array(size)}
        places = {x: self._array(size, burn_in + n) for x in ("start", "after")}
        ends = {x: self._array(size) for x in ("earliest", "latest", "after_latest")}
        arrays = masks | fields | places | ends
        self._fills(cut.lay_out, cut.Places, n=n, burn_in=burn_in, cross=cross, **arrays)
        named, single = self._named(*masks, *fields), dict(leaves(self._schema.pick(once)))

        def output(path: Path, trace: Trace) -> Picks:
            if path not in single:
                return self._rows(path, places["start"], places["after"])
            own = ends["latest" if _is_next(path) else "earliest"]
            return self._rows(path, own, ends["after_latest"])

        return (
            walk(output, named) | {name: mask.view(bool) for name, mask in masks.items()} | fields
        )


class OffsetsPlan(Plan):
    """Traces at their own distances from each start. Its shape is pairs of a path and those."""

    def _lay_out(self, size: int, room: int, *shape: Any) -> dict[str, Any]:
        schema, total = self._schema, sum(np.size(offsets) for _, offsets in shape)
        arrays = {x: self._array(size) for x in ("key", "start", "after")}
        arrays |= {
            "rows": self._array(size * total),
            "valid": self._array(size * total, dtype="u1"),
        }
        schema.pick(path for path, _ in shape)  # `key` and its like are no traces
        groups, rows_of, valid, first = [], {}, dict[Any, Any](), 0
        for path, offsets in shape:
            part = slice(size * first, size * (first + np.size(offsets)))
            form = size, *np.shape(offsets)
            groups.append((first, np.size(offsets), schema.stored_name(path[0]) != path[0]))
            holder = functools.reduce(lambda node, key: node.setdefault(key, {}), path[:-1], valid)
            holder[path[-1]] = arrays["valid"][part].view(bool).reshape(form)
            rows_of[path], first = arrays["rows"][part].reshape(form), first + np.size(offsets)
        self._fills(
            cut.reach_out,
            cut.Offsets,
            groups=np.array(groups, cut.GROUP),
            distances=np.hstack([offsets for _, offsets in shape]).astype(np.int64),
            zero_padding=self._request.zero_padding,
            **arrays,
        )

        def output(path: Path, trace: Trace) -> Picks:
            for named, rows in rows_of.items():
                if path[: len(named)] == named:
                    return Picks(schema.column(path), rows)
            return self._rows(path, arrays["start"], arrays["after"])

        names = self._request.names
        if names is None:
            names = tuple(name for name in schema.step if schema.stored_name(name) == name)
        traces = self._named("valid", names=[*names, *(x if x[1:] else x[0] for x in rows_of)])
        if "valid" in [path[0] for path in rows_of]:
            raise SchemaError("a trace 'valid' can have no offsets: the batch has its own 'valid'.")
        return walk(output, traces) | {"valid": valid, "key": arrays["key"]}


def _is_next(path: Path) -> bool:
    """Whether it comes from a window's end, be it a twin or a trace of the user's own."""
    return str(path[0]).startswith("next_")
