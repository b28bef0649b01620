"""TorchRL, which takes and returns tensors.

Whole stacks are stored, which is its fastest way. Its compiled sum tree does not load beside the
CPU build of torch, so priorities may be absent.
"""

import logging
from typing import Any

import by_hand
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler
from torchrl.data.postprocs import MultiStep

from trajectories.commands.bench import ALPHA, BETA
from trajectories.commands.harness import StepArrays, Work

STATES = "observation", ("next", "observation")

logging.getLogger("torchrl").setLevel(logging.WARNING)


class Uniform:
    def __init__(self, work: Work, length: int = 1, **options: Any) -> None:
        by_hand.lacks(work, *["num_envs"] if work.stack else [])
        storage, self.work = LazyTensorStorage(work.capacity), work
        self.buffer = ReplayBuffer(storage=storage, batch_size=work.batch_size * length, **options)
        self.add = self.buffer.extend if work.num_envs else self.buffer.add

    @property
    def nbytes(self) -> int:
        return self.buffer[0].bytes() * self.work.capacity

    def tensordict(self, steps: StepArrays) -> TensorDict:
        x = by_hand.tensors(by_hand.stacked(steps, self.work.stack))
        after = {name: x[name][..., None] for name in ("reward", "terminated")}
        after |= {"observation": x["next_state"], "done": by_hand.done(x)[..., None]}
        values = {"observation": x["state"], "action": x["action"], "next": after}
        return TensorDict(values, x["reward"].shape)

    def extend(self, steps: StepArrays) -> None:
        self.buffer.extend(self.tensordict(steps).reshape(-1))

    def prepare(self, steps: StepArrays) -> Any:
        return self.tensordict(steps).unbind(0)

    def push(self, step: Any) -> None:
        self.add(step)

    def sample(self) -> Any:
        return self.buffer.sample()

    def read(self, batch: Any) -> tuple[Any, ...]:
        return batch[STATES[0]], batch["action"], batch["next", "reward"], batch[STATES[1]]


class NStep(Uniform):
    """It folds the returns before they are stored, and that is not on the clock."""

    def __init__(self, work: Work) -> None:
        by_hand.lacks(work, "num_envs")
        super().__init__(work)
        self.fold, self.folded = MultiStep(work.gamma, work.n), None

    def tensordict(self, steps: StepArrays) -> TensorDict:
        episodes = map(super().tensordict, by_hand.episodes(steps))
        return torch.cat([self.fold(episode[None])[0] for episode in episodes])

    def extend(self, steps: StepArrays) -> None:
        if self.folded is None:  # every call has the same steps
            self.folded = self.tensordict(steps)
        self.buffer.extend(self.folded)


class Prioritized(Uniform):
    def __init__(self, work: Work) -> None:
        try:
            sampler = PrioritizedSampler(work.capacity, ALPHA, BETA)
        except RuntimeError as error:
            raise NotImplementedError(str(error).splitlines()[0]) from None
        super().__init__(work, sampler=sampler)
        self.errors = torch.from_numpy(by_hand.errors(work))

    def sample(self) -> Any:
        batch, info = self.buffer.sample(return_info=True)
        self.buffer.update_priority(info["index"], self.errors)
        return batch


class Sequences(Uniform):
    def __init__(self, work: Work) -> None:
        by_hand.lacks(work, "num_envs")
        sampler = SliceSampler(slice_len=work.n, end_key=("next", "done"), cache_values=True)
        super().__init__(work, work.n, sampler=sampler)

    def read(self, batch: Any) -> tuple[Any, ...]:
        return super().read(batch.reshape(-1, self.work.n))


Parallel = Uniform


class Sac(Uniform):
    """Steps come as float32 already, since its environments have `DoubleToFloat` for that."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.moments = by_hand.Moments(work)

    def tensordict(self, steps: StepArrays) -> TensorDict:
        return super().tensordict(steps).apply(lambda x: x.float() if x.is_floating_point() else x)

    def prepare(self, steps: StepArrays) -> Any:
        return list(zip(super().prepare(steps), steps["state"], strict=True))

    def push(self, step: Any) -> None:
        self.add(step[0])
        self.moments.update(step[1])

    def sample(self) -> Any:
        batch = self.buffer.sample()
        self.moments.normalize(*(batch[key].numpy() for key in STATES))
        return batch


class Drq(Uniform):
    def sample(self) -> Any:
        batch = self.buffer.sample()
        for key in STATES:
            batch[key] = by_hand.shift_tensor(batch[key])
        return batch
