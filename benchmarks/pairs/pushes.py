"""Pushes of values in other forms, beside plain ones: contiguous float32 and Python numbers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import trajectories as tj
from trajectories.integrations.gymnasium import Record

from ..contenders import ours
from ..ratios import Pair
from ..timing import Run
from ..work import EPISODE, Steps, chained, ends

CAPACITY = 1_000_000
PARTS = {"position": slice(0, 8), "velocity": slice(8, 14), "sensors": slice(14, 17)}
SPACES = gym.spaces.Box(0, 100, (17,)), gym.spaces.Box(0, 100, (6,))


def python_scalars(value: Any) -> Any:
    return value if value.ndim else value.item()


def numpy_scalars(value: Any) -> Any:
    return value


def lists(value: Any) -> Any:
    return value.tolist()


def strided(value: Any) -> Any:
    return np.repeat(value, 2, axis=-1)[..., ::2] if value.ndim else value.item()


def tensors_and_scalars(value: Any) -> Any:
    return tj.to_torch(value) if value.ndim else value.item()


def tensors(value: Any) -> Any:
    return tj.to_torch(np.array(value))


class Form(NamedTuple):
    """How values come, and how they are stored. With `parts`, a state is a dict of three."""

    spell: Callable[[Any], Any] = python_scalars
    given: str = "float32"
    stored: str = "float32"
    parts: bool = False
    normalize: bool = False


class Route(NamedTuple):
    """The call that stores them: a push or an extend, with `num_envs` or without."""

    num_envs: int | None = None
    extend: bool = False


def beside_plain(form: Form, route: Route) -> Pair:
    return storing(form, route), storing(Form(), route)


def storing(form: Form, route: Route) -> Run:
    steps = episodes(route.num_envs or 1, form.given)
    whole = steps.side_by_side(route.num_envs) if route.num_envs else steps
    calls = [spelt(x, form) for x in ([whole] if route.extend else zip(*whole, strict=True))]
    never = form.spell(np.zeros_like(whole.terminated if route.extend else whole.terminated[0])[()])

    target = traces = tj.CircularTraces(CAPACITY, schema(form), num_envs=route.num_envs)
    if form.normalize:
        normalize = tj.Normalize("state")
        target = tj.Trajectory(traces, tj.BatchSampler(batch_size=32), transform=normalize)
    run = ours.pushing(
        target.extend if route.extend else target.push, itertools.cycle(calls), never
    )
    for _ in calls:
        run()
    check_stored(traces, steps, form)
    if form.normalize:
        assert np.allclose(normalize.mean["state"], steps.state.mean(0), rtol=1e-3), "wrong mean"
    fill(traces, spelt(whole, form._replace(spell=numpy_scalars)))
    return run


def episodes(count: int, dtype: str) -> Steps:
    """Values below 100, which every dtype holds."""
    rng, length = np.random.default_rng(0), count * EPISODE
    state, action = ((100 * rng.random((length, width))).astype(dtype) for width in (17, 6))
    steps = chained(state, action, ends(length))
    return steps._replace(reward=steps.reward.astype(np.result_type(dtype, np.float32)))


def schema(form: Form) -> dict[str, Any]:
    parts = {name: tj.Trace(part.stop - part.start, form.stored) for name, part in PARTS.items()}
    state = parts if form.parts else tj.Trace(17, form.stored)
    return {"state": state, "action": tj.Trace(6, form.stored), "reward": tj.Trace()}


def spelt(values: Any, form: Form) -> Steps:
    def observation(state: Any) -> Any:
        if form.parts:
            return {name: form.spell(state[..., part].copy()) for name, part in PARTS.items()}
        return form.spell(state)

    spellings = observation, form.spell, form.spell, observation, form.spell
    return Steps(*(spell(value) for spell, value in zip(spellings, values, strict=True)))


def check_stored(traces: tj.CircularTraces, steps: Steps, form: Form) -> None:
    for name, given in steps._asdict().items():
        stored = traces[name]
        if form.parts and name.endswith("state"):
            stored = np.concatenate([stored[part] for part in PARTS], axis=-1)
        assert np.array_equal(stored, given.astype(stored.dtype)), f"wrong {name}"


def fill(traces: tj.CircularTraces, steps: Steps) -> None:
    """So that no page is first touched on the clock."""
    while not traces.full:
        traces.extend(**steps._asdict())


class Idle(gym.Env):
    """An endless episode that costs nothing to step."""

    observation_space, action_space = SPACES

    def __init__(self, steps: Steps) -> None:
        self.first = steps.state[0]
        pairs = zip(steps.next_state, steps.reward.tolist(), strict=True)
        self.results = itertools.cycle([(*pair, False, False, {}) for pair in pairs])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self.first, {}

    def step(self, action: Any) -> Any:
        return next(self.results)


class IdleVector(VectorEnv):
    """Several of them."""

    single_observation_space, single_action_space = SPACES

    def __init__(self, steps: Steps) -> None:
        self.first, self.num_envs = steps.state[0], steps.state.shape[1]
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.observation_space, self.action_space = (batch_space(x, self.num_envs) for x in SPACES)
        never = np.zeros(self.num_envs, bool)
        pairs = zip(steps.next_state, steps.reward, strict=True)
        self.results = itertools.cycle([(*pair, never, never, {}) for pair in pairs])

    reset, step = Idle.reset, Idle.step


def recording(num_envs: int | None) -> Pair:
    steps = episodes(num_envs or 1, "float32")
    whole = steps.side_by_side(num_envs) if num_envs else steps
    traces = tj.CircularTraces(CAPACITY, num_envs=num_envs)
    env = Record(IdleVector(whole) if num_envs else Idle(whole), traces)
    env.reset()
    for action in whole.action:
        env.step(action)
    check_stored(traces, steps._replace(terminated=np.zeros_like(steps.terminated)), Form())
    traces.end_episode()
    fill(traces, whole)
    env.reset()
    return lambda: env.step(action), storing(Form(), Route(num_envs))
