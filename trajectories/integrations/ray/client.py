"""An actor's way into its shard."""

import functools
import operator
import secrets
from typing import Any, Self

import numpy as np

from ...kernels.tables import OPEN
from ...nested import leaves
from ...traces.convert import convert
from ...traces.schema import FLAGS
from .cluster import connected
from .messages import Blueprint, Chunk

_NO_FLAGS = dict.fromkeys(FLAGS, False)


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
        # Each stream's newest step. Pushing here first gives the usual errors and warnings.
        self._traces = blueprint._replace(capacity=1, directory=None).build()
        self._leaves, lead = list(leaves(self._traces._storage().schema.step)), self._traces._lead
        self._arrays = {
            path: np.zeros((chunk, *lead, *trace.shape), trace.dtype)
            for path, trace in self._leaves
        }
        count = blueprint.num_envs or 1
        self._where = np.ones((chunk, count), bool)
        self._priorities = np.zeros((chunk, count))
        self._cut = np.ones(count, bool)  # an earlier copy may have left episodes open
        self._filled = 0
        self._in_flight: Any = None

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`. The step reaches its shard with its chunk, or with `flush`."""
        traces = self._traces

        def keep(steps: int, episodes: int) -> None:
            """Add the step to the chunk. It has passed every check by now."""
            time, lead = self._filled, traces._lead
            mask = None if where is None else traces._mask(where, lead)
            self._where[time] = True if mask is None else mask
            self._priorities[time] = (
                np.nan if priority is None else traces._given(priority, lead, self._where[time])
            )
            values: Any = _NO_FLAGS | step
            for path, trace in self._leaves:
                array, value = self._arrays[path], functools.reduce(operator.getitem, path, values)
                exact = type(value) in (bool, int, float) or (
                    type(value) is np.ndarray
                    and (value.dtype, value.shape) == (array.dtype, array.shape[1:])
                )
                array[time] = value if exact else convert(value, trace, path, lead, mask)
            self._filled += 1

        with traces._lock:
            if self._filled == len(self._where):
                self._send()
            traces._add(step, where, priority, False, keep)

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`."""
        traces = self._traces
        with traces._lock:
            chosen = True if where is None else traces._mask(where, traces._lead)
            ending = chosen & (traces._storage().ring.streams["status"] == OPEN)
            if ending.any():
                self._send()
                self._cut |= ending
                traces.end_episode(where)

    def flush(self) -> None:
        """Send what has been pushed, and wait until it is stored. Call it before an actor ends."""
        with self._traces._lock:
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
        arrays = {path: array[:times] for path, array in self._arrays.items()}
        marks = self._where[:times], self._priorities[:times], self._cut
        self._in_flight = self._write.remote(
            Chunk(secrets.randbits(63), self._streams, arrays, *marks)
        )
        self._filled, self._cut[:] = 0, False
