"""Stable-Baselines3, which returns tensors. It has no priorities and no sequences."""

from typing import Any

import by_hand
import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from trajectories.commands.harness import EPISODE, StepArrays, Work


def space(shape: tuple[int, ...], dtype: Any = np.float32) -> gym.spaces.Box:
    return gym.spaces.Box(0, 1, shape, dtype)


class Unstepped(gym.Env):
    """What `VecNormalize` and `HerReplayBuffer` ask of an environment that is never stepped."""

    def __init__(self, observations: Any, actions: Any, compute_reward: Any = None) -> None:
        self.observation_space, self.action_space = observations, actions
        self.compute_reward = compute_reward


class Uniform:
    kind = ReplayBuffer

    def __init__(self, work: Work, dtype: Any = None, **options: Any) -> None:
        state, action = (by_hand.example(work, name) for name in ("state", "action"))
        shape, envs = state.shape, work.num_envs or 1
        if work.stack:
            by_hand.lacks(work, "num_envs")
            shape = (work.stack, *shape)
            if self.kind is ReplayBuffer:
                options |= {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self.spaces = space(shape, dtype or state.dtype), space(action.shape)
        self.buffer = self.kind(work.capacity, *self.spaces, work.device or "cpu", envs, **options)
        self.work = work
        self.nbytes = sum(getattr(x, "nbytes", 0) for x in vars(self.buffer).values())

    def prepare(self, steps: StepArrays) -> list[Any]:
        """Its vector environments hand over arrays with an axis for the environments."""
        steps = by_hand.stacked(steps, self.work.stack)
        if not self.work.num_envs:
            steps = {name: x[:, None] for name, x in steps.items()}
        columns = [steps[name] for name in ("state", "next_state", "action", "reward")]
        infos = [[{"TimeLimit.truncated": x} for x in row] for row in steps["truncated"].tolist()]
        return list(zip(*columns, by_hand.done(steps), infos, strict=True))

    def extend(self, steps: StepArrays) -> None:
        """It has no such call, so this writes what `add` would."""
        buffer, steps = self.buffer, by_hand.stacked(steps, self.work.stack)
        rows = (buffer.pos + np.arange(len(steps["reward"]))) % buffer.buffer_size
        columns = {"observations": steps["state"], "actions": steps["action"]}
        columns |= {"rewards": steps["reward"], "dones": by_hand.done(steps)}
        columns["timeouts"] = steps["truncated"]
        if not buffer.optimize_memory_usage:
            columns["next_observations"] = steps["next_state"]
        for name, values in columns.items():
            column = getattr(buffer, name)
            column[rows] = values.reshape(len(rows), *column.shape[1:])
        buffer.full |= buffer.pos + len(rows) >= buffer.buffer_size
        buffer.pos = (buffer.pos + len(rows)) % buffer.buffer_size

    def push(self, step: Any) -> None:
        self.buffer.add(*step)

    def sample(self) -> Any:
        return self.buffer.sample(self.work.batch_size)

    def read(self, batch: Any) -> tuple[Any, ...]:
        return batch.observations, batch.actions, batch.rewards, batch.next_observations


class NStep(Uniform):
    kind = NStepReplayBuffer

    def __init__(self, work: Work) -> None:
        super().__init__(work, n_steps=work.n, gamma=work.gamma)


class Parallel(Uniform):
    """Its search of every environment's `info` for a timeout is turned off."""

    def __init__(self, work: Work) -> None:
        super().__init__(work, handle_timeout_termination=False)


class Sac(Uniform):
    """`VecNormalize` learns as it would in a step, and the buffer applies it to a batch."""

    def __init__(self, work: Work) -> None:
        super().__init__(work, np.float32)
        self.env = VecNormalize(DummyVecEnv([lambda: Unstepped(*self.spaces)]), norm_reward=False)
        self.env.obs_rms.update(work.steps["state"])

    def push(self, step: Any) -> None:
        self.env.obs_rms.update(step[0])
        self.buffer.add(*step)

    def sample(self) -> Any:
        return self.buffer.sample(self.work.batch_size, self.env)


class Drq(Uniform):
    def sample(self) -> Any:
        batch = super().sample()
        return batch._replace(
            observations=by_hand.shift_tensor(batch.observations),
            next_observations=by_hand.shift_tensor(batch.next_observations),
        )


def hindsight(steps: StepArrays, reward: Any) -> HerReplayBuffer:
    """Full of these steps, whose states are dicts. Four samples in five get a new goal."""
    count, actions = len(steps["reward"]), space(steps["action"].shape[1:])
    states = gym.spaces.Dict({name: space(x.shape[1:]) for name, x in steps["state"].items()})
    env = DummyVecEnv([lambda: Unstepped(states, actions, reward)])
    buffer = HerReplayBuffer(count, states, actions, env, "cpu", n_sampled_goal=4)
    for name in states:
        buffer.observations[name][:, 0] = steps["state"][name]
        buffer.next_observations[name][:, 0] = steps["next_state"][name]
    buffer.actions[:, 0], buffer.rewards[:, 0] = steps["action"], steps["reward"]
    buffer.dones[:, 0], buffer.full = steps["terminated"], True
    buffer.ep_start[:, 0], buffer.ep_length[:] = np.arange(count) // EPISODE * EPISODE, EPISODE
    return buffer
