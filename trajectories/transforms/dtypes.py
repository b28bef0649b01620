"""Changing dtypes."""

from typing import Any

from ..arrays import Array
from .base import Mode, Site, Transform
from .convert import cast, dtype_name, dtype_of, map_arrays
from .naming import Names


class Cast(Transform):
    """Gives the named traces another dtype. With no `names`, it narrows every float64 array only.

    Args:
        dtype: a numpy or torch dtype, or its name.
    """

    def __init__(self, dtype: Any, *, names: Names = None, out_names: Names = None) -> None:
        if names is None and out_names is not None:
            raise ValueError(f"Cast needs names to go with out_names={out_names!r}.")
        super().__init__(names=names, out_names=out_names)
        self._dtype = dtype_name(dtype)

    def _run(self, batch: Any, mode: Mode) -> Any:
        return super()._run(batch, mode) if self._names else map_arrays(self._narrow, batch)

    def _narrow(self, array: Array) -> Array:
        return cast(array, self._dtype) if dtype_of(array) == "float64" else array

    def _change(self, array: Array, site: Site) -> Array:
        return cast(array, self._dtype)
