"""Making batches ahead of time, on a thread of their own."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import NotEnoughData
from ..kernels.threads import Job, Worker


class Prefetcher:
    """Keeps `depth` results on their way.

    Its thread starts at the first `take`, and ends on `close`, with the prefetcher, or at exit.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._closed = depth, False
        self._start()

    def _start(self) -> None:
        self._lock = threading.RLock()  # a signal handler may call `close`
        self._worker: Worker | None = None
        self._pending: deque[Job] = deque()
        self._version: object = None
        self._pid = os.getpid()

    def _locked(self) -> Any:
        if self._pid != os.getpid():  # a forked child has none of its parent's threads
            self._start()
        return self._lock

    def take(self, make: Callable[[], Any], version: object) -> Any:
        """The oldest result of `make`, or its error. Results of another `version` are dropped.

        It gives None if there is no thread, or if there was no data then, as there may be now.
        """
        with self._locked():
            if version != self._version:
                self._drop()
                self._version = version
            while not self._closed and len(self._pending) <= self._depth:
                self._worker = self._worker or Worker("trajectories-prefetch")
                self._pending.append(self._worker.submit(Job(make)))
            oldest = self._pending.popleft() if self._pending else None
        if oldest is not None:
            try:
                return oldest.result()
            except Exception as error:
                self._drop()  # the rest will have failed alike, for a cause that may pass
                if not isinstance(error, NotEnoughData):
                    raise
        return None

    def _drop(self) -> None:
        """Forget what was made ahead, and wait for any of it that is being made."""
        with self._locked():
            while self._pending:
                self._pending.pop().withdraw()

    def close(self, wait: bool) -> None:
        """End the thread. From now on, `take` gives None."""
        with self._locked():
            self._closed = True
            if wait:
                self._drop()
            self._pending.clear()
        if self._worker is not None:
            self._worker.close(wait)
