"""Buffers that live on a torch device. Each has `push(step)`, `sample()` and `nbytes`.

A batch is the state, the 3-step return, and the state that it bootstraps from.
"""

import logging
from typing import Any

import torch

import trajectories as tj

N, GAMMA = 3, 0.99
Step = dict[str, torch.Tensor]


class Ours:
    def __init__(self, envs: int, rows: int, size: int, device: Any) -> None:
        self.traces = tj.CircularTraces(envs * rows, num_envs=envs, device=device)
        self.sampler = tj.NStepBatchSampler(n=N, gamma=GAMMA, batch_size=size, seed=0)

    @property
    def nbytes(self) -> int:
        """With what it keeps on the host."""
        return self.traces.nbytes

    def push(self, step: Step) -> None:
        self.traces.push(**step)

    def sample(self) -> Any:
        batch = self.sampler.sample(self.traces)
        return batch.state, batch.reward, batch.next_state


class LikeFastTD3:
    """Tensors of `[environment, row]`, both observations of each step, and one write position.

    Every environment gives an equal share of a batch, through `torch.gather`. Masks cut the returns
    at episodes' ends, and at the newest row.
    """

    def __init__(self, envs: int, rows: int, size: int, device: Any) -> None:
        self.envs, self.rows, self.each, self.device = envs, rows, size // envs, device
        self.tensors: Step = {}
        self.position, self.ahead = 0, torch.arange(N, device=device)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def push(self, step: Step) -> None:
        for name, x in step.items():
            if name not in self.tensors:
                self.tensors[name] = x.new_zeros((self.envs, self.rows, *x.shape[1:]))
            self.tensors[name][:, self.position % self.rows] = x
        self.position += 1

    def vectors(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        stored = self.tensors[name]
        return stored.gather(1, rows[..., None].expand(-1, -1, stored.shape[2])).flatten(0, 1)

    def sample(self) -> Any:
        shape = self.envs, self.each
        starts = torch.randint(min(self.position, self.rows), shape, device=self.device)
        windows = (starts[..., None] + self.ahead) % self.rows
        rewards, terminated, truncated = (
            self.tensors[name].gather(1, windows.flatten(1)).view(*shape, N)
            for name in ("reward", "terminated", "truncated")
        )
        ends = terminated | truncated | (windows == (self.position - 1) % self.rows)
        counts = ends.cumsum(-1) - ends.long() == 0
        last = counts.sum(-1, keepdim=True) - 1
        self.rest = (
            self.vectors("action", starts),
            GAMMA ** (last + 1) * ~terminated.gather(2, last),
        )
        return (
            self.vectors("state", starts),
            (rewards * counts * GAMMA**self.ahead).sum(-1).flatten(),
            self.vectors("next_state", windows.gather(2, last)[..., 0]),
        )


class TorchRL:
    """Its `MultiStepTransform` folds the returns as they are pushed."""

    def __init__(self, envs: int, rows: int, size: int, device: Any) -> None:
        from torchrl.data import LazyTensorStorage, ReplayBuffer
        from torchrl.envs.transforms import MultiStepTransform

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        storage = LazyTensorStorage(envs * rows, device=device, ndim=2)
        transform = MultiStepTransform(N, GAMMA)
        self.buffer = ReplayBuffer(storage=storage, batch_size=size, transform=transform)
        self.envs, self.device = envs, device

    @property
    def nbytes(self) -> int:
        return int(self.buffer[:].bytes())

    def push(self, step: Step) -> None:
        from tensordict import TensorDict

        after = {name: step[name][:, None] for name in ("reward", "terminated", "truncated")}
        after |= {"done": after["terminated"] | after["truncated"], "state": step["next_state"]}
        data = {"state": step["state"], "action": step["action"], "next": after}
        self.buffer.extend(TensorDict(data, [self.envs], device=self.device).unsqueeze(1))

    def sample(self) -> Any:
        batch = self.buffer.sample()
        return batch["state"], batch["next", "reward"][:, 0], batch["next", "state"]
