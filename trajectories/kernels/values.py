"""Copying, comparing and reading values that lie in arrays of bytes, whatever their dtype."""

import math

import numpy as np

from .extending import load, move, prefetch
from .jit import kernel
from .tables import FLOAT16, FLOAT32, FLOAT64, INT8, INT64, Bytes, int64

CACHE_LINE = 64
_UNSIGNED = 2**63 - 1  # all bits but the sign
_INFINITIES = 0x7C << 56, 0x7F8 << 52, 0x7FF << 52  # of each float, by `_bits`. A NaN is larger.


@kernel
def copy(target: Bytes, to: int, source: Bytes, at: int, size: int) -> None:
    """`move`, with no call for a few bytes: those take two moves of a constant size."""
    if size == 1:
        move(target, to, source, at, 1)
    elif size < 4 or size > 128:
        move(target, to, source, at, size)
    elif size <= 8:
        move(target, to, source, at, 4)
        move(target, to + size - 4, source, at + size - 4, 4)
    elif size <= 16:
        move(target, to, source, at, 8)
        move(target, to + size - 8, source, at + size - 8, 8)
    elif size <= 32:
        move(target, to, source, at, 16)
        move(target, to + size - 16, source, at + size - 16, 16)
    elif size <= 64:
        move(target, to, source, at, 32)
        move(target, to + size - 32, source, at + size - 32, 32)
    else:
        move(target, to, source, at, 64)
        move(target, to + size - 64, source, at + size - 64, 64)


@kernel
def blank(target: Bytes, to: int, size: int) -> None:
    for byte in range(np.uint64(to), np.uint64(to + size)):
        target[byte] = 0


@kernel
def prefetch_run(source: Bytes, at: int, size: int) -> None:
    """Of a long run it asks for only the beginning: the processor notices the rest by itself."""
    prefetch(source, at)
    if size > 8:
        offset = CACHE_LINE
        while offset < size and offset < 8 * CACHE_LINE:
            prefetch(source, at + offset)
            offset += CACHE_LINE
        prefetch(source, at + size - 1)


@kernel
def itemsize(dtype: int) -> int:
    if dtype <= FLOAT64:
        return 2 << dtype
    return 1 << ((dtype - INT8) & 3)


@kernel
def _bits(source: Bytes, at: int, size: int) -> int:
    """Those of a number of `size` bytes, in the highest of 64. So its sign is this one's."""
    if size == 8:
        return load(source, at, int64)
    if size == 4:
        return load(source, at, np.int32) << 32
    if size == 2:
        return load(source, at, np.int16) << 48
    return load(source, at, np.int8) << 56


@kernel
def read_number(source: Bytes, at: int, dtype: int) -> float:
    """The number that begins at this byte."""
    if dtype == FLOAT32:
        return np.float64(load(source, at, np.float32))
    if dtype == FLOAT64:
        return np.float64(load(source, at, np.float64))
    size = itemsize(dtype)
    bits = _bits(source, at, size)
    if dtype == FLOAT16:  # which numba lacks on the CPU
        sign, exponent, fraction = -1.0 if bits < 0 else 1.0, bits >> 58 & 31, bits >> 48 & 1023
        if exponent == 31:
            return math.nan if fraction else sign * math.inf
        significand = fraction if exponent == 0 else (1024 + fraction) << (exponent - 1)
        return sign * significand / 2**24
    if dtype <= INT64:
        return float(bits >> 64 - 8 * size)
    return float(np.uint64(bits) >> np.uint64(64 - 8 * size))


@kernel
def same(one: Bytes, at: int, other: Bytes, other_at: int, size: int, dtype: int) -> bool:
    """Whether two runs of `size` bytes hold equal numbers. A NaN equals a NaN, and 0 equals -0."""
    differences = 0
    for word in range(size >> 3):
        differences |= load(one, at + 8 * word, int64) ^ load(other, other_at + 8 * word, int64)
    offset = size & ~7
    while offset < size:
        differences |= load(one, at + offset, np.int8) ^ load(other, other_at + offset, np.int8)
        offset += 1
    if differences == 0 or dtype > FLOAT64:
        return differences == 0
    step, infinity = itemsize(dtype), _INFINITIES[dtype]
    for element in range(size // step):
        a, b = _bits(one, at + element * step, step), _bits(other, other_at + element * step, step)
        are_nans = a & _UNSIGNED > infinity and b & _UNSIGNED > infinity
        if a != b and (a | b) & _UNSIGNED != 0 and not are_nans:
            return False
    return True
