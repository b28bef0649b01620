"""Loops over raw numbers that vectorize, and scratch space that needs no allocation."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from .raw import as_pointer

SCRATCH = 512


@intrinsic
def _numbers(typing_context: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_pointer(builder, args[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.instance_type)(types.int64, kind), generate


@intrinsic
def _scratch(typing_context: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(kind.instance_type), SCRATCH)

    return types.CPointer(kind.instance_type)(kind), generate


@intrinsic
def _memmove(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (as_pointer(builder, address) for address in args[:2])
        cgutils.raw_memmove(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


memmove: Any = _memmove
#: `numbers(address, np.float32)[i]`. Loops over these vectorize, and those over `load` do not.
numbers: Any = _numbers
#: `scratch(np.float32)` is `SCRATCH` numbers on the stack, until the calling function returns.
scratch: Any = _scratch
