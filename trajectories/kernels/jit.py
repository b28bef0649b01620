"""How kernels are compiled, cached on disk and called."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

import numba

from .structs import numba_type
from .threads import aside

F = TypeVar("F", bound=Callable[..., Any])

#: With NUMBA_BOUNDSCHECK=1, raw copies check their ranges as array indexing does.
CHECKED = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]


def _fingerprint() -> str:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    sources = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(sources + bytes([CHECKED])).hexdigest()[:12]


# numba's cache notices neither a change to a callee in another file nor the bounds-check
# switch, so both go into the name that each kernel is cached under.
_FINGERPRINT = _fingerprint()

# No kernel allocates, so numba's reference counting (`_nrt`) would be pure overhead.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inline(function: F) -> F:
    """Compile a helper that only other kernels call."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    helper = numba.njit(function, **options)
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
    try:
        return cast(F, numba.njit(function, nogil=nogil, cache=True, **_OPTIONS))
    except RuntimeError:  # no writable cache folder: compile once per process instead
        return cast(F, numba.njit(function, nogil=nogil, **_OPTIONS))


@functools.cache
def entry(kernel: Any) -> Callable[..., Any]:
    """The machine code of `kernel`, for the argument types in its annotations.

    numba's own dispatch spends over a microsecond a call on finding those types, which is
    more than a push costs. This skips it, so the arguments must match the annotations.
    """
    parameters = inspect.signature(kernel.py_func).parameters.values()
    signature = tuple(numba_type(parameter.annotation) for parameter in parameters)
    return aside(lambda: kernel.compile(signature))  # an interrupt in there would break numba
