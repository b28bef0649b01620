"""Waiting and working ahead: what a trajectory needs once there are threads.

`threading.Condition`, and the futures and executors that build on it, take their locks in Python
code, where a Ctrl-C can leave one held. So every wait here is on a plain lock.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .controllers import AsyncInsertSampleRatioController
from .errors import NotEnoughData, TrajectoryClosed
from .kernels.threads import Job, Worker
from .traces.storage.store import Store

_LONGEST_NAP = 0.1  # seconds, so that a wake-up that a Ctrl-C swallowed is soon made up for


class Gate:
    """Where pushes wait for the learner, and the learner for pushes, under the store's lock."""

    def __init__(self, store: Store, controller: AsyncInsertSampleRatioController) -> None:
        self._store, self._controller = store, controller
        self._sleepers: list[threading.Lock] = []
        self._closed = False
        self._starved_at = -1  # the `progress` at which the learner could not make a batch

    def progress(self) -> int:
        """It grows with every step and every episode's end."""
        return sum(self._controller.tally.tolist())

    def push(self, write: Callable[..., object], *arguments: Any) -> None:
        controller = self._controller

        def may_push() -> bool:
            return self._starved_at == self.progress() or controller.owed() < controller.slack

        if not self._when(may_push, lambda: write(*arguments), "a batch"):
            raise TrajectoryClosed("the trajectory is closed, so this step was not stored.")

    def claim(self, count: Callable[[], None]) -> None:
        """Call `count` once a batch is allowed, unless the trajectory is closed first."""
        self._when(
            lambda: self._starved_at != self.progress() and self._controller.owed() > 0,
            count,
            "a push",
        )

    def starve(self, progress: int) -> None:
        """Nothing was eligible at that `progress`, so the learner waits, and pushes do not."""
        self._starved_at = progress
        self.wake()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def wake(self) -> None:
        with self._store.mutex:
            while self._sleepers:
                self._sleepers.pop().release()

    def _when(self, ready: Callable[[], bool], act: Callable[[], object], awaited: str) -> bool:
        """Wait until `ready`, then `act` in the same moment. Returns False if it closed first."""
        timeout, began = self._controller.timeout, time.monotonic()
        if self._store.is_held():
            raise RuntimeError(
                f"this may have to wait for {awaited} on another thread, which cannot come while "
                "this thread holds traces.lock."
            )
        alarm = threading.Lock()
        while True:
            with self._store.lock:
                if self._closed:
                    return False
                if ready():
                    act()
                    self.wake()
                    return True
                if alarm not in self._sleepers:
                    alarm.acquire(blocking=False)
                    self._sleepers.append(alarm)
            left = _LONGEST_NAP if timeout is None else began + timeout - time.monotonic()
            if left <= 0:
                raise TimeoutError(
                    f"waited {timeout} s for {awaited} from the other side: {self._controller}."
                )
            alarm.acquire(timeout=min(left, _LONGEST_NAP))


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
