"""Reaching the arrays in a structure, and converting them between numpy, torch and dtypes."""

import functools
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, is_plain, is_tensor, is_text, library
from .._util.devices import dtype_on, find_device, narrowed
from .._util.trees import children, is_branch, rebuild
from ..errors import SchemaError
from ..kernels.tables import DTYPES
from ..ragged import Ragged, keep_longest, trusted
from ..traces.storage.schema import Trace, name_of
from .naming import is_group

_NUMERIC = "?bBhHiIlLqQefdFD"  # the dtypes that both libraries have


def to_torch(x: Any, dtype: Any = None, device: Any = None) -> Any:
    """`x` as a tensor, sharing its memory where it can, and keeping any gradient.

    It takes numbers and lists of them too, and Python's floats become float32. A structure keeps
    its form, and text stays as it is. `dtype` and `device`, which may be "auto", are for all.
    """
    import torch

    dtype = None if dtype is None else getattr(torch, dtype_name(dtype))
    device = None if device is None else find_device(device)
    check_dtype_on(device, dtype)

    def convert(value: Any, dtype: Any = dtype) -> Any:
        if isinstance(value, list) and value and all(map(is_tensor, value)):
            value = torch.stack(value)
        if not is_tensor(value):
            array = plain_array(value, narrow=dtype is None)
            if array is None:
                return _other("to_torch", value, x)
            value = as_tensor(array)
        if device is not None and dtype is None:
            value = narrowed(value, device)
        return value.to(device=device, dtype=dtype)

    return map_values(convert, x, lambda offsets: convert(offsets, None), is_group)


def to_numpy(x: Any) -> Any:
    """`x` as a numpy array, detached and from any device. A structure keeps its form.

    It shares the memory of a CPU tensor. bfloat16, which numpy lacks, becomes float32.
    """

    def convert(value: Any) -> Any:
        if is_tensor(value) or isinstance(value, np.ndarray):
            return as_numpy(value)
        array = plain_array(value, narrow=False)
        return _other("to_numpy", value, x) if array is None else array

    return map_values(convert, x, as_numpy, is_group)


def to_int(x: Any) -> int:
    """The one whole number in a tensor, an array or a scalar, such as a policy's action."""
    array = plain_array(x, narrow=False)
    if array is None or array.dtype.kind == "c":
        raise TypeError(f"to_int takes a number, an array or a tensor, but got {reprlib.repr(x)}.")
    if array.size != 1:
        raise ValueError(f"to_int takes one number, but got shape {array.shape}.")
    value = array.item()
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"to_int takes a whole number, but got {value}.")
    return int(value)


def check_same_shape(a: Any, b: Any) -> None:
    """Raise ValueError unless two arrays have one shape, as (B,) and (B, 1) in a loss do not.

    For a `Ragged`, the shape is that of its values.
    """
    first, second = (tuple(np.shape(x.values if isinstance(x, Ragged) else x)) for x in (a, b))
    if first != second:
        raise ValueError(f"expected the same shape, but got {first} and {second}.")


def _other(function: str, value: Any, whole: Any) -> Any:
    """Values that are no numbers pass through as parts of a structure, but not on their own."""
    if value is whole and not is_text(value):
        raise TypeError(f"{function} takes numbers in a regular shape, not {reprlib.repr(value)}.")
    return value


def map_values(
    function: Callable[[Any], Any],
    tree: Any,
    offsets: Callable[[Array], Array] | None = None,
    enters: Callable[[list[Any]], bool] = lambda _: True,
) -> Any:
    """`tree` in the same form, with `function` applied to each leaf, in order.

    Ragged traces that share their offsets still do. Those go through `offsets`, by default
    `function` too. Ragged text stays as it is. A list is a leaf unless it `enters` it.
    """
    return _mapped(tree, function, offsets or function, enters, {})


def _mapped(node: Any, function: Any, offsets: Any, enters: Any, moved: dict[int, Array]) -> Any:
    if isinstance(node, np.ndarray):
        return function(node)
    if isinstance(node, Ragged):
        if is_text(node.values):
            return node
        if id(node.offsets) not in moved:
            moved[id(node.offsets)] = keep_longest(node.offsets, offsets(node.offsets))
        return trusted(function(node.values), moved[id(node.offsets)])
    if enters(node) if isinstance(node, list) else is_branch((), node):
        parts = children(node).items()
        return rebuild(node, {k: _mapped(x, function, offsets, enters, moved) for k, x in parts})
    return function(node)


def map_arrays(function: Callable[[Array], Array], tree: Any) -> Any:
    """`map_values` of the numeric arrays and tensors. Python's own values pass through."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, (np.ndarray, np.generic)):
            array = np.asarray(leaf)
            result = function(array) if array.dtype.char in _NUMERIC else array
            return leaf if result is array else result  # an untouched scalar stays one
        return function(leaf) if is_tensor(leaf) else leaf

    return map_values(visit, tree)


def plain_array(value: Any, narrow: bool = True) -> NDArray[Any] | None:
    """`value` as an array, or None if it is not numbers. `narrow` makes Python's floats float32."""
    try:
        array = as_numpy(value)
    except ValueError:
        return None
    if array.dtype.char not in _NUMERIC:
        return None
    if narrow and array.dtype == float and is_plain(value):
        return array.astype(np.float32)
    return array


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor in the memory of `array`, unless that is read-only or torch cannot use it."""
    torch = sys.modules["torch"]
    try:
        return torch.from_numpy(array if array.flags.behaved else array.copy())
    except (TypeError, ValueError):  # a negative stride, or another spelling or order of bytes
        return torch.from_numpy(array.astype(array.dtype.name, order="C"))


def dtype_name(dtype: Any) -> str:
    """The name that numpy and torch share for a dtype of either, or for a spelling of one."""
    if str(dtype) in ("bfloat16", "torch.bfloat16"):
        return "bfloat16"
    try:
        return name_of(Trace((), dtype).dtype)
    except SchemaError:
        names = (*(each.name for each in DTYPES), "bfloat16")
        raise ValueError(f"dtype must be one of {names}, but got {reprlib.repr(dtype)}.") from None


def check_dtype_on(device: Any, dtype: Any) -> None:
    if device is not None and dtype_on(device, dtype) != dtype:
        raise ValueError(f"device {device} has no {dtype}. Leave dtype out, and it gets float32.")


def dtype_of(array: Array) -> str:
    return _name_of(array.dtype)


@functools.lru_cache(256)  # numpy takes microseconds to spell one
def _name_of(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_on_host(array: Array) -> bool:
    return getattr(array, "is_cpu", True)


def widest_float(array: Array) -> str:
    """That of its device: MPS has no float64."""
    return "float32" if getattr(array, "is_mps", False) else "float64"


def cast(array: Array, dtype: str) -> Array:
    """`array` with the dtype of that name. It is not copied if it has that already."""
    if not isinstance(array, (np.ndarray, np.generic)):
        return array.to(getattr(library(array), dtype))
    if dtype == "bfloat16":
        raise TypeError("numpy has no bfloat16. Put this transform after ToDevice.")
    return array.astype(dtype, copy=False)
