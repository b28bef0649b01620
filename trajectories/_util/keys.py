"""Keys and other integers, as kernels take them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import as_numpy


def integers(name: str, values: Any) -> tuple[NDArray[np.int64], tuple[int, ...]]:
    """A flat copy, which no other thread can change while a kernel checks it, and the shape."""
    array = values if type(values) is np.ndarray else as_numpy(values, borrow=True)
    if array.dtype.kind not in "iu" and array.size:
        hint = ", as in `batch.key` or `traces['key'][mask]`" if name == "keys" else ""
        raise TypeError(
            f"{name} must be integers{hint}, but got a {type(values).__name__} of {array.dtype}."
        )
    if array.dtype.kind == "u":  # a huge one must not wrap round
        array = np.minimum(array.astype(np.uint64), np.uint64(2**63 - 1))
    return array.astype(np.int64, order="C").ravel(), array.shape


def convert_keys(keys: Any) -> NDArray[np.int64]:
    flat, shape = integers("keys", keys)
    if len(shape) > 1 and shape[1:] != (1,):
        raise ValueError(
            f"keys must have one axis, but got shape {shape}. traces.at(keys) takes any shape."
        )
    return flat
