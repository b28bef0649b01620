"""Finding a step's values among Python objects, as a C extension would.

In Python that costs more than the push. It uses functions of Python's stable ABI, and the fields
of an array that numpy's own `PyArray_DATA` and its kin read. Whatever it is not sure of, it
declines, and Python parses the step.

Other threads run meanwhile, since a tensor's methods let go of the GIL. So `find` takes a reference
to whatever it gets from a user's dict, and keeps it until `release`. Only the step's own dict,
which must be the caller's alone, and tuples, which cannot change, are trusted to keep their items.
"""

from collections import OrderedDict
from typing import Annotated, Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from ..tables import DTYPES, FLOAT32, FLOAT64, TEXT, Bytes, Ints, rows_of, table
from .jit import inline
from .layouts import (
    BODY,
    BYTE_ORDER,
    C_CONTIGUOUS,
    DATA,
    DTYPE,
    FLAGS,
    NDIM,
    SCALAR_TYPE,
    SHAPE,
    SWAPPED,
)
from .plugins import call
from .raw import copy, int64, itemsize, load, store
from .structs import Struct

#: A dict, tuple or array that a push should hold. Each comes after the one that holds it.
VALUE = table(
    "parent",  # the index of that one
    "key",  # its place in a tuple, or the address of its name in a dict
    "kind",
    "length",  # of a dict or a tuple, or an array's number of axes, without time
    "shape",  # where an array's axes begin in `Intake.shapes`
    "dtype",
    "width",  # bytes for one step of one stream
    "low",  # with `high`, the integers that the dtype surely holds
    "high",
    "text",  # the address of a text dtype, since only that very one is known to have its width
    # The rest is set by `find`.
    "held",  # the object, if `find` took a reference to it, or 0
    "address",  # of the object, or of an array's bytes
    "stride",  # from one step of one stream to the next; 0 if they all have the same value
    "number",  # eight bytes for a number that came in no array; of the step, the length of time
)
DICT, TUPLE, ARRAY, OPTIONAL, ABSENT = range(5)  # the last two: an array that may or must be None
WHERE, PRIORITY, THE_STEP = range(3)  # the first values

#: For each column, the indices of the values that are its x and, if it is shifted, its next_x.
INPUT = table("now", "next")

#: The objects that `find` knows. `Intake.known` has their addresses, in this order.
KNOWN: Any = (
    *(dtype.type for dtype in DTYPES),
    np.str_,
    None,
    False,
    dict,
    OrderedDict,
    tuple,
    list,
)
KNOWN += (np.ndarray, float, int, bool, KeyboardInterrupt)
_NONE, FALSE, _DICT, _ORDERED, _TUPLE, LIST, NDARRAY, FLOAT, _INT, _BOOL, INTERRUPT = range(
    TEXT + 1, len(KNOWN)
)


class Intake(Struct):
    """What a push or an extend should hold, and where `find` found it."""

    values: Annotated[NDArray[Any], rows_of(VALUE)]
    nodes: Any  # the names and dtypes that those have the addresses of
    shapes: Ints
    known: Ints
    many: bool  # whether arrays have time on axis 0
    axes: int  # 1 if they have an axis of streams, else 0
    streams: int  # how many it writes to
    step_bytes: int  # of all arrays, for one time
    inputs: Annotated[NDArray[Any], rows_of(INPUT)]
    shifted: int  # how many columns are shifted
    state: int  # how many of those belong to `state`
    reward: int  # which value is the scalar reward, or -1
    convert: int  # the address of that kernel, or 0 while none has been needed
    scratch: Bytes  # for what it converts. The step's own `width` says how much is taken
    layout: Ints  # scratch for it too
    torch: Ints  # what it needs of torch, or zeros


_word = types.int64
_dict_item: Any = types.ExternalFunction("PyDict_GetItem", _word(_word, _word))
_hold_item: Any = types.ExternalFunction("PyObject_GetItem", _word(_word, _word))
let_go: Any = types.ExternalFunction("Py_DecRef", types.void(_word))
_error: Any = types.ExternalFunction("PyErr_Occurred", _word())
_interrupt: Any = types.ExternalFunction("PyErr_SetInterrupt", types.void())
_clear_error: Any = types.ExternalFunction("PyErr_Clear", types.void())
release_gil: Any = types.ExternalFunction("PyEval_SaveThread", _word())
take_gil: Any = types.ExternalFunction("PyEval_RestoreThread", types.void(_word))
tuple_item: Any = types.ExternalFunction("PyTuple_GetItem", _word(_word, _word))
size_of: Any = types.ExternalFunction("PyObject_Size", _word(_word))
_as_float: Any = types.ExternalFunction("PyFloat_AsDouble", types.float64(_word))
_as_integer: Any = types.ExternalFunction("PyLong_AsLongLongAndOverflow", _word(_word, _word))

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_NUMBER, _VALUE_BYTES = VALUE.fields["number"][1], VALUE.itemsize  # type: ignore[index]


