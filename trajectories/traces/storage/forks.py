"""Keeping traces whole across `os.fork`, which copies locks but not the threads that hold them."""

import os
import threading
import time
import weakref
from typing import Any

from ...kernels.jit import BUILDING

_registering = threading.RLock()
_alive: weakref.WeakSet[Any] = weakref.WeakSet()
_held: list[Any] = []


def watch(store: Any) -> None:
    with _registering:
        _alive.add(store)


def _refuse() -> None:
    raise RuntimeError(
        "these traces keep their rows in a file that the parent process may be writing, so a "
        "forked process cannot use them. Save them, and open that with load(path, mmap=True)."
    )


def _hold() -> None:
    """Wait for every call and compilation in progress, so that the child sees no half-done one."""
    _registering.acquire()
    while not all(map(_take, [BUILDING, *(store.mutex for store in _alive)])):
        _let_go()  # a thread that holds the next lock may be waiting for one of these
        time.sleep(0.001)


def _take(lock: Any) -> bool:
    if taken := lock.acquire(timeout=0.1):
        _held.append(lock)
    return taken


def _let_go() -> None:
    while _held:
        _held.pop().release()


def _release() -> None:
    _let_go()
    _registering.release()


def _release_in_child() -> None:
    _release()
    for store in _alive:
        store.snapshots.clear()  # the saves go on in the parent
        for inbox in store.inboxes:
            inbox.stay_behind()
        if store.directory is not None:
            store.hooks.insert(0, _refuse)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release_in_child)
