"""Between Python's numbers, numpy arrays and tensors."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array, as_numpy, is_tensor, library
from ..kernels.tables import DTYPES
from ..ragged import Ragged
from ..traces.convert import _is_plain
from .naming import children, is_group, map_parts, rebuild

_DTYPE_NAMES = (*(dtype.name for dtype in DTYPES), "bfloat16")
_NUMERIC = "?bBhHiIlLqQefdFD"  # the dtypes that both libraries have


def to_torch(x: Any, dtype: Any = None, device: Any = None) -> Any:
    """`x` as a tensor, sharing its memory where it can, and keeping any gradient.

    A batch, dict, tuple or `Ragged` keeps its form. Python's floats become float32.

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

    return _map_values(convert, lambda offsets: convert(offsets, None), x)


def to_numpy(x: Any) -> Any:
    """`x` as a numpy array, detached and from any device. A structure keeps its form.

    It shares the memory of a CPU tensor. bfloat16, which numpy lacks, becomes float32.
    """

    def convert(value: Any) -> Any:
        if is_tensor(value) or isinstance(value, np.ndarray):
            return as_numpy(value)
        array = plain_array(value, narrow=False)
        return _other("to_numpy", value, x) if array is None else array

    return _map_values(convert, as_numpy, x)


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
    if value is whole:
        raise TypeError(f"{function} takes numbers in a regular shape, not {reprlib.repr(value)}.")
    return value


def _map_values(convert: Callable[[Any], Any], offsets: Callable[[Any], Any], tree: Any) -> Any:
    """`convert` on each leaf, where a list of numbers is one leaf."""
    shared: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, Ragged):
            if id(node.offsets) not in shared:
                shared[id(node.offsets)] = offsets(node.offsets)
            return Ragged._trusted(convert(node.values), shared[id(node.offsets)])
        if isinstance(node, Mapping | tuple):
            return rebuild(node, {key: visit(part) for key, part in children(node).items()})
        return [visit(item) for item in node] if is_group(node) else convert(node)

    return visit(tree)


def map_arrays(function: Callable[[Array], Array], tree: Any) -> Any:
    """`tree` with `function` applied to each numeric array and tensor, in order.

    Ragged traces that share their offsets still do. Python's own values pass through.
    """
    shared: dict[int, Any] = {}

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            array = np.asarray(leaf)
            result = function(array) if leaf.dtype.char in _NUMERIC else array
            return leaf if result is array else result  # an untouched scalar stays one
        if isinstance(leaf, Ragged):
            if id(leaf.offsets) not in shared:
                shared[id(leaf.offsets)] = function(leaf.offsets)
            return Ragged._trusted(function(leaf.values), shared[id(leaf.offsets)])
        return function(leaf) if is_tensor(leaf) else leaf

    return map_parts(visit, tree)


def plain_array(value: Any, narrow: bool = True) -> NDArray[Any] | None:
    """`value` as an array, or None if it is not numbers. `narrow` makes Python's floats float32."""
    try:
        array = as_numpy(value)
    except ValueError:
        return None
    if array.dtype.char not in _NUMERIC:
        return None
    return (
        array.astype(np.float32) if narrow and array.dtype == float and _is_plain(value) else array
    )


def shareable(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, or a copy if its memory is read-only or laid out as torch cannot use it."""
    flags, dtype = array.flags, array.dtype
    strides_fit = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    if flags.writeable and flags.aligned and dtype.isnative and strides_fit and dtype.char != "Q":
        return array
    return array.astype(dtype.name, order="C")


def dtype_name(dtype: Any) -> str:
    """The name that numpy and torch share for a dtype of either, or for a spelling of one."""
    spelled = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    if isinstance(spelled, np.dtype | type):
        spelled = np.dtype(spelled).name
    if not isinstance(spelled, str) or spelled not in _DTYPE_NAMES:
        raise ValueError(f"dtype must be one of {_DTYPE_NAMES}, but got {reprlib.repr(dtype)}.")
    return spelled


def dtype_of(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else array.dtype.name


def cast(array: Array, dtype: str) -> Array:
    """`array` with the dtype of that name. It is not copied if it has that already."""
    if is_tensor(array):
        return array.to(getattr(library(array), dtype))
    if dtype == "bfloat16":
        raise TypeError("numpy has no bfloat16. Put this transform after ToDevice.")
    return array.astype(dtype, copy=False)


def find_device(device: Any) -> Any:
    """The `torch.device` that tensors sent to `device` report, if this machine has it."""
    import torch

    if not isinstance(device, str | torch.device):
        raise TypeError(
            f"a device must be 'auto', a string or a torch.device, but got {reprlib.repr(device)}."
        )
    if device == "auto":
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} is not available here: {reason}") from None
