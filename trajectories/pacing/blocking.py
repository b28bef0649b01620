"""Making pushes wait for the learner, and the learner for pushes."""

import threading
import time
from collections.abc import Callable
from typing import Any

from ..controllers import AsyncInsertSampleRatioController
from ..errors import TrajectoryClosed
from ..kernels.native.locks import Refusal, is_held
from ..traces.storage.store import Store

_LONGEST_NAP = 0.1  # seconds, so that a wake-up that a Ctrl-C swallowed is soon made up for


class Gate:
    """Where both sides wait. The store's lock guards it, and the controller's counts.

    It stands in for a `threading.Condition`, which a Ctrl-C can leave with the lock held.
    """

    def __init__(self, store: Store, controller: AsyncInsertSampleRatioController) -> None:
        self._store, self._controller = store, controller
        self._sleepers: list[threading.Lock] = []
        self._closed = False
        self._starved_at = -1  # the `progress` at which the learner could not make a batch

    def progress(self) -> int:
        """It grows with every step and every episode's end."""
        return sum(self._controller.tally.tolist())

    def push(self, write: Callable[..., None], *arguments: Any) -> None:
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
        if not isinstance(self._store.lock, Refusal):  # as in a forked child, where none can wait
            self.wake()

    def wake(self) -> None:
        with self._store.lock:
            while self._sleepers:
                self._sleepers.pop().release()

    def _when(self, ready: Callable[[], bool], act: Callable[[], None], awaited: str) -> bool:
        """Wait until `ready`, then `act` in the same moment. Returns False if it closed first."""
        timeout, began = self._controller.timeout, time.monotonic()
        if is_held(self._store.lock):
            raise RuntimeError(
                f"this may have to wait for {awaited} on another thread, which cannot come while "
                "this thread holds traces.lock."
            )
        (alarm := threading.Lock()).acquire()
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
                    f"waited {timeout} s for {awaited} on another thread: {self._controller}."
                )
            alarm.acquire(timeout=min(left, _LONGEST_NAP))
