"""Showing steps to the stages that learn from them, as the stages before deliver those steps."""

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.parts import inner_of, is_built_in
from .._util.trees import Path, children, indexed, leaves, map_leaves
from ..batch import Batch
from ..kernels import moments as kernels
from ..kernels.native.jit import entry
from ..kernels.native.plugins import address_of
from ..kernels.tables import DTYPES
from ..traces.circular import CircularTraces, store_of
from ..traces.reading.reader import read
from ..traces.storage.memory import PIECE_BYTES
from ..traces.storage.store import Store
from ..traces.writing.intake import value_indices
from ..traces.writing.steps import Steps
from ..traces.writing.writer import Writer
from .base import STEPS, ArrayTransform, Stage, Transform, revision, run
from .device import on_host
from .naming import is_group


class RunningMoments:
    """The count, mean, variance and range of each element of a step, which kernels update."""

    def __init__(self, shape: tuple[int, ...], ranged: bool) -> None:
        self.shape, self.numbers = shape, np.zeros(kernels.MOMENTS * math.prod(shape) + 1)
        runs = self.numbers[:-1].reshape(kernels.MOMENTS, *shape)
        every = [runs[i, ...] for i in range(kernels.MOMENTS)]
        self.count, self.mean, self.variance, self.least, self.greatest = every
        self.ranged, self.runs = ranged, every if ranged else every[:3]

    @property
    def taught(self) -> bool:
        return self.numbers.item(-1) != 0


#: Moments, and values along axis 0 for them to take in.
Lesson = tuple[RunningMoments, NDArray[Any]]


class Learner(ArrayTransform):
    """A transform that learns from the steps that are pushed."""

    frozen: bool

    @property
    def taught(self) -> bool:
        """Whether it has learnt anything."""
        raise NotImplementedError

    def lessons(self, steps: Any) -> list[Lesson]:
        """What there is to learn from `steps`. It learns nothing yet."""
        raise NotImplementedError

    def update(self, steps: Any) -> None:
        teach(self, steps)


class Teacher:
    """Has the learners of a trajectory's transform see each step that is stored, and no other."""

    def __init__(self, transform: Transform, store: Store) -> None:
        self._transform, self._store, self._revision = transform, store, -1
        self._direct: kernels.Lessons | None = None

    def has_learners(self) -> bool:
        if self._revision != revision[0]:
            now, self._stages = revision[0], on_host(_stages_of(self._transform))
            self._learners, self._direct, self._revision = _learners_of(self._stages), None, now
        return len(self._learners) > 0

    def catch_up(self) -> None:
        """Teach the stored steps, such as a prefill, to each learner that has learnt nothing."""
        for learner in () if self._direct else self._learners:
            if not learner.taught:
                with self._store.lock:
                    if not learner.taught:
                        _Studied(self._stages, [learner], _stored(self._store)).learn()

    def add(
        self, writer: Writer, admit: Any, step: Any, where: Any, priority: Any, many: bool
    ) -> None:
        """`writer.add`, and learn. If there is an `admit`, that calls the writing.

        The steps are run through the stages. If those change nothing, later steps skip them.
        """
        admit = admit or operator.call
        if self._direct is not None:
            return admit(writer.add, step, where, priority, many, self._direct)
        seen, steps = self._revision, writer.parse(step, where, priority, many)
        self.catch_up()
        studied = _Studied(self._stages, self._learners, _selected(steps))
        admit(writer.write, steps, studied.lessons())
        if seen == revision[0] and studied.sources and steps.schema:
            indices = value_indices(self._store)
            if indices.keys() >= set(studied.sources):
                self._direct = studied.lessons(indices)
        return None


def teach(transform: Transform, steps: Any) -> None:
    """Each learner takes in all of `steps` at once, so that no thread sees a part."""
    stages = on_host(_stages_of(transform))
    with store_of(steps).lock if isinstance(steps, CircularTraces) else contextlib.nullcontext():
        for learner in _learners_of(stages):
            _Studied(stages, [learner], _given(steps)).learn()


