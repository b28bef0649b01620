"""cpprb. It folds n-step returns when steps are added, and has no sequences."""

from typing import Any

import by_hand
import cpprb
import numpy as np

from trajectories.commands.bench import ALPHA, BETA
from trajectories.commands.harness import StepArrays, Work, one_by_one


class Uniform:
    kind = cpprb.ReplayBuffer

    def __init__(self, work: Work, dtype: Any = None, **options: Any) -> None:
        by_hand.lacks(work, *["num_envs"] if work.stack else [])
        state, action = (by_hand.example(work, name) for name in ("state", "action"))
        observation = {"shape": state.shape or 1, "dtype": dtype or state.dtype}
        fields = {"obs": observation, "act": {"shape": action.shape or 1}, "rew": {}, "done": {}}
        if work.stack:
            observation["shape"] = (*state.shape, work.stack)
            options |= {"next_of": "obs", "stack_compress": "obs"}
        else:
            fields["next_obs"] = dict(observation)
        self.buffer, self.work = self.kind(work.capacity, fields, **options), work

    def named(self, steps: StepArrays) -> StepArrays:
        """Copies, because it sums n-step rewards in the array that it is given."""
        steps = by_hand.stacked(steps, self.work.stack)
        states = [steps["state"], steps["next_state"]]
        if self.work.stack:
            states = [np.moveaxis(x, 1, -1) for x in states]
        values = *states, steps["action"], steps["reward"], steps["terminated"]
        names = "obs", "next_obs", "act", "rew", "done"
        return {name: x.copy() for name, x in zip(names, values, strict=True)}

    def extend(self, steps: StepArrays) -> None:
        if self.work.num_envs:
            self.buffer.add(**{k: np.concatenate(x) for k, x in self.named(steps).items()})
            return
        for episode in by_hand.episodes(steps):
            self.buffer.add(**self.named(episode))
            self.buffer.on_episode_end()

    def prepare(self, steps: StepArrays) -> list[Any]:
        ends = (
            [False] * len(steps["reward"]) if self.work.num_envs else by_hand.done(steps).tolist()
        )
        return list(zip(one_by_one(self.named(steps)), ends, strict=True))

    def push(self, step: Any) -> None:
        values, ends = step
        self.buffer.add(**values)
        if ends:
            self.buffer.on_episode_end()

    def sample(self) -> Any:
        return self.buffer.sample(self.work.batch_size)

    def read(self, batch: Any) -> tuple[Any, ...]:
        states = [np.asarray(batch[name]) for name in ("obs", "next_obs")]
        if self.work.stack:
            states = [np.moveaxis(x, -1, 1) for x in states]
        return states[0], batch["act"], batch["rew"], states[1]


class NStep(Uniform):
    def __init__(self, work: Work) -> None:
        by_hand.lacks(work, "num_envs", "stack")
        folding = {"size": work.n, "gamma": work.gamma, "rew": "rew", "next": "next_obs"}
        super().__init__(work, Nstep=folding)


class Prioritized(Uniform):
    kind = cpprb.PrioritizedReplayBuffer

    def __init__(self, work: Work) -> None:
        super().__init__(work, alpha=ALPHA)
        self.errors = by_hand.errors(work)

    def sample(self) -> Any:
        batch = self.buffer.sample(self.work.batch_size, beta=BETA)
        self.buffer.update_priorities(batch["indexes"], self.errors)
        return batch


class Parallel(Uniform):
    def sample(self) -> Any:
        return by_hand.tensors(super().sample())


class Sac(Uniform):
    def __init__(self, work: Work) -> None:
        super().__init__(work, np.float32)
        self.moments = by_hand.Moments(work)

    def push(self, step: Any) -> None:
        super().push(step)
        self.moments.update(step[0]["obs"])

    def sample(self) -> Any:
        batch = super().sample()
        self.moments.normalize(batch["obs"], batch["next_obs"])
        return by_hand.tensors(batch)


class Drq(Uniform):
    def sample(self) -> Any:
        batch = super().sample()
        for name in ("obs", "next_obs"):
            batch[name] = by_hand.shift(batch[name], channels_last=True)
        return by_hand.tensors(batch)
