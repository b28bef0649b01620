"""Hindsight experience replay (Andrychowicz et al., 2017)."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from .._util import checks
from .._util.arrays import is_tensor, put_rows, spread, take_rows
from .._util.parts import OwnsGenerator, setting, title_of
from .._util.trees import Path, indexed, leaves, map_leaves, part_at, walk
from ..batch import Batch
from ..errors import NotEnoughData, SchemaError
from ..kernels import address
from ..kernels.eligible import Rule
from ..kernels.tables import WRITES
from ..traces.reading.plans import Request, StepsPlan
from ..traces.reading.selectors import Starts, starts_of
from ..traces.storage.column import Later
from ..traces.storage.schema import Schema, Trace, check_transitions
from ..traces.storage.store import Store
from ..traces.writing.values import as_tensor, convert
from .base import Names, Padding, StepSampler
from .epochs import Keys
from .windows import BatchSampler

Strategy = Literal["future", "final", "episode"]
Judge = Callable[[Any, Any, Batch], Any]

_TWINS = ("state", "next_state")
_FLAGS = Request(StepsPlan, names=("terminated",), weighted=False)

#: A store's count of writes, and its streams' newest keys, when no stored step was terminated.
_sound = weakref.WeakKeyDictionary[Store, tuple[int, Any]]()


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
        terminated: called as `reward` is, for the flag, or "stored" if no goal bears on it. One of
            the two is needed once a stored step is terminated. Without, each batch reads the new
            steps' flags, which on a device is a wait.
        stack: the new goal goes into every frame that is no zero padding. The two functions get
            single steps all the same.
        names: the traces to gather. The functions get those, the goals and the reward.
    """

    share: float = setting("share", "The chance that a step is relabelled.", checks.number, high=1)
    _share: float
    _undecided = False  # about `terminated`. Pickles that lack this keep the stored flags.

    def __init__(
        self,
        *,
        batch_size: int,
        reward: Judge,
        strategy: Strategy = "future",
        share: float = 0.8,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        terminated: Judge | Literal["stored"] | None = None,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._strategy = checks.choice("strategy", strategy, "future", "final", "episode")
        self._judges: dict[str, Any] = {"reward": reward}
        self._undecided = terminated is None
        if terminated not in (None, "stored"):
            self._judges["terminated"] = terminated
        for name, judge in self._judges.items():
            if not callable(judge):
                other = ' or "stored"' if name == "terminated" else ""
                raise TypeError(
                    f"{name} must be a function of (achieved, desired, steps){other}, but got "
                    f"{judge!r}."
                )
        if not (isinstance(achieved, str) and isinstance(desired, str) and achieved != desired):
            raise ValueError(
                f"achieved and desired must name two parts of 'state', but got {achieved!r} and "
                f"{desired!r}."
            )
        self._achieved, self._desired = achieved, desired
        super().__init__(batch_size, stack, padding, names, newest, seed)
        self.share = share
        # Checkpoints have the stream of the starts in this part, beside the goals' generator.
        self._steps = BatchSampler(batch_size=1, seed=seed)
        self.random_stream = self._steps.random_stream

    def select_starts(self, store: Store, starts: Starts) -> int:
        check_transitions(store.shifted, "HindsightSampler")
        return super().select_starts(store, starts)

    def _read(self, store: Store, starts: Starts, count: int, form: Request, later: Later) -> Batch:
        """The steps and their new goals are read at one moment, and put together `later`."""
        of_goals = _request_for_goals(store.schema, self._achieved, self._desired)
        if (names := form.names) is not None:
            desired = [(x, self._desired) for x in _TWINS]
            form = form._replace(names=(*names, *desired, *of_goals.names, *self._judges))
        batch = super()._read(store, starts, count, form, later)
        rows = (self._generator.random(count) < self._share).nonzero()[0]
        keys = starts.windows.key.take(rows)  # the batch's own may be on a device
        if self._undecided and self._share:
            self._refuse_terminated(store)
        if len(rows):
            before = self._move_to_goals(store, keys)
            address.place_keys(store.ring.index.handle, keys, starts.windows.handle)
            reached = super()._read(store, starts, len(rows), of_goals, later)
            later.append(functools.partial(self._relabel, batch, rows, reached, before))
        return batch if names is None else _only(batch, store.schema, names)

    def _refuse_terminated(self, store: Store) -> None:
        """It reads the flags of only the steps that have come since the last batch."""
        writes, (seen, checked) = store.ring.index.changes.item(WRITES), _sound.get(store, (-1, -1))
        if writes == seen:
            return
        newest = store.newest_keys()
        firsts = np.maximum(checked + 1, store.oldest_keys(1))
        owners, ages = spread(np.maximum((newest - firsts) // store.streams + 1, 0))
        keys, starts = newest[owners] - ages * store.streams, starts_of(store, Rule())
        if super()._read(store, starts, starts.by_key(store, keys), _FLAGS, []).terminated.any():
            raise ValueError(
                "a stored step is terminated, and under a new goal its flag may be wrong. If "
                "reaching the goal ends an episode, give HindsightSampler terminated=, a function "
                'of (achieved, desired, steps). If no goal bears on it, pass terminated="stored".'
            )
        _sound[store] = writes, newest

    def _move_to_goals(self, store: Store, keys: Keys) -> Keys:
        """Turn each key into its goal's. Returns how many steps preceded it in its episode."""
        streams, before, distance = np.empty_like(keys), np.empty_like(keys), np.empty_like(keys)
        address.locate(store.ring.index.handle, keys, streams, before, distance)
        if self._strategy == "future":
            distance = self._below(distance + 1)
        elif self._strategy == "episode":
            distance = self._below(before + distance + 1) - before
        keys += distance * store.streams
        return before

    def _below(self, limits: Keys) -> Keys:
        return (self._generator.random(len(limits)) * limits).astype(np.int64)

    def _relabel(self, batch: Batch, rows: Keys, reached: Batch, before: Keys) -> None:
        """`before` is how many steps of its episode precede each of these rows."""
        single, stack, desired = dict(batch.items()), self._stack, self._desired
        if stack:
            single |= {x: indexed(batch[x], (slice(None), -1)) for x in _TWINS}
        for path, goals in leaves(reached.next_state[self._achieved], (desired,)):
            if goals.dtype != (like := part_at(single["state"], path)).dtype:
                goals = _checked(goals, like, ("state", *path), rows)
            for later, twin in enumerate(_TWINS):
                target, places, values = part_at(batch[twin], path), rows, goals
                if stack:  # into every frame but zero padding
                    is_real = np.arange(stack)[::-1] <= before[:, None] + later
                    samples, frames = (is_real | (self._padding == "repeat")).nonzero()
                    target = target.reshape(-1, *target.shape[2:])
                    places, values = rows[samples] * stack + frames, take_rows(goals, samples)
                put_rows(target, places, values)
        steps = Batch(map_leaves(lambda array: take_rows(array, rows), single))
        for trace, judge in self._judges.items():
            result = judge(steps.next_state[self._achieved], steps.state[desired], steps)
            try:
                for path, target in leaves(batch[trace]):
                    values = _checked(part_at(result, path), target, (trace, *path), rows)
                    put_rows(target, rows, values)
            except SchemaError as error:
                raise SchemaError(
                    f"the {trace} function {title_of(judge)} must return a value for each of the "
                    f"{len(rows)} relabelled rows: {error}"
                ) from None

    def part_arguments(self) -> dict[str, Any]:
        """Those that are data. A checkpoint holds no code, so `load` needs this sampler again."""
        own = {"batch_size": self.batch_size, "strategy": self._strategy, "share": self._share}
        own |= {"achieved": self._achieved, "desired": self._desired}
        return own | {x: getattr(self, x) for x in ("stack", "padding", "names", "newest")}

    def inner_parts(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def part_state(self) -> dict[str, Any]:
        return StepSampler.part_state(self) | OwnsGenerator.part_state(self)

    def load_part_state(self, record: dict[str, Any]) -> None:
        self._load_settings(record)
        OwnsGenerator.load_part_state(self, record)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_goals" in state:  # version 0.2 had the batch_size and the rest in `_steps`
            state = state["_steps"].__getstate__() | state
            del state["_goals"]
        super().__setstate__(state | {"random_stream": state["_steps"].random_stream})
        self.random_stream = self._steps.random_stream


@functools.lru_cache(16)
def _request_for_goals(schema: Schema, achieved: str, desired: str) -> Any:
    """It checks that the schema has what hindsight needs."""
    if not schema:
        raise NotEnoughData("nothing has been pushed yet.")
    check_transitions(schema.shifted, "HindsightSampler")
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


def _only(batch: Any, schema: Schema, names: tuple[Any, ...]) -> Batch:
    """The same arrays, without those that only the functions needed."""
    own = {name: batch[name] for name in ("key", "weight") if name in batch}
    wanted = schema.pick(name for name in names if name not in ("key", "weight"))
    return Batch(walk(lambda path, _: part_at(batch, path), wanted) | own)


def _checked(values: Any, target: Any, path: Path, rows: Keys) -> Any:
    """`values` as `target[rows]` can hold them, checked as in a push."""
    trace = _trace(tuple(target.shape[1:]), target.dtype)
    if is_tensor(target):
        return as_tensor(values, trace, path, rows.shape, target.device, lambda: None)
    return convert(values, trace, path, rows.shape)


_trace = functools.lru_cache(Trace)
