"""A user's script, which type checkers read and nothing runs.

Each `type: ignore` marks a mistake that they must find: an unused one is an error.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from dataclasses import dataclass
from typing import Any, assert_type

import numpy as np
import torch

import trajectories as tj

traces = tj.CircularPrioritizedTraces(1000)
sampler = tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=32)
to_device = tj.ToDevice("auto")
transform = tj.Compose(tj.RandomShift(4), to_device, tj.ScaleImage())

with tj.Trajectory(traces, sampler, transform=transform, prefetch=2) as trajectory:
    trajectory.push(state=np.zeros(3), action=0, reward=1.0, next_state=np.ones(3))
    transform.observation(np.zeros(3))
    for batch in trajectory:
        assert_type(batch, tj.Batch)
        trajectory.traces.update_priorities(batch.key, batch.reward)
        trajectory.traces.beta = 0.5

plain = tj.Trajectory(tj.CircularTraces(1000), tj.MultiStepSampler(n=4, batch_size=8))
assert_type(plain.sample().padded()[0], tj.Batch)
assert_type(to_device(plain.sample()), tj.Batch)
assert_type(to_device(np.zeros(3)), torch.Tensor)
plain.traces.update_priorities([0], [1.0])  # type: ignore[attr-defined]
plain.sample().padded("4")  # type: ignore[arg-type]
assert_type(tj.Trajectory(traces, sampler, transform=to_device).sample(), tj.Batch)
assert_type(tj.Trajectory(traces, tj.MetaSampler(critic=sampler)).sample(), dict[str, Any])


@dataclass
class Inputs:
    state: torch.Tensor


def as_inputs(batch: tj.Batch) -> Inputs:
    return Inputs(batch.state)


assert_type(tj.Trajectory(traces, sampler, transform=as_inputs).sample(), Inputs)
assert_type(tj.Trajectory(traces, sampler, None, tj.Compose(to_device, as_inputs)).sample(), Any)


def learn(any_trajectory: tj.Trajectory, any_pipeline: tj.Compose) -> int:
    return len(any_trajectory.traces) + len(any_pipeline)


learn(trajectory, transform)
