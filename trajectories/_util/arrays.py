"""Telling tensors from arrays without importing torch."""

import contextlib
import functools
import sys
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .trees import children

#: A numpy array or a torch tensor.
Array = Any

#: What numpy reads item by item.
LISTS = (list, tuple, deque)

_NEVER_MASKED = frozenset({np.ndarray, *np.ScalarType})
_FEW_BYTES = 1 << 16  # up to which copies compare faster than arrays; more would take fresh pages


def is_tensor(value: Any) -> bool:
    """If nothing has imported torch, nothing is a tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def library(array: Array) -> ModuleType:
    """torch for a tensor, and numpy otherwise."""
    return sys.modules["torch"] if is_tensor(array) else np


def as_numpy(value: Any, borrow: bool = False) -> NDArray[Any]:
    """An array from a tensor on any device, with or without grad, or from a list of such.

    The narrow floats that numpy lacks, such as the bfloat16 of torch and JAX, become float32.
    torch never again resizes a tensor whose memory it has shared. With `borrow` it still does, so
    the array must not outlive the user's call.
    """
    if is_tensor(value):
        if value.dtype.is_floating_point and value.dtype not in _numpys_floats():
            value = value.float()
        return _borrowed(value) if borrow and value.is_cpu else value.numpy(force=True)
    refuse_masked(value)
    if isinstance(value, list | tuple) and _holds_tensors(value):
        return np.asarray([as_numpy(item, borrow) for item in value])
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


@functools.cache
def _numpys_floats() -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    return torch.float32, torch.float64, torch.float16


def _borrowed(tensor: Any) -> NDArray[Any]:
    """A small one is quicker to copy."""
    if tensor.numel() > _FEW_BYTES and type(tensor) is library(tensor).Tensor:
        with contextlib.suppress(BufferError, RuntimeError, TypeError):  # torch's own words follow
            if tensor.data_ptr():
                return np.from_dlpack(tensor.detach().resolve_neg())
    return tensor.clone().numpy(force=True)


def refuse_masked(value: Any) -> None:
    """`np.asarray` would drop a mask, and show whatever lies under it."""
    if isinstance(value, LISTS):
        if not _NEVER_MASKED.issuperset(map(type, value)):
            for item in value:
                refuse_masked(item)
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):  # type: ignore[no-untyped-call, unused-ignore]
        raise ValueError("it has masked entries. Say what they stand for, with .filled(value).")


def _holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = {type(item): item for item in items}.values()
    return any(is_tensor(x) or (isinstance(x, list | tuple) and _holds_tensors(x)) for x in kinds)


def like(array: Array, other: Array) -> Array:
    """`array` in the library, and on the device, of `other`."""
    return on_device(array, other.device) if is_tensor(other) else as_numpy(array)


def on_device(array: Array, device: Any) -> Any:
    """`array` as a tensor there. To CUDA it goes through pinned memory, and so does not wait."""
    torch = sys.modules["torch"]
    if isinstance(array, np.ndarray) and min(array.strides, default=0) < 0:  # no tensor has those
        array = array.copy()
    if device.type != "cuda" or not getattr(array, "is_cpu", True):
        return torch.as_tensor(array, device=device)
    host = torch.as_tensor(array, device="cpu")
    if host.layout == torch.strided and not (host is array and host.is_pinned()):
        host = torch.empty_like(host, pin_memory=True).copy_(host)
    return host.to(device, non_blocking=True)


def indexable(tensor: Any) -> Any:
    """A view that torch moves as it is.

    Its indexing lacks the unsigned dtypes of over a byte, and under autocast it refuses float16.
    """
    torch = sys.modules["torch"]
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64, torch.float16):
        return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    return tensor


def take_rows(array: Array, rows: NDArray[np.intp]) -> Array:
    """`array[rows]`. For a tensor, that would wait for its device."""
    if not is_tensor(array):
        return array.take(rows, 0)  # which is quicker than indexing
    return indexable(array).index_select(0, like(rows, array)).view(array.dtype)


def put_rows(array: Array, rows: Array, values: Array) -> None:
    """`array[rows] = values` likewise, for distinct rows and values of its own kind."""
    if not is_tensor(array):
        array[rows] = values
    elif array.device.type == "mps":  # whose `index_copy_` is missing, or visits every row
        indexable(array)[like(rows, array)] = indexable(values)
    else:
        indexable(array).index_copy_(0, like(rows, array), indexable(values))


def spread(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For runs of these lengths end to end, the run of each item and its place in that.

    counts  2 0 3     runs  0 0 2 2 2     places  0 1 0 1 2
    """
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]


def is_text(value: Any) -> bool:
    """Whether `value` is numpy's strings, which no tensor can hold."""
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "UST"


def is_plain(value: Any) -> bool:
    """Whether `value` is made of Python's own numbers, which carry no dtype."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return type(value) in (float, int, bool)


def tensors_differ(one: Any, other: Any, lead: tuple[int, ...]) -> Any:
    """`differs` over the axes after `lead`, as a tensor. It does not wait for their device."""
    torch = library(one)
    if one.is_floating_point():
        unequal = (one != other) & ((one == one) | (other == other))
    else:
        unequal = indexable(one) != indexable(other)
    if unequal.numel() == 0:
        return unequal.new_zeros(lead)
    return unequal.reshape(*lead, -1).view(torch.uint8).amax(-1).view(torch.bool)  # `any` is slower


def differs(one: Any, other: Any, axes: int = 1) -> Any:
    """For each entry on the first `axes`, whether two observations differ. A NaN equals a NaN.

    They are arrays or tensors, or dicts and tuples of them. The result is numpy's.
    """
    if isinstance(one, (dict, tuple)):
        parts = [differs(x, children(other)[key], axes) for key, x in children(one).items()]
        return functools.reduce(np.logical_or, parts, np.False_)
    if is_tensor(one):
        return as_numpy(tensors_differ(one, other, one.shape[:axes]))
    if one.nbytes <= _FEW_BYTES and one.dtype == other.dtype and one.tobytes() == other.tobytes():
        return np.zeros(one.shape[:axes], bool)
    unequal = one != other
    if one.dtype.kind == "f":
        unequal = unequal & ~(np.isnan(one) & np.isnan(other))
    return unequal.any(axis=tuple(range(axes, unequal.ndim)))
