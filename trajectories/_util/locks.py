"""Asking a lock whether this thread holds it, and a lock that must not be taken."""

import threading
from typing import Any


class Refusal:
    """Stands in for a lock that must not be taken, and raises RuntimeError with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __enter__(self) -> None:
        raise RuntimeError(self._reason)

    def __exit__(self, *error: object) -> None: ...


def is_held(lock: Any) -> bool:
    """Whether this thread holds an `RLock`. None holds a `Refusal`."""
    if isinstance(lock, Refusal):
        return False
    try:
        threading.Condition(lock).notify()  # which only the holder may do
    except RuntimeError:
        return False
    return True
