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
from ..._util.arrays import differs
from ...errors import CheckpointError, NotEnoughData
from ...traces import backstage
from ...traces.actors.rows import ENDING, WHERE, Form, Rows, store_rows
from ...traces.backstage import store_of
from .cluster import connected

#: The pause between tries, while a shard cannot restart.
RETRY_SECONDS = 1.0

# A key is `life << _LIFE_SHIFT | key in its shard * shards + shard`. A shard's life counts its
# restarts: it uses positions again after one, and the life tells their keys apart.
_LIFE_SHIFT = 48

# The journal is a few integers on disk, rewritten after every chunk. It outlives the shard, which
# so learns what it has lost. From _STAMPS on, it has the stamp of each client's newest chunk.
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
    return {x: getattr(traces, x) for x in names} | {"directory": store_of(traces).directory}


class Chunk(NamedTuple):
    """The rows of one client, without their empty places and with each frame once."""

    stamp: int  # random, so that a shard knows a chunk that comes a second time
    form: Form
    where: NDArray[np.bool_]
    endings: NDArray[np.uint8]
    steps: Rows  # stream after stream
    own: Rows  # of each `next_…`, the steps that have one here. Any other's is the next step's x

    @classmethod
    def of(cls, form: Form, rows: Rows, count: int) -> Self:
        lead, traces, own = (count, len(form.group)), form.traces(), {}
        rows = {path: x[:count].reshape(lead + traces[path].shape) for path, x in rows.items()}
        where, endings = rows.pop(WHERE).copy(), rows.pop(ENDING).copy()
        steps = {path: x.swapaxes(0, 1)[where.T] for path, x in rows.items()}
        for now, later in form.twins():
            following = np.roll(steps[now], -1, 0)[..., None].view(np.uint8)
            own[later] = differs(following, steps[later][..., None].view(np.uint8))
            steps[later] = steps[later][own[later]]
        return cls(secrets.randbits(63), form, where, endings, steps, own)

    def rows(self) -> Rows:
        rows, steps = self.form.zeros(self.where.shape), dict(self.steps)
        for now, later in self.form.twins():
            steps[later] = np.roll(steps[now], -1, 0)
            steps[later][self.own[later]] = self.steps[later]
        for path, values in steps.items():
            rows[path].swapaxes(0, 1)[self.where.T] = values
        return rows | {WHERE: self.where, ENDING: self.endings}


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
            self._traces: Any = load(self._checkpoint, directory=blueprint["directory"])
        else:
            kind = CircularPrioritizedTraces if self._prioritized else CircularTraces
            self._traces = kind(**blueprint)
        self._traces.end_episode()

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
        traces, streams = self._opened(), chunk.form.group
        if chunk.form.shown_stacks:
            store_of(traces).show_stacks(*chunk.form.shown_stacks)
        if self._journal[_STAMPS + streams[0]] != chunk.stamp:
            store_rows(backstage.writer_of(traces).of(streams), chunk.rows())
            self._journal[_STAMPS + streams[0]] = chunk.stamp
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
        mass = 0.0 if sampler is None else float(sampler.eligible_mass(store_of(traces)))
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
            ours["weight"] = store_of(traces).masses(batch.key)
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
