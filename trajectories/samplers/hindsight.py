"""Hindsight experience replay (Andrychowicz et al., 2017), on the traces' public calls alone."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import OwnsGenerator, show, title_of
from .._util.trees import children, map_leaves
from ..batch import Batch, batch_of
from ..errors import SchemaError
from ..traces.circular import CircularTraces, check_traces
from ..traces.storage.schema import Trace
from ..traces.writing.values import convert
from .windows import BatchSampler

Strategy = Literal["future", "final", "episode"]
Judge = Callable[[Any, Any, Batch], Any]


class HindsightSampler(OwnsGenerator):
    """Draws steps as `BatchSampler` does, and gives some a goal that their episode reached.

    `state` is a dict with an `achieved` and a `desired` goal. A relabelled step gets a new
    `desired` in both `state` and `next_state`: the `achieved` in the `next_state` of a stored step
    of its own episode. Stored steps never change.

    Args:
        batch_size: how many steps to draw.
        reward: `reward(achieved, desired, steps)`, as a goal environment's `compute_reward`. It is
            called once a batch, on the relabelled rows if there are any: their `next_state`'s
            achieved goals, their new goals, and their traces as a `Batch`.
        strategy: the goal is from the step itself or a later one ("future"), from the episode's
            last ("final"), or from any ("episode").
        share: the probability that a step is relabelled.
        achieved: the name of that part of `state`.
        desired: likewise.
        terminated: called as `reward` is, for the flag. By default the stored flag stays.
        seed: of this sampler's own random stream.
    """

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
        self._steps, self.share = BatchSampler(batch_size=batch_size, seed=seed), share
        self._goals = BatchSampler(batch_size=1, names=[("next_state", achieved)], seed=0)
        self.reseed_stream(np.random.SeedSequence(checks.seed(seed)))

    @property
    def batch_size(self) -> int:
        """How many steps a batch has. It can be set at any time."""
        return self._steps.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._steps.batch_size = value

    @property
    def share(self) -> float:
        """The probability that a step is relabelled. It can be set at any time."""
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = checks.number("share", value, high=1)

    def sample(self, traces: CircularTraces) -> Batch:
        """Draw a batch, and relabel its share."""
        with check_traces(traces).lock:
            batch = self._steps.sample(traces)
            self._check(batch)
            rows = (self._generator.random(len(batch.key)) < self._share).nonzero()[0]
            if len(rows) == 0:
                return batch
            keys = batch.key.take(rows)
            reached = traces.advance(keys, self._distances(traces, keys))
            goals = self._goals.gather(traces, reached).next_state[self._achieved]
        for state in (batch.state, batch.next_state):
            _put(state[self._desired], rows, goals, ("state", self._desired))
        steps = batch_of(_take(vars(batch), rows))
        for name, judge in self._judges.items():
            result = judge(steps.next_state[self._achieved], steps.state[self._desired], steps)
            try:
                _put(batch[name], rows, result, (name,))
            except SchemaError as error:
                raise SchemaError(
                    f"the {name} function {title_of(judge)} must return a value for each of the "
                    f"{len(rows)} relabelled rows: {error}"
                ) from None
        return batch

    def _distances(self, traces: CircularTraces, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """From each step to the one whose goal it gets."""
        where = traces.locate(keys)
        if self._strategy == "final":
            return where.after
        if self._strategy == "future":
            return (self._generator.random(len(keys)) * (where.after + 1)).astype(np.int64)
        lengths = where.before + where.after + 1
        return (self._generator.random(len(keys)) * lengths).astype(np.int64) - where.before

    def _check(self, batch: Batch) -> None:
        state = batch.state
        for name in (self._achieved, self._desired):
            if type(state) is not dict or name not in state:
                has = f"has {list(state)}" if type(state) is dict else "is no dict"
                raise SchemaError(
                    f"hindsight needs the goal 'state'[{name!r}], but 'state' {has}. Name the "
                    "goals with achieved= and desired=."
                )
        one, other = state[self._achieved], state[self._desired]
        if _shapes(one) != _shapes(other):
            raise SchemaError(
                f"the goals 'state'[{self._achieved!r}] and 'state'[{self._desired!r}] must have "
                f"one shape, but have {_shapes(one)} and {_shapes(other)}."
            )
        if "reward" not in batch:
            raise SchemaError(f"hindsight needs a trace 'reward', but got {list(batch)}.")

    def part_arguments(self) -> dict[str, Any]:
        """Those that are data. A checkpoint holds no code, so `load` needs this sampler again."""
        goals = {"achieved": self._achieved, "desired": self._desired}
        return {
            "batch_size": self.batch_size,
            "strategy": self._strategy,
            "share": self._share,
        } | goals

    def inner_parts(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_part_state(self, record: dict[str, Any]) -> None:
        self.share = record["arguments"]["share"]
        super().load_part_state(record)

    def __repr__(self) -> str:
        return show(self, self.part_arguments())


def _shapes(goal: Any) -> Any:
    return goal.shape[1:] if type(goal) is np.ndarray else map_leaves(_shapes, goal)


def _take(node: Any, rows: NDArray[np.intp]) -> Any:
    """Those rows of each array. For the usual dicts it is several times as quick as the walker."""
    if type(node) is not dict:
        return map_leaves(lambda array: array.take(rows, 0), node)
    return {
        k: x.take(rows, 0) if type(x) is np.ndarray else _take(x, rows) for k, x in node.items()
    }


def _put(target: Any, rows: NDArray[np.intp], values: Any, path: tuple[Any, ...]) -> None:
    """`target[rows] = values`, checked as in a push."""
    if type(target) is not np.ndarray:
        for key, part in children(target).items():
            _put(part, rows, values[key], (*path, key))
        return
    like = type(values) is np.ndarray and values.dtype == target.dtype
    if not (like and values.shape == (len(rows), *target.shape[1:])):
        values = convert(values, _trace(target.shape[1:], target.dtype), path, rows.shape)
    target[rows] = values


_trace = functools.lru_cache(Trace)
