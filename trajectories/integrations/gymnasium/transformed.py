"""An environment whose observations have been through a transform."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from ... import extras
from ...arrays import as_numpy
from ...nested import leaves, map_leaves
from ...transforms import Cast, Compose, Normalize
from ...transforms.base import LIVE, Mode, Stage, as_observation, as_step, is_known, run
from ...transforms.naming import map_parts

with extras.needs("gymnasium"):
    import gymnasium as gym
    from gymnasium import spaces

__all__ = ["Transformed"]


class Transformed(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Gives `transform.observation(x)` for each observation, and takes actions through `inverse`.

    `observation_space` has the new structure, shapes, dtypes and bounds. What `Normalize` or a
    function of your own changes is bounded only by its dtype, or by `clip`. With `ToDevice` the
    observations are tensors, and the space describes their values.

    Args:
        env: one environment. To make a vector environment, wrap each of its members.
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

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._pipeline.observation(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        action = self._pipeline.inverse(action)
        if isinstance(self.action_space, spaces.Discrete) and isinstance(action, np.ndarray):
            action = action[()]  # environments use it as a key, which a 0-d array cannot be
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._pipeline.observation(observation), reward, terminated, truncated, info


class _Extent(NamedTuple):
    """Three steps of one structure: an observation, and the least and greatest there can be."""

    example: Any
    low: Any
    high: Any


def _transformed_space(space: gym.Space[Any], pipeline: Compose) -> gym.Space[Any]:
    parts = _parts(copy.deepcopy(space))  # sampling must not disturb the space's random stream
    extent = _Extent(
        as_step(map_leaves(_example, parts)),
        as_step(map_leaves(lambda part: _bounds(part)[0], parts)),
        as_step(map_leaves(lambda part: _bounds(part)[1], parts)),
    )
    mode = LIVE._replace(on_host=all(map(is_known, pipeline)))
    for stage in pipeline:
        extent = _through(stage, extent, mode)
    originals = dict(leaves(parts))
    beside = not isinstance(extent.low, Mapping) or list(extent.low) != ["state"]

    def build(low: Any, high: Any, path: tuple[Any, ...]) -> gym.Space[Any]:
        if isinstance(low, Mapping):
            return spaces.Dict([(k, build(low[k], high[k], (*path, k))) for k in low])
        if isinstance(low, tuple):
            return spaces.Tuple([build(low[i], high[i], (*path, i)) for i in range(len(low))])
        low, high = as_numpy(low), as_numpy(high)
        original = originals.get(path[1:] if beside else path)
        if original is not None:
            pairs = zip((low, high), map(np.asarray, _bounds(original)), strict=True)
            if all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs):
                return original
        return spaces.Box(low, high, low.shape, low.dtype.type)

    return build(as_observation(extent.low), as_observation(extent.high), ())


def _parts(space: gym.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _parts(part) for key, part in space.items()}
    return tuple(map(_parts, space)) if isinstance(space, spaces.Tuple) else space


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


def _through(stage: Stage, extent: _Extent, mode: Mode) -> _Extent:
    example = run(stage, extent.example, mode)
    if is_known(stage) and not isinstance(stage, Normalize):  # these keep the order of values
        with np.errstate(all="ignore"):
            low, high = run(stage, extent.low, mode), run(stage, extent.high, mode)
        if not isinstance(stage, Cast) or _fits(stage, extent, low, high):
            return _Extent(example, low, high)

    before = zip(*([leaf for _, leaf in leaves(step)] for step in extent), strict=True)
    untouched = {id(leaf): bounds for leaf, *bounds in before}
    clip = stage._clip if isinstance(stage, Normalize) and is_known(stage) else None

    def bound(leaf: Any, side: int) -> Any:
        if id(leaf) in untouched:
            return untouched[id(leaf)][side]
        array = as_numpy(leaf)
        return np.full_like(array, _limits(array.dtype, clip)[side])

    low, high = (map_parts(lambda x, side=side: bound(x, side), example) for side in (0, 1))  # type: ignore[misc]
    return _Extent(example, low, high)


def _fits(cast: Cast, extent: _Extent, low: Any, high: Any) -> bool:
    """Whether `cast` took the bounds to `low` and `high` without wrapping around."""
    config = cast.get_config()
    if "float" in config["dtype"]:
        return True
    exact = Cast.from_config(config | {"dtype": "float64"})
    wanted = leaves((run(exact, extent.low, LIVE), run(exact, extent.high, LIVE)))
    pairs = zip(leaves((low, high)), wanted, strict=True)
    arrays = ((as_numpy(got), as_numpy(value)) for (_, got), (_, value) in pairs)
    return all(a.dtype == b.dtype or (a == np.trunc(b)).all() for a, b in arrays)


def _limits(dtype: np.dtype[Any], clip: float | None) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return (-np.inf, np.inf) if clip is None else (-clip, clip)
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
