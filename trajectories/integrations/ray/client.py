"""An actor's way into its shard."""

import secrets
import time
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import warn
from ...kernels.write import STEPS
from ...traces.circular import store_of
from ...traces.reading.reader import read
from ...traces.storage.schema import twin
from ...traces.writing.priorities import parse_priority
from ...traces.writing.steps import parse_where
from ...traces.writing.writer import Writer
from .cluster import connected
from .messages import RETRY_SECONDS, Blueprint, Chunk, NotBack, ShardWarning, cause_of


class Client:
    """Pushes into its own streams of one shard. Get one from `ShardedReplay.client`.

    Pushes are checked at once and sent in chunks. One chunk is in flight while the next fills, and
    a push waits if that is full too, as it does while its shard restarts. Hand the client to one
    Ray task or actor at a time: each copy begins new episodes. It serves as `into` for `Record`.
    Leaving a `with` block flushes it.
    """

    def __init__(self, shard: Any, streams: slice, blueprint: Blueprint, chunk: int) -> None:
        self._arguments = shard, streams, blueprint, chunk
        self._write, self._streams = shard.write.options(max_task_retries=-1), streams
        count = blueprint.num_envs or 1
        plain = blueprint._replace(capacity=2 * chunk * count, compressed=(), directory=None)
        #: The steps that wait to be sent. Pushing here gives the usual errors and warnings.
        self.traces = plain.build()
        self._store = store_of(self.traces)
        self._writer = Writer(self._store, blueprint.num_envs)
        self._where = np.ones((chunk, count), bool)
        self._priorities = np.zeros((chunk, count))
        self._cut = np.ones(count, bool)  # an earlier copy may have left episodes open
        self._sent = np.full(count, -1, np.int64)  # each stream's last key that was sent
        self._filled = 0
        self._in_flight: tuple[Chunk, Any] | None = None  # with the reply to come, if any

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`. The step reaches its shard with its chunk, or with `flush`."""
        writer, lead = self._writer, self._writer.lead
        with self._store.lock:
            if self._filled == len(self._where):
                self._send()
            where = None if where is None else parse_where(where, lead, lead)
            if priority is not None:
                priority = parse_priority(self._store.priorities, priority, lead, where)
            self._where[self._filled] = True if where is None else where
            self._priorities[self._filled] = np.nan if priority is None else priority
            before = writer.tally[STEPS]
            try:
                writer.add(step, where, priority, False)
            finally:  # a warning or a Ctrl-C may come once the step is stored
                self._filled += 1 if writer.tally[STEPS] != before else 0

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`."""
        with self._store.lock:
            if (ending := self._writer.open_episodes(where)).any():
                self._send()
                self._cut |= ending
                self._writer.end_episode(where)

    def flush(self) -> None:
        """Send what has been pushed, and wait until it is stored. Call it before an actor ends."""
        with self._store.lock:
            self._send()
            self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._arguments

    def _wait(self) -> None:
        """Until the chunk in flight is stored. One that its shard failed on is sent again."""
        told = None
        while self._in_flight is not None:
            ray, (chunk, reply) = connected(), self._in_flight
            if reply is None:
                self._in_flight = chunk, (reply := self._write.remote(chunk))
            try:
                ray.get(reply)
                self._in_flight = None
            except ray.exceptions.RayTaskError as error:
                self._in_flight = chunk, None
                if not isinstance(error, NotBack):
                    raise
                if told != (told := cause_of(error)):
                    warn(f"{told} This client waits for it.", ShardWarning)
                time.sleep(RETRY_SECONDS)

    def _send(self) -> None:
        if not (times := self._filled):
            return
        connected()
        self._wait()  # Ray's retries keep no order, so a second chunk could overtake the first
        store = self._store
        keys, ends = store.keys(), store.newest_keys()
        keys = keys[keys > self._sent[keys % len(ends)]]
        last = np.append(np.diff(keys) != len(ends), True)  # an episode's end skips a position
        twins = tuple(map(twin, store.shifted))
        others = tuple(name for name in store.schema.step if name not in twins)
        chunk = Chunk(
            stamp=secrets.randbits(63),
            streams=self._streams,
            steps=self._read(keys, others),
            last=last,
            after=self._read(keys[last], twins),
            where=self._where[:times].copy(),
            priorities=self._priorities[:times].copy(),
            cut=self._cut.copy(),
        )
        sent = chunk, self._write.remote(chunk)
        self._in_flight, self._filled, self._cut[:], self._sent = sent, 0, False, ends

    def _read(self, keys: NDArray[np.int64], names: tuple[str, ...]) -> dict[str, Any]:
        batch = read(self._store, keys, names)
        return {name: batch[name] for name in names}
