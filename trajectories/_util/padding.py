"""Padding the windows that offsets describe, and knowing the longest without asking a device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels import padding as kernels
from ..kernels.native.jit import entry
from ..kernels.native.tensors import version_of
from . import checks
from .arrays import Array, indexable, is_tensor, library


def checked_offsets(offsets: Array, steps: int) -> tuple[NDArray[np.int64], int]:
    """Offsets on the host as a kernel takes them, and the longest window. Users may write them."""
    bounds = np.ascontiguousarray(offsets, np.int64)
    longest = entry(kernels.longest)(bounds) if bounds.ndim == 1 else -1
    if longest < 0 or bounds[-1] != steps:
        raise ValueError(f"offsets must rise from 0 to the {steps} values, but are {bounds}.")
    return bounds, longest


def keep_longest(offsets: Array, moved: Array) -> Array:
    """`moved`. If it is `offsets` sent from the host to a device, it notes the longest window."""
    if is_tensor(moved) and not moved.is_cpu and getattr(offsets, "is_cpu", True):
        moved.longest_window = version_of(moved), int(np.diff(np.asarray(offsets)).max(initial=0))
    return moved


def join_offsets(pieces: list[Array]) -> Array:
    """Those of all these windows, in order. If each piece noted its longest, so do they."""
    lengths = [pieces[0][:1], *(piece[1:] - piece[:-1] for piece in pieces)]
    joined = library(pieces[0]).concatenate(lengths).cumsum(0)
    noted = [longest for piece in pieces if (longest := _noted(piece)) is not None]
    if len(noted) == len(pieces):
        joined.longest_window = version_of(joined), max(noted)
    return joined


def longest_window(offsets: Any) -> int:
    """The steps of a tensor's longest window. It waits for a device only if none was noted."""
    may_be_noted = not (offsets.is_cpu or library(offsets).compiler.is_compiling())
    if may_be_noted and (longest := _noted(offsets)) is not None:
        return longest
    return int(offsets.diff().max()) if offsets.shape[0] > 1 else 0


def _noted(offsets: Array) -> int | None:
    version, longest = getattr(offsets, "longest_window", (None, None))
    return longest if version is not None and version == version_of(offsets) else None


def padder(offsets: Array, steps: int, length: int | None) -> "ArrayPadder | TensorPadder":
    """What pads all the traces that have these offsets, over so many steps, to `length`."""
    length = None if length is None else checks.integer("length", length)
    return (TensorPadder if is_tensor(offsets) else ArrayPadder)(offsets, steps, length)


class ArrayPadder:
    def __init__(self, offsets: Array, steps: int, length: int | None) -> None:
        self._offsets, longest = checked_offsets(offsets, steps)
        self._length = _enough(length, longest)
        self.mask = np.zeros((len(self._offsets) - 1, self._length), bool)
        entry(kernels.mark_steps)(self._offsets, self._length, self.mask)

    def pad(self, values: Array, fill: float) -> Array:
        values = np.ascontiguousarray(values)
        shape, dtype = self.mask.shape + values.shape[1:], values.dtype
        padded = np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)
        if dtype.hasobject:
            padded[self.mask] = values
        elif nbytes := values.nbytes:
            width = nbytes // len(values)
            entry(kernels.spread)(self._offsets, self._length, width, values, padded)
        return padded


class TensorPadder:
    """It indexes by number: a mask would have to wait for the device to count it."""

    def __init__(self, offsets: Any, steps: int, length: int | None) -> None:
        torch, device, longest = library(offsets), offsets.device, longest_window(offsets)
        if length is not None and torch.compiler.is_compiling():  # a graph cannot branch
            torch._check(longest <= length)  # noqa: SLF001 (its documented name)
        else:
            length = _enough(length, longest)
        lengths = offsets.diff()
        self.mask = torch.arange(length, device=device) < lengths[:, None]
        if offsets.is_cpu and not torch.compiler.is_compiling():  # here counting is quicker
            self._places = self.mask.view(-1).nonzero().view(-1)
            return
        gaps = torch.arange(lengths.shape[0], device=device) * length - offsets[:-1]
        gaps = gaps.repeat_interleave(lengths, output_size=steps)
        self._places = torch.arange(steps, device=device) + gaps

    def pad(self, values: Any, fill: float) -> Any:
        padded = values.new_full((*self.mask.shape, *values.shape[1:]), fill)
        indexable(padded).flatten(0, 1).index_copy_(0, self._places, indexable(values))
        return padded


def _enough(length: int | None, longest: int) -> int:
    if length is not None and length < longest:
        raise ValueError(f"length is {length}, but the longest window has {longest} steps.")
    return longest if length is None else length
