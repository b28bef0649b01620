"""How kernels are compiled, and cached on disk."""

import atexit
import contextlib
import functools
import hashlib
import inspect
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from .extending import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])

_CONFIG: Any = numba.config

#: For each entry, what compiles it or loads it from the cache.
BUILDERS: list[Callable[[], Any]] = []

#: Held while one is built, so that a fork can wait for that.
BUILDING = threading.RLock()


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    options: Any = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, error_model="numpy", **options))


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, at its first call. It releases the GIL.

    It is compiled for the types in its annotations alone, and any other is a TypeError. An array
    names its own: `Annotated[NDArray[np.uint8], numba.uint8[::1]]`. Where that is read-only, a
    writable array will do too. For a `Bundle`, pass its `handle`.
    """
    compiled = None

    def build() -> Any:
        nonlocal compiled
        with BUILDING:
            compiled = compiled or _compile(function)
        return compiled

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (compiled or build())(*arguments)

    BUILDERS.append(build)
    return call


def _compile(function: Callable[..., Any]) -> Any:
    if _CONFIG.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but the kernels of trajectories cannot run as plain Python. "
            "Unset it."
        )
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(numba_type(parameter.annotation) for parameter in parameters)
    function.__qualname__ = f"{function.__name__}_{_fingerprint()}"
    # numba would cache beside the sources, where its files outlive `pip uninstall`.
    theirs, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, _writable_cache()
    try:
        options: Any = {"error_model": "numpy", "no_cfunc_wrapper": True}
        dispatcher = numba.njit(function, nogil=True, cache=bool(_CONFIG.CACHE_DIR), **options)
    finally:
        _CONFIG.CACHE_DIR = theirs
    with event.install_listener("numba:compile", _Notice()):
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@functools.cache
def _fingerprint() -> str:
    """It goes into each cached kernel's name.

    numba's cache notices neither a change to a callee in another file nor the bounds-check switch,
    and two versions of numba overwrite each other.
    """
    files = sorted(resources.files(__package__).iterdir(), key=str)
    sources = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    settings = f"{bool(_CONFIG.BOUNDSCHECK)} {numba.__version__} {np.__version__}"
    return hashlib.sha256(sources + settings.encode()).hexdigest()[:12]


def cache_folder() -> Path:
    """Where the kernels are kept. Each install gets a folder inside it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trajectories")
    return Path(_CONFIG.CACHE_DIR or usual).absolute()


@functools.cache
def _writable_cache() -> str:
    """numba ignores a folder that it cannot write to, so a read-only one is copied. "" is none."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return str(folder)
    with contextlib.suppress(OSError):
        copy = tempfile.mkdtemp(prefix="trajectories-kernels-")
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for file in folder.glob(f"kernels_*/*{_fingerprint()}*"):
            os.makedirs(inner := Path(copy, file.parent.name), exist_ok=True)
            shutil.copyfile(file, inner / file.name)
        return copy
    return ""


class _Notice(event.Listener):
    """Says once, on a terminal, why the program waits."""

    given = False

    def on_start(self, event: Any) -> None:
        if not _Notice.given and sys.stderr is not None and sys.stderr.isatty():
            _Notice.given = True
            print(
                "trajectories: compiling for a few seconds, once. "
                "`python -m trajectories compile` does it ahead of time.",
                file=sys.stderr,
            )

    def on_end(self, event: Any) -> None:
        pass
