"""Converting a pushed value of another dtype, layout or library, as Python's parser would.

It declines whatever might be an error, and what numpy would convert more quickly.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from ..tables import BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT8, UINT8
from .jit import inline, kernel_with_gil
from .layouts import BODY, BYTE_ORDER, DTYPE, NDIM, SHAPE, STRIDES, SWAPPED
from .objects import (
    FALSE,
    FLOAT,
    LARGEST_FLOAT32,
    LIST,
    NDARRAY,
    THE_STEP,
    Intake,
    data_of,
    forget_error,
    let_go,
    put_number,
    size_of,
)
from .raw import at, copy, int64, itemsize, load, read_number, store

#: `Intake.layout` has a shape, strides in bytes and an index of so many axes each, then a DLTensor.
AXES = 32
VIEW = 3 * AXES + 8
TENSOR_TYPE, TENSOR_VIEW, TENSOR_IS_NEG = range(3)  # in `Intake.torch`

_MOST_ONE_BY_ONE = 1 << 15
_LARGEST_FLOAT16 = 65504.0
_TYPES = len(DTYPES)

_word = types.int64
_hold_item: Any = types.ExternalFunction("PySequence_GetItem", _word(_word, _word))
_call_object: Any = types.ExternalFunction("PyObject_Vectorcall", _word(*[_word] * 4))


@intrinsic
def _call_pointer(typing_context: Any, function: Any, one: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int32(_word, _word, _word), generate


_call_c: Any = _call_pointer


@inline
def _dtype_of(intake: Intake, scalar_type: int) -> int:
    for dtype in range(_TYPES):
        if intake.known[dtype] == scalar_type:
            return dtype
    return -1


@inline
def _view_tensor(intake: Intake, tensor: int) -> tuple[int, int, int]:
    """The data, dtype (-1: unknown) and axes of a CPU tensor, through DLPack's exchange API."""
    view = intake.layout
    described = int64(view.ctypes.data) + 8 * 3 * AXES
    store(described, tensor)
    negated = _call_object(intake.torch[TENSOR_IS_NEG], described, 1, 0)  # DLPack cannot say so
    let_go(negated)
    if negated != intake.known[FALSE] or _call_c(intake.torch[TENSOR_VIEW], tensor, described):
        forget_error(intake)  # a mode of torch's runs Python in `is_neg`
        return 0, -1, 0
    data, ndim = load(described, np.int64), int64(load(described + 16, np.int32))
    code, size = load(described + 20, np.uint8), int64(load(described + 21, np.uint8)) >> 3
    if data == 0 or load(described + 8, np.int32) != 1 or ndim > AXES:
        return 0, -1, 0
    for axis in range(ndim):
        view[axis] = load(load(described + 24, np.int64) + 8 * axis, np.int64)
        view[AXES + axis] = size * load(load(described + 32, np.int64) + 8 * axis, np.int64)
    power, dtype = (size > 1) + (size > 2) + (size > 4), BOOL if code == 6 else -1
    if code <= 2 and size:
        dtype = power + (INT8 if code == 0 else UINT8 if code == 1 else FLOAT16 - 1)
    return data + load(described + 40, np.int64), dtype, ndim


@inline
def _view(intake: Intake, found: int, kind: int) -> tuple[int, int, int]:
    """Likewise for an array, a tensor or a scalar. `intake.layout` gets its axes."""
    if kind == intake.torch[TENSOR_TYPE]:
        return _view_tensor(intake, found)
    if kind == intake.known[FLOAT]:
        return found + BODY, FLOAT64, 0
    if kind != intake.known[NDARRAY]:
        return found + BODY, _dtype_of(intake, kind), 0
    dtype, ndim = load(found + DTYPE, np.int64), int64(load(found + NDIM, np.int32))
    if ndim > AXES or load(dtype + BYTE_ORDER, np.int8) == SWAPPED:
        return 0, -1, 0
    for axis in range(ndim):
        intake.layout[axis] = load(load(found + SHAPE, np.int64) + 8 * axis, np.int64)
        intake.layout[AXES + axis] = load(load(found + STRIDES, np.int64) + 8 * axis, np.int64)
    return data_of(found), _dtype_of(intake, load(dtype + BODY, np.int64)), ndim


@inline
def _half_bits(real: float) -> int:
    """The nearest float16, of two equally near the even one. numba has none on the CPU."""
    sign = (np.float64(real).view(np.int64) >> 48) & 0x8000
    if abs(real) < 2.0**-14:
        return sign | int64(np.rint(abs(real) * 2.0**24))
    bits = np.float64(abs(real)).view(np.int64) - ((1023 - 15) << 52)
    return sign | int64((bits + (1 << 41) - 1 + ((bits >> 42) & 1)) >> 42)


