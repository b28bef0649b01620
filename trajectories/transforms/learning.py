"""Showing steps to the stages that learn, as the stages before deliver them.

A learner's `study` sums steps up, changes nothing, and may fail. It gives a lesson: a function that
takes the result in, and cannot fail. A write stores its steps between the two.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, is_text, on_device, take_rows
from .._util.devices import narrowed
from .._util.parts import inner_of, is_built_in
from .._util.trees import Path, leaves, map_leaves
from ..batch import Batch
from ..traces.circular import CircularTraces, store_of
from ..traces.reading.reader import read
from ..traces.storage.memory import PIECE_BYTES
from ..traces.storage.store import Finish, Store
from ..traces.writing.steps import Steps
from .base import STEPS, Stage, Transform, revision, run
from .device import on_host
from .naming import batches_in, check_paths

Lesson = Callable[[], None]

#: Bytes of steps to study at once, which may become several copies in float64.
_PIECE = PIECE_BYTES // 32
_PIECE_ON_DEVICE = PIECE_BYTES * 16  # where each piece costs dozens of calls


class Teacher:
    """Has the learners of a trajectory's transform see each step that is stored, and no other."""

    def __init__(self, transform: Transform, store: Store) -> None:
        self._transform, self._store, self._revision = transform, store, -1

    def has_learners(self) -> bool:
        if self._revision != revision[0]:
            now, stages = revision[0], _stages_of(self._transform)
            self._places = _places(on_host(stages) if self._store.device is None else stages)
            # A function of the user's may change its arrays in place, as it may a batch's.
            self._copies = self._store.device is not None or not all(map(is_built_in, stages))
            self._revision = now
        return any(stage.is_learning() for stage, _ in self._places)

    def catch_up(self) -> None:
        """Teach the stored steps, such as a prefill, to each learner that has learnt nothing."""
        for learner, earlier in self._places:
            if learner.is_learning() and not learner.taught():
                with self._store.lock:
                    learner.study(_stored(self._store, earlier, learner), only_new=True)()

    def check(self, steps: Steps) -> Finish:
        """Study a write's steps. The caller has asked `has_learners`, and holds the lock."""
        self.catch_up()
        learners = [place for place in self._places if place[0].is_learning()]
        lessons = [x.study(_through(earlier, self._pieces(steps))) for x, earlier in learners]

        def learn(ring: Any) -> None:
            for lesson in lessons:
                lesson()

        return (learn,)

    def _pieces(self, steps: Steps) -> Iterator[Batch]:
        """Those that `where` selects. With a device they are all there, as a batch's would be."""
        (values, where), device = steps.flat(), self._store.device
        if where is None and not self._copies and not steps.borrowers:  # only large ones are lent
            yield values
            return

        def take(rows: NDArray[np.int64], array: Array) -> Array:
            taken = take_rows(array, rows)
            if device is None or is_text(taken):
                return taken
            return on_device(narrowed(taken, device), device)

        chosen = np.arange(steps.count) if where is None else np.flatnonzero(where)
        for rows in _split(chosen, steps.schema.leaves, device):
            yield map_leaves(functools.partial(take, rows), values)


def teach(transform: Transform, steps: Any) -> None:
    """Each learner takes in all of `steps` at once, so that no thread sees a part."""
    for learner, earlier in _places(on_host(_stages_of(transform))):
        if not learner.is_learning():
            continue
        if isinstance(steps, CircularTraces):
            with store_of(steps).lock:
                learner.study(_stored(store_of(steps), earlier, learner))()
        else:
            batches = [Batch(x) if isinstance(x, Mapping) else x for x in batches_in(steps)]
            learner.study(_through(earlier, batches), sampled=True)()


def _stages_of(stage: Stage) -> list[Stage]:
    return [each for inner in inner_of(stage).values() for each in _stages_of(inner)] or [stage]


def _places(stages: list[Stage]) -> list[tuple[Any, list[Stage]]]:
    """Each transform once, with the stages before it."""
    found: dict[int, tuple[Any, list[Stage]]] = {}
    for place, stage in enumerate(stages):
        if isinstance(stage, Transform):
            found.setdefault(id(stage), (stage, stages[:place]))
    return list(found.values())


def _through(stages: list[Stage], pieces: Iterable[Any]) -> Iterator[Any]:
    for piece in pieces:
        steps = piece
        for stage in stages:
            steps = run(stage, steps, STEPS)
        yield steps


def _stored(store: Store, earlier: list[Stage], learner: Stage) -> Iterator[Any]:
    """The caller holds the lock. Pictures stay in their videos unless the learner may need them."""
    if not (schema := store.schema):
        return
    stored, names = schema.leaves, None
    pictures = {leaf.path for leaf in stored if leaf.compressed in store.external()}
    if pictures and (others := _without(pictures, [*earlier, learner])) is not None:
        earlier, stored = others[:-1], [leaf for leaf in stored if leaf.path not in pictures]
        paths = (path for path, _ in leaves(schema.step))
        names = tuple(path for path in paths if schema.leaves[schema.column(path)] in stored)
    pieces = _split(store.keys(), stored, store.device)
    yield from _through(earlier, (read(store, keys, names) for keys in pieces))


def _without(pictures: set[Path], stages: list[Any]) -> list[Stage] | None:
    """The stages that do more than change these, or None if the last may depend on them."""
    others = []
    for stage in stages:
        if not is_built_in(stage) or stage.part_arguments().get("out_names"):
            return None
        given, is_last = stage.part_arguments().get("names"), stage is stages[-1]
        names = check_paths("names", given or "state") if given or is_last else ()
        if is_last or not names or not pictures.issuperset(names):
            if any(path[: len(name)] == name for name in names for path in pictures):
                return None
            others.append(stage)
    return others


def _split(indices: NDArray[np.int64], stored: Iterable[Any], device: Any) -> list[Any]:
    """Pieces of some megabytes, for steps with these leaves of a schema."""
    nbytes = _PIECE if device is None else _PIECE_ON_DEVICE
    size = max(nbytes // max(sum(leaf.width for leaf in stored), 1), 1)
    return [indices[begin : begin + size] for begin in range(0, len(indices), size)]
