"""Putting the values of a write where the write kernel reads them, one packer for each array."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from ..._util.trees import Path, label
from ...errors import SchemaError
from ...kernels.write import Values
from ..storage.column import Codes
from ..storage.priorities import Priorities, check_priorities
from ..storage.schema import Trace
from .timeline import has_none
from .values import Lead, Mask, convert, parse_where, parts_of

_LARGE = 1 << 17  # bytes, beyond which a copy costs more than referring to the user's array
_NO_BYTES = np.zeros(0, np.uint8)


class Write(Protocol):
    """What a packer may need of the write that it is a part of."""

    #: The packers that refer to something of the user's.
    borrowers: list["Packer"]

    def mask(self) -> Mask:
        """`where`, if it was given."""

    def may_lack(self) -> NDArray[np.bool_]:
        """Which steps may have None for a next_x."""


Pack = Callable[[Any, Any], None]


class Packer:
    """Copies a value into an array of its own, or if it is large refers to it.

    Args:
        now: for a next_x, the packer of x, which stands in for a None.
        private: copy even a large one, so that no other thread can change what has been checked.
    """

    def __init__(
        self, path: Path, trace: Trace, now: "Packer | None" = None, private: bool = False
    ) -> None:
        self.path, self.trace, self._now, self._private = path, trace, now, private
        self.values = Values(data=_NO_BYTES, array=None)
        self._dtype, self._room = np.dtype(trace.dtype.str), _NO_BYTES

    def reshape(self, lead: Lead) -> None:
        """Take values with these axes in front of the trace's own."""
        self.lead, self._shape = lead, lead + self.trace.shape
        is_number = not self._shape and self._dtype.kind != "U"
        self._scalar = self._dtype.type if is_number else None
        self._limits = _limits(self._dtype) if is_number else {}
        nbytes = math.prod(lead) * self.trace.nbytes
        self._copy = None
        if nbytes <= _LARGE or self._private:
            if nbytes > len(self._room):
                self._room = np.empty(1 << nbytes.bit_length(), np.uint8)
            self._copy = np.ndarray(self._shape, self._dtype, self._room)
        self.give_back()

    def give_back(self) -> None:
        """Let go of what it has borrowed."""
        if self.values.data is not self._room:
            self.values.data = self._room
        self.values.array = self._copy

    def pack(self, value: Any, write: Write) -> None:
        """An exact array or a number in range needs no conversion."""
        kind = type(value)
        if kind is ndarray:
            is_exact = value.dtype is self._dtype and value.shape == self._shape
        elif kind is self._scalar:
            is_exact = True
        elif kind in self._limits:
            low, high = self._limits[kind]
            is_exact = low <= value <= high
        else:
            is_exact = False
        if not is_exact:
            if kind is Codes:
                self.borrow(value, write)
                return
            value = self.converted(value, write)
        if self._copy is not None:
            self._copy[()] = value
        else:
            array = np.ascontiguousarray(value, self._dtype).reshape(self._shape)
            self.borrow(array, write)
            self.values.data = np.frombuffer(array, np.uint8)

    def borrow(self, value: Any, write: Write) -> None:
        write.borrowers.append(self)
        self.values.array = value

    def converted(self, value: Any, write: Write) -> Any:
        return convert(self.filled(value, write), self.trace, self.path, self.lead, write.mask())

    def filled(self, value: Any, write: Write) -> Any:
        if self._now is None or not has_none(value, len(self.lead)):
            return value
        may_lack = write.may_lack()
        return _fill(value, self._now.values.array, may_lack, self.path)


class WherePacker(Packer):
    def __init__(self) -> None:
        super().__init__(("where",), Trace((), "bool"), private=True)

    def converted(self, value: Any, write: Write) -> Any:
        return parse_where(value, self.lead)


class PriorityPacker(Packer):
    def __init__(self, settings: Priorities | None) -> None:
        super().__init__(("priority",), Trace((), "float64"), private=True)
        self._settings = settings

    def pack(self, value: Any, write: Write) -> None:
        super().pack(value, write)
        check_priorities(self._settings, self.values.array, write.mask())


def structure_packer(node: Any, path: Path, parts: list[Pack], is_twin: bool) -> Pack:
    """For a dict or a tuple of traces. A next_x of None is None for each part."""

    def pack(value: Any, write: Write) -> None:
        values = [None] * len(parts) if value is None and is_twin else parts_of(value, node, path)
        for i, pack_part in enumerate(parts):
            pack_part(values[i], write)

    return pack


@functools.cache
def _limits(dtype: np.dtype[Any]) -> dict[type, tuple[Any, Any]]:
    """Other types of number that may be stored as they are, and between which limits."""
    limits: dict[type, Any] = {bool: (False, True)}
    if dtype.kind in "iu":
        limits[int] = limits[np.int64] = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        limits[float] = limits[np.float64] = -most, most
        limits[int] = max(-most, -(2**53)), min(most, 2**53)  # a larger one would round twice
    return limits


def _fill(later: Any, now: Any, may_lack: Any, path: Path) -> Any:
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
