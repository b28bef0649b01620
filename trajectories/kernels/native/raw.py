"""Reading, writing and copying raw bytes. All pointer arithmetic is here."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .. import tables
from ..tables import Bytes
from .jit import CHECKED, inline

CACHE_LINE = 64
_POINTER = ir.IntType(8).as_pointer()


def as_pointer(builder: Any, address: Any, kind: Any = _POINTER) -> Any:
    """Every integer becomes a pointer here.

    LLVM's code generator may spell such a pointer as an offset from null. numba optimizes a helper
    again where it is inlined, and without this attribute that deletes the access as undefined.
    """
    set.add(builder.function.attributes, "null_pointer_is_valid")  # llvmlite does not list it
    return builder.inttoptr(address, kind)


@intrinsic
def _memcpy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (as_pointer(builder, address) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _load(typing_context: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(as_pointer(builder, args[0], pointer), align=1)

    return kind.instance_type(types.int64, kind), generate


@intrinsic
def _store(typing_context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], as_pointer(builder, args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, value), generate


@intrinsic
def _prefetch_line(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], kind)
        read, keep, data = i32(0), i32(3), i32(1)
        builder.call(function, [as_pointer(builder, args[0]), read, keep, data])

    return types.void(types.int64), generate


# To a type checker, intrinsics take a typing context that their callers never pass.
int64: Any = np.int64
memcpy: Any = _memcpy
load: Any = _load
store: Any = _store
prefetch_line: Any = _prefetch_line


@inline
def within(address: int, nbytes: int, offset: int, size: int) -> int:
    """The address of `size` bytes at `offset` in the `nbytes` that begin at `address`."""
    if CHECKED and (offset < 0 or size < 0 or offset + size > nbytes):
        raise IndexError("raw access out of bounds")
    return address + offset


@inline
def at(array: Bytes, offset: int, size: int) -> int:
    """The address of `array[offset : offset + size]`."""
    return within(int64(array.ctypes.data), len(array), offset, size)


@inline
def prefetch(address: int, size: int) -> None:
    """Ask for these bytes to be brought into cache. Any address is harmless.

    Of a long run it asks for only the beginning: the processor notices the rest by itself.
    """
    prefetch_line(address)
    if size > 8:
        for offset in range(CACHE_LINE, min(size, 8 * CACHE_LINE), CACHE_LINE):
            prefetch_line(address + offset)
        prefetch_line(address + size - 1)


@inline
def _copy_ends(target: int, source: int, size: int, piece: int) -> None:
    memcpy(target, source, piece)
    memcpy(target + size - piece, source + size - piece, piece)


@inline
def copy(target: int, source: int, size: int) -> None:
    """memcpy, but small sizes are a few overlapping moves rather than a call."""
    if size <= 8:
        if size >= 4:
            _copy_ends(target, source, size, 4)
        elif size >= 2:
            _copy_ends(target, source, size, 2)
        else:
            memcpy(target, source, 1)
    elif size <= 32:
        if size <= 16:
            _copy_ends(target, source, size, 8)
        else:
            _copy_ends(target, source, size, 16)
    elif size <= 64:
        _copy_ends(target, source, size, 32)
    elif size <= 128:
        _copy_ends(target, source, size, 64)
    else:
        memcpy(target, source, size)


@inline
def read_number(address: int, dtype: int) -> float:
    """The number at `address`, where `dtype` indexes `DTYPES`."""
    if dtype == tables.FLOAT32:
        return np.float64(load(address, np.float32))
    if dtype == tables.FLOAT64:
        return np.float64(load(address, np.float64))
    if dtype == tables.FLOAT16:
        return _decode_half(int64(load(address, np.uint16)))
    if dtype == tables.INT8:
        return float(load(address, np.int8))
    if dtype == tables.INT16:
        return float(load(address, np.int16))
    if dtype == tables.INT32:
        return float(load(address, np.int32))
    if dtype == tables.INT64:
        return float(load(address, np.int64))
    if dtype == tables.UINT16:
        return float(load(address, np.uint16))
    if dtype == tables.UINT32:
        return float(load(address, np.uint32))
    if dtype == tables.UINT64:
        return float(load(address, np.uint64))
    return float(load(address, np.uint8))


@inline
def _decode_half(bits: int) -> float:
    """numba has no float16 on the CPU."""
    sign, exponent, fraction = 1.0 - 2 * (bits >> 15), (bits >> 10) & 31, bits & 1023
    if exponent == 31:
        return math.nan if fraction else sign * math.inf
    significand = fraction if exponent == 0 else (1024 + fraction) << (exponent - 1)
    return sign * significand / 2**24


@inline
def itemsize(dtype: int) -> int:
    if dtype <= tables.FLOAT64:
        return 2 << dtype
    return 1 << ((dtype - tables.INT8) & 3)


@inline
def magnitude(address: int, dtype: int) -> int:
    """A number's bits, without a float's sign: 0 for zero, and for floats in the order of size."""
    bits, size = 0, itemsize(dtype)
    for byte in range(size):
        bits |= int64(load(address + byte, np.uint8)) << 8 * byte
    return bits & ~(1 << 8 * size - 1) if dtype <= tables.FLOAT64 else bits


@inline
def same(one: int, other: int, size: int, dtype: int) -> bool:
    """Whether two runs of `size` bytes hold equal numbers. A NaN equals a NaN, and 0 equals -0."""
    differences = 0
    words = size >> 3
    for word in range(words):
        differences |= load(one + 8 * word, np.int64) ^ load(other + 8 * word, np.int64)
    if words:
        differences |= load(one + size - 8, np.int64) ^ load(other + size - 8, np.int64)
    else:
        for byte in range(size):
            differences |= load(one + byte, np.int8) ^ load(other + byte, np.int8)
    if differences == 0 or dtype > tables.FLOAT64:
        return differences == 0
    step = itemsize(dtype)
    infinity = 0x7C00 if step == 2 else 0x7F800000 if step == 4 else 0x7FF << 52
    for offset in range(0, size, step):
        a, b = magnitude(one + offset, dtype), magnitude(other + offset, dtype)
        signs = load(one + offset + step - 1, np.int8) ^ load(other + offset + step - 1, np.int8)
        if min(a, b) <= infinity and (a != b or (a != 0 and signs != 0)):
            return False
    return True
