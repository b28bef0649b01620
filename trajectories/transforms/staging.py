"""Sending arrays to a device through reused host buffers. Importing this imports torch.

A batch's small arrays are packed into one buffer and cross in one copy, since a copy's cost is
mostly its launch. Each large array crosses alone, while the host fills the buffer for the next.

    buffer   | state        | action  | reward  |      each begins on a multiple of ALIGNMENT
"""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..traces.memory import round_up

ALIGNMENT = 256  # as CUDA's own allocations have
LARGE = 1 << 19  # bytes, from which an array crosses alone
MOST_BUFFERS = 8


class Link:
    """The way to a device whose copies are complete when they return."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Host bytes to copy from."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def copy(self, host: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """A copy on the device, and the event until which `host` must not change, if any."""
        return host.to(self.device, copy=True), None


class PinnedLink(Link):
    """The way to a CUDA device: copies are queued on the calling thread's current stream."""

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, host: torch.Tensor) -> tuple[torch.Tensor, Any]:
        block = host.to(self.device, non_blocking=True)
        return block, torch.cuda.current_stream(self.device).record_event()


class _Buffer(NamedTuple):
    host: torch.Tensor
    bytes: NDArray[np.uint8]  # the same memory
    copied: Any  # the event that ends its last copy


class Stager:
    """Packs arrays into host buffers, none of which is rewritten while its copy is in flight."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._buffers: list[_Buffer] = []  # oldest first; one that is being filled is not here

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """A contiguous tensor on the device for each array, which may be changed on return."""
        small = [array for array in arrays if array.nbytes < LARGE]
        packed = iter(self._send_together(small) if small else ())
        return [next(packed) if x.nbytes < LARGE else self._send_together([x])[0] for x in arrays]

    def _send_together(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        offsets = [0]
        for array in arrays:
            offsets.append(offsets[-1] + round_up(max(array.nbytes, 1), ALIGNMENT))
        nbytes = offsets.pop()
        buffer = self._take(nbytes)
        for array, offset in zip(arrays, offsets, strict=True):
            place = np.ndarray(array.shape, array.dtype, buffer.bytes, offset)
            if array.nbytes < LARGE:
                place[...] = array
            else:  # torch shares the copy among its threads
                torch.from_numpy(place).copy_(torch.from_numpy(array))
        block, copied = self._link.copy(buffer.host[:nbytes])
        with self._lock:
            self._buffers.append(_Buffer(buffer.host, buffer.bytes, copied))

        typed = {dtype: block.view(_torch_dtype(dtype)) for dtype in {x.dtype for x in arrays}}
        # `.data` gives each tensor a version counter of its own. With the block's, changing one
        # trace in place would make autograd refuse every graph that had saved another.
        return [
            typed[x.dtype].as_strided(x.shape, _strides(x.shape), offset // x.itemsize).data
            for x, offset in zip(arrays, offsets, strict=True)
        ]

    def _take(self, nbytes: int) -> _Buffer:
        """The smallest idle buffer that fits, or a new one, or else the oldest once it is idle."""
        with self._lock:
            buffers = self._buffers
            fitting = sorted((len(x.bytes), i) for i, x in enumerate(buffers))
            for size, i in fitting:
                if size >= nbytes and (buffers[i].copied is None or buffers[i].copied.query()):
                    return buffers.pop(i)
            oldest = buffers.pop(0) if len(buffers) >= MOST_BUFFERS else None
        if oldest is not None:
            if oldest.copied is not None:
                oldest.copied.synchronize()
            if len(oldest.bytes) >= nbytes:
                return oldest
        host = self._link.allocate(1 << (nbytes - 1).bit_length())  # ragged batches vary in size
        return _Buffer(host, host.numpy(), None)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.lru_cache(256)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
