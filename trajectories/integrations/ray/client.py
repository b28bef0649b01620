"""An actor's way into its shard."""

import threading
import time
import weakref
from typing import Any, Self

from ...errors import warn
from ...traces.actors.rows import Form, Rows, Sender
from .cluster import connected
from .shard import RETRY_SECONDS, Chunk, NotBack, ShardWarning

_HOLD_SECONDS = 0.5


class Client(Sender):
    """Pushes into its own streams of one shard. Get one from `ShardedReplay.client`.

    Pushes are checked at once and sent in chunks. One chunk is in flight while the next fills, and
    a push waits if that is full too, as it does while its shard restarts. It also flushes itself
    half a second after a push, when a `with` block ends, and when it is deleted, as at the end of
    its task or actor. Hand it to one of those at a time: each copy begins new episodes.

    An actor that is killed, or that refers to itself, is not deleted while Ray can still send. End
    its work with `flush()`, or it loses the steps of its last half second.
    """

    _timer: threading.Timer | None = None  # from a push until the next flush

    def __init__(self, shard: Any, form: Form, chunk: int) -> None:
        super().__init__(form)
        self._shard, self._chunk = shard, chunk
        self._write = shard.write.options(max_task_retries=-1)
        self._rows: Rows = {}
        self._filled = self._size = 0
        self._in_flight: tuple[Chunk, Any] | None = None  # with the reply to come, if any

    def _reserve(self, count: int) -> tuple[Rows, int]:
        if self._filled + count > self._size:
            self._send()
        if count > self._size:
            size = max(count, self._chunk)
            self._rows, self._size = self.form.zeros((size, *self._lead)), size
        if self._timer is None:
            self._timer = threading.Timer(_HOLD_SECONDS, _remind, [weakref.ref(self)])
            self._timer.daemon = True
            self._timer.start()
        return self._rows, self._filled

    def _commit(self, count: int) -> None:
        self._filled += count

    def flush(self) -> None:
        """Send what has been pushed, and wait until it is stored."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._send()
            self._wait()

    def _flush_if_due(self) -> None:
        with self._lock:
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
        return Client, (self._shard, self.form, self._chunk)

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
        if self._filled:
            connected()
            self._wait()  # Ray's retries keep no order, so a second chunk could overtake the first
            chunk = Chunk.of(self.form, self._rows, self._filled)
            self._in_flight, self._filled = (chunk, None), 0
            self._in_flight = chunk, self._write.remote(chunk)


def _remind(client: "weakref.ref[Client]") -> None:
    if (alive := client()) is not None:
        alive._flush_if_due()  # noqa: SLF001
