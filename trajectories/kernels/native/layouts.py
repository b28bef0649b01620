"""Where kernels read the fields of Python's and numpy's objects. There is no way round these."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .probes import probe

BODY = object.__basicsize__  # where an object's own fields begin; its type is just before
DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = (BODY + 8 * field for field in (0, 1, 2, 3, 5, 6))
SCALAR_TYPE, BYTE_ORDER = BODY, BODY + 10  # of a dtype
SWAPPED, C_CONTIGUOUS = ord(">"), 1


def _read(address: int, size: int = 8) -> int:
    return int.from_bytes(ctypes.string_at(address, size), "little", signed=True)


@probe("this is CPython, with 64-bit addresses and the low byte first")
def machine_is_usual() -> bool:
    word = ctypes.sizeof(ctypes.c_void_p), np.dtype(np.intp).itemsize
    return (sys.implementation.name, word, sys.byteorder) == ("cpython", (8, 8), "little")


@probe("numbers, arrays and dtypes have their fields where kernels read them")
def objects_are_readable() -> bool:
    if not machine_is_usual():  # then an id may be no address
        return False
    scalars = [np.dtype(code).type(1) for code in "efdbhilqBHILQ?"]
    whole = np.zeros((2, 3, 5), np.float32)
    arrays = [whole, whole[1, ::-1, ::2], whole.view(">i4")]
    return (
        all(_read(id(x) + BODY - 8) == id(type(x)) for x in (1, 0.5, {}, (), [], whole, *scalars))
        and all(ctypes.string_at(id(x) + BODY, x.itemsize) == x.tobytes() for x in scalars)
        and ctypes.c_double.from_address(id(0.3) + BODY).value == 0.3
        and all(map(_array_is_readable, arrays))
    )


def _array_is_readable(array: NDArray[Any]) -> bool:
    """It follows no pointer until the fields on both sides of it were found in their places."""
    at, dtype, axes = id(array), array.dtype, range(0, 8 * array.ndim, 8)
    return (
        _read(at + DATA) == array.ctypes.data
        and _read(at + NDIM, 4) == array.ndim
        and _read(at + DTYPE) == id(dtype)
        and bool(_read(at + FLAGS, 4) & C_CONTIGUOUS) == array.flags.c_contiguous
        and _read(id(dtype) + SCALAR_TYPE) == id(dtype.type)
        and (_read(id(dtype) + BYTE_ORDER, 1) == SWAPPED) != dtype.isnative
        and tuple(_read(_read(at + SHAPE) + axis) for axis in axes) == array.shape
        and tuple(_read(_read(at + STRIDES) + axis) for axis in axes) == array.strides
    )
