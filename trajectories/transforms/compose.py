"""Transforms in a row."""

import copy
import reprlib
from collections.abc import Iterator
from typing import Any, Generic, Self, overload

from .._util.extras import TypeVar
from .._util.parts import built_in, title_of
from .._util.trees import Path, leaves
from .base import (
    FRESH,
    STEPS,
    TRAINING,
    ArrayTransform,
    Mode,
    Stage,
    Transform,
    check_fields,
    check_stage,
    is_function,
    revision,
    run,
)
from .device import ToDevice
from .learning import teach
from .naming import batches_in
from .values import to_numpy, to_torch

#: To a type checker, a `Compose[Transform]` has no stage that could change a batch's form.
Stage_co = TypeVar("Stage_co", covariant=True, default=Stage)


@built_in
class Compose(Transform, Generic[Stage_co]):
    """Applies transforms and plain functions in order: `Compose(Crop(84), ToDevice("auto"))`.

    It can be indexed, sliced and iterated. Another `Compose` among its stages is spliced in.
    """

    @overload
    def __init__(self: "Compose[Transform]", *transforms: ArrayTransform | ToDevice) -> None: ...
    @overload
    def __init__(self: "Compose[Stage]", *transforms: Stage) -> None: ...
    def __init__(self, *transforms: Stage) -> None:
        self._transforms = [stage for transform in transforms for stage in _spliced(transform)]

    def append(self, transform: Stage) -> None:
        """Add a last stage."""
        self._transforms += _spliced(transform)
        revision[0] += 1

    def __len__(self) -> int:
        return len(self._transforms)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._transforms)

    def __getitem__(self, index: int | slice) -> Any:
        stages = self._transforms
        return Compose(*stages[index]) if isinstance(index, slice) else stages[index]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(title_of, self))})"

    def inverse(self, action: Any) -> Any:
        """Each stage's `inverse`, last to first."""
        for stage in reversed(self._transforms):
            if isinstance(stage, Transform):
                action = stage.inverse(action)
        return action

    def update(self, steps: Any) -> None:
        teach(self, steps)

    def state_dict(self) -> Any:
        """Each stage's state, in order, with None for a plain function."""
        return {"transforms": [x.state_dict() if isinstance(x, Transform) else None for x in self]}

    def load_state_dict(self, state: Any) -> None:
        check_fields("the state of Compose", state, "transforms")
        states = state["transforms"]
        if not isinstance(states, list) or len(states) != len(self):
            raise ValueError(
                f"{self} takes a list of {len(self)} states, but got {reprlib.repr(states)}."
            )
        before = copy.deepcopy(self.state_dict()["transforms"])
        try:
            self._load(states)
        except BaseException:
            self._load(before)
            raise

    def _load(self, states: list[Any]) -> None:
        for stage, state in zip(self, states, strict=True):
            if isinstance(stage, Transform):
                stage.load_state_dict(state)
            elif state is not None:
                raise ValueError(f"{title_of(stage)} has no state, but got {reprlib.repr(state)}.")

    def inner_parts(self) -> dict[str, Any]:
        return {str(place): stage for place, stage in enumerate(self)}

    def part_arguments(self) -> dict[str, Any]:
        configs = []
        for stage in self:
            if not isinstance(stage, Transform):
                raise TypeError(
                    f"{title_of(stage)} has no config: only this package's transforms do."
                )
            configs.append(stage.get_config())
        return {"transforms": configs}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        check_fields("the config of Compose", arguments, "transforms")
        configs = arguments["transforms"]
        if not isinstance(configs, list):
            raise TypeError(f"transforms must be a list, but got {reprlib.repr(configs)}.")
        return cls(*map(Transform.from_config, configs))

    def run_in_mode(self, batch: Any, mode: Mode) -> Any:
        return self.run_part(slice(None), batch, mode, {})

    def run_part(self, part: slice, batch: Any, mode: Mode, replaced: dict[Path, Stage]) -> Any:
        """Some of the stages. `replaced` gains the function behind each trace, for the learners."""
        stages: list[Any] = self._transforms
        for place in range(len(stages))[part]:
            stage = stages[place]
            if replaced and _learns(stage):
                stage.check_replaced(batch, replaced)
            given, batch = batch, run(stage, batch, mode)
            if mode is FRESH and type(stage) is not ToDevice:  # any other may keep an array
                mode = TRAINING
            if mode < STEPS and _may_mix_steps(stage) and any(map(_learns, stages[place:])):
                replaced |= dict.fromkeys(_replaced(given, batch), stage)
        return batch

    def apply(self, array: Any) -> Any:
        """Each stage's `apply` in turn. A plain function gets the array itself."""
        for stage in self._transforms:
            array = stage.apply(array) if isinstance(stage, Transform) else stage(array)
        return array


def _spliced(stage: Stage) -> list[Stage]:
    return list(stage) if type(stage) is Compose else [check_stage("a stage", stage)]


def _learns(stage: Stage) -> bool:
    return isinstance(stage, Transform) and stage.is_learning()


def _may_mix_steps(stage: Stage) -> bool:
    return is_function(stage) and stage is not to_torch and stage is not to_numpy


def _replaced(given: Any, result: Any) -> list[Path]:
    """The paths at which a stage's result has something else than it was given."""
    before = {(path, id(leaf)) for batch in batches_in(given) for path, leaf in leaves(batch)}
    after = (pair for batch in batches_in(result) for pair in leaves(batch))
    return [path for path, leaf in after if (path, id(leaf)) not in before]
