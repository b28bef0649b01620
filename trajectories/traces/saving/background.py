"""Saves in turn, on the caller's thread or on one of their own."""

import _thread
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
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
                self._tell_at_exit()
            else:
                self.set_result(None)

        def begin() -> bool:
            threading.Thread(None, run, "trajectories-save", daemon=False).start()
            return threading.main_thread().is_alive()

        self.set_running_or_notify_cancel()
        self.job, starting = Job(attempt), Job(begin)
        _thread.start_new_thread(starting.run, ())  # where no Ctrl-C can reach it
        if not starting.result() and threading.current_thread() is threading.main_thread():
            self.result()  # this is `atexit`, after which Python waits for no thread

    def _tell_at_exit(self) -> None:
        """Unless somebody asks before. A child of `multiprocessing` would skip `atexit`."""
        while self in _untold and threading.main_thread().is_alive():
            time.sleep(0.05)
        if (error := _untold.get(self)) is not None:
            print("trajectories: a save failed.", file=sys.stderr)
            traceback.print_exception(error)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _untold.pop(self, None)
        return error


class _Turn:
    """The saves of a store, or to a path. Whoever writes one or starts it holds the `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last: _Save | None = None
        self.written = 0  # the number of the moment that is at the path

    def wait(self) -> None:
        if (last := self.last) is not None:
            last.job.result()
            self.last = None
            if (error := _untold.pop(last, None)) is not None:
                error.add_note("That was the save before this one. This one has not begun.")
                raise error


_of_stores: weakref.WeakKeyDictionary[Store, _Turn] = weakref.WeakKeyDictionary()
_of_paths: weakref.WeakValueDictionary[str, _Turn] = weakref.WeakValueDictionary()
_untold: dict[_Save, BaseException] = {}
_numbers = itertools.count(1)  # of the moments, whose threads may overtake each other


def save(
    store: Store, path: container.PathLike, describe: Callable[[], Any], progress: bool, wait: bool
) -> Future[None] | None:
    """`describe` gives the manifest's part on the trajectory, in the same moment as the steps."""
    for kind in store.external():
        kind.refuse("cannot be saved")
    path, future, moment = os.path.realpath(os.path.expanduser(path)), _Save(), None

    def write(moment: Moment) -> None:
        with contextlib.closing(moment):
            if number > of_path.written:
                with container.creating(path) as file:
                    moment.write(file, progress)
                of_path.written = number

    try:
        with store.lock:
            of_store = _of_stores.setdefault(store, _Turn())
            of_path = _of_paths.setdefault(path, _Turn())
            # A change that a signal handler has interrupted would go on without telling the moment.
            # And one thread at a time drives a device.
            must_wait = store.busy.locked() or getattr(store.device, "type", "cpu") != "cpu"
            with store.steady():
                moment, number = Moment(store, describe()), next(_numbers)
                store.snapshots.append(moment)
        with of_store.lock, of_path.lock:
            of_store.wait()
            of_path.wait()
            if wait:
                write(moment)
                return None
            of_store.last = of_path.last = future
            future.start(functools.partial(write, moment))
            if must_wait:
                future.job.result()
    except BaseException:
        future.job.withdraw()
        if moment is not None:
            moment.close()
        raise
    return future


def _forget_the_parents() -> None:
    for known in _of_stores, _of_paths, _untold:
        known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)
