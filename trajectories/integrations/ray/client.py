"""An actor's way into its shard."""

import secrets
from typing import Any, Self

import numpy as np

from ...kernels.write import STEPS
from ...traces.circular import store_of
from ...traces.gather import read
from ...traces.priorities import parse_priority
from ...traces.steps import parse_where
from ...traces.writer import Writer
from .cluster import connected
from .messages import Blueprint, Chunk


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
        #: The steps that wait to be sent. Pushing here gives the usual errors and warnings.
        self.traces = blueprint._replace(capacity=2 * chunk * count, directory=None).build()
        self._store = store_of(self.traces)
        self._writer = Writer(self._store, blueprint.num_envs)
        self._where = np.ones((chunk, count), bool)
        self._priorities = np.zeros((chunk, count))
        self._cut = np.ones(count, bool)  # an earlier copy may have left episodes open
        self._sent = np.zeros(count, np.int64)  # each stream's first position that is not sent
        self._filled = 0
        self._in_flight: Any = None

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
        if self._in_flight is not None:
            connected().get(self._in_flight)
            self._in_flight = None

    def _send(self) -> None:
        if not (times := self._filled):
            return
        connected()
        self._wait()  # Ray's retries keep no order, so a second chunk could overtake the first
        keys, ends = self._store.keys(), self._store.ring.streams["end"] - 1
        positions, owners = np.divmod(keys, len(ends))
        steps = dict(read(self._store, keys[positions >= self._sent[owners]]))
        del steps["key"]
        marks = self._where[:times], self._priorities[:times], self._cut
        sent = self._write.remote(Chunk(secrets.randbits(63), self._streams, steps, *marks))
        self._in_flight, self._filled, self._cut[:], self._sent = sent, 0, False, ends
