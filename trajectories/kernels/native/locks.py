"""Asking a re-entrant lock whether this thread holds it."""

import threading
from typing import Any

from .probes import probe


@probe("a lock says whether this thread holds it", "a Condition asks it, which is slower")
def locks_know_their_owner() -> bool:
    lock: Any = threading.RLock()
    with lock:
        held = lock._is_owned()  # noqa: SLF001
    return held and not lock._is_owned()  # noqa: SLF001


def is_held(lock: Any) -> bool:
    """Whether this thread holds an `RLock`. None holds a `Refusal`."""
    if isinstance(lock, Refusal):
        return False
    if locks_know_their_owner():
        return lock._is_owned()  # noqa: SLF001
    try:
        threading.Condition(lock).notify()
    except RuntimeError:
        return False
    return True


class Refusal:
    """Stands in for a lock that must not be taken, and raises RuntimeError with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __enter__(self) -> None:
        raise RuntimeError(self._reason)

    def __exit__(self, *error: object) -> None: ...
