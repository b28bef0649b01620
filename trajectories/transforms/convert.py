"""Between Python's numbers, numpy arrays and tensors."""

import reprlib
from typing import Any

import numpy as np

from .._util.arrays import as_numpy, is_tensor, is_text
from .._util.devices import find_device
from ..ragged import Ragged
from .naming import is_group
from .values import dtype_name, map_values, plain_array, shareable


def to_torch(x: Any, dtype: Any = None, device: Any = None) -> Any:
    """`x` as a tensor, sharing its memory where it can, and keeping any gradient.

    A batch, dict, tuple or `Ragged` keeps its form. Python's floats become float32, and numpy's
    text stays as it is.

    Args:
        x: an array, a tensor, a number, a list of those, or a structure.
        dtype: for every tensor of the result.
        device: likewise; "auto" is the accelerator, if there is one.
    """
    import torch

    dtype = None if dtype is None else getattr(torch, dtype_name(dtype))
    device = None if device is None else find_device(device)

    def convert(value: Any, dtype: Any = dtype) -> Any:
        if isinstance(value, list) and value and all(map(is_tensor, value)):
            value = torch.stack(value)
        if not is_tensor(value):
            array = plain_array(value, narrow=dtype is None)
            if array is None:
                return _other("to_torch", value, x)
            value = torch.from_numpy(shareable(array))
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
