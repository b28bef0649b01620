"""Windows of different lengths, in one flat array."""

import math
import operator
import reprlib
import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ._util import checks
from ._util.arrays import (
    Array,
    as_numpy,
    indexable,
    is_tensor,
    is_text,
    library,
    like,
    refuse_masked,
)
from ._util.trees import map_leaves


class Ragged(Sequence[Array]):
    """A sequence whose item `i` is `values[offsets[i] : offsets[i + 1]]`.

        values    1 2 3 2 3 3
        offsets   0     3   5 6      →  [1, 2, 3], [2, 3], [3]

    `values` is a numpy array or a tensor, and gradients flow through every method. With no
    `offsets`, it is a list of the windows, which is how a `DataLoader` rebuilds a sequence.
    """

    __slots__ = ("offsets", "values")
    values: Array
    offsets: Array

    def __init__(self, values: Array, offsets: Array | None = None) -> None:
        if offsets is None:
            self.values, self.offsets = _joined(values)
            return
        refuse_masked(values)
        values = values if is_tensor(values) else np.asarray(values)
        bounds = as_numpy(offsets)
        if not (
            values.ndim >= 1
            and bounds.ndim == 1
            and bounds.dtype.kind in "iu"
            and bounds[:1].tolist() == [0]
            and bounds[-1] == len(values)
            and (bounds[1:] >= bounds[:-1]).all()
        ):
            raise ValueError(
                "offsets must be integers that rise from 0 to the number of values, but got "
                f"{bounds} for values of shape {tuple(values.shape)}."
            )
        self.values = values
        self.offsets = beside(offsets if is_tensor(offsets) else bounds.astype(np.int64), values)

    @staticmethod
    def _trusted(values: Array, offsets: Array) -> "Ragged":
        """Pickles name this."""
        return trusted(values, offsets)

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        i = operator.index(index)
        if not -len(self) <= i < len(self):
            raise IndexError(f"index {i} is out of range for {len(self)} windows.")
        i %= len(self)
        return self.values[int(self.offsets[i]) : int(self.offsets[i + 1])]

    def __iter__(self) -> Iterator[Array]:
        return (self.values[begin:end] for begin, end in pairwise(self.offsets.tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._trusted, (self.values, self.offsets)

    def __repr__(self) -> str:
        shape = tuple(self.values.shape)
        return f"Ragged({len(self)} windows, values {self.values.dtype}{list(shape)})"

    @property
    def lengths(self) -> Array:
        """The number of steps in each window."""
        return self.offsets[1:] - self.offsets[:-1]

    def tolist(self) -> list[Any]:
        """Plain nested lists."""
        return [window.tolist() for window in self]

    def with_values(self, values: Array) -> "Ragged":
        """The same windows over other values, such as a network's output for `self.values`."""
        shape = tuple(getattr(values, "shape", ()))
        if shape[:1] != (self.values.shape[0],):
            raise ValueError(
                f"expected an array with {self.values.shape[0]} steps on axis 0, but got "
                f"{type(values).__name__} of shape {shape}."
            )
        return trusted(values, beside(self.offsets, values))

    def padded(self, length: int | None = None, fill: float = 0) -> tuple[Array, Array]:
        """A `(windows, length, ...)` array, filled at the end, and a mask of its real steps.

        `length` defaults to that of the longest window. A shorter one is an error. So is a `fill`
        that the dtype cannot hold, such as -1e9 for float16. Text is filled with empty strings.
        """
        mask, places = padded_layout(self, length)
        if not (holds(self.values, fill) or is_text(self.values)):
            raise ValueError(f"fill is {fill}, which values of {self.values.dtype} cannot hold.")
        return pad(self.values, mask, places, fill), mask

    def pin_memory(self) -> "Ragged":
        """The same windows as tensors in pinned memory, as a `DataLoader` asks for them."""
        return pin(self, {})

    def nested(self) -> Any:
        """A torch jagged tensor. Those of one batch share their offsets, so they combine."""
        import torch

        values = torch.as_tensor(self.values)
        offsets = self.offsets if is_tensor(self.offsets) else _as_tensor(self.offsets)
        return torch.nested.nested_tensor_from_jagged(values, offsets)


def trusted(values: Array, offsets: Array) -> Ragged:
    """A `Ragged` without the checks, which would cost a microsecond or a wait for the GPU."""
    ragged = object.__new__(Ragged)
    ragged.values = values
    ragged.offsets = offsets
    return ragged


def beside(offsets: Array, values: Array) -> Array:
    """`offsets` in the library, and on the device, of `values`."""
    if type(offsets) is np.ndarray and getattr(values, "is_cpu", False):
        return _as_tensor(offsets)
    if _device(offsets) == _device(values):
        return offsets
    return keep_longest(offsets, like(offsets, values))


def keep_longest(offsets: Array, moved: Array) -> Array:
    """`moved`. If it is `offsets` sent from the host to a device, it notes the longest window."""
    if is_tensor(moved) and not moved.is_cpu and getattr(offsets, "is_cpu", True):
        moved.longest_window = _version(moved), int(np.diff(np.asarray(offsets)).max(initial=0))
    return moved


def join_offsets(pieces: list[Array]) -> Array:
    """Those of all these windows, in order. If each piece noted its longest, so do they."""
    lengths = [pieces[0][:1], *(piece[1:] - piece[:-1] for piece in pieces)]
    joined = library(pieces[0]).concatenate(lengths).cumsum(0)
    noted = [longest for piece in pieces if (longest := _noted(piece)) is not None]
    if len(noted) == len(pieces):
        joined.longest_window = _version(joined), max(noted)
    return joined


def longest_window(offsets: Array, steps: int) -> int:
    """It waits for a device only if none was noted. Users may write offsets, so it checks them."""
    if is_tensor(offsets):
        may_be_noted = not (offsets.is_cpu or library(offsets).compiler.is_compiling())
        if may_be_noted and (longest := _noted(offsets)) is not None:
            return longest
        return int(offsets.diff().max()) if offsets.shape[0] > 1 else 0
    lengths = offsets[1:] - offsets[:-1]
    if offsets[0] != 0 or offsets[-1] != steps or lengths.min(initial=0) < 0:
        raise ValueError(f"offsets must rise from 0 to the {steps} values, but are {offsets}.")
    return int(lengths.max(initial=0))


def for_each_step(rows: Array, offsets: Array, steps: int) -> Array:
    """Each window's row, once for each of its steps."""
    if is_tensor(rows):  # given the size, torch need not wait for the device to tell it
        return rows.repeat_interleave(offsets.diff(), dim=0, output_size=steps)
    offsets = np.asarray(offsets)
    longest_window(offsets, steps)  # for its check
    return rows.repeat(offsets[1:] - offsets[:-1], axis=0)


def padded_layout(ragged: Ragged, length: int | None) -> tuple[Array, Array]:
    """The mask of windows padded to `length`, and each step's place in that mask, flattened.

    Padding indexes by these numbers, since a mask would have to wait for a device to count it.
    """
    offsets, steps = ragged.offsets, ragged.values.shape[0]
    calls, longest = library(offsets), longest_window(offsets, steps)
    length = longest if length is None else checks.integer("length", length)
    if is_tensor(offsets) and calls.compiler.is_compiling():  # a graph cannot branch
        calls._check(longest <= length)  # noqa: SLF001 (its documented name)
    elif length < longest:
        raise ValueError(f"length is {length}, but the longest window has {longest} steps.")
    there = {"device": offsets.device} if is_tensor(offsets) else {}
    mask = calls.arange(length, **there) < ragged.lengths[:, None]
    gaps = calls.arange(mask.shape[0], **there) * length - offsets[:-1]
    return mask, calls.arange(steps, **there) + for_each_step(gaps, offsets, steps)


def pad(values: Array, mask: Array, places: Array, fill: float) -> Array:
    """`values` in a `padded_layout`. The other places are `fill`, or 0 if it cannot be held."""
    fill = fill if holds(values, fill) else 0
    shape = (mask.shape[0] * mask.shape[1], *values.shape[1:])
    if is_tensor(values):
        padded = values.new_full(shape, fill)
        indexable(padded)[places] = indexable(values)
    else:
        padded = np.full(shape, fill, values.dtype) if fill else np.zeros(shape, values.dtype)
        padded[places] = values
    return padded.reshape(*mask.shape, *shape[1:])


def pin(leaf: Any, offsets: dict[int, Any]) -> Any:
    """`leaf` in pinned memory, if it is numbers. `offsets` has those that are pinned, by id."""
    import torch

    if isinstance(leaf, Ragged):
        if is_text(leaf.values):
            return leaf
        if id(leaf.offsets) not in offsets:
            offsets[id(leaf.offsets)] = pin(leaf.offsets, offsets)
        return trusted(pin(leaf.values, offsets), offsets[id(leaf.offsets)])
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
    elif isinstance(leaf, list):
        return [map_leaves(lambda x: pin(x, offsets), item) for item in leaf]
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf


def holds(values: Array, fill: float) -> bool:
    """Whether `fill` is a value of that dtype, or rounds to one."""
    if fill == 0:
        return True
    name = str(values.dtype).removeprefix("torch.")
    if "float" in name:
        known = is_tensor(values) or values.dtype.kind == "f"  # numpy cannot ask JAX's bfloat16
        largest = float(library(values).finfo(values.dtype if known else np.float32).max)
        return not largest < abs(fill) < math.inf
    if is_text(values):
        return False
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    return low <= fill <= high and fill == int(fill)


_tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_offsets: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _joined(windows: Any) -> tuple[Array, Array]:
    """The values and offsets of a list of windows. The traces of a batch share offsets again."""
    if not isinstance(windows, list) or not windows:
        raise TypeError(f"expected offsets or a list of windows, but got {reprlib.repr(windows)}.")
    values = library(windows[0]).concatenate(windows)
    bounds = [0, *accumulate(map(len, windows))]
    offsets = like(np.array(bounds, np.int64), values)
    key = (_device(values), *bounds)
    if (known := _offsets.get(key)) is not None and known.tolist() == bounds:  # users may write
        return values, known
    _offsets[key] = offsets
    return values, offsets


def _as_tensor(offsets: Array) -> Any:
    """The one tensor that stands for a numpy array of offsets, since torch compares identities.

    The tensor keeps its array alive, so the array's id is not reused while the entry lasts.
    """
    import torch

    return _tensors.setdefault(id(offsets), torch.from_numpy(offsets))


def _device(array: Array) -> Any:
    return array.device if is_tensor(array) else None


def _noted(offsets: Array) -> int | None:
    version, longest = getattr(offsets, "longest_window", (None, None))
    return longest if version is not None and version == _version(offsets) else None


def _version(tensor: Any) -> int:
    """Autograd's count of a tensor's changes in place."""
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
