"""One shard: its traces, their checkpoint and its journal."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import leaves, map_leaves
from ...batch import Batch
from ...errors import CheckpointError, NotEnoughData
from ...loading import load
from ...samplers.base import WindowSampler
from ...samplers.sequences import SequenceSampler
from ...traces.circular import store_of
from ...traces.storage.schema import twin
from ...traces.writing.writer import Writer
from .messages import LIFE_SHIFT, Blueprint, Chunk, Status

# The journal is a few integers on disk, rewritten after every chunk. It outlives the shard, which
# so learns what it has lost. From _STAMPS on, it has the stamp of each stream's newest chunk.
_SHARDS, _LIFE, _LOST, _WRITTEN, _STAMPS = range(5)


class Shard:
    """Ordinary traces. Each life of its actor makes a new one, from the checkpoint."""

    def __init__(self, blueprint: Blueprint, directory: Path, index: int, shards: int) -> None:
        self._index, self._shards = index, shards
        self._checkpoint = directory / f"shard-{index}.checkpoint"
        self._journal_path = directory / f"shard-{index}.journal"
        if self._checkpoint.exists():
            self._traces = load(self._checkpoint, directory=blueprint.directory)
        else:
            self._traces = blueprint.build()
        self._traces.end_episode()
        self._store = store_of(self._traces)
        self._store.trust_boundaries()  # the clients have done that
        self._prioritized = blueprint.priorities is not None

        length = _STAMPS + self._store.streams
        directory.mkdir(parents=True, exist_ok=True)
        self._journal_path.touch()
        journal = np.fromfile(self._journal_path, np.int64)
        if not len(journal):
            journal = np.zeros(length, np.int64)
            journal[[_SHARDS, _LIFE]] = shards, -1
        found = Blueprint.of(self._traces)
        if found != blueprint or len(journal) != length or journal[_SHARDS] != shards:
            raise CheckpointError(
                f"{directory} holds another replay than {shards} shards of {blueprint}. "
                "Give the same traces and shards as before, or a new directory."
            )
        journal[_LIFE] += 1
        journal[_LOST] += max(journal[_WRITTEN] - self._store.written(), 0)
        self._journal = journal
        self._record()

    def write(self, chunk: Chunk) -> None:
        """Store a chunk, unless an earlier life has: Ray sends it again if the reply was lost."""
        if self._journal[_STAMPS + chunk.streams.start] == chunk.stamp:
            return
        writer = Writer(self._store, len(chunk.cut), chunk.streams.start)
        writer.end_episode(chunk.cut)
        priorities = None
        if self._prioritized:
            given = np.where(chunk.where, chunk.priorities, np.nan).ravel()
            default = np.fmax(np.fmax.accumulate(np.abs(given)), self._store.max_priority)
            priorities = np.where(np.isnan(given), default, given).reshape(chunk.where.shape)

        def spread(steps: NDArray[Any]) -> NDArray[Any]:
            every = np.zeros(chunk.where.shape + steps.shape[1:], steps.dtype)
            every.swapaxes(0, 1)[chunk.where.T] = steps
            return every

        steps = chunk.steps | {twin(name): _next(chunk, name) for name in self._traces.shifted}
        writer.add(map_leaves(spread, steps), chunk.where, priorities, True)
        self._journal[_STAMPS + chunk.streams.start] = chunk.stamp
        self._record()

    def sync(self, updates: list[tuple[Any, Any]], sampler: WindowSampler | None) -> Status:
        """Apply the priority updates that are meant for this shard in this life, and report."""
        life, refused = int(self._journal[_LIFE]), False
        for keys, priorities in updates:
            lives, rest = np.divmod(keys, 1 << LIFE_SHIFT)
            mine = (lives == life) & (rest % self._shards == self._index)
            try:
                self._traces.update_priorities(rest[mine] // self._shards, priorities[mine])
            except KeyError:
                refused = True
        steps = len(self._traces)
        mass = 0.0 if sampler is None else sampler.eligible_mass(self._store)
        return Status(
            life, int(self._journal[_LOST]), steps, mass, self._store.max_priority, refused
        )

    def draw(self, sampler: WindowSampler | None, largest: float) -> Batch | None:
        """Learn the largest priority anywhere, and sample. `weight` holds each start's mass."""
        self._store.max_priority = max(self._store.max_priority, largest)
        if sampler is None:
            return None
        try:
            batch = sampler.sample(self._traces)
        except NotEnoughData:  # it has changed since it reported its mass
            return None
        self._store.readers.clear()  # each has memory for one size, and sizes vary
        ours: dict[str, Any] = {"key": self._shared_keys(batch.key)}
        if isinstance(sampler, SequenceSampler):  # with any other, it would be the user's trace
            ours["step_key"] = self._shared_keys(batch.step_key)
        if self._prioritized:
            ours["weight"] = self._store.masses(batch.key)
        return Batch(batch, **ours)

    def save(self) -> None:
        self._traces.save(self._checkpoint)

    def _shared_keys(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """Keys that say which shard and life they belong to. -1 stays -1."""
        shared = (self._journal[_LIFE] << LIFE_SHIFT) + keys * self._shards + self._index
        return np.where(keys < 0, -1, shared)

    def _record(self) -> None:
        self._journal[_WRITTEN] = self._store.written()
        with self._journal_path.open("r+b") as file:
            file.write(self._journal.tobytes())


def _next(chunk: Chunk, name: str) -> Any:
    """The `next_…` of a shifted trace, for every step of the chunk."""
    afters = (after for _, after in leaves(chunk.after[twin(name)]))

    def shift(values: NDArray[Any]) -> NDArray[Any]:
        shifted = np.roll(values, -1, axis=0)
        shifted[chunk.last] = next(afters)
        return shifted

    return map_leaves(shift, chunk.steps[name])
