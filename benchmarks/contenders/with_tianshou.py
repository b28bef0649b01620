"""Tianshou. Its n-step returns are computed by the algorithm, from the buffer's indices."""

from typing import Any

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer

from ..work import ALPHA, BETA, ENVS, GAMMA, STACK, Case, N, Steps, stacked
from . import by_hand

FRAMES = {"stack_num": STACK, "ignore_obs_next": True, "save_only_last_obs": True}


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


def add(buffer: Any, step: Any, truncated: Any = False) -> Any:
    state, action, reward, after, terminated = step
    return buffer.add(
        Batch(
            obs=state,
            act=action,
            rew=reward,
            obs_next=after,
            terminated=terminated,
            truncated=truncated,
        )
    )


def push(steps: Steps, size: int) -> Case:
    buffer, source = filled(steps), steps.one_by_one()
    return Case(
        lambda: add(buffer, next(source)),
        lambda added: read(buffer[np.arange(size) + added[0][0] + 1 - size]),
    )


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
    return uniform(steps, size, **FRAMES)


def tensors(batch: Any) -> Any:
    names = "obs", "act", "rew", "obs_next", "terminated"
    return by_hand.tensors({name: batch[name] for name in names})


def read_tensors(batch: Any) -> tuple[Any, Any, Any]:
    return batch["obs"], batch["obs_next"], batch["rew"]


def sac(steps: Steps, size: int) -> Case:
    """Its own normalizing wrapper changes steps before they are stored, with stale statistics."""
    narrow = {name: getattr(steps, name).astype(np.float32) for name in ("state", "next_state")}
    buffer, source = filled(steps._replace(**narrow)), steps.one_by_one()
    moments = by_hand.Moments(steps.state)

    def run() -> Any:
        add(buffer, step := next(source))
        moments.update(step[0])
        batch = buffer.sample(size)[0]
        moments.normalize(batch.obs, batch.obs_next)
        return tensors(batch)

    return Case(run, read_tensors)


def drq(steps: Steps, size: int) -> Case:
    buffer, source = filled(steps, **FRAMES), stacked(steps.head()).one_by_one()

    def run() -> Any:
        add(buffer, next(source))
        batch = buffer.sample(size)[0]
        batch.obs, batch.obs_next = by_hand.shift(batch.obs), by_hand.shift(batch.obs_next)
        return tensors(batch)

    return Case(run, read_tensors)


def parallel(steps: Steps, size: int) -> Case:
    """It begins a tenth full, since it adds one environment at a time and is slow to fill."""
    buffer, source = VectorReplayBuffer(len(steps.state), ENVS), steps.all_at_once()
    never = np.zeros(ENVS, bool)
    for _ in range(20):
        add(buffer, next(source), never)

    def run() -> Any:
        add(buffer, next(source), never)
        return tensors(buffer.sample(size)[0])

    return Case(run, read_tensors)
