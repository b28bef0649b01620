"""A trajectory as a dataset for PyTorch's `DataLoader`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from .. import checks, pytrees  # noqa: F401 (importing `pytrees` registers them)
from ..samplers.base import WindowSampler
from ..samplers.combined import members_of
from ..trajectory import Trajectory
from ..transforms.base import Transform
from ..transforms.image import _Random

__all__ = ["TrajectoryDataset"]


class TrajectoryDataset(IterableDataset[Any]):
    """Yields `trajectory.sample()`. Its items are batches, so give the loader `batch_size=None`.

    Each worker samples its own copy of the steps, as they were when it started. Its samplers and
    random transforms get new streams for each epoch, which depend on their own and on the
    loader's seed (`torch.manual_seed`, or its `generator`).

    Args:
        trajectory: what to sample. Its controller plays no part.
        batches: how many an epoch has, over all workers. None never ends.
    """

    def __init__(self, trajectory: Trajectory, batches: int | None = None) -> None:
        if not isinstance(trajectory, Trajectory):
            raise TypeError(f"trajectory must be a Trajectory, but got {trajectory!r}.")
        self._trajectory = trajectory
        self._batches = None if batches is None else checks.integer("batches", batches)
        self._seeds: np.random.SeedSequence | None = None

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset never ends. Pass batches= to give it a length.")
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        first, stride = 0, 1
        if (worker := get_worker_info()) is not None:
            first, stride = worker.id, worker.num_workers
            self._reseed(worker.seed)
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return (self._trajectory.sample() for _ in turns)

    def _reseed(self, seed: int) -> None:
        members = members_of(self._trajectory.sampler)
        samplers = [each for each in members if isinstance(each, WindowSampler)]
        stages = list(_augmentations(self._trajectory.transform))
        if self._seeds is None:  # a persistent worker keeps its seed, so its sequence goes on
            own = [int(each._random[0]) for each in samplers]
            own += [int(each._generator.integers(2**63)) for each in stages]
            self._seeds = np.random.SeedSequence([seed, *own])
        for sampler in samplers:
            sampler._random[:] = self._seeds.spawn(1)[0].generate_state(1, np.uint64)
        for stage in stages:
            stage._generator = np.random.default_rng(self._seeds.spawn(1)[0])


def _augmentations(stage: Any) -> Iterator[_Random]:
    if isinstance(stage, _Random):
        yield stage
    elif isinstance(stage, Transform):
        for inner in stage._stages:
            if inner is not stage:
                yield from _augmentations(inner)
