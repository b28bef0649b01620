"""trajectories: the classes of `bench`, and the pipelines."""

from typing import Any

from by_hand import SHIFT, example

import trajectories as tj
from trajectories.commands import bench
from trajectories.commands.harness import StepArrays, Work

Uniform, NStep = bench.Uniform, bench.NStep
Prioritized, Sequences = bench.Prioritized, bench.Sequences


class PushedTensors(Uniform):
    def prepare(self, steps: StepArrays) -> list[StepArrays]:
        tensors = tj.to_torch(steps)
        return [{name: x[t] for name, x in tensors.items()} for t in range(len(steps["reward"]))]


class Parallel(Uniform):
    def __init__(self, work: Work, *stages: Any, **options: Any) -> None:
        super().__init__(work, **options)
        transform = tj.Compose(*stages, tj.ToDevice("cpu")) if stages else tj.ToDevice("cpu")
        self.trajectory = tj.Trajectory(self.traces, self.sampler, transform=transform)

    def extend(self, steps: StepArrays) -> None:
        self.trajectory.extend(**steps)

    def push(self, step: StepArrays) -> None:
        self.trajectory.push(**step)

    def sample(self) -> Any:
        return self.trajectory.sample()


class Sac(Parallel):
    def __init__(self, work: Work) -> None:
        schema = {x: tj.Trace(example(work, x).shape) for x in ("state", "action", "reward")}
        super().__init__(work, tj.Normalize("state"), schema=schema)


class Drq(Parallel):
    def __init__(self, work: Work) -> None:
        super().__init__(work, tj.RandomShift(SHIFT, per="array", seed=0))
