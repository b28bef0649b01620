"""Changing dtypes."""

from typing import Any

import numpy as np

from .._util.arrays import Array, as_numpy, is_tensor, is_text, like
from .._util.parts import built_in
from .._util.trees import label
from .base import BOUNDS, ArrayTransform, Mode, Origin
from .naming import Names
from .values import cast, dtype_name, dtype_of, map_arrays


@built_in
class Cast(ArrayTransform):
    """Gives the named traces another dtype. With no `names`, it narrows every float64 array only.

    A value that an integer dtype, bool or text cannot hold is an error. Tensors on an accelerator
    are not checked, since that would wait for the device.

    Args:
        dtype: a numpy or torch dtype, or its name. With no `names` it must be a float. A dtype of
            numbers leaves text as it is. One of text, such as "U64", casts only the text.
    """

    def __init__(self, dtype: Any, *, names: Names = None, out_names: Names = None) -> None:
        if names is None and out_names is not None:
            raise ValueError(f"Cast needs names to go with out_names={out_names!r}.")
        super().__init__(names=names, out_names=out_names)
        self._dtype = dtype_name(dtype)
        if names is None and "float" not in self._dtype:
            raise ValueError(
                f"with no names, Cast narrows every float64 array, so dtype must be a float, but "
                f"got {dtype!r}. Pick the traces with names=."
            )

    def run_in_mode(self, batch: Any, mode: Mode) -> Any:
        return super().run_in_mode(batch, mode) if self._names else map_arrays(self._narrow, batch)

    def _narrow(self, array: Array) -> Array:
        return cast(array, self._dtype) if dtype_of(array) == "float64" else array

    def _takes(self, leaf: Any, mode: Mode) -> bool:
        return super()._takes(leaf, mode) or (self._dtype[0] == "U" and type(leaf) is np.ndarray)

    def _change(self, array: Array, origin: Origin) -> Array:
        if self._dtype[0] == "U" and not is_text(array):
            if origin.named not in self._paths:  # numbers beside the text of a dict
                return array
            raise TypeError(
                f"Cast to {self._dtype} takes text, but trace {label(origin.path)} is "
                f"{dtype_of(array)}."
            )
        if "float" in self._dtype or dtype_of(array) == self._dtype:
            return cast(array, self._dtype)
        with np.errstate(all="ignore"):
            result = cast(array, self._dtype)
        if is_tensor(array) and not (array.is_cpu or origin.mode is BOUNDS):
            return result
        given, got = as_numpy(array), as_numpy(result)
        if given.dtype.kind == "S":
            given = given.astype(str)
        if origin.mode is BOUNDS and not is_text(got):
            low, high = np.array(limits(got.dtype), got.dtype)
            return like(np.where(given <= low, low, np.where(given >= high, high, got)), array)
        if (mangled := given != got).any():
            raise ValueError(
                f"Cast to {self._dtype} would turn {given[mangled][0]} in trace "
                f"{label(origin.path)} into {got[mangled][0]}. Round or clip it first, or pick a "
                "wider dtype."
            )
        return result


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype`."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
