"""The learner's view of all shards."""

import copy
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from ... import (
    Batch,
    BatchSampler,
    CircularPrioritizedTraces,
    CircularTraces,
    MultiStepSampler,
    NStepBatchSampler,
    OffsetSampler,
    Ragged,
    SequenceSampler,
    concatenate,
)
from ..._util import checks
from ..._util.arrays import as_numpy, spread
from ..._util.parts import KnownAttributes
from ..._util.trees import map_leaves
from ...errors import NotEnoughData, SchemaError, warn
from ...traces import backstage
from ...traces.actors.rows import Form
from .client import Client
from .cluster import connected
from .shard import NotBack, Shard, ShardWarning, Status, blueprint_of

_Sampler = BatchSampler | NStepBatchSampler | MultiStepSampler | SequenceSampler | OffsetSampler


class ShardedReplay(KnownAttributes):
    """Traces spread over Ray actors, and sampled as if they were one buffer.

    It joins the cluster that this process is connected to, and never starts one. It stays in the
    process that made it, for one thread to use; actors get a `client`.

    Args:
        traces: empty traces with a capacity and a schema. Every shard has its own of this kind
            and size, and their `num_envs` is how many environments one shard can take. Set `beta`
            on this object as training goes.
        sampler: a `BatchSampler`, `NStepBatchSampler`, `MultiStepSampler`, `SequenceSampler` or
            `OffsetSampler`, without `newest`. Changes to it show once the prefetched batches are
            used up.
        shards: how many there are.
        directory: for their checkpoints, at the same path on every node. If it has those of an
            earlier run, the shards begin from them.
        prefetch: how many batches a background thread fetches in one round of calls. Up to twice
            as many miss the newest steps and priorities. With 0, `sample` fetches its own.
            With `ends="inside"` a round takes longer the more episodes a shard has, so raise it.
    """

    def __init__(
        self,
        traces: CircularTraces,
        sampler: _Sampler,
        *,
        shards: int,
        directory: str | os.PathLike[str],
        prefetch: int = 16,
    ) -> None:
        if not isinstance(traces, CircularTraces):
            raise TypeError(f"traces must be CircularTraces, but got {traces!r}.")
        if traces.schema is None or traces.capacity is None or len(traces):
            raise ValueError(
                f"traces must be empty, with a capacity and a schema, but got {traces!r}."
            )
        if traces.device is not None:
            raise ValueError(
                "shards keep their steps on their hosts, and send arrays. Leave device= out of the "
                "traces, and move the batches with ToDevice."
            )
        if not isinstance(sampler, _Sampler):
            raise TypeError(
                "sampler must be a BatchSampler, NStepBatchSampler, MultiStepSampler, "
                f"SequenceSampler or OffsetSampler, but got {sampler!r}."
            )
        _refuse_newest(sampler)
        sampler.gather(traces, [])  # raises if it needs a trace that the schema lacks
        shards = checks.integer("shards", shards)
        self._prefetch = checks.integer("prefetch", prefetch, least=0)
        self._traces, self._sampler = traces, sampler
        self._rng = np.random.default_rng(sampler.stream_entropy())
        self._free = [traces.num_envs or 1] * shards  # streams that no client has
        self._ready: deque[Batch] = deque()
        self._updates: deque[tuple[Any, Any]] = deque()
        self._news: deque[Exception] = deque()  # for the user's thread to warn of or raise
        self._down: dict[int, str | None] = {}  # with the cause, if a restart has failed
        self._next: Future[list[Batch]] | None = None
        self._largest_key = 0  # of those that `sample` has given
        # Every round of calls runs on this one thread, so none overlap.
        self._thread = ThreadPoolExecutor(1, "trajectories-ray")

        ray = connected()
        actor = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy="SPREAD")(Shard)
        blueprint, folder = blueprint_of(traces), Path(directory).absolute()
        self._shards = [actor.remote(blueprint, folder, i, shards) for i in range(shards)]
        try:
            firsts = [shard.sync.remote([], None) for shard in self._shards]
            self._statuses: list[Status] = ray.get(firsts)
        except BaseException:
            self.close()
            raise

    def client(self, num_envs: int | None = None, *, chunk: int = 256) -> Client:
        """A client with streams of its own, on the shard that has the most left.

        Args:
            num_envs: as for `CircularTraces`: if given, every push has that many on axis 0.
            chunk: how many pushes it sends in one call.
        """
        self._check_open()
        count = 1 if num_envs is None else checks.integer("num_envs", num_envs)
        index, total = int(np.argmax(self._free)), self._traces.num_envs or 1
        if count > self._free[index]:
            raise ValueError(
                f"this client needs {count} streams of one shard, but the shards have "
                f"{self._free} left. Give the traces a larger num_envs, or add shards."
            )
        first = total - self._free[index]
        streams = first if num_envs is None else range(first, first + count)
        form = Form.of(backstage.store_of(self._traces), streams)
        client = Client(self._shards[index], form, checks.integer("chunk", chunk))
        self._free[index] -= count
        return client

    def sample(self) -> Batch:
        """A batch from the shards that are up. Raises `NotEnoughData` if nothing is eligible."""
        self._check_open()
        _refuse_newest(self._sampler)
        if self._sampler.batch_size == 0:
            return self._sampler.gather(self._traces, [])
        try:
            if not self._ready:
                fetching = self._next or self._start_fetch()
                self._next = None
                self._ready.extend(fetching.result())
                if self._prefetch:
                    self._next = self._start_fetch()
        finally:
            self._tell()
        batch = self._ready.popleft()
        self._largest_key = int(batch.key.max(initial=self._largest_key))
        if not isinstance(self._traces, CircularPrioritizedTraces):
            return batch
        weights = (batch.weight.min() / batch.weight) ** self._traces.beta  # from the masses
        return Batch(batch, weight=weights.astype(np.float32))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """`CircularPrioritizedTraces.update_priorities`, sent with the next round of calls.

        -1 is ignored, as are keys from before their shard's restart. If a key never named a step,
        its shard ignores the update, and a later call raises `KeyError`. Keys in a dtype too narrow
        for those that `sample` has given are a `TypeError`.
        """
        self._check_open()
        if not isinstance(self._traces, CircularPrioritizedTraces):
            raise SchemaError("update_priorities needs CircularPrioritizedTraces.")
        dtype = as_numpy(keys).dtype if hasattr(keys, "dtype") else np.dtype(np.int64)
        if dtype.kind in "iu" and np.iinfo(dtype).max < self._largest_key:
            raise TypeError(
                f"keys of this replay reach {self._largest_key}, but these were narrowed to "
                f"{dtype}, as jax.jit and jax.device_put do. Pass `batch.key` as sample() gave it: "
                "keep it outside the jitted function."
            )
        keys, values = backstage.convert_update(keys, priorities)
        keys, values = keys[keys != -1], values[keys != -1]
        backstage.check_priorities(backstage.store_of(self._traces).priorities, values, None)
        if len(keys) and keys.min() < 0:
            raise KeyError(f"key {keys.min()} never named a step of these traces.")
        self._updates.append((keys, values))

    def save(self) -> None:
        """Checkpoint every shard, waiting for any that is restarting.

        Raises:
            RuntimeError: with the cause, if a shard's restart is failing. The others are saved.
        """
        self._refresh()
        saves = [shard.save.options(max_task_retries=-1).remote() for shard in self._shards]
        connected().wait(saves, num_returns=len(saves))
        try:
            connected().get(saves)
        except NotBack as error:
            raise RuntimeError(f"not every shard was saved: {error.cause}") from None

    def __len__(self) -> int:
        """The steps in the shards that are up. It costs a round of calls."""
        return sum(status.steps for status in self._refresh().values())

    @property
    def lost(self) -> int:
        """How many steps shards have stored and then lost, as of the last round of calls."""
        return sum(status.lost for status in self._statuses)

    def close(self) -> None:
        """End the shards and the background thread. It does not save."""
        self._thread.shutdown()
        shards, self._shards = self._shards, []
        for shard in shards:
            connected().kill(shard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedReplay stays in its process. Hand actors replay.client().")

    def _check_open(self) -> None:
        if not self._shards:
            raise RuntimeError("this ShardedReplay is closed.")
        connected()

    def _tell(self) -> None:
        while self._news:
            if not isinstance(news := self._news.popleft(), Warning):
                raise news
            warn(str(news), ShardWarning)

    def _refresh(self) -> dict[int, Status]:
        def both_rounds() -> dict[int, Status]:
            statuses = self._sync(None)
            self._draw(None, dict.fromkeys(statuses, ()))
            return statuses

        self._check_open()
        statuses = self._thread.submit(both_rounds).result()
        self._tell()
        return statuses

    def _start_fetch(self) -> Future[list[Batch]]:
        return self._thread.submit(self._fetch, copy.copy(self._sampler))

    def _fetch(self, sampler: _Sampler) -> list[Batch]:
        """Ask the shards for their masses, choose a shard for every sample by those, and draw."""
        while True:
            statuses = self._sync(sampler)
            masses = np.array([status.mass for status in statuses.values()])
            if not masses.any():
                steps = sum(status.steps for status in statuses.values())
                raise NotEnoughData(
                    f"no step is eligible: {len(statuses)} of {len(self._shards)} shards are up, "
                    f"with {steps} steps. A client holds its steps for up to a second, or until "
                    "flush()." + "".join(f" But {x}" for x in self._down.values() if x)
                )
            size = max(self._prefetch, 1) * sampler.batch_size
            counts = self._rng.multinomial(size, masses / masses.sum())
            orders: dict[int, Any] = dict.fromkeys(statuses, ())
            for index, count in zip(statuses, counts, strict=True):
                if count:
                    orders[index] = count, int(self._rng.integers(2**63))
            parts = [part for part in self._draw(sampler, orders).values() if part is not None]
            if len(parts) == np.count_nonzero(counts):  # or else a shard died between the rounds
                return _mix(parts, self._rng.permutation(size).reshape(-1, sampler.batch_size))

    def _sync(self, sampler: _Sampler | None) -> dict[int, Status]:
        connected()
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        calls = {i: shard.sync.remote(updates, sampler) for i, shard in enumerate(self._shards)}
        statuses, down = _replies(calls)
        for index, cause in down.items():
            if index not in self._down:
                self._news.append(ShardWarning(f"shard {index} is down. The others go on."))
            if cause not in (None, self._down.get(index)):
                self._news.append(ShardWarning(cause))
        self._down = down
        for index, status in statuses.items():
            before, self._statuses[index] = self._statuses[index], status
            if status.life != before.life:
                message = (
                    f"shard {index} died and is back from its last checkpoint, with its open "
                    f"episodes cut. {status.lost - before.lost} steps were lost."
                )
                self._news.append(ShardWarning(message))
            if status.refused:
                message = f"shard {index} ignored an update with a key that never named a step."
                self._news.append(KeyError(message))
        return statuses

    def _draw(self, sampler: _Sampler | None, orders: dict[int, Any]) -> dict[int, Batch | None]:
        """Each order is a batch's size and seed, or empty."""
        connected()
        largest = max(status.largest for status in self._statuses)
        calls = {i: self._shards[i].draw.remote(sampler, largest, *x) for i, x in orders.items()}
        return _replies(calls)[0]


def _mix(parts: list[Batch], picks: Any) -> list[Batch]:
    """A batch for each row of `picks`, which index the samples of all parts, end to end."""
    joined = concatenate(parts)  # which leaves out the keys
    keys = {x: np.concatenate([part[x] for part in parts]) for x in parts[0].keys() - joined.keys()}
    whole = dict(parts[0]) | dict(joined) | keys
    return [_take(whole, samples) for samples in picks]


def _take(whole: dict[str, Any], samples: Any) -> Batch:
    steps: Ragged | None = None  # the places of the windows' steps, which all traces share

    def take(leaf: Any) -> Any:
        nonlocal steps
        if not isinstance(leaf, Ragged):
            return leaf.take(samples, 0)
        if steps is None:
            lengths = leaf.lengths[samples]
            which, later = spread(lengths)
            steps = Ragged(leaf.offsets[samples][which] + later, np.append(0, lengths.cumsum()))
        return steps.with_values(leaf.values.take(steps.values, 0))

    return Batch(map_leaves(take, whole))


def _refuse_newest(sampler: _Sampler) -> None:
    if sampler.newest is not None:
        raise ValueError(
            f"a ShardedReplay takes no sampler with newest=, but got newest={sampler.newest}. "
            "To keep only recent steps, give the traces a smaller capacity."
        )


def _replies(calls: dict[int, Any]) -> tuple[dict[int, Any], dict[int, str | None]]:
    """The results of the calls whose shard is up, and for each other why, if it can tell."""
    ray, replies = connected(), {}
    down: dict[int, str | None] = {}
    for index, call in calls.items():
        try:
            replies[index] = ray.get(call)
        except NotBack as error:
            down[index] = str(error.cause)
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
            down[index] = None
    return replies, down
