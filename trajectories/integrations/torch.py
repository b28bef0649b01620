"""A trajectory as a dataset for PyTorch's `DataLoader`."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from .. import Trajectory
from .._util import checks
from .._util.parts import KnownAttributes, Seeded, every_seeded, members_of

__all__ = ["TrajectoryDataset"]


class TrajectoryDataset(KnownAttributes, IterableDataset[Any]):
    """Yields `trajectory.sample()`. Its items are batches, so give the loader `batch_size=None`.

    Each worker samples the steps as they were when it started: its own copy, or the same file for
    traces loaded with `mmap=True`. Its samplers and random transforms, also those inside your own
    code, get new streams for each epoch, which depend on their own and on the loader's seed
    (`torch.manual_seed`, or its `generator`).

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
        members = members_of(self._trajectory.sampler) + members_of(self._trajectory.transform)
        known = {id(part): part for part in members if isinstance(part, Seeded)}
        if self._seeds is None:  # a persistent worker keeps its seed, so its sequence goes on
            self._seeds = np.random.SeedSequence(
                [seed, *(x.stream_entropy() for x in known.values())]
            )
        for part in every_seeded():  # the user's own code may hold others, in no known order
            if id(part) not in known:
                with contextlib.suppress(AttributeError):  # its `__init__` raised, with no stream
                    part.reseed_stream(np.random.SeedSequence([seed, part.stream_entropy()]))
        for part in known.values():
            part.reseed_stream(self._seeds.spawn(1)[0])
