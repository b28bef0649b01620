"""Arrays of any shape and dtype as arguments, and scratch space that needs no allocation."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .jit import inline
from .raw import int64, load

SCRATCH_BYTES = 2048
_DATA = object.__basicsize__  # the field that numpy's `PyArray_DATA` reads


@inline
def data(array: int) -> int:
    """Where the bytes begin of a contiguous array that came as an `Object`."""
    return load(int64(array) + _DATA, np.int64)


@intrinsic
def _scratch(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.ptrtoint(cgutils.alloca_once(builder, word, SCRATCH_BYTES // 8), word)

    return types.int64(), generate


#: The address of `SCRATCH_BYTES` on the stack, which last until the calling function returns.
scratch: Any = _scratch
