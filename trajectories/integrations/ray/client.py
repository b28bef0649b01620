"""An actor's way into its shard."""

import threading
import time
import weakref
from typing import Any, Self

import numpy as np

from ... import Trace
from ..._util.arrays import as_numpy
from ..._util.parts import KnownAttributes
from ...errors import warn
from ...traces import backstage
from .cluster import connected
from .shard import RETRY_SECONDS, Chunk, NotBack, ShardWarning, build

_HOLD_SECONDS = 0.5


class Client(KnownAttributes):
    """Pushes into its own streams of one shard. Get one from `ShardedReplay.client`.

    Pushes are checked at once and sent in chunks. One chunk is in flight while the next fills, and
    a push waits if that is full too, as it does while its shard restarts. It also flushes itself
    half a second after a push, when a `with` block ends, and when it is deleted, as at the end of
    its task or actor. Hand it to one of those at a time: each copy begins new episodes.

    An actor that is killed, or that refers to itself, is not deleted while Ray can still send. End
    its work with `flush()`, or it loses the steps of its last half second.
    """

    _timer: threading.Timer | None = None  # from a push until the next flush

    def __init__(self, shard: Any, streams: range, blueprint: dict[str, Any], chunk: int) -> None:
        self._arguments = shard, streams, blueprint, chunk
        self._write = shard.write.options(max_task_retries=-1)
        self._streams, self._chunk = streams, chunk
        # Room for a chunk of one-step episodes, and for the step before them.
        plain = {"capacity": 2 * (chunk + 1) * len(streams), "compressed": (), "directory": None}
        self._traces = build(blueprint | plain)
        self._sent = np.full(len(streams), -1)  # each stream's last key that was sent
        self._pushes = 0  # since then
        self._priorities: dict[int, float] = {}  # those that were given, by key
        self._in_flight: tuple[Chunk, Any] | None = None  # with the reply to come, if any

    @property
    def traces(self) -> Any:
        """The newest steps. Checking pushes here gives the usual errors and warnings."""
        return self._traces

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`. The step reaches its shard within a second."""
        with self._traces.lock:
            if self._pushes == self._chunk:
                self._send()
            if self._timer is None:
                self._timer = threading.Timer(_HOLD_SECONDS, _remind, [weakref.ref(self)])
                self._timer.daemon = True
                self._timer.start()
            self._pushes += 1
            self._traces.push(where=where, priority=priority, **step)
            if priority is not None:
                chosen = self._chosen(where)
                keys = backstage.newest_keys(self._traces)[chosen]
                values = as_numpy(priority, borrow=True).reshape(-1)[chosen]
                self._priorities.update(zip(keys.tolist(), values.tolist(), strict=True))

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`."""
        with self._traces.lock:
            episodes = self._traces.episodes()
            if self._chosen(where)[episodes.stream[episodes.open]].any():
                self._send()  # a chunk tells only of cuts before its first steps
            self._traces.end_episode(where)

    def flush(self) -> None:
        """Send what has been pushed, and wait until it is stored."""
        with self._traces.lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._send()
            self._wait()

    def _flush_if_due(self) -> None:
        with self._traces.lock:
            try:
                if self._timer is not None:
                    self.flush()
            except Exception as error:  # there is no caller to raise it to
                warn(f"a client has steps that flush() could not send: {error}", ShardWarning)

    def __del__(self) -> None:
        """Ray deletes an actor while calls still work. By the time of `atexit` they do not."""
        if self._timer is not None:
            self._flush_if_due()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._arguments

    def _chosen(self, where: Any) -> Any:
        count = len(self._streams)
        if where is None:
            return np.ones(count, bool)
        return backstage.exact_copy(where, Trace((), bool), ("where",), (count,))

    def _wait(self) -> None:
        """Until the chunk in flight is stored. One that its shard failed on is sent again."""
        told = None
        while self._in_flight is not None:
            ray, (chunk, reply) = connected(), self._in_flight
            if reply is None:
                reply = self._write.remote(chunk)
                self._in_flight = chunk, reply
            try:
                ray.get(reply)
                self._in_flight = None
            except ray.exceptions.RayTaskError as error:
                self._in_flight = chunk, None
                if not isinstance(error.cause, NotBack):
                    raise
                if told != str(error.cause):
                    told = str(error.cause)
                    warn(f"{told} This client waits for it.", ShardWarning)
                time.sleep(RETRY_SECONDS)

    def _send(self) -> None:
        traces, keys = self._traces, self._traces["key"]
        keys = keys[keys > self._sent[traces.locate(keys).stream]]
        if len(keys):
            connected()
            self._wait()  # Ray's retries keep no order, so a second chunk could overtake the first
            priorities = np.array([self._priorities.get(key, np.nan) for key in keys.tolist()])
            chunk = Chunk.of(traces, keys, priorities, self._streams.start)
            self._in_flight, self._sent = (chunk, None), backstage.newest_keys(traces)
            self._in_flight = chunk, self._write.remote(chunk)
        self._pushes, self._priorities = 0, {}


def _remind(client: "weakref.ref[Client]") -> None:
    if (alive := client()) is not None:
        alive._flush_if_due()  # noqa: SLF001
