"""A step of `Record` in which every environment of a wide simulator ends, beside a calm one."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

import trajectories as tj
from trajectories.integrations.gymnasium import Record

from ..ratios import Pair
from ..timing import Run

ENVS, STATE, ACTION, ROWS = 4096, 96, 24, 32


class Simulator(VectorEnv):
    """It costs nothing to step, and resets within the step, as Isaac Lab's does."""

    single_observation_space, single_action_space = (
        gym.spaces.Box(0, 1, (size,)) for size in (STATE, ACTION)
    )

    def __init__(self, outcome: tuple[Any, ...]) -> None:
        self.num_envs, self.outcome = ENVS, outcome
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self.outcome[0], {}

    def step(self, action: Any) -> Any:
        return self.outcome


def all_end(*, tensors: bool = False, objects: bool = False, device: Any = None) -> Pair:
    """With `objects`, the final observations come one by one, as from Gymnasium's own vectors."""
    spell: Any = partial(tj.to_torch, device=device) if tensors else np.asarray
    shown, final = np.random.default_rng(0).random((2, ENVS, STATE), np.float32)
    finals = np.fromiter(final, object) if objects else spell(final)
    action, reward = spell(np.zeros((ENVS, ACTION), np.float32)), spell(np.ones(ENVS, np.float32))

    def stepping(end: bool) -> Run:
        flags = spell(np.zeros(ENVS, bool)), spell(np.full(ENVS, end))
        traces = tj.CircularTraces(ROWS * ENVS, num_envs=ENVS, device=device)
        info = {"final_obs": finals} if end else {}
        env = Record(Simulator((spell(shown), reward, *flags, info)), traces)
        env.reset()
        env.step(action)
        assert np.array_equal(tj.to_numpy(traces["next_state"]), final if end else shown)
        while not traces.full:  # so that no page is first touched on the clock
            env.step(action)
        return lambda: env.step(action)

    return stepping(end=True), stepping(end=False)
