"""Stable-Baselines3, which returns tensors. It has no priorities and no windows."""

import itertools
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from ..work import EPISODE, GAMMA, STACK, Case, N, Steps, stacks


def filled(steps: Steps, kind: Any = ReplayBuffer, **options: Any) -> Any:
    spaces = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))
    buffer = kind(len(steps.state), *spaces, device="cpu", **options)
    columns = (
        buffer.observations,
        buffer.actions,
        buffer.rewards,
        buffer.next_observations,
        buffer.dones,
    )
    for column, values in zip(columns, steps, strict=True):
        column[:, 0] = values
    buffer.timeouts[:], buffer.full = 0, True
    return buffer


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch.observations, batch.next_observations, batch.rewards


def push(steps: Steps, size: int) -> Case:
    # Its vector environments hand over arrays with an axis for the environments.
    buffer, source, infos = filled(steps), Steps(*(x[:, None] for x in steps)).episodes(), [{}]
    rows = itertools.cycle(list(zip(*next(source), strict=True)))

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


def frames(steps: Steps, size: int) -> Case:
    spaces = Box(0, 255, (STACK, 84, 84), np.uint8), Discrete(6)
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = ReplayBuffer(len(steps.state), *spaces, device="cpu", **options)
    for i, episode in enumerate(steps.episodes()):
        buffer.observations[i * EPISODE : (i + 1) * EPISODE, 0] = stacks(episode)[0]
    buffer.actions[:, 0, 0], buffer.rewards[:, 0] = steps.action, steps.reward
    buffer.dones[:, 0], buffer.full = steps.terminated, True
    return Case(lambda: buffer.sample(size), read)
