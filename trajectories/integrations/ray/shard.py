"""One shard, with its traces, checkpoint and journal, and what it is sent and answers."""

import secrets
import threading
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ... import Batch, CircularPrioritizedTraces, CircularTraces, SequenceSampler, load
from ..._util.trees import indexed, leaves, map_leaves, part_at
from ...errors import CheckpointError, NotEnoughData
from ...traces import backstage
from .cluster import connected

#: The pause between tries, while a shard cannot restart.
RETRY_SECONDS = 1.0

# A key is `life << _LIFE_SHIFT | key in its shard * shards + shard`. A shard's life counts its
# restarts: it uses positions again after one, and the life tells their keys apart.
_LIFE_SHIFT = 48

# The journal is a few integers on disk, rewritten after every chunk. It outlives the shard, which
# so learns what it has lost. From _STAMPS on, it has the stamp of each stream's newest chunk.
_SHARDS, _LIFE, _LOST, _WRITTEN, _STAMPS = range(5)


class ShardWarning(UserWarning):
    """A shard of a `ShardedReplay` went down, or lacks some of its steps."""


class NotBack(RuntimeError):
    """A shard's answer to any call while its restart fails. It keeps trying."""

    cause: Self  # Ray raises a subclass with the traceback in its message, and the original here


def blueprint_of(traces: CircularTraces) -> dict[str, Any]:
    """The arguments that make empty traces like these."""
    names = ["capacity", "schema", "num_envs", "shifted", "transitions", "compressed"]
    if isinstance(traces, CircularPrioritizedTraces):
        names += ["alpha", "eps"]
    return {x: getattr(traces, x) for x in names} | {"directory": backstage.directory_of(traces)}


def build(blueprint: dict[str, Any]) -> Any:
    return (CircularPrioritizedTraces if "alpha" in blueprint else CircularTraces)(**blueprint)


class Chunk(NamedTuple):
    """Checked steps of one client, stream after stream."""

    stamp: int  # random, so that a shard knows a chunk that comes a second time
    streams: list[tuple[int, slice, bool]]  # its index, its rows, and whether they begin an episode
    steps: dict[str, Any]  # without `next_…`
    last: NDArray[np.bool_]  # the steps that the one after them does not follow on from
    after: dict[str, Any]  # the `next_…` of those steps. Every other is the next step's own value
    priorities: NDArray[np.float64]  # NaN where none was given

    @classmethod
    def of(cls, traces: Any, keys: Any, priorities: Any, first_stream: int) -> Self:
        places, streams = traces.locate(keys), []
        found = np.unique(places.stream, return_index=True, return_counts=True)
        for index, low, count in np.transpose(found).tolist():
            streams.append((first_stream + index, slice(low, low + count), not places.before[low]))
        names, last = [*traces.schema, "terminated", "truncated"], places.after == 0
        stored, ends = traces.at(keys, names), traces.at(keys[last])
        steps = {name: stored[name] for name in names}
        after = {name: ends[f"next_{name}"] for name in traces.shifted}
        return cls(secrets.randbits(63), streams, steps, last, after, priorities)

    def whole_steps(self) -> dict[str, Any]:
        """`steps`, with every `next_…`."""
        twins = {}
        for name, after in self.after.items():
            twins[f"next_{name}"] = twin = map_leaves(lambda x: np.roll(x, -1, 0), self.steps[name])
            for path, values in leaves(twin):
                values[self.last] = part_at(after, path)
        return self.steps | twins


class Status(NamedTuple):
    """A shard's report of itself."""

    life: int
    lost: int  # steps, over all its lives
    steps: int
    mass: float  # of the starts that a sampler can draw; without priorities each has 1
    largest: float  # the largest priority that it knows of
    refused: bool  # whether an update had a key that never named a step