@inline
def _convert_run(value: Any, target: int, source: int, dtype: int, stride: int, count: int) -> bool:
    """Convert numbers that lie `stride` apart. False: one of them might not fit."""
    size, fits = itemsize(value.dtype), True
    if dtype == FLOAT64 and value.dtype == FLOAT32:
        for i in range(count):
            real = load(source + stride * i, np.float64)
            fits &= (not abs(real) > LARGEST_FLOAT32) | (abs(real) == math.inf)
            store(target + 4 * i, np.float32(real))
    elif dtype == value.dtype and stride == size:
        copy(target, source, size * count)
    elif dtype == value.dtype and size == 4:
        for i in range(count):
            store(target + 4 * i, load(source + stride * i, np.int32))
    elif dtype == value.dtype:
        for byte in range(size):
            for i in range(count):
                store(target + size * i + byte, load(source + stride * i + byte, np.int8))
    elif value.dtype == FLOAT16:
        for i in range(count):
            real = read_number(source + stride * i, dtype)
            fits &= abs(real) <= _LARGEST_FLOAT16
            store(target + 2 * i, np.uint16(_half_bits(real)))
    elif value.dtype == FLOAT64 or value.dtype == FLOAT32:
        for i in range(count):
            real = read_number(source + stride * i, dtype)
            fits &= dtype <= FLOAT64 or abs(real) < 2.0**53
            if size == 8:
                store(target + 8 * i, real)
            else:
                store(target + 4 * i, np.float32(real))
    else:
        for i in range(count):  # the next number overwrites the bytes that this one does not need
            real = read_number(source + stride * i, dtype)
            real = real if abs(real) < 2.0**53 else 0.5
            fits &= value.low <= real <= value.high and int64(real) == real
            store(target + size * i, int64(real))
    return fits


@inline
def _take_scratch(intake: Intake, nbytes: int) -> int:
    """The address of so many bytes and eight more, or 0."""
    step = intake.values[THE_STEP]
    step.width += nbytes + 8
    if step.width > len(intake.scratch):
        return 0
    return at(intake.scratch, step.width - nbytes - 8, nbytes + 8)


@kernel_with_gil
def convert(intake: Intake, index: int, found: int, times: int) -> int:
    """Point a value at the converted `found`. Returns `times`, now known, or -1 to decline."""
    value, view, kind = intake.values[index], intake.layout, load(found + BODY - 8, np.int64)
    if value.dtype >= _TYPES:
        return -1
    size, axes = itemsize(value.dtype), value.length + intake.many
    if kind == intake.known[LIST]:
        count = size_of(found)
        if intake.many or axes != 1 or count != intake.shapes[value.shape]:
            return -1
        value.address = _take_scratch(intake, size * count)
        for i in range(count):
            number = _hold_item(found, i)
            if number == 0:  # another thread has shortened the list
                forget_error(intake)
                return -1
            fits = value.address != 0 and put_number(
                intake, value, number, value.address + size * i
            )
            let_go(number)
            if not fits:
                return -1
        return times

    data, dtype, ndim = _view(intake, found, kind)
    if ndim == axes + 1 and value.length == intake.axes and view[axes] == 1:
        ndim = axes  # a scalar may come in shape (1,)
    if dtype < 0 or ndim != axes:
        return -1
    times = view[0] if times < 0 else times
    count, stride, run = 1, view[AXES + ndim - 1] if ndim else itemsize(dtype), 1
    for axis in range(ndim - 1, -1, -1):
        if view[axis] != (
            times if axis < intake.many else intake.shapes[value.shape + axis - intake.many]
        ):
            return -1
        if run == count and view[AXES + axis] == stride * run:  # one run goes on over this axis
            run, ndim = run * view[axis], axis
        count, view[2 * AXES + axis] = count * view[axis], 0
    if dtype == value.dtype and run == count and stride == size:
        value.address = data
        return times
    quick = (dtype == FLOAT64 and value.dtype == FLOAT32) or (
        dtype == value.dtype and stride == size
    )
    value.address = _take_scratch(intake, size * count)
    if not (count and value.address) or (count > _MOST_ONE_BY_ONE and not quick):
        return -1
    for done in range(0, count, run):
        if not _convert_run(value, value.address + size * done, data, dtype, stride, run):
            return -1
        for axis in range(ndim - 1, -1, -1):
            data, view[2 * AXES + axis] = data + view[AXES + axis], view[2 * AXES + axis] + 1
            if view[2 * AXES + axis] < view[axis]:
                break
            data, view[2 * AXES + axis] = data - view[axis] * view[AXES + axis], 0
    return times
