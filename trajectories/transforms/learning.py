"""Running moments, and showing steps to the stages that learn, as the stages before deliver them.

Learning has two halves. Studying sums the steps up in a `Lesson`, changes nothing, and may refuse.
Learning merges that lesson, and cannot fail. A write stores its steps between the two.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, is_tensor, is_text, library, like, on_device, take_rows
from .._util.devices import narrowed
from .._util.parts import inner_of, is_built_in
from .._util.trees import Path, children, leaves, map_leaves
from ..batch import Batch
from ..traces.circular import CircularTraces, store_of
from ..traces.reading.reader import read
from ..traces.storage.memory import PIECE_BYTES
from ..traces.storage.store import Store
from .base import STEPS, ArrayTransform, Stage, Transform, revision, run
from .device import on_host
from .naming import batches_in, check_paths
from .values import cast, widest_float

#: Rows of a step's shape: count, mean, population variance, and for a range least and greatest.
#: They are float64 where the device has that, and are never changed in place.
Moments = Array

#: Bytes of steps to study at once, which may become several copies in float64.
_PIECE = PIECE_BYTES // 32
_PIECE_ON_DEVICE = PIECE_BYTES * 16  # where each piece costs dozens of calls


def moments_of(steps: Array, ranged: bool) -> Moments:
    """Those of the finite values along axis 0, each element on its own."""
    calls = library(steps)
    steps = cast(steps if calls is np else steps.detach(), widest_float(steps))
    finite = calls.isfinite(steps)
    if len(steps) == 1:  # which is its own mean, least and greatest
        step = calls.where(finite, steps, 0)
        ends = [step, step] if ranged else []
        return calls.concatenate([finite, step, step - step, *ends])
    count = finite.sum(0, dtype=steps.dtype)
    with np.errstate(all="ignore"):
        least = calls.amin(calls.where(finite, steps, math.inf), 0)
        gaps = calls.where(finite, steps - least, 0)  # so a constant has a variance of exactly 0
        drift = gaps.sum(0) / count
        variance = (calls.where(finite, gaps - drift, 0) ** 2).sum(0) / count
        rows = [count, least + drift, variance]
    if ranged:
        rows += [least, calls.amax(calls.where(finite, steps, -math.inf), 0)]
    return calls.where(calls.isfinite(variance), stack(rows), 0)


def merged(one: Moments | None, other: Moments) -> Moments:
    """The moments of two sets of steps, by Chan's formula. Where that is not finite, the first.

    They lie where `other` does.
    """
    if one is None:
        return other
    calls = library(other)
    one = as_numpy(one) if calls is np else like(narrowed(one, other.device), other)
    with np.errstate(all="ignore"):
        total, gap = one[0] + other[0], other[1] - one[1]
        share = other[0] / total
        drift = share * gap
        variance = one[0] / total * (one[2] + drift * gap) + share * other[2]
        rows = [total, one[1] + drift, variance]
    if len(other) > len(rows):
        first, second = calls.where(one[0] > 0, one, other), calls.where(other[0] > 0, other, one)
        rows += [calls.minimum(first[3], second[3]), calls.maximum(first[4], second[4])]
    return calls.where(calls.isfinite(variance), stack(rows), one)


def stack(rows: list[Array]) -> Array:
    return library(rows[0]).stack(rows) if is_tensor(rows[0]) else np.array(rows)


@dataclass
class Lesson:
    """What one learner has found in some steps, by path."""

    sampled: bool = False  # they may have an axis of time, with places that are not valid
    resident: bool = False  # tensors are summed on their own device, and nothing waits for it
    only_new: bool = False  # the traces that it has learnt before are left out
    moments: dict[Path, Moments] = field(default_factory=dict)


class Learner(ArrayTransform):
    """A transform that learns from the steps that are pushed."""

    frozen: bool

    def taught(self) -> bool:
        """Whether it has learnt something of all that it needs."""
        raise NotImplementedError

    def study(self, steps: Any, lesson: Lesson) -> None:
        """Add `steps` to the lesson."""
        raise NotImplementedError

    def learn(self, lesson: Lesson) -> None:
        """Take the lesson in, and empty it."""
        raise NotImplementedError

    def check_replaced(self, batch: Any, replaced: Mapping[Path, Stage]) -> None:
        """Refuse a batch if the functions that `replaced` its traces may treat steps otherwise."""
        raise NotImplementedError

    def update(self, steps: Any) -> None:
        teach(self, steps)


class Teacher:
    """Has the learners of a trajectory's transform see each step that is stored, and no other."""

    def __init__(self, transform: Transform, store: Store) -> None:
        self._transform, self._store, self._revision = transform, store, -1
        self._resident = store.device is not None
        self._studied: list[tuple[Learner, Lesson]] = []

    def has_learners(self) -> bool:
        if self._revision != revision[0]:
            now, stages = revision[0], _stages_of(self._transform)
            self._stages = stages if self._resident else on_host(stages)
            self._learners = _learners_of(self._stages)
            # A function of the user's may change its arrays in place, as it may a batch's.
            self._copies = self._resident or not all(map(is_built_in, stages))
            self._revision = now
        return any(not learner.frozen for learner in self._learners)

    def catch_up(self) -> None:
        """Teach the stored steps, such as a prefill, to each learner that has learnt nothing."""
        for learner in self._learners:
            if not (learner.frozen or learner.taught()):
                with self._store.lock:
                    lesson = Lesson(resident=self._resident, only_new=True)
                    _study_stored(self._store, self._stages, learner, lesson)
                    learner.learn(lesson)

    def check(self, values: dict[str, Any], where: NDArray[np.bool_] | None) -> None:
        """Study the steps that `where` selects along axis 0, before they are stored.

        The caller has asked `has_learners`, and holds the lock from here until `learn`.
        """
        self.catch_up()
        studied = [(x, Lesson(resident=self._resident)) for x in self._learners if not x.frozen]
        pieces: Iterable[Batch] = [Batch(values)]
        if self._copies or where is not None or _nbytes(values) > _PIECE:
            pieces = _selected(values, where, self._store.device)
        _study(self._stages, studied, pieces)
        self._studied = studied

    def learn(self, values: dict[str, Any], where: NDArray[np.bool_] | None) -> None:
        """Learn the steps of the last `check`, once stored. After a Ctrl-C, call it again."""
        for learner, lesson in self._studied:
            learner.learn(lesson)


