"""Saves in turn, on the caller's thread or on one of their own."""

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...checkpoints import container
from ..storage.store import Store
from .checkpoint import Moment


class _Save(Future[None]):
    """It knows whether anybody has been told of its failure."""

    thread: threading.Thread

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

    def wait(self) -> None:
        if (last := self.last) is not None:
            last.thread.join()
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
    path, future = os.path.realpath(os.path.expanduser(path)), _Save()

    def write() -> None:
        with moment, container.creating(path) as file:
            moment.write(file, progress)

    def write_and_tell() -> None:
        try:
            write()
        except BaseException as error:
            _untold[future] = error
            future.set_exception(error)
        else:
            future.set_result(None)

    with store.lock:
        moment, turn = Moment(store, describe()), _turns.setdefault(store, _Turn())
    with turn.lock:
        try:
            turn.wait()
        except BaseException:
            moment.close()
            raise
        if wait:
            write()
            return None
        future.set_running_or_notify_cancel()
        future.thread = threading.Thread(None, write_and_tell, "trajectories-save", daemon=False)
        future.thread.start()
        turn.last = future
        if getattr(store.device, "type", "cpu") != "cpu":  # two threads must not drive it at once
            future.thread.join()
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
