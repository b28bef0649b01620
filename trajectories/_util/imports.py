"""Acting on a library once the user has imported it, without importing it for them."""

import importlib.util
import logging
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` now if the package `name` is imported, or else at the end of its import.

    A fault in it is only logged. Even a warning could be raised, and fail the user's import.
    """

    def attempt() -> None:
        try:
            action()
        except Exception as error:
            logging.getLogger("trajectories").warning("could not register with %s: %r", name, error)

    if sys.modules.get(name) is not None:
        attempt()
    else:
        sys.meta_path.insert(0, _Finder(name, attempt))


class _Finder:
    """Has the other finders find one package, and wraps its loader."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._thread = name, action, threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or name in sys.modules or getattr(self._thread, "asking", False):
            return None
        try:
            self._thread.asking = True
            spec = importlib.util.find_spec(name)
        except Exception:  # the import goes on as if this finder were not there
            return None
        finally:
            self._thread.asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        self._action()