def teach(transform: Transform, steps: Any) -> None:
    """Each learner takes in all of `steps` at once, so that no thread sees a part."""
    stages = on_host(_stages_of(transform))
    store = store_of(steps) if isinstance(steps, CircularTraces) else None
    with contextlib.nullcontext() if store is None else store.lock:
        for learner in _learners_of(stages):
            if not learner.frozen:
                lesson = Lesson(sampled=store is None)
                if store is None:
                    _study(stages, [(learner, lesson)], _given(steps))
                else:
                    _study_stored(store, stages, learner, lesson)
                learner.learn(lesson)


def _study(
    stages: list[Stage], studied: list[tuple[Learner, Lesson]], pieces: Iterable[Any]
) -> None:
    """Run each piece through the stages, as far as the last of these learners."""
    for piece in pieces:
        steps, waiting = piece, {id(learner): (learner, lesson) for learner, lesson in studied}
        for stage in stages:
            if id(stage) in waiting:
                learner, lesson = waiting.pop(id(stage))
                learner.study(steps, lesson)
            if not waiting:
                break
            steps = run(stage, steps, STEPS)


def _stages_of(stage: Stage) -> list[Stage]:
    return [each for inner in inner_of(stage).values() for each in _stages_of(inner)] or [stage]


def _learners_of(stages: list[Stage]) -> list[Learner]:
    return list({id(x): x for x in stages if isinstance(x, Learner)}.values())


def _selected(values: dict[str, Any], where: Any, device: Any) -> Iterator[Batch]:
    """Copies of the steps that `where` selects, some megabytes at a time.

    With a `device` they are all there, as a batch's would be.
    """
    count = len(leaves(values)[0][1])
    chosen = np.arange(count) if where is None else np.flatnonzero(where)

    def take(part: NDArray[np.int64], array: Array) -> Array:
        taken = take_rows(array, part)
        if device is None or is_text(taken):
            return taken
        return on_device(narrowed(taken, device), device)

    for part in _pieces(chosen, _nbytes(values) // max(count, 1), device):
        yield Batch(map_leaves(functools.partial(take, part), values))


def _nbytes(values: Any) -> int:
    if isinstance(values, (dict, tuple)):
        return sum(map(_nbytes, children(values).values()))
    return values.nbytes


def _study_stored(store: Store, stages: list[Stage], learner: Learner, lesson: Lesson) -> None:
    """The caller holds the lock. Pictures stay in their videos unless the lesson may need them."""
    if not (schema := store.schema):
        return
    stages, stored, names = stages[: stages.index(learner) + 1], schema.leaves, None
    pictures = {leaf.path for leaf in stored if leaf.compressed in store.external()}
    if pictures and (others := _without(pictures, stages)) is not None:
        stages, stored = others, [leaf for leaf in stored if leaf.path not in pictures]
        paths = (path for path, _ in leaves(schema.step))
        names = tuple(path for path in paths if schema.leaves[schema.column(path)] in stored)
    pieces = _pieces(store.keys(), sum(leaf.width for leaf in stored), store.device)
    _study(stages, [(learner, lesson)], (read(store, keys, names) for keys in pieces))


def _without(pictures: set[Path], stages: list[Any]) -> list[Stage] | None:
    """The stages that do more than change these, or None if the last may depend on them."""
    others = []
    for stage in stages:
        if not is_built_in(stage) or stage.part_arguments().get("out_names"):
            return None
        given, learns = stage.part_arguments().get("names"), stage is stages[-1]
        names = check_paths("names", given or "state") if given or learns else ()
        if learns or not names or not pictures.issuperset(names):
            if any(path[: len(name)] == name for name in names for path in pictures):
                return None
            others.append(stage)
    return others


def _given(steps: Any) -> list[Any]:
    return [Batch(x) if isinstance(x, Mapping) else x for x in batches_in(steps)]


def _pieces(indices: NDArray[np.int64], step_bytes: int, device: Any) -> list[NDArray[np.int64]]:
    nbytes = _PIECE if device is None else _PIECE_ON_DEVICE
    size = max(nbytes // max(step_bytes, 1), 1)
    return [indices[begin : begin + size] for begin in range(0, len(indices), size)]
