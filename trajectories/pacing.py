"""Applying a controller's verdict: at once, or by waiting for the other side."""

import threading
from collections.abc import Callable
from typing import Any

from .controllers import AsyncInsertSampleRatioController, Controller
from .errors import TrajectoryClosed
from .traces.circular import CircularTraces


class Pace:
    """Never waits: iteration just stops. The traces' lock guards the controller's counts."""

    def __init__(self, traces: CircularTraces, controller: Controller) -> None:
        self._traces, self._controller = traces, controller
        self._ticket = 1
        #: Takes the arguments of `CircularTraces._add`.
        self.add: Callable[..., None] = traces._add
        self.report: Callable[[int, int], None] = controller._count

    def claim(self) -> int:
        """Count a batch and return a ticket for `starve`, or return 0 if none is allowed."""
        controller = self._controller
        with self._traces._lock:
            if controller._owed() <= 0:
                return 0
            controller.sampled += 1
            return self._ticket

    def refund(self) -> None:
        """Take back the count of a batch that could not be made."""
        with self._traces._lock:
            self._controller.sampled -= 1

    def starve(self, ticket: int) -> bool:
        """Nothing was eligible. Returns whether iteration should try again."""
        return False

    def close(self) -> None: ...


class BlockingPace(Pace):
    """Makes pushes wait for the learner, and the learner for pushes."""

    _controller: AsyncInsertSampleRatioController

    def __init__(
        self, traces: CircularTraces, controller: AsyncInsertSampleRatioController
    ) -> None:
        super().__init__(traces, controller)
        self.add, self.report = self._add, self._report
        self._changed = threading.Condition(traces._lock)
        self._closed = False
        self._starved = False  # the learner is owed batches, but needs more steps to make one

    def _add(self, *arguments: Any) -> None:
        controller = self._controller
        with self._changed:
            self._wait(lambda: self._starved or controller._owed() < controller.slack, "a batch")
            if self._closed:
                raise TrajectoryClosed("the trajectory is closed, so this step was not stored.")
            self._traces._add(*arguments)

    def _report(self, steps: int, episodes: int) -> None:
        self._controller._count(steps, episodes)
        self._starved = False
        self._ticket += 1
        self._changed.notify_all()

    def claim(self) -> int:
        with self._changed:
            self._wait(lambda: not self._starved and self._controller._owed() > 0, "a push")
            self._changed.notify_all()
            return 0 if self._closed else super().claim()

    def refund(self) -> None:
        with self._changed:
            super().refund()
            self._changed.notify_all()

    def starve(self, ticket: int) -> bool:
        with self._changed:
            self._starved = ticket == self._ticket  # otherwise a push has come since
            self._changed.notify_all()
            return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool], awaited: str) -> None:
        controller = self._controller
        if not self._changed.wait_for(lambda: self._closed or ready(), controller.timeout):
            raise TimeoutError(
                f"waited {controller.timeout} s for {awaited} on another thread: {controller}."
            )
