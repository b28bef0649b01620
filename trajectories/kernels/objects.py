"""Checking a step's Python objects as a C extension would. In Python that costs more than the push.

It uses three functions of Python's stable ABI, and the fields of an array that numpy's own
`PyArray_DATA` and its kin read. Whatever it is not sure of, it leaves to Python.
"""

from typing import Any

import numpy as np
from numba.core import types

from .jit import inline, kernel_with_gil
from .raw import copy, load, store
from .tables import (
    ARRAY,
    BOOLEAN,
    FLOAT32,
    FLOAT64,
    INTEGER,
    NUMPY_REAL,
    REAL,
    Expected,
    Ints,
    Sources,
)

_word = types.int64
_dict_item: Any = types.ExternalFunction("PyDict_GetItemWithError", _word(_word, _word))
_as_float: Any = types.ExternalFunction("PyFloat_AsDouble", types.float64(_word))
_as_integer: Any = types.ExternalFunction("PyLong_AsLongLongAndOverflow", _word(_word, _word))

_BODY = object.__basicsize__  # where an object's own fields begin; its type is just before
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (_BODY + 8 * field for field in (0, 1, 2, 5, 6))
_SCALAR_TYPE, _BYTE_ORDER = _BODY, _BODY + 10  # of a dtype
_C_CONTIGUOUS = 1
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@inline
def _field(address: int, offset: int) -> int:
    return load(address + offset, np.int64)


@inline
def _is_like(array: int, model: int, times: int) -> bool:
    """Whether `array` is contiguous, and like `model` or like so many `times` that on axis 0."""
    ndim, shape = load(model + _NDIM, np.int32), _field(array, _SHAPE)
    if load(array + _NDIM, np.int32) != ndim + (times > 0) or (times and _field(shape, 0) != times):
        return False
    for axis in range(ndim):
        if _field(shape, 8 * (axis + (times > 0))) != _field(_field(model, _SHAPE), 8 * axis):
            return False
    contiguous = load(array + _FLAGS, np.int32) & _C_CONTIGUOUS != 0
    # Unpickled arrays have dtype objects of their own, so identity is not enough.
    one, other = _field(array, _DTYPE), _field(model, _DTYPE)
    same_order = load(one + _BYTE_ORDER, np.int8) == load(other + _BYTE_ORDER, np.int8)
    return contiguous and same_order and _field(one, _SCALAR_TYPE) == _field(other, _SCALAR_TYPE)


@inline
def _put_scalar(value: int, kind: int, leaf: Any, kinds: Ints, target: int) -> bool:
    """Write a number to `target`, if the leaf's dtype surely holds it."""
    if kind == leaf.scalar:
        copy(target, value + _BODY, leaf.nbytes)
        return True
    if kind == kinds[REAL] or kind == kinds[NUMPY_REAL]:
        real = _as_float(value)
    elif kind == kinds[INTEGER] or kind == kinds[BOOLEAN]:
        integer = _as_integer(value, target)  # which reports an overflow there
        if load(target, np.int32) or not leaf.low <= integer <= leaf.high:
            return False
        if leaf.dtype > FLOAT64:
            store(target, integer)  # its low bytes are the narrower integer
            return True
        real = float(integer)
    else:
        return False
    if leaf.dtype == FLOAT64:
        store(target, real)
    elif leaf.dtype == FLOAT32 and abs(real) < _LARGEST_FLOAT32:
        store(target, np.float32(real))
    else:
        return False
    return True


@kernel_with_gil
def locate(
    step: int, times: int, expected: Expected, kinds: Ints, sources: Sources, begin: int
) -> int:
    """Point `sources` at the values of the dict at address `step`, from leaf `begin` on.

    `times` is the length of an extend, or 0 for a push. An array that is just right is used where
    it lies, and a pushed scalar is put in the leaf's model. Returns the first leaf whose value is
    neither, with its source pointed at its model, or -1.
    """
    for index in range(begin, len(expected)):
        leaf = expected[index]
        target = _field(leaf.model, _DATA)
        sources[index, 0], sources[index, 1] = target, leaf.nbytes
        value = _dict_item(step, leaf.key)
        if value == 0:
            return index
        kind = _field(value, _BODY - 8)
        if kind == kinds[ARRAY] and _is_like(value, leaf.model, times):
            sources[index, 0], sources[index, 1] = _field(value, _DATA), leaf.nbytes * max(times, 1)
        elif times or not (leaf.scalar and _put_scalar(value, kind, leaf, kinds, target)):
            return index
    return -1
