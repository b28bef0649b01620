"""Hindsight experience replay (Andrychowicz et al., 2017)."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import is_tensor, put_rows, take_rows
from .._util.parts import OwnsGenerator, title_of
from .._util.trees import children, indexed, leaves, map_leaves, walk
from ..batch import Batch, batch_of
from ..errors import SchemaError
from ..kernels import address, cut
from ..kernels.eligible import Rule
from ..kernels.native.jit import entry
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.plans import Request, StepsPlan
from ..traces.reading.reader import Later
from ..traces.reading.selectors import Starts
from ..traces.storage.index import rows_at
from ..traces.storage.schema import Schema, Trace, check_transitions
from ..traces.storage.store import Store
from ..traces.writing.tensors import as_tensor
from ..traces.writing.values import convert
from .base import Names, Padding, Selector, StepSampler
from .windows import BatchSampler

Strategy = Literal["future", "final", "episode"]
Judge = Callable[[Any, Any, Batch], Any]

_ANY_STEP = Rule()


class HindsightSampler(OwnsGenerator, StepSampler):
    """Draws steps as `BatchSampler` does, and gives some a goal that their episode reached.

    `state` is a dict with an `achieved` and a `desired` goal. A relabelled step gets a new
    `desired` in both `state` and `next_state`: the `achieved` in the `next_state` of a stored step
    of its own episode. Stored steps never change. `gather` and `epoch` relabel as `sample` does.
    The other arguments are those of `BatchSampler`.

    Args:
        reward: `reward(achieved, desired, steps)`, as a goal environment's `compute_reward`. It is
            called once a batch, on the relabelled rows if there are any: their `next_state`'s
            achieved goals, their new goals, and their traces as a `Batch`.
        strategy: the goal is from the step itself or a later one ("future"), from the episode's
            last ("final"), or from any ("episode").
        share: the probability that a step is relabelled.
        achieved: the name of that part of `state`.
        desired: likewise.
        terminated: called as `reward` is, for the flag. By default the stored flag stays.
        stack: the new goal goes into every frame that is no zero padding. The two functions get
            single steps all the same.
        names: the traces to gather. The functions get those, the goals and the reward.
    """

    _form = Request(StepsPlan)

    def __init__(
        self,
        *,
        batch_size: int,
        reward: Judge,
        strategy: Strategy = "future",
        share: float = 0.8,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        terminated: Judge | None = None,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(strategy, str) or strategy not in ("future", "final", "episode"):
            raise ValueError(
                f"strategy must be 'future', 'final' or 'episode', but got {strategy!r}."
            )
        self._judges = {"reward": reward} | (
            {} if terminated is None else {"terminated": terminated}
        )
        for name, judge in self._judges.items():
            if not callable(judge):
                raise TypeError(
                    f"{name} must be a function of (achieved, desired, steps), but got {judge!r}."
                )
        if not (isinstance(achieved, str) and isinstance(desired, str) and achieved != desired):
            raise ValueError(
                f"achieved and desired must name two parts of 'state', but got {achieved!r} and "
                f"{desired!r}."
            )
        self._strategy, self._achieved, self._desired = strategy, achieved, desired
        # Checkpoints have the stream of the starts in this part, beside the goals' generator.
        self._steps = BatchSampler(batch_size=1, seed=seed)
        super().__init__(batch_size, stack, padding, names, seed)
        self.share, self.newest = share, newest

    @property
    def random_stream(self) -> NDArray[np.uint64]:
        return self._steps.random_stream

    @random_stream.setter
    def random_stream(self, value: NDArray[np.uint64]) -> None:
        self._steps.random_stream = value

    @property
    def share(self) -> float:
        """The probability that a step is relabelled. It can be set at any time."""
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = checks.number("share", value, high=1)

    def _batch(
        self,
        traces: CircularTraces,
        select: Selector,
        rule: Rule,
        request: Request,
        later: Later | None = None,
    ) -> Batch:
        """The steps and their new goals are read at one moment, and put together after it."""
        store, jobs, names = check_traces(traces), [] if later is None else later, request.names
        check_transitions(store.shifted, "HindsightSampler")
        if names is not None:
            desired = [(x, self._desired) for x in ("state", "next_state")]
            needed = (*desired, ("next_state", self._achieved), *self._judges)
            request = request._replace(names=names + needed)
        drawn: list[NDArray[np.int64]] = []  # the batch's own keys may be on a device

        def noting(store: Store, starts: Starts) -> int:
            count = select(store, starts)
            drawn.append(starts.windows.key[:count])
            return count

        with store.lock:
            of_goals = _request_for_goals(store.schema, self._achieved, self._desired)
            batch = super()._batch(traces, noting, rule, request, jobs)
            rows = (self._generator.random(len(batch.key)) < self._share).nonzero()[0]
            if len(rows):
                keys = drawn[0].take(rows)
                goals = functools.partial(self._select_remaining, self._reached(store, keys))
                reached = super()._batch(traces, goals, _ANY_STEP, of_goals, jobs)
                real = _real_frames(store, keys, request) if request.stack else None
                jobs.append(functools.partial(self._relabel, batch, rows, reached, real))
        for job in jobs if later is None else ():
            job()
        return batch if names is None else _only(batch, store.schema, names)

    def _reached(self, store: Store, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each step, the one whose achieved goal it gets."""
        _, before, distance = found = np.empty((3, len(keys)), np.int64)
        entry(address.locate)(store.ring.index, keys, *found)
        if self._strategy == "future":
            distance = (self._generator.random(len(keys)) * (distance + 1)).astype(np.int64)
        elif self._strategy == "episode":
            lengths = before + distance + 1
            distance = (self._generator.random(len(keys)) * lengths).astype(np.int64) - before
        return keys + distance * store.streams

    def _relabel(self, batch: Batch, rows: NDArray[np.intp], reached: Batch, real: Any) -> None:
        goals, path = reached.next_state[self._achieved], ("state", self._desired)
        steps = _take(vars(batch), rows) if real is not None else None
        for later, name in enumerate(("state", "next_state")):
            if steps is None:
                _put(batch[name][self._desired], rows, goals, path)
                continue
            steps[name] = indexed(steps[name], (slice(None), -1))
            _put(steps[name][self._desired], np.arange(len(rows)), goals, path)
            samples, frames = real[:, later : later + real.shape[1] - 1].nonzero()
            pairs = (leaves(x[name][self._desired]) for x in (batch, steps))
            for (_, target), (_, values) in zip(*pairs, strict=True):
                places, flat = rows[samples] * target.shape[1] + frames, (-1, *target.shape[2:])
                put_rows(target.reshape(flat), places, take_rows(values, samples))
        steps = batch_of(steps or _take(vars(batch), rows))
        for name, judge in self._judges.items():
            result = judge(steps.next_state[self._achieved], steps.state[self._desired], steps)
            try:
                _put(batch[name], rows, result, (name,))
            except SchemaError as error:
                raise SchemaError(
                    f"the {name} function {title_of(judge)} must return a value for each of the "
                    f"{len(rows)} relabelled rows: {error}"
                ) from None

    def part_arguments(self) -> dict[str, Any]:
        """Those that are data. A checkpoint holds no code, so `load` needs this sampler again."""
        own = {"batch_size": self.batch_size, "strategy": self._strategy, "share": self._share}
        own |= {"achieved": self._achieved, "desired": self._desired}
        return own | {x: getattr(self, x) for x in ("stack", "padding", "names", "newest")}

    def inner_parts(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_part_state(self, record: dict[str, Any]) -> None:
        for name in record["arguments"].keys() & {"batch_size", "share", "newest"}:
            setattr(self, name, record["arguments"][name])
        super().load_part_state(record)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_goals" in state:  # version 0.2 had the batch_size and the rest in `_steps`
            steps = state["_steps"].__getstate__()
            state = state | {"_size": steps["_size"], "_request": steps["_request"]}
            del state["_goals"]
        super().__setstate__(state)


@functools.lru_cache(16)
def _request_for_goals(schema: Schema, achieved: str, desired: str) -> Request:
    """It checks that the schema has what hindsight needs, if it is fixed yet."""
    if schema:
        state: Any = schema.step["state"]
        for name in (achieved, desired):
            if type(state) is not dict or name not in state:
                has = f"has {list(state)}" if type(state) is dict else "is no dict"
                raise SchemaError(
                    f"hindsight needs the goal 'state'[{name!r}], but 'state' {has}. Name the "
                    "goals with achieved= and desired=."
                )
        one, other = (map_leaves(lambda x: x.shape, state[name]) for name in (achieved, desired))
        if one != other:
            raise SchemaError(
                f"the goals 'state'[{achieved!r}] and 'state'[{desired!r}] must have one shape, "
                f"but have {one} and {other}."
            )
        if "reward" not in schema.step:
            raise SchemaError(f"hindsight needs a trace 'reward', but got {list(schema.step)}.")
    return Request(StepsPlan, names=(("next_state", achieved),), weighted=False)


def _real_frames(store: Store, keys: NDArray[np.int64], request: Request) -> NDArray[np.bool_]:
    """Which are no zero padding, of the frames in each step's stack and the one after them."""
    index, stack = store.ring.index, request.stack or 1
    newest, frames = rows_at(index, keys), np.empty((len(keys), stack), np.int64)
    stacks = cut.Stacks(
        stack=stack, zero_padding=request.zero_padding, each=1, newest=newest, frames=frames.ravel()
    )
    entry(cut.stack_up)(index, len(keys), stacks)
    return np.column_stack([frames, newest]) >= 0


def _only(batch: Any, schema: Schema, names: tuple[Any, ...]) -> Batch:
    """The same arrays, without those that only the functions needed."""
    own = {name: batch[name] for name in ("key", "weight") if name in batch}
    wanted = schema.pick(name for name in names if name not in ("key", "weight"))
    return Batch(
        walk(lambda path, _: functools.reduce(operator.getitem, path, batch), wanted) | own
    )


def _take(node: Any, rows: NDArray[np.intp]) -> Any:
    """Those rows of each array. For the usual dicts it is several times as quick as the walker."""
    if type(node) is not dict:
        return map_leaves(lambda array: take_rows(array, rows), node)
    return {
        k: x.take(rows, 0) if type(x) is np.ndarray else _take(x, rows) for k, x in node.items()
    }


def _put(target: Any, rows: NDArray[np.intp], values: Any, path: tuple[Any, ...]) -> None:
    """`target[rows] = values`, checked as in a push."""
    if is_tensor(target):
        trace = _trace(tuple(target.shape[1:]), target.dtype)
        put_rows(
            target, rows, as_tensor(values, trace, path, rows.shape, target.device, lambda: None)
        )
        return
    if type(target) is not np.ndarray:
        for key, part in children(target).items():
            _put(part, rows, values[key], (*path, key))
        return
    like = type(values) is np.ndarray and values.dtype == target.dtype
    if not (like and values.shape == (len(rows), *target.shape[1:])):
        values = convert(values, _trace(target.shape[1:], target.dtype), path, rows.shape)
    target[rows] = values


_trace = functools.lru_cache(Trace)
