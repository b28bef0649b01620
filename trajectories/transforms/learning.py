"""Showing steps to the stages that learn from them, as the stages before deliver those steps."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, is_tensor, is_text, on_device, take_rows
from .._util.parts import inner_of, is_built_in
from .._util.trees import Path, children, leaves, map_leaves
from ..batch import Batch
from ..kernels import moments as kernels
from ..kernels.native.jit import entry
from ..kernels.native.plugins import address_of
from ..kernels.tables import DTYPES
from ..kernels.write import STEPS as STORED
from ..traces.circular import CircularTraces, store_of
from ..traces.reading.reader import read
from ..traces.storage.memory import PIECE_BYTES
from ..traces.storage.store import Store
from ..traces.writing.intake import value_indices
from ..traces.writing.steps import Steps
from ..traces.writing.writer import Writer
from .base import STEPS, ArrayTransform, Stage, Transform, revision, run
from .device import on_host
from .moments import RunningMoments, merged, moments_of
from .naming import is_group

#: Moments, and values along axis 0 for them to take in.
Lesson = tuple[RunningMoments, Array]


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
            now, stages = revision[0], _stages_of(self._transform)
            self._stages = on_host(stages) if self._store.device is None else stages
            self._learners, self._direct, self._revision = _learners_of(self._stages), None, now
        return len(self._learners) > 0

    def catch_up(self) -> None:
        """Teach the stored steps, such as a prefill, to each learner that has learnt nothing."""
        for learner in () if self._direct else self._learners:
            if not learner.taught:
                with self._store.lock:
                    if not learner.taught:
                        self._study([learner], _stored(self._store)).learn()

    def add(
        self, writer: Writer, admit: Any, step: Any, where: Any, priority: Any, many: bool
    ) -> None:
        """`writer.add`, and learn. If there is an `admit`, that calls the writing.

        The steps are run through the stages. If those change nothing, later steps skip them.
        """
        admit = admit or operator.call
        if self._store.device is not None:
            return admit(self._add_on_device, writer, step, where, priority, many)
        if self._direct is not None:
            return admit(writer.add, step, where, priority, many, self._direct)
        seen, steps = self._revision, writer.parse(step, where, priority, many)
        self.catch_up()
        studied = self._study(self._learners, _selected(steps, None))
        admit(writer.write, steps, studied.lessons())
        if seen == revision[0] and studied.sources and steps.schema:
            indices = value_indices(self._store)
            if indices.keys() >= set(studied.sources):
                self._direct = studied.lessons(indices)
        return None

    def _add_on_device(self, writer: Writer, *arguments: Any) -> None:
        with self._store.lock:
            steps, before = writer.parse(*arguments), writer.tally[STORED]
            self.catch_up()
            studied = self._study(self._learners, _selected(steps, self._store.device))
            try:
                writer.write(steps, studied.lessons())
            finally:  # a warning may be raised once they are stored
                if writer.tally[STORED] != before:
                    studied.keep_resident()

    def _study(self, learners: list[Learner], chunks: Iterable[Any]) -> "_Studied":
        return _Studied(self._stages, learners, chunks, self._store.device is not None)


def teach(transform: Transform, steps: Any) -> None:
    """Each learner takes in all of `steps` at once, so that no thread sees a part."""
    stages = on_host(_stages_of(transform))
    with store_of(steps).lock if isinstance(steps, CircularTraces) else contextlib.nullcontext():
        for learner in _learners_of(stages):
            _Studied(stages, [learner], _given(steps)).learn()


class _Studied:
    """The sums of some steps, ready to be merged into the learners' moments by one kernel call.

    With `resident`, tensors are summed on their own device, and nothing waits for it.

    Attributes:
        sources: the path of the array that each learnt from, if all got theirs just as pushed.
    """

    def __init__(
        self,
        stages: list[Stage],
        learners: list[Learner],
        chunks: Iterable[Any],
        resident: bool = False,
    ) -> None:
        self._resident: dict[RunningMoments, Any] = {}
        self._sums: dict[RunningMoments, NDArray[np.float64]] = {}
        self.sources: list[Path] = []
        for chunk in chunks:
            steps, waiting, lessons = chunk, {id(x): x for x in learners}, []
            for place, stage in enumerate(stages, 1):  # noqa: B007
                lessons += waiting.pop(id(stage)).lessons(steps) if id(stage) in waiting else []
                if not waiting:
                    break
                steps = run(stage, steps, STEPS)
            for moments, values in lessons:
                if not (resident and is_tensor(values)):
                    self._add(moments, as_numpy(values))
                elif len(values):
                    known = self._resident.get(moments, moments.resident)
                    self._resident[moments] = merged(known, moments_of(values))
            if not resident and all(map(is_built_in, stages[:place])):
                pushed = {_identity(x): path for path, x in leaves(chunk) if type(x) is np.ndarray}
                paths = [pushed.get(_identity(as_numpy(x)), ()) for _, x in lessons]
                self.sources = paths if all(paths) and len(paths) == len(self._sums) else []

    def _add(self, moments: RunningMoments, values: NDArray[Any]) -> None:
        sums = self._sums.setdefault(moments, np.zeros(kernels.SUMS * moments.mean.size))
        values = np.ascontiguousarray(values, values.dtype if values.dtype in DTYPES else float)
        address, dtype = values.ctypes.data, DTYPES.index(values.dtype)
        entry(kernels.add_steps)(sums, address, dtype, len(values), int(moments.ranged))

    def learn(self) -> None:
        entry(kernels.merge)(self.lessons())
        self.keep_resident()

    def keep_resident(self) -> None:
        for moments, learnt in self._resident.items():
            moments.resident = learnt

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


def _selected(steps: Steps, device: Any) -> Iterator[Batch]:
    """Copies of the steps that `where` selects, along one axis, some megabytes at a time.

    With a `device` they are all there, as a batch's would be.
    """
    count, axes = math.prod(steps.lead), len(steps.lead)
    flat = map_leaves(lambda array: array.reshape(count, *array.shape[axes:]), steps.values)
    chosen = np.arange(count) if steps.where is None else np.flatnonzero(steps.where)
    step_bytes = sum(array[:1].nbytes for _, array in leaves(flat))

    def take(part: NDArray[np.int64], array: Array) -> Array:
        taken = take_rows(array, part)
        return taken if device is None or is_text(taken) else on_device(taken, device)

    for part in _pieces(chosen, step_bytes, device):
        yield Batch(map_leaves(functools.partial(take, part), flat))


def _stored(store: Store) -> Iterator[Batch]:
    """The caller holds the lock."""
    if store.schema:
        step_bytes = sum(leaf.width for leaf in store.schema.leaves)
        for keys in _pieces(store.keys(), step_bytes, store.device):
            yield read(store, keys)


def _given(steps: Any) -> Iterator[Any]:
    if is_group(steps):
        for each in children(steps).values():
            yield from _given(each)
    elif isinstance(steps, CircularTraces):
        yield from _stored(store_of(steps))
    else:
        yield Batch(steps) if isinstance(steps, Mapping) else steps


def _pieces(indices: NDArray[np.int64], step_bytes: int, device: Any) -> list[NDArray[np.int64]]:
    """On a device they are larger, since each costs dozens of calls."""
    size = max(PIECE_BYTES * (1 if device is None else 16) // max(step_bytes, 1), 1)
    return [indices[begin : begin + size] for begin in range(0, len(indices), size)]
