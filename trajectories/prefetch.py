"""Making batches ahead of time, on a thread of their own."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Lock
from typing import Any

from .errors import NotEnoughData


class Prefetcher:
    """Keeps `depth` results on their way. Its thread starts at the first `take`, and ends on
    `close`, with the prefetcher, or at exit."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._restart()

    def _restart(self) -> None:
        self._pid = os.getpid()
        self._lock = Lock()
        self._executor: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "trajectories-prefetch")
        self._pending: deque[Future[Any]] = deque()
        self._version: object = None

    def take(self, make: Callable[[], Any], version: object) -> Any:
        """The oldest result of `make`, or its error. Results of another `version` are dropped."""
        if self._pid != os.getpid():  # a forked child has none of its parent's threads
            self._restart()
        with self._lock:
            if version != self._version:
                self._drop()
                self._version = version
            stale = bool(self._pending)
            if self._executor is not None:
                while len(self._pending) <= self._depth:
                    self._pending.append(self._executor.submit(make))
                try:
                    return self._pending.popleft().result()
                except NotEnoughData:
                    self._drop()
                    if not stale:
                        raise
        return make()  # closed, or there may be data by now

    def drop(self) -> None:
        """Forget what was made ahead, and wait until the thread is idle."""
        with self._lock:
            self._drop()

    def close(self) -> None:
        with self._lock:
            self._drop()
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()

    def _drop(self) -> None:
        wait([future for future in self._pending if not future.cancel()])
        self._pending.clear()
