"""TorchRL, which returns tensors.

Its compiled sum tree does not load beside the CPU build of torch, so priorities may be absent.
"""

import itertools
import logging
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler
from torchrl.data.postprocs import MultiStep

from ..work import ALPHA, BETA, ENVS, EPISODE, GAMMA, WINDOW, Case, N, Steps, stacked
from . import by_hand

STATES = "observation", ("next", "observation")

logging.getLogger("torchrl").setLevel(logging.WARNING)


def tensordict(steps: Steps) -> TensorDict:
    state, action, reward, after, done = map(torch.from_numpy, steps)
    done = done[..., None]
    following = {
        "observation": after,
        "reward": reward[..., None],
        "done": done,
        "terminated": done,
    }
    return TensorDict({"observation": state, "action": action, "next": following}, reward.shape)


def filled(data: TensorDict, size: int, **options: Any) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(data)), batch_size=size, **options)
    buffer.extend(data)
    return buffer


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch["observation"], batch["next", "observation"], batch["next", "reward"]


def push(steps: Steps, size: int) -> Case:
    buffer = filled(tensordict(steps), size)
    source = itertools.cycle(tensordict(next(steps.episodes())).unbind(0))
    return Case(lambda: buffer.add(next(source)), lambda i: read(buffer[i + 1 - size : i + 1]))


def uniform(steps: Steps, size: int) -> Case:
    return Case(filled(tensordict(steps), size).sample, read)


def nstep(steps: Steps, size: int) -> Case:
    """It folds the returns before they are stored."""
    episodes = tensordict(steps).reshape(-1, EPISODE)
    return Case(filled(MultiStep(GAMMA, N)(episodes).reshape(-1), size).sample, read)


def prioritized(steps: Steps, size: int) -> Case:
    try:
        sampler = PrioritizedSampler(len(steps.state), ALPHA, BETA)
    except RuntimeError as error:
        raise ImportError(error) from None
    buffer = filled(tensordict(steps), size, sampler=sampler)
    errors = torch.from_numpy(steps.reward[:size] + np.float32(0.1))

    def run() -> Any:
        batch, info = buffer.sample(return_info=True)
        buffer.update_priority(info["index"], errors)
        return batch

    return Case(run, read)


def sequences(steps: Steps, size: int) -> Case:
    sampler = SliceSampler(slice_len=WINDOW, end_key=("next", "done"), cache_values=True)
    buffer = filled(tensordict(steps), size * WINDOW, sampler=sampler)
    return Case(buffer.sample, lambda batch: read(batch.reshape(size, WINDOW)))


def filled_with_frames(steps: Steps, size: int) -> ReplayBuffer:
    """Whole stacks are stored, which is its fastest way, in eight times the memory."""
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(steps.state)), batch_size=size)
    for episode in steps.episodes():
        buffer.extend(tensordict(stacked(episode)))
    return buffer


def frames(steps: Steps, size: int) -> Case:
    return Case(filled_with_frames(steps, size).sample, read)


def sac(steps: Steps, size: int) -> Case:
    """Steps come as float32 already, since its environments have `DoubleToFloat` for that."""
    data = tensordict(steps).apply(lambda x: x.float() if x.is_floating_point() else x)
    buffer, moments = filled(data, size), by_hand.Moments(steps.state)
    source = itertools.cycle(zip(data[:EPISODE].unbind(0), steps.state[:EPISODE], strict=True))

    def run() -> Any:
        step, state = next(source)
        buffer.add(step)
        moments.update(state)
        batch = buffer.sample()
        moments.normalize(*(batch[key].numpy() for key in STATES))
        return batch

    return Case(run, read)


def drq(steps: Steps, size: int) -> Case:
    buffer = filled_with_frames(steps, size)
    source = itertools.cycle(tensordict(stacked(steps.head())).unbind(0))

    def run() -> Any:
        buffer.add(next(source))
        batch = buffer.sample()
        for key in STATES:
            batch[key] = by_hand.shift_tensor(batch[key])
        return batch

    return Case(run, read)


def parallel(steps: Steps, size: int) -> Case:
    buffer = filled(tensordict(steps), size)
    source = itertools.cycle(tensordict(steps.side_by_side(ENVS)).unbind(0))

    def run() -> Any:
        buffer.extend(next(source))
        return buffer.sample()

    return Case(run, read)