class Shard:
    """Ordinary traces in a Ray actor, which begin each of its lives from the checkpoint."""

    def __init__(self, blueprint: dict[str, Any], directory: Path, index: int, shards: int) -> None:
        """Ray runs this again when the process has died, but never again once it has raised."""
        backstage.expect_kill()
        self._blueprint, self._index, self._shards = blueprint, index, shards
        self._prioritized = "alpha" in blueprint
        self._checkpoint = directory / f"shard-{index}.checkpoint"
        self._journal_path = directory / f"shard-{index}.journal"
        self._failure: str | None = None  # why it cannot restart
        with warnings.catch_warnings(action="ignore"):  # Ray answers by a call that it deprecates
            restarted = connected().get_runtime_context().was_current_actor_reconstructed
        if not restarted:
            self._open()  # an error here is raised to the user
        elif not self._try_to_open():
            threading.Thread(target=self._keep_trying, daemon=True).start()

    def _open(self) -> None:
        blueprint, directory = self._blueprint, self._checkpoint.parent
        if self._checkpoint.exists():
            self._traces = load(self._checkpoint, directory=blueprint["directory"])
        else:
            self._traces = build(blueprint)
        self._traces.end_episode()
        backstage.trust_boundaries(self._traces)  # the clients have checked them

        length = _STAMPS + (self._traces.num_envs or 1)
        directory.mkdir(parents=True, exist_ok=True)
        self._journal_path.touch()
        journal = np.fromfile(self._journal_path, np.int64)
        if not len(journal):
            journal = np.zeros(length, np.int64)
            journal[[_SHARDS, _LIFE]] = self._shards, -1
        found = blueprint_of(self._traces), len(journal), journal[_SHARDS]
        if found != (blueprint, length, self._shards):
            raise CheckpointError(
                f"{directory} holds another replay than {self._shards} shards of {blueprint}. "
                "Give the same traces and shards as before, or a new directory."
            )
        journal[_LIFE] += 1
        journal[_LOST] += max(journal[_WRITTEN] - backstage.steps_written(self._traces), 0)
        self._journal = journal
        self._record()

    def _try_to_open(self) -> bool:
        try:
            self._open()
            self._failure = None
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}"
        return self._failure is None

    def _keep_trying(self) -> None:
        """On a thread of its own, so that the learner's calls never wait for a long load."""
        while self._failure:
            time.sleep(RETRY_SECONDS)
            self._try_to_open()

    def _opened(self) -> Any:
        if failure := self._failure:
            raise NotBack(f"shard {self._index} cannot restart, and keeps trying: {failure}")
        return self._traces

    def write(self, chunk: Chunk) -> None:
        """Store what is not stored yet: a chunk comes again after an error or a lost reply."""
        traces, steps = self._opened(), chunk.whole_steps()
        for index, rows, begins in chunk.streams:
            if self._journal[_STAMPS + index] == chunk.stamp:
                continue
            priorities = None
            if self._prioritized:
                given = chunk.priorities[rows]
                largest = np.fmax(np.fmax.accumulate(np.abs(given)), traces.max_priority)
                priorities = np.where(np.isnan(given), largest, given)
            if begins:
                traces.stream(index).end_episode()
            traces.stream(index).extend(priority=priorities, **indexed(steps, rows))
            self._journal[_STAMPS + index] = chunk.stamp
        self._record()

    def sync(self, updates: list[tuple[Any, Any]], sampler: Any) -> Status:
        """Apply the priority updates that are meant for this shard in this life, and report."""
        traces, life, refused = self._opened(), int(self._journal[_LIFE]), False
        for keys, priorities in updates:
            lives, rest = np.divmod(keys, 1 << _LIFE_SHIFT)
            mine = (lives == life) & (rest % self._shards == self._index)
            try:
                traces.update_priorities(rest[mine] // self._shards, priorities[mine])
            except KeyError:
                refused = True
        mass = 0.0 if sampler is None else backstage.eligible_mass(traces, sampler)
        largest = traces.max_priority if self._prioritized else 1.0
        return Status(life, int(self._journal[_LOST]), len(traces), mass, largest, refused)

    def draw(self, sampler: Any, largest: float, size: int = 0, seed: int = 0) -> Batch | None:
        """Learn the largest priority anywhere, and sample. `weight` holds each start's mass."""
        traces = self._opened()
        if self._prioritized:
            traces.max_priority = max(traces.max_priority, largest)
        if not size:
            return None
        sampler.batch_size = size
        sampler.random_stream[0] = seed
        try:
            batch = sampler.sample(traces)
        except NotEnoughData:  # it has changed since it reported its mass
            return None
        ours: dict[str, Any] = {"key": self._shared_keys(batch.key)}
        if isinstance(sampler, SequenceSampler):  # with any other, it would be the user's trace
            ours["step_key"] = self._shared_keys(batch.step_key)
        if self._prioritized:
            ours["weight"] = backstage.masses(traces, batch.key)
        return Batch(batch, **ours)

    def save(self) -> None:
        self._opened().save(self._checkpoint)

    def _shared_keys(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """Keys that say which shard and life they belong to. -1 stays -1."""
        shared = (self._journal[_LIFE] << _LIFE_SHIFT) + keys * self._shards + self._index
        return np.where(keys < 0, -1, shared)

    def _record(self) -> None:
        self._journal[_WRITTEN] = backstage.steps_written(self._traces)
        with self._journal_path.open("r+b") as file:
            file.write(self._journal.tobytes())
