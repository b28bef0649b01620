"""The parts of a pipeline that a user of another library writes, each as fast as numpy allows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ..work import SHIFT

rng = np.random.default_rng(0)


class Moments:
    """Welford's running mean and variance."""

    def __init__(self, states: Any) -> None:
        self.count, self.mean = len(states), states.mean(axis=0)
        self.squares = states.var(axis=0) * self.count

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
