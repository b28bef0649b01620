"""Telling tensors from arrays without importing torch."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A numpy array or a torch tensor.
Array = Any


def is_tensor(value: Any) -> bool:
    """If nothing has imported torch, nothing is a tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def library(array: Array) -> ModuleType:
    """torch for a tensor, and numpy otherwise."""
    return sys.modules["torch"] if is_tensor(array) else np


def as_numpy(value: Any) -> NDArray[Any]:
    """An array from a tensor on any device, with or without grad, or from a list of such.

    The narrow floats that numpy lacks, such as the bfloat16 of torch and JAX, become float32.
    """
    if is_tensor(value):
        if value.dtype is library(value).bfloat16 or (
            value.itemsize == 1 and value.is_floating_point()
        ):
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if isinstance(value, list | tuple) and _holds_tensors(value):
        return np.asarray([as_numpy(item) for item in value])
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = {type(item): item for item in items}.values()
    return any(is_tensor(x) or (isinstance(x, list | tuple) and _holds_tensors(x)) for x in kinds)


def like(array: Array, other: Array) -> Array:
    """`array` in the library, and on the device, of `other`."""
    if is_tensor(other):
        return library(other).as_tensor(array, device=other.device)
    return as_numpy(array)


def is_plain(value: Any) -> bool:
    """Whether `value` is made of Python's own numbers, which carry no dtype."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return type(value) in (float, int, bool)
