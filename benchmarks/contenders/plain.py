"""Plain numpy: the class of `bench`, with windows and priorities."""

from typing import Any

import numpy as np

from trajectories.commands.bench import ALPHA, BETA, Plain
from trajectories.commands.harness import StepArrays, Work

Uniform = Plain


class Windows(Plain):
    def windows(self) -> tuple[Any, Any]:
        """The index of `n` steps from each start, and which of them are in its episode."""
        ahead = self.streams * np.arange(self.work.n)
        index = self.rng.integers(self.size - ahead[-1], size=(self.work.batch_size, 1)) + ahead
        ended = self.ended(index)
        return index, ended.cumsum(axis=1) == ended


class NStep(Windows):
    def draw(self) -> StepArrays:
        (index, valid), gamma = self.windows(), self.work.gamma
        start, count = index[:, 0], valid.sum(axis=1)
        last = start + self.streams * (count - 1)
        powers = valid * np.float32(gamma) ** np.arange(self.work.n, dtype=np.float32)
        return {
            "state": self.take("state", start),
            "action": self.take("action", start),
            "reward": np.einsum("bn...,bn->b...", self.take("reward", index), powers),
            "next_state": self.take("next_state", last),
            "discount": np.float32(gamma**count * ~self.take("terminated", last)),
        }


class Sequences(Windows):
    def draw(self) -> StepArrays:
        index, valid = self.windows()
        return self.gather(index) | {"valid": valid}


class Prioritized(Plain):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.masses, self.errors = np.ones(self.size), np.linspace(0.1, 1.1, work.batch_size)
        self.nbytes += self.masses.nbytes

    def draw(self) -> StepArrays:
        sums = self.masses.cumsum()
        index = sums.searchsorted(self.rng.random(self.work.batch_size) * sums[-1])
        weight = (self.masses[index].min() / self.masses[index]) ** BETA
        self.masses[index] = self.errors**ALPHA
        return self.gather(index) | {"weight": np.float32(weight)}
