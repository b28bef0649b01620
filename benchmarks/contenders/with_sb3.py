"""Stable-Baselines3, which returns tensors. It has no priorities and no sequences."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from ..work import ENVS, EPISODE, GAMMA, STACK, Case, N, Steps, stacked, stacks
from . import by_hand

VECTORS = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))


class Unstepped(gym.Env):
    """What `VecNormalize` and `HerReplayBuffer` ask of an environment that is never stepped."""

    def __init__(self, observations: Any, compute_reward: Any = None) -> None:
        self.observation_space, self.action_space = observations, VECTORS[1]
        self.compute_reward = compute_reward


def filled(steps: Steps, kind: Any = ReplayBuffer, **options: Any) -> Any:
    buffer = kind(len(steps.state), *VECTORS, device="cpu", **options)
    columns = (
        buffer.observations,
        buffer.actions,
        buffer.rewards,
        buffer.next_observations,
        buffer.dones,
    )
    for column, values in zip(columns, steps.side_by_side(buffer.n_envs), strict=True):
        column[:] = values
    buffer.timeouts[:], buffer.full = 0, True
    return buffer


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch.observations, batch.next_observations, batch.rewards


def one_by_one(steps: Steps) -> Iterator[tuple[Any, ...]]:
    """Its vector environments hand over arrays with an axis for the environments."""
    return itertools.cycle(list(zip(*steps.head().side_by_side(1), strict=True)))


def push(steps: Steps, size: int) -> Case:
    buffer, rows, infos = filled(steps), one_by_one(steps), [{}]

    def run() -> None:
        state, action, reward, next_state, terminated = next(rows)
        buffer.add(state, next_state, action, reward, terminated, infos)

    return Case(run, lambda _: read(buffer._get_samples(np.arange(size) + buffer.pos - size)))


def uniform(steps: Steps, size: int) -> Case:
    buffer = filled(steps)
    return Case(lambda: buffer.sample(size), read)


def nstep(steps: Steps, size: int) -> Case:
    buffer = filled(steps, NStepReplayBuffer, n_steps=N, gamma=GAMMA)
    return Case(lambda: buffer.sample(size), read)


def filled_with_frames(steps: Steps) -> Any:
    spaces = Box(0, 255, (STACK, 84, 84), np.uint8), Discrete(6)
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = ReplayBuffer(len(steps.state), *spaces, device="cpu", **options)
    for i, episode in enumerate(steps.episodes()):
        buffer.observations[i * EPISODE : (i + 1) * EPISODE, 0] = stacks(episode)[0]
    buffer.actions[:, 0, 0], buffer.rewards[:, 0] = steps.action, steps.reward
    buffer.dones[:, 0], buffer.full = steps.terminated, True
    return buffer


def frames(steps: Steps, size: int) -> Case:
    buffer = filled_with_frames(steps)
    return Case(lambda: buffer.sample(size), read)


def sac(steps: Steps, size: int) -> Case:
    """`VecNormalize` learns as it would in a step, and the buffer applies it to a batch."""
    buffer, source, infos = filled(steps), one_by_one(steps), [{}]
    env = VecNormalize(DummyVecEnv([lambda: Unstepped(VECTORS[0])]), norm_reward=False)
    env.obs_rms.update(steps.state)

    def run() -> Any:
        state, action, reward, next_state, terminated = next(source)
        env.obs_rms.update(state)
        buffer.add(state, next_state, action, reward, terminated, infos)
        return buffer.sample(size, env)

    return Case(run, read)


def drq(steps: Steps, size: int) -> Case:
    buffer, source, infos = filled_with_frames(steps), one_by_one(stacked(steps.head())), [{}]

    def run() -> Any:
        state, action, reward, next_state, terminated = next(source)
        buffer.add(state, next_state, action, reward, terminated, infos)
        batch = buffer.sample(size)
        return batch._replace(
            observations=by_hand.shift_tensor(batch.observations),
            next_observations=by_hand.shift_tensor(batch.next_observations),
        )

    return Case(run, read)


def parallel(steps: Steps, size: int) -> Case:
    """Its search of every environment's `info` for a timeout is turned off."""
    buffer = filled(steps, n_envs=ENVS, handle_timeout_termination=False)
    source, infos = steps.all_at_once(), [{}] * ENVS

    def run() -> Any:
        state, action, reward, next_state, terminated = next(source)
        buffer.add(state, next_state, action, reward, terminated, infos)
        return buffer.sample(size)

    return Case(run, read)


def hindsight(steps: Steps, size: int, reward: Callable[..., Any]) -> Case:
    """For steps whose states are dicts, in episodes of one length. Four in five get a new goal."""
    count, episode = len(steps.reward), steps.terminated.argmax() + 1
    space = Dict({name: Box(-np.inf, np.inf, x.shape[1:]) for name, x in steps.state.items()})
    env = DummyVecEnv([lambda: Unstepped(space, reward)])
    buffer = HerReplayBuffer(count, space, VECTORS[1], env, "cpu", n_sampled_goal=4)
    for name in steps.state:
        buffer.observations[name][:, 0] = steps.state[name]
        buffer.next_observations[name][:, 0] = steps.next_state[name]
    buffer.actions[:, 0], buffer.rewards[:, 0] = steps.action, steps.reward
    buffer.dones[:, 0], buffer.full = steps.terminated, True
    buffer.ep_start[:, 0], buffer.ep_length[:] = np.arange(count) // episode * episode, episode
    return Case(lambda: buffer.sample(size), read)
