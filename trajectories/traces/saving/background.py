"""Saves in turn, on the caller's thread or on one of their own."""

import _thread
import atexit
import contextlib
import functools
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...checkpoints import container
from ...kernels.threads import Job
from ..storage.store import Store
from .checkpoint import Moment


class _Save(Future[None]):
    """It knows whether anybody has been told of its failure.

    The next save waits for its `job`. After a Ctrl-C, `Thread.join` takes a thread for ended.
    """

    def __init__(self) -> None:
        super().__init__()
        self.job = Job(lambda: None)

    def start(self, write: Callable[[], None]) -> None:
        errors = []

        def attempt() -> None:
            try:
                write()
            except BaseException as error:
                _untold[self] = error
                errors.append(error)

        def run() -> None:
            self.job.run()
            if errors:
                self.set_exception(errors.pop())
            else:
                self.set_result(None)

        self.set_running_or_notify_cancel()
        self.job = Job(attempt)
        starting = Job(threading.Thread(None, run, "trajectories-save", daemon=False).start)
        _thread.start_new_thread(starting.run, ())  # where no Ctrl-C can reach it
        starting.result()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _untold.pop(self, None)
        return error


class _Turn:
    """A store's saves. Whoever writes one or starts its thread holds the `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last: _Save | None = None
        self.numbers = itertools.count(1)  # of the moments, whose threads may overtake each other
        self.written: dict[str, int] = {}  # that of the moment at each path

    def wait(self) -> None:
        if (last := self.last) is not None:
            last.job.result()
            self.last = None
            if (error := _untold.pop(last, None)) is not None:
                error.add_note("That was the save before this one. This one has not begun.")
                raise error


_turns: weakref.WeakKeyDictionary[Store, _Turn] = weakref.WeakKeyDictionary()
_untold: dict[_Save, BaseException] = {}


def save(
    store: Store, path: container.PathLike, describe: Callable[[], Any], progress: bool, wait: bool
) -> Future[None] | None:
    """`describe` gives the manifest's part on the trajectory, in the same moment as the steps."""
    for kind in store.external():
        kind.refuse("cannot be saved")
    path, future, moment = os.path.realpath(os.path.expanduser(path)), _Save(), None

    def write(moment: Moment) -> None:
        with contextlib.closing(moment):
            if number > turn.written.get(path, 0):
                with container.creating(path) as file:
                    moment.write(file, progress)
                turn.written[path] = number

    try:
        with store.lock:
            moment, turn = Moment(store, describe()), _turns.setdefault(store, _Turn())
            store.snapshots.append(moment)
            number = next(turn.numbers)
        with turn.lock:
            turn.wait()
            if wait:
                write(moment)
                return None
            turn.last = future
            future.start(functools.partial(write, moment))
            if getattr(store.device, "type", "cpu") != "cpu":  # one thread at a time drives it
                future.job.result()
    except BaseException:
        future.job.withdraw()
        if moment is not None:
            moment.close()
        raise
    return future


@atexit.register
def _tell_failures() -> None:
    """By now Python has waited for the threads."""
    for error in _untold.values():
        print("trajectories: a save failed.", file=sys.stderr)
        traceback.print_exception(error)


def _forget_the_parents() -> None:
    _turns.clear()
    _untold.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)
