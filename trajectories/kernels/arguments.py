"""Arrays of any shape and dtype as arguments, and scratch space that needs no allocation."""

from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from .jit import inline
from .raw import int64, load

SCRATCH = 512
_DATA = object.__basicsize__  # the field that numpy's `PyArray_DATA` reads


@inline
def data(array: int) -> int:
    """Where the bytes begin of a contiguous array that came as an `Object`."""
    return load(int64(array) + _DATA, np.int64)


@intrinsic
def _numbers(typing_context: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.instance_type)(types.int64, kind), generate


@intrinsic
def _scratch(typing_context: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(kind.instance_type), SCRATCH)

    return types.CPointer(kind.instance_type)(kind), generate


@intrinsic
def _memmove(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memmove(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


memmove: Any = _memmove
#: `numbers(address, np.float32)[i]`. Loops over these vectorize, and those over `load` do not.
numbers: Any = _numbers
#: `scratch(np.float32)` is `SCRATCH` numbers on the stack, until the calling function returns.
scratch: Any = _scratch
