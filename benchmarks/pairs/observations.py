"""`transform.observation` on one live observation, beside the same arithmetic by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np

import trajectories as tj

from .. import work
from ..ratios import Pair


def beside(transform: tj.Transform, by_hand: Callable[[Any], Any], observation: Any) -> Pair:
    assert np.allclose(transform.observation(observation), by_hand(observation), atol=1e-4)
    return lambda: transform.observation(observation), lambda: by_hand(observation)


def normalized() -> Pair:
    steps, transform = work.vectors(1_000), tj.Normalize("state")
    trajectory = tj.Trajectory(
        tj.CircularTraces(2_000), tj.BatchSampler(batch_size=1), transform=transform
    )
    trajectory.extend(**steps._asdict())
    mean, deviation = (x.astype(np.float32) for x in work.moments(steps.state))
    return beside(transform, lambda x: (x - mean) / deviation, steps.state[0])


def to_device() -> Pair:
    import torch

    return beside(tj.ToDevice("cpu"), torch.from_numpy, work.vectors(1).state[0])


def cropped_and_scaled() -> Pair:
    transform = tj.Compose(tj.RandomCrop(76), tj.ScaleImage())
    stack = work.frames(1_000).state[: work.STACK]
    return beside(transform, lambda x: x[:, 4:80, 4:80] / np.float32(255), stack)
