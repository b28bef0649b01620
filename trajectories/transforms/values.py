"""Reaching the arrays in a structure, and their dtypes and devices, in numpy and torch alike."""

import functools
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, is_plain, is_tensor, is_text, library
from .._util.padding import keep_longest
from .._util.trees import Path, is_branch, walk
from ..errors import SchemaError
from ..kernels.tables import DTYPES
from ..ragged import Ragged, trusted
from ..traces.storage.schema import Trace, name_of

_NUMERIC = "?bBhHiIlLqQefdFD"  # the dtypes that both libraries have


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
    shared: dict[int, Any] = {}

    def change(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Ragged):
            return function(leaf)
        if is_text(leaf.values):
            return leaf
        if id(leaf.offsets) not in shared:
            moved = (offsets or function)(leaf.offsets)
            shared[id(leaf.offsets)] = keep_longest(leaf.offsets, moved)
        return trusted(function(leaf.values), shared[id(leaf.offsets)])

    def opens(path: Path, node: Any) -> bool:
        return enters(node) if isinstance(node, list) else is_branch(path, node)

    return walk(change, tree, (), opens)


def map_arrays(function: Callable[[Array], Array], tree: Any) -> Any:
    """`map_values` of the numeric arrays and tensors. Python's own values pass through."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            array = np.asarray(leaf)
            result = function(array) if leaf.dtype.char in _NUMERIC else array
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
    return (
        array.astype(np.float32) if narrow and array.dtype == float and is_plain(value) else array
    )


def shareable(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, or a copy if its memory is read-only or laid out as torch cannot use it."""
    flags, dtype = array.flags, array.dtype
    if flags.behaved and dtype.isnative and dtype.char != "Q":
        for stride in array.strides:
            if stride < 0 or stride % dtype.itemsize:
                break
        else:
            return array
    return array.astype(dtype.name, order="C")


def dtype_name(dtype: Any) -> str:
    """The name that numpy and torch share for a dtype of either, or for a spelling of one."""
    if str(dtype) in ("bfloat16", "torch.bfloat16"):
        return "bfloat16"
    try:
        return name_of(Trace((), dtype).dtype)
    except SchemaError:
        names = (*(each.name for each in DTYPES), "bfloat16")
        raise ValueError(f"dtype must be one of {names}, but got {reprlib.repr(dtype)}.") from None


def dtype_of(array: Array) -> str:
    return _name_of(array.dtype)


@functools.lru_cache(256)  # numpy takes microseconds to spell one
def _name_of(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def cast(array: Array, dtype: str) -> Array:
    """`array` with the dtype of that name. It is not copied if it has that already."""
    if is_tensor(array):
        return array.to(getattr(library(array), dtype))
    if dtype == "bfloat16":
        raise TypeError("numpy has no bfloat16. Put this transform after ToDevice.")
    return array.astype(dtype, copy=False)
