"""Putting the values of a write where the write kernel reads them, one packer for each array."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from ..._util.trees import Path, label
from ...errors import SchemaError
from ...kernels.write import Values
from ..storage.column import Codes
from ..storage.index import Priorities, check_priorities
from ..storage.schema import Trace
from .timeline import has_none
from .values import Lead, convert, parse_where, parts_of

_LARGE = 1 << 16  # bytes, beyond which a copy costs more than referring to the user's array
_NO_BYTES = np.zeros(0, np.uint8)


def pack_parts(packers: Sequence[tuple[Any, Any]], values: Any, steps: Any) -> None:
    """Pack `values[key]` for each key. An exact array or a number in range is only copied."""
    for key, packer in packers:
        value = values[key]
        kind = type(value)
        if kind is ndarray:
            is_exact = value.dtype is packer.dtype and value.shape == packer.shape
        elif kind in packer.limits:
            limits = packer.limits[kind]
            is_exact = limits is None or limits[0] <= value <= limits[1]
        else:
            is_exact = False
        if is_exact:
            packer.copy[()] = value
        else:
            packer.pack(value, steps)


class Packer:
    """Copies a value into an array of its own, or if it is large refers to it.

    Args:
        now: for a next_x, the packer of x, which stands in for a None.
        private: copy even a large one, so that no other thread can change what has been checked.

    Attributes:
        dtype, shape, limits: of the arrays and numbers that may go into `copy` as they are.
        for_kernel: whether one reads the values. Telling it where they lie takes microseconds.
    """

    for_kernel = True

    def __init__(
        self, path: Path, trace: Trace, now: "Packer | None" = None, private: bool = False
    ) -> None:
        self.path, self.trace, self._now, self._private = path, trace, now, private
        self.values, self._room = Values(data=_NO_BYTES, array=None), _NO_BYTES

    def reshape(self, lead: Lead) -> None:
        """Take values with these axes in front of the trace's own."""
        self.lead, self.shape = lead, lead + self.trace.shape
        self.copy: Any = None
        self.dtype, self.limits = None, {}
        nbytes = math.prod(lead) * self.trace.nbytes
        if nbytes <= _LARGE or self._private:
            if nbytes > len(self._room):
                self._room = np.empty(1 << nbytes.bit_length(), np.uint8)
            self.dtype = np.dtype(self.trace.dtype.str)  # numpy's own, and not an unpickled one
            self.copy = np.ndarray(self.shape, self.dtype, self._room)
            self.limits = {} if self.shape else _limits(self.dtype)
        self.give_back()

    def pack(self, value: Any, steps: Any) -> None:
        """Any value, for the `Steps` that this is a part of."""
        if type(value) is Codes:
            self.borrow(value, steps)
        elif not steps.defers(self, value):
            array = self.converted(value, steps)
            if self.copy is not None:
                self.copy[()] = array
            else:
                self.borrow(array, steps)
                if self.for_kernel:
                    self.values.data = np.frombuffer(array, np.uint8)

    def converted(self, value: Any, steps: Any) -> Any:
        return convert(self.filled(value, steps), self.trace, self.path, self.lead, steps.mask())

    def filled(self, value: Any, steps: Any) -> Any:
        if self._now is None or not has_none(value, len(self.lead)):
            return value
        may_lack = steps.may_lack()
        return _fill(value, self._now.values.array, may_lack, self.path)

    def borrow(self, value: Any, steps: Any) -> None:
        steps.borrowers.append(self)
        self.values.array = value

    def give_back(self) -> None:
        """Let go of what it has borrowed."""
        if self.values.data is not self._room:
            self.values.data = self._room
        self.values.array = self.copy


class StructurePacker:
    """For a dict or a tuple of traces. A next_x of None is None for each part."""

    def __init__(self, node: Any, path: Path, parts: list[Any], is_twin: bool) -> None:
        self.dtype, self.limits = None, ()
        self._node, self._path, self._is_twin = node, path, is_twin
        self._parts = list(enumerate(parts))

    def pack(self, value: Any, steps: Any) -> None:
        if value is None and self._is_twin:
            pack_parts(self._parts, [None] * len(self._parts), steps)
        else:
            pack_parts(self._parts, parts_of(value, self._node, self._path), steps)


class WherePacker(Packer):
    def __init__(self) -> None:
        super().__init__(("where",), Trace((), "bool"), private=True)

    def converted(self, value: Any, steps: Any) -> Any:
        return parse_where(value, self.lead)


class PriorityPacker(Packer):
    def __init__(self, settings: Priorities | None) -> None:
        super().__init__(("priority",), Trace((), "float64"), private=True)
        self._settings = settings

    def converted(self, value: Any, steps: Any) -> Any:
        values = convert(value, self.trace, self.path, self.lead).copy()
        check_priorities(self._settings, values, steps.mask())
        return values


@functools.cache
def _limits(dtype: np.dtype[Any]) -> dict[type, Any]:
    """The types of number that may be stored as they are: between two limits, or with None all."""
    if dtype.kind == "U":
        return {}
    limits: dict[type, Any] = {bool: None}
    if dtype.kind in "iu":
        limits[int] = limits[np.int64] = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        limits[float] = limits[np.float64] = -most, most
        limits[int] = max(-most, -(2**53)), min(most, 2**53)  # a larger one would round twice
    return limits | {dtype.type: None}


def _fill(later: Any, now: Any, may_lack: NDArray[np.bool_], path: Path) -> Any:
    """`later`, with `now` in the place of each None, along the axes of `may_lack`."""
    if later is None:
        if not may_lack.all():
            raise SchemaError(
                f"trace {label(path)} is None, which it may be only with terminated=True. Any "
                "other step bootstraps from it, a truncated one too."
            )
        return now
    if not has_none(later, may_lack.ndim) or len(later) != len(may_lack):
        return later
    return [_fill(*each, path) for each in zip(later, now, may_lack, strict=True)]
