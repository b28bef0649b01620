"""How kernels are compiled, cached on disk and called."""

import contextlib
import functools
import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from ..threads import aside
from .layouts import machine_is_usual, objects_are_readable
from .structs import check, numba_type

F = TypeVar("F", bound=Callable[..., Any])

_CONFIG: Any = numba.config

#: With NUMBA_BOUNDSCHECK=1, raw copies check their ranges as array indexing does.
CHECKED = bool(_CONFIG.BOUNDSCHECK)


def _fingerprint() -> str:
    folders = resources.files(__package__.rpartition(".")[0]), resources.files(__package__)
    files = sorted((file for folder in folders for file in folder.iterdir()), key=str)
    sources = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    settings = f"{CHECKED} {numba.__version__} {np.__version__}"
    return hashlib.sha256(sources + settings.encode()).hexdigest()[:12]


def _cache_folder() -> str | None:
    """Where the kernels are kept, if it can be written. Each install gets a folder inside it.

    numba would keep them beside the sources, where they outlive `pip uninstall` and still import.
    """
    with contextlib.suppress(OSError, RuntimeError):  # the second: a user without a home
        folder = _CONFIG.CACHE_DIR or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trajectories"
        )
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return os.path.abspath(folder)
    return None


# numba's cache notices neither a change to a callee in another file nor the bounds-check switch,
# and two versions of numba overwrite each other. So all go into the name of each cached kernel.
_FINGERPRINT = _fingerprint()
_CACHE_FOLDER = _cache_folder()

# No kernel allocates, so numba's reference counting (`_nrt`) would be pure overhead.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inline(function: F) -> F:
    """Compile a helper that only other kernels call."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    helper = numba.njit(function, **options)
    if _CONFIG.DISABLE_JIT:  # `entry` explains
        return function
    # Otherwise numba compiles it again for each constant that it is called with.
    template = helper.get_call_template
    helper.get_call_template = lambda args, kws: template(
        tuple(map(numba.types.unliteral, args)), kws
    )
    return cast(F, helper)


def kernel(function: F) -> F:
    """Compile a function that Python calls, through `entry`. It releases the GIL."""
    return _cached(function, nogil=True)


def kernel_with_gil(function: F) -> F:
    """A `kernel` that may touch Python objects."""
    return _cached(function, nogil=False)


def _cached(function: F, nogil: bool) -> F:
    function.__qualname__ += f"_{_FINGERPRINT}"
    compiled = numba.njit(function, nogil=nogil, **_OPTIONS)
    if _CACHE_FOLDER is not None and not _CONFIG.DISABLE_JIT:
        theirs, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, _CACHE_FOLDER  # numba reads it only now
        try:
            with contextlib.suppress(RuntimeError):  # it cannot cache: compile once per process
                compiled.enable_caching()
        finally:
            _CONFIG.CACHE_DIR = theirs
    return cast(F, compiled)


@functools.cache
def entry(kernel: Any) -> Callable[..., Any]:
    """The machine code of `kernel`, for the argument types in its annotations.

    numba's own dispatch spends over a microsecond a call on finding those types, which is
    more than a push costs. This skips it, so the arguments must match the annotations.
    With NUMBA_BOUNDSCHECK=1, each call checks that they do.
    """
    if not hasattr(kernel, "py_func"):
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but the kernels of trajectories work on raw memory, and "
            "cannot run as plain Python. Unset it."
        )
    machine_is_usual.require()
    objects_are_readable.require()
    parameters = inspect.signature(kernel.py_func).parameters.values()
    kinds = {parameter.name: numba_type(parameter.annotation) for parameter in parameters}
    # An interrupt in there would break numba.
    compiled = aside(lambda: kernel.compile(tuple(kinds.values())))

    def checked(*arguments: Any) -> Any:
        for (name, kind), value in zip(kinds.items(), arguments, strict=True):
            check(kernel.__name__, name, kind, value)
        return compiled(*arguments)

    return checked if CHECKED else compiled