@inline
def given(value: Any, item: int) -> int:
    """The address of a value that `find` found, for one step of one stream."""
    return value.address + item * value.stride


@inline
def data_of(array: int) -> int:
    """The address of an array's bytes."""
    return load(int64(array) + DATA, np.int64)


@inline
def forget_error(intake: Intake) -> None:
    """Python will meet it again when it parses the step. A Ctrl-C is raised there too."""
    if _error() == intake.known[INTERRUPT]:
        _interrupt()
    _clear_error()


@inline
def _is_right(intake: Intake, value: Any, array: int, times: int) -> bool:
    """Whether `array` is contiguous, with the value's dtype and shape."""
    shape, dtype = load(array + SHAPE, np.int64), load(array + DTYPE, np.int64)
    right = load(dtype + SCALAR_TYPE, np.int64) == intake.known[value.dtype]
    right &= value.dtype != TEXT or dtype == value.text
    right &= load(dtype + BYTE_ORDER, np.int8) != SWAPPED
    right &= load(array + FLAGS, np.int32) & C_CONTIGUOUS != 0
    for axis in range(value.length):
        right &= (
            load(shape + 8 * (axis + intake.many), np.int64) == intake.shapes[value.shape + axis]
        )
    return right and (not intake.many or load(shape, np.int64) == times)


@inline
def put_number(intake: Intake, value: Any, number: int, target: int) -> bool:
    """Write a number into the eight bytes at `target`, if the value's dtype surely holds it."""
    known, kind = intake.known, load(number + BODY - 8, np.int64)
    if value.dtype == TEXT:
        return False
    if kind == known[value.dtype]:
        copy(target, number + BODY, itemsize(value.dtype))
        return True
    if kind == known[FLOAT] or kind == known[FLOAT64]:
        real = _as_float(number)
    elif kind == known[_INT] or kind == known[_BOOL]:
        integer = _as_integer(number, target)  # which reports an overflow there
        if load(target, np.int32) or not value.low <= integer <= value.high:
            return False
        if value.dtype > FLOAT64:
            store(target, integer)  # its low bytes are the narrower integer
            return True
        real = float(integer)
    else:
        return False
    if value.dtype == FLOAT64:
        store(target, real)
    elif value.dtype == FLOAT32 and abs(real) < LARGEST_FLOAT32:
        store(target, np.float32(real))
    else:
        return False
    return True


@inline
def find(intake: Intake, step: int, where: int, priority: int) -> int:
    """Point each of `intake.values` at its bytes. Returns the length of time, or -1 to decline.

    Either way, call `release` afterwards.
    """
    values, known = intake.values, intake.known
    values[THE_STEP].address, values[THE_STEP].width = step, 0
    times, named = -1 if intake.many else 1, 0
    for index in range(len(values)):
        value = values[index]
        if index == THE_STEP:
            continue
        if index < THE_STEP:
            found = where if index == WHERE else priority
            found = 0 if found == known[_NONE] else found
        elif value.parent == THE_STEP:
            found = _dict_item(step, value.key)
            named += found != 0
        elif values[value.parent].kind == DICT:
            found = value.held = _hold_item(values[value.parent].address, value.key)
            if found == 0:
                forget_error(intake)
        else:
            found = tuple_item(values[value.parent].address, value.key)
        value.address = np.int64(values.ctypes.data) + index * _VALUE_BYTES + _NUMBER
        if found == 0:
            if value.kind < OPTIONAL:
                return -1
            value.number, value.stride = index == WHERE, 0
            continue

        kind, value.stride = load(found + BODY - 8, np.int64), value.width
        if value.kind <= TUPLE:
            is_dict = kind == known[_DICT] or kind == known[_ORDERED]
            if (
                not (kind == known[_TUPLE] if value.kind == TUPLE else is_dict)
                or size_of(found) != value.length
            ):
                return -1
            value.address = found
            continue
        if value.kind == ABSENT:
            return -1
        if kind == known[NDARRAY] and load(found + NDIM, np.int32) == value.length + intake.many:
            if times < 0:
                times = load(load(found + SHAPE, np.int64), np.int64)
            if _is_right(intake, value, found, times):
                value.address = data_of(found)
                continue
        elif value.length + intake.many == 0 and put_number(intake, value, found, value.address):
            continue
        times = call(intake.convert, (intake, index, found, times)) if intake.convert else -1
        if times < 0:
            return -1
    values[THE_STEP].number = times
    return times if named == size_of(step) else -1


@inline
def release(intake: Intake) -> None:
    """Let go of what `find` held. Its addresses mean nothing after this."""
    for index in range(len(intake.values)):
        held, intake.values[index].held = intake.values[index].held, 0
        if held:
            let_go(held)