class _Studied:
    """The sums of some steps, ready to be merged into the learners' moments by one kernel call.

    Attributes:
        sources: the path of the array that each learnt from, if all got theirs just as pushed.
    """

    def __init__(self, stages: list[Stage], learners: list[Learner], chunks: Iterable[Any]) -> None:
        self._sums: dict[RunningMoments, NDArray[np.float64]] = {}
        self.sources: list[Path] = []
        for chunk in chunks:
            steps, waiting, lessons = chunk, {id(x): x for x in learners}, []
            for place, stage in enumerate(stages, 1):  # noqa: B007
                lessons += waiting.pop(id(stage)).lessons(steps) if id(stage) in waiting else []
                if not waiting:
                    break
                steps = run(stage, steps, STEPS)
            for lesson in lessons:
                self._add(*lesson)
            if all(map(is_built_in, stages[:place])):
                pushed = {_identity(x): path for path, x in leaves(chunk) if type(x) is np.ndarray}
                paths = [pushed.get(_identity(values), ()) for _, values in lessons]
                self.sources = paths if all(paths) and len(paths) == len(self._sums) else []

    def _add(self, moments: RunningMoments, values: NDArray[Any]) -> None:
        sums = self._sums.setdefault(moments, np.zeros(kernels.SUMS * moments.mean.size))
        values = np.ascontiguousarray(values, values.dtype if values.dtype in DTYPES else float)
        address, dtype = values.ctypes.data, DTYPES.index(values.dtype)
        entry(kernels.add_steps)(sums, address, dtype, len(values), int(moments.ranged))

    def learn(self) -> None:
        entry(kernels.merge)(self.lessons())

    def lessons(self, indices: dict[Path, int] | None = None) -> kernels.Lessons:
        """These sums, or with the `indices` of a push's values, the steps of any later write."""
        values = [indices[path] for path in self.sources] if indices else [-1] * len(self._sums)
        rows = [
            (x.mean.size, x.numbers.ctypes.data, sums.ctypes.data, value, x.ranged)
            for (x, sums), value in zip(self._sums.items(), values, strict=True)
        ]
        table, learn = np.array(rows, kernels.LESSON), address_of(kernels.learn_written)
        return kernels.Lessons(table=table, learn=learn, kept=self._sums)


def _identity(array: NDArray[Any]) -> tuple[Any, ...]:
    """The same for an array and for what a tensor of it gives back."""
    return array.ctypes.data, array.shape, array.dtype, array.flags.c_contiguous


def _stages_of(stage: Stage) -> list[Stage]:
    return [each for inner in inner_of(stage).values() for each in _stages_of(inner)] or [stage]


def _learners_of(stages: list[Stage]) -> list[Learner]:
    return list({id(x): x for x in stages if isinstance(x, Learner) and not x.frozen}.values())


def _selected(steps: Steps) -> Iterator[Batch]:
    """Copies of the steps that `where` selects, along one axis, a few megabytes at a time."""
    count, axes = math.prod(steps.lead), len(steps.lead)
    flat = map_leaves(lambda array: array.reshape(count, *array.shape[axes:]), steps.values)
    chosen = np.arange(count) if steps.where is None else np.flatnonzero(steps.where)
    for part in _pieces(chosen, sum(array[:1].nbytes for _, array in leaves(flat))):
        yield Batch(indexed(flat, part))


def _stored(store: Store) -> Iterator[Batch]:
    """The caller holds the lock."""
    if store.schema:
        for keys in _pieces(store.keys(), sum(leaf.width for leaf in store.schema.leaves)):
            yield read(store, keys)


def _given(steps: Any) -> Iterator[Any]:
    if is_group(steps):
        for each in children(steps).values():
            yield from _given(each)
    elif isinstance(steps, CircularTraces):
        yield from _stored(store_of(steps))
    else:
        yield Batch(steps) if isinstance(steps, Mapping) else steps


def _pieces(indices: NDArray[np.int64], step_bytes: int) -> list[NDArray[np.int64]]:
    size = max(PIECE_BYTES // max(step_bytes, 1), 1)
    return [indices[begin : begin + size] for begin in range(0, len(indices), size)]
