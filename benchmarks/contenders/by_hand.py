"""What a user of another library writes, each as fast as numpy allows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from trajectories.commands.harness import StepArrays, Work

SHIFT = 4

rng = np.random.default_rng(0)


def lacks(work: Work, *settings: str) -> None:
    """Leave a set-up out of work that has one of these settings, or a device but the CPU."""
    for name in (*settings, "device"):
        if getattr(work, name) not in (None, "cpu"):
            raise NotImplementedError(f"this set-up takes no {name}.")


def example(work: Work, name: str) -> Any:
    """One value of one environment."""
    values = work.steps[name]
    if not isinstance(values, np.ndarray):
        raise NotImplementedError(f"this set-up takes only an array as {name}.")
    return values[0, 0] if work.num_envs else values[0]


def done(steps: StepArrays) -> Any:
    return steps["terminated"] | steps["truncated"]


def episodes(steps: StepArrays) -> Iterator[StepArrays]:
    """Of a single environment."""
    begin = 0
    for last in np.flatnonzero(done(steps)):
        yield {name: values[begin : last + 1] for name, values in steps.items()}
        begin = last + 1


def stacked(steps: StepArrays, stack: int | None) -> StepArrays:
    """With whole stacks as the states of a single environment, for libraries that take those."""
    if not stack:
        return steps
    times = np.arange(len(steps["state"]))
    firsts = np.maximum.accumulate(np.where(np.roll(done(steps), 1), times, 0))
    rows = np.maximum(times[:, None] + np.arange(1 - stack, 1), firsts[:, None])
    state = steps["state"][rows]
    next_state = np.concatenate([state[:, 1:], steps["next_state"][:, None]], axis=1)
    return steps | {"state": state, "next_state": next_state}


class Moments:
    """Welford's running mean and variance."""

    def __init__(self, work: Work) -> None:
        self.count, self.mean = work.capacity, work.steps["state"].mean(axis=0)
        self.squares = work.steps["state"].var(axis=0) * self.count

    def update(self, state: Any) -> None:
        self.count += 1
        delta = state - self.mean
        self.mean += delta / self.count
        self.squares += delta * (state - self.mean)

    def normalize(self, *batches: Any) -> None:
        """In place, and in float32."""
        mean = self.mean.astype(np.float32)
        scale = ((self.squares / self.count + 1e-8) ** -0.5).astype(np.float32)
        for states in batches:
            states -= mean
            states *= scale


def edged(frames: Any) -> Any:
    """With `SHIFT` copies of each edge around every frame. A crop of that is a shift."""
    return np.pad(frames, [(0, 0)] * (frames.ndim - 2) + [(SHIFT, SHIFT)] * 2, "edge")


def shift(stacks: Any, channels_last: bool = False) -> Any:
    """DrQ's shift on bytes: pad with the edges, and cut each sample at a place of its own."""
    axes = (1, 2) if channels_last else (2, 3)
    widths = [(SHIFT, SHIFT) if axis in axes else (0, 0) for axis in range(4)]
    windows = sliding_window_view(np.pad(stacks, widths, "edge"), stacks.shape[1:], (1, 2, 3))
    top, left = rng.integers(2 * SHIFT + 1, size=(2, len(stacks)))
    place = (top, left, 0) if channels_last else (0, top, left)
    return windows[(np.arange(len(stacks)), *place)]


def shift_tensor(stacks: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(shift(stacks.numpy()))


def tensors(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def errors(work: Work) -> Any:
    """The new priorities of a batch."""
    return np.linspace(0.1, 1.1, work.batch_size, dtype=np.float32)
