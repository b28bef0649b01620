"""An environment whose observations have been through a transform."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ... import Compose, Normalize
from ..._util.arrays import as_numpy
from ..._util.parts import is_built_in, title_of
from ..._util.trees import Path, label, leaves, map_leaves, part_at, walk
from ...transforms.base import BOUNDS, Stage, as_observation, as_step, run
from ...transforms.cast import limits
from ...transforms.device import on_host
from ...transforms.naming import check_paths
from ...transforms.values import map_values
from .autoreset import layers


class Transformed(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Gives `transform.observation(x)` for each observation, and takes actions through `inverse`.

    `observation_space` has the new structure, shapes, dtypes and bounds. What `Normalize` or a
    function of your own changes is bounded only by its dtype, or by `clip`. With `ToDevice` the
    observations are tensors, and the space describes their values.

    Where a `Normalize` restores actions, `action_space` is the policy's: [-1, 1] for a range.

    To record too, wrap in this order: `Transformed(Record(env, trajectory), transform)`.

    Args:
        env: one environment. A vector environment is refused: wrap each of its members.
        transform: a transform or a plain function. It learns nothing from the observations.
    """

    def __init__(self, env: gym.Env[Any, Any], transform: Callable[[Any], Any]) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"env must be one Gymnasium environment, but got {env!r}. For a vector "
                "environment, wrap each member, or call transform.observation on its output."
            )
        gym.utils.RecordConstructorArgs.__init__(self, transform=transform, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._pipeline = Compose(transform)
        self.observation_space = _transformed_space(env.observation_space, self._pipeline)
        for stage in self._pipeline:
            if isinstance(stage, Normalize) and stage.part_arguments().get("restore"):
                self.action_space = _scaled_actions(self.action_space, stage.part_arguments())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._pipeline.observation(observation), info

    def step(self, action: Any, **extras: Any) -> tuple[Any, SupportsFloat, bool, bool, Any]:
        """Step with `inverse(action)`. Keywords are passed on as they are, for a `Record`."""
        action = self._pipeline.inverse(action)
        if isinstance(self.action_space, spaces.Discrete) and isinstance(action, np.ndarray):
            action = action[()]  # environments use it as a key, which a 0-d array cannot be
        observation, reward, terminated, truncated, info = self.env.step(action, **extras)
        return self._pipeline.observation(observation), reward, terminated, truncated, info

    def inner_parts(self) -> dict[str, Any]:
        return self._pipeline.inner_parts()


def check_not_twice(env: Any, transform: Stage) -> None:
    """Refuse to record observations that have been through a stage of the batches' transform."""
    for layer in layers(env):
        if isinstance(layer, gym.vector.SyncVectorEnv):
            for member in layer.envs:
                check_not_twice(member, transform)
        elif isinstance(layer, Transformed):
            for stage in layer.inner_parts().values():
                if any(stage is other for other in Compose(transform)):
                    raise ValueError(
                        f"{title_of(stage)} is in a Transformed inside this Record, and in the "
                        "trajectory's transform, so batches would go through it twice. Store the "
                        "raw observations: Transformed(Record(env, trajectory), transform)."
                    )


def _transformed_space(space: gym.Space[Any], pipeline: Compose) -> gym.Space[Any]:
    parts = parts_of(copy.deepcopy(space))  # sampling must not disturb its random stream
    example = as_step(map_leaves(_example, parts))
    lows = as_step(map_leaves(lambda part: _bounds(part)[0], parts))
    highs = as_step(map_leaves(lambda part: _bounds(part)[1], parts))
    for stage in on_host(list(pipeline)):
        before, example = example, run(stage, example, BOUNDS)
        lows = _bound_after(stage, before, example, lows, side=0)
        highs = _bound_after(stage, before, example, highs, side=1)
    originals = dict(leaves(parts))
    beside = not isinstance(lows, Mapping) or list(lows) != ["state"]

    def box(path: Path, low: Any) -> gym.Space[Any]:
        low, high = as_numpy(low), as_numpy(part_at(as_observation(highs), path))
        original = originals.get(path[1:] if beside else path)
        if original is not None:
            pairs = zip((low, high), map(np.asarray, _bounds(original)), strict=True)
            if all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs):
                return original
        return spaces.Box(low, high, low.shape, low.dtype.type)

    return walk(box, as_observation(lows), build=_join)


def _bound_after(stage: Stage, before: Any, after: Any, bound: Any, side: int) -> Any:
    """What becomes of a lower (0) or upper (1) bound, in a stage that made `after` of `before`."""
    if is_built_in(stage) and not isinstance(stage, Normalize):  # these keep the order of values
        with np.errstate(all="ignore"):
            return run(stage, bound, BOUNDS)
    untouched = {id(x): y for (_, x), (_, y) in zip(leaves(before), leaves(bound), strict=True)}
    clip = None
    if isinstance(stage, Normalize) and is_built_in(stage):
        clip = stage.get_config()["clip"]

    def widest(leaf: Any) -> Any:
        if id(leaf) in untouched:
            return untouched[id(leaf)]
        array = as_numpy(leaf)
        return np.full_like(array, (limits(array.dtype) if clip is None else (-clip, clip))[side])

    return map_values(widest, after)


def _scaled_actions(space: gym.Space[Any], normalize: dict[str, Any]) -> gym.Space[Any]:
    """The space of what the `Normalize` with these arguments takes back into `space`."""
    named = check_paths("names", normalize["names"])
    most = min(normalize["clip"] or np.inf, 1 if normalize.get("mode") == "range" else np.inf)

    def box(path: Path, part: gym.Space[Any]) -> gym.Space[Any]:
        if not any(path[: len(name)] == name for name in named):
            return part
        if not (isinstance(part, spaces.Box) and part.dtype.kind == "f"):
            raise TypeError(f"restore=True gives floats, but {label(path)} is {part}.")
        return spaces.Box(-most, most, part.shape, part.dtype.type)

    return walk(box, parts_of(space), ("action",), build=_join)


def parts_of(space: gym.Space[Any]) -> Any:
    """`space` with dicts and tuples for its Dicts and Tuples. `_join` undoes that."""
    if isinstance(space, spaces.Dict):
        return {key: parts_of(part) for key, part in space.items()}
    return tuple(map(parts_of, space)) if isinstance(space, spaces.Tuple) else space


def _join(node: Any, parts: dict[Any, Any]) -> gym.Space[Any]:
    if isinstance(node, tuple):
        return spaces.Tuple(parts.values())
    return spaces.Dict(list(parts.items()))


def _example(space: gym.Space[Any]) -> Any:
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def _bounds(space: gym.Space[Any]) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    if isinstance(space, spaces.Text):
        return "", ""
    raise TypeError(f"Transformed takes spaces of a fixed shape, and Text, but got {space}.")
