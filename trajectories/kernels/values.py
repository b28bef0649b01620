"""Copying, comparing and reading values that lie in arrays of bytes, whatever their dtype."""

import math

import numpy as np

from .extending import load, move, prefetch
from .jit import kernel
from .tables import FLOAT16, FLOAT32, FLOAT64, INT8, INT64, Bytes

CACHE_LINE = 64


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
        for offset in range(CACHE_LINE, min(size, 8 * CACHE_LINE), CACHE_LINE):
            prefetch(source, at + offset)
        prefetch(source, at + size - 1)


@kernel
def itemsize(dtype: int) -> int:
    if dtype <= FLOAT64:
        return 2 << dtype
    return 1 << ((dtype - INT8) & 3)


@kernel
def read_number(source: Bytes, at: int, dtype: int) -> float:
    """The number that begins at this byte."""
    if dtype == FLOAT32:
        return np.float64(load(source, at, np.float32))
    if dtype == FLOAT64:
        return np.float64(load(source, at, np.float64))
    bits, size = 0, itemsize(dtype)
    for byte in range(size):
        bits |= int(np.int64(source[at + byte])) << 8 * byte
    if dtype == FLOAT16:  # which numba lacks on the CPU
        sign, exponent, fraction = 1.0 - 2 * (bits >> 15), (bits >> 10) & 31, bits & 1023
        if exponent == 31:
            return math.nan if fraction else sign * math.inf
        significand = fraction if exponent == 0 else (1024 + fraction) << (exponent - 1)
        return sign * significand / 2**24
    if dtype <= INT64:  # the shifts repeat its sign bit
        return float(bits << (64 - 8 * size) >> (64 - 8 * size))
    return float(np.uint64(bits))


@kernel
def same(one: Bytes, at: int, other: Bytes, other_at: int, size: int, dtype: int) -> bool:
    """Whether two runs of `size` bytes hold equal numbers. A NaN equals a NaN, and 0 equals -0."""
    differences = 0
    for offset in range(0, size - 7, 8):
        differences |= load(one, at + offset, np.int64) ^ load(other, other_at + offset, np.int64)
    for offset in range(size & ~7, size):
        differences |= load(one, at + offset, np.int8) ^ load(other, other_at + offset, np.int8)
    if differences == 0 or dtype > FLOAT64:
        return differences == 0
    for offset in range(0, size, itemsize(dtype)):
        a, b = read_number(one, at + offset, dtype), read_number(other, other_at + offset, dtype)
        if a != b and (a == a or b == b):
            return False
    return True
