"""Tianshou. Its n-step returns are computed by the algorithm, from the buffer's indices."""

from typing import Any

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

from ..work import ALPHA, BETA, GAMMA, STACK, Case, N, Steps


def filled(steps: Steps, kind: Any = ReplayBuffer, **options: Any) -> Any:
    count = len(steps.state)
    buffer = kind(count, **options)
    batch = Batch(
        obs=steps.state,
        act=steps.action,
        rew=steps.reward.astype(float),
        terminated=steps.terminated,
        truncated=np.zeros(count, bool),
        done=steps.terminated,
    )
    if not options.get("ignore_obs_next"):
        batch.obs_next = steps.next_state
    buffer.set_batch(Batch(batch, copy=True))  # as its `from_data` does
    buffer._size = count
    return buffer


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch.obs, batch.obs_next, batch.rew


def push(steps: Steps, size: int) -> Case:
    buffer, source = filled(steps), steps.one_by_one()

    def run() -> Any:
        state, action, reward, after, terminated = next(source)
        step = Batch(
            obs=state,
            act=action,
            rew=reward,
            obs_next=after,
            terminated=terminated,
            truncated=False,
        )
        return buffer.add(step)

    return Case(run, lambda added: read(buffer[np.arange(size) + added[0][0] + 1 - size]))


def uniform(steps: Steps, size: int, **options: Any) -> Case:
    buffer = filled(steps, **options)
    return Case(lambda: buffer.sample(size)[0], read)


def nstep(steps: Steps, size: int) -> Case:
    buffer, zeros = filled(steps), torch.zeros(size, 1)

    def run() -> Any:
        batch, indices = buffer.sample(size)

        def target(buffer: Any, last: Any) -> Any:
            batch.obs_next = buffer.obs_next[last]
            return zeros

        return Algorithm.compute_nstep_return(batch, buffer, indices, target, GAMMA, N)

    return Case(run, lambda batch: (batch.obs, batch.obs_next, batch.returns))


def prioritized(steps: Steps, size: int) -> Case:
    buffer = filled(steps, PrioritizedReplayBuffer, alpha=ALPHA, beta=BETA)
    buffer.init_weight(np.arange(len(steps.state)))
    errors = steps.reward[:size] + 0.1

    def run() -> Any:
        batch, indices = buffer.sample(size)
        buffer.update_weight(indices, errors)
        return batch

    return Case(run, read)


def frames(steps: Steps, size: int) -> Case:
    return uniform(steps, size, stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True)
