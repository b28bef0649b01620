"""Tianshou. Its n-step returns are computed by the algorithm, from the buffer's indices."""

from typing import Any

import by_hand
import numpy as np
import torch
from tianshou import data
from tianshou.algorithm.algorithm_base import Algorithm

from trajectories.commands.bench import ALPHA, BETA
from trajectories.commands.harness import StepArrays, Work, one_by_one

#: It adds one environment at a time, so of very many it takes only so many steps in all.
VECTOR_STEPS = 20 * 4096


def as_batch(steps: StepArrays) -> data.Batch:
    return data.Batch(
        obs=steps["state"],
        act=steps["action"],
        rew=steps["reward"],
        obs_next=steps["next_state"],
        terminated=steps["terminated"],
        truncated=steps["truncated"],
    )


class Uniform:
    kinds = data.ReplayBuffer, data.VectorReplayBuffer

    def __init__(self, work: Work, dtype: Any = None, **options: Any) -> None:
        by_hand.lacks(work, *["num_envs"] if work.stack else [])
        if work.stack:
            options |= {"stack_num": work.stack, "ignore_obs_next": True}
            options["save_only_last_obs"] = True
        if work.num_envs:
            self.buffer = self.kinds[1](work.capacity, work.num_envs, **options)
        else:
            self.buffer = self.kinds[0](work.capacity, **options)
        self.work, self.dtype = work, dtype or by_hand.example(work, "state").dtype

    def extend(self, steps: StepArrays) -> None:
        if self.work.num_envs:
            for step in one_by_one(steps)[: VECTOR_STEPS // self.work.num_envs]:
                self.push(step)
            return
        steps = steps | {name: steps[name].astype(self.dtype) for name in ("state", "next_state")}
        batch = as_batch(steps | {"reward": steps["reward"].astype(float)})
        batch.done = by_hand.done(steps)
        if self.work.stack:
            batch.pop("obs_next")
        piece = data.ReplayBuffer(len(batch))
        piece.set_batch(batch)  # as its `from_data` does
        piece._size = len(batch)
        self.buffer.update(piece)

    def prepare(self, steps: StepArrays) -> list[StepArrays]:
        return one_by_one(by_hand.stacked(steps, self.work.stack))

    def push(self, step: StepArrays) -> None:
        self.buffer.add(as_batch(step))

    def sample(self) -> Any:
        return self.buffer.sample(self.work.batch_size)[0]

    def read(self, batch: Any) -> tuple[Any, ...]:
        return batch["obs"], batch["act"], batch["rew"], batch["obs_next"]


class NStep(Uniform):
    def __init__(self, work: Work) -> None:
        if work.steps["reward"].size > VECTOR_STEPS:
            raise NotImplementedError("it would hold only parts of so many episodes.")
        super().__init__(work)
        self.zeros = torch.zeros(work.batch_size, 1)

    def sample(self) -> Any:
        work = self.work
        batch, indices = self.buffer.sample(work.batch_size)

        def target(buffer: Any, last: Any) -> Any:
            batch.obs_next = buffer[last].obs_next if work.stack else buffer.obs_next[last]
            return self.zeros

        return Algorithm.compute_nstep_return(
            batch, self.buffer, indices, target, work.gamma, work.n
        )

    def read(self, batch: Any) -> tuple[Any, ...]:
        return batch.obs, batch.act, batch.returns, batch.obs_next


class Prioritized(Uniform):
    kinds = data.PrioritizedReplayBuffer, data.PrioritizedVectorReplayBuffer

    def __init__(self, work: Work) -> None:
        super().__init__(work, alpha=ALPHA, beta=BETA)
        self.errors = by_hand.errors(work)

    def sample(self) -> Any:
        batch, indices = self.buffer.sample(self.work.batch_size)
        self.buffer.update_weight(indices, self.errors)
        return batch


def tensors(batch: Any) -> Any:
    return by_hand.tensors({x: batch[x] for x in ("obs", "act", "rew", "obs_next", "terminated")})


class Parallel(Uniform):
    def sample(self) -> Any:
        return tensors(super().sample())


class Sac(Uniform):
    """Its own normalizing wrapper changes steps before they are stored, with stale statistics."""

    def __init__(self, work: Work) -> None:
        super().__init__(work, np.float32)
        self.moments = by_hand.Moments(work)

    def push(self, step: StepArrays) -> None:
        super().push(step)
        self.moments.update(step["state"])

    def sample(self) -> Any:
        batch = super().sample()
        self.moments.normalize(batch.obs, batch.obs_next)
        return tensors(batch)


class Drq(Uniform):
    def sample(self) -> Any:
        batch = super().sample()
        batch.obs, batch.obs_next = by_hand.shift(batch.obs), by_hand.shift(batch.obs_next)
        return tensors(batch)
