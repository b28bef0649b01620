"""Plain numpy: the classes of `bench`, with sequences and priorities."""

import numpy as np

from trajectories.commands.bench import ALPHA, BETA, PlainNStep, PlainUniform
from trajectories.commands.harness import Steps, Work

Uniform, NStep = PlainUniform, PlainNStep


class Sequences(PlainUniform):
    def draw(self) -> Steps:
        index, valid = self.windows()
        return self.gather(index) | {"valid": valid}


class Prioritized(PlainUniform):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.masses, self.errors = np.ones(self.size), np.linspace(0.1, 1.1, work.batch_size)
        self.nbytes += self.masses.nbytes

    def draw(self) -> Steps:
        sums = self.masses.cumsum()
        index = sums.searchsorted(self.rng.random(self.work.batch_size) * sums[-1])
        weight = (self.masses[index].min() / self.masses[index]) ** BETA
        self.masses[index] = self.errors**ALPHA
        return self.gather(index) | {"weight": np.float32(weight)}
