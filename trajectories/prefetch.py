"""Making batches ahead of time, on a thread of their own."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import RLock
from typing import Any

from .errors import NotEnoughData


class Prefetcher:
    """Keeps `depth` results on their way.

    Its thread starts at the first `take`, and ends on `close`, with the prefetcher, or at exit.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._lock = RLock()  # a signal handler may call `close`
        self._executor = ThreadPoolExecutor(1, "trajectories-prefetch")
        self._pending: deque[Future[Any]] = deque()
        self._version: object = None
        self._pid = os.getpid()

    def _locked(self) -> RLock:
        if self._pid != os.getpid():  # a forked child has none of its parent's threads
            self._start()
        return self._lock

    def take(self, make: Callable[[], Any], version: object) -> Any:
        """The oldest result of `make`, or its error. Results of another `version` are dropped."""
        with self._locked():
            if version != self._version:
                self.drop()
                self._version = version
            with contextlib.suppress(RuntimeError):  # at exit, the thread takes no more work
                while not self._closed and len(self._pending) <= self._depth:
                    self._pending.append(self._executor.submit(make))
            oldest = self._pending.popleft() if self._pending else None
        if oldest is not None:
            try:
                return oldest.result()
            except Exception as error:
                self.drop()  # the rest will have failed alike, for a cause that may be gone by then
                if not isinstance(error, NotEnoughData):
                    raise
        return make()  # there is no thread, or there may be data by now

    def drop(self) -> None:
        """Forget what was made ahead, and wait for any of it that is being made."""
        with self._locked():
            pending, self._pending = self._pending, deque()
            wait([future for future in reversed(pending) if not future.cancel()])

    def close(self, wait: bool) -> None:
        """End the thread. From now on, `take` calls `make` itself."""
        with self._locked():
            self._closed = True
            while self._pending:
                self._pending.pop().cancel()
        self._executor.shutdown(wait)
