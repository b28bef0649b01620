"""Sending a batch to a CUDA device in one copy that nothing waits for. It imports torch.

A copy's cost is mostly its launch, so arrays cross together, in a block of pinned memory:

    block   | state        | action  | reward  |

A block is used once. torch's allocator reuses its memory, and never while a copy still reads it.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Array, is_tensor, on_device
from ..traces.storage.memory import round_up
from .values import map_arrays, shareable

_LARGE = 1 << 19  # bytes, from which torch's threads copy faster than numpy
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class _Block:
    """The owner of pinned bytes, which every array in them leads back to."""

    def __init__(self, nbytes: int) -> None:
        self.host = torch.empty(max(nbytes, 1), dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address = self.host.data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Bytes whose arrays `send` has no need to copy on the host."""
    return np.asarray(_Block(nbytes))


def send(tree: Any, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
    """`tree` with its arrays on `device`, and the memory that was allocated there for them.

    The copies are queued on the current stream. Whatever was not pinned may be changed on return.
    """
    arrays: list[Array] = []
    map_arrays(arrays.append, tree)
    packed = iter(_pack([x for x in arrays if not (is_tensor(x) or _block_of(x))]))
    allocated: dict[Any, torch.Tensor] = {}

    def move(array: Array) -> torch.Tensor:
        if is_tensor(array):
            if array.device != device:
                array = on_device(array, device)
                allocated[id(array)] = array.values() if array.is_nested else array
            return array
        array = array if _block_of(array) else next(packed)
        block = array.base.base
        if block not in allocated:
            allocated[block] = block.host.to(device, non_blocking=True)
        # Each gets a storage of its own, over its part of the block. Among views of one storage,
        # autograd and torch.compile take a change in place to one for a change to all.
        begin = array.ctypes.data - block.address
        part = allocated[block].untyped_storage()[begin : begin + array.nbytes]
        tensor: Any = torch.empty(0, dtype=_torch_dtype(array.dtype), device=device)
        return tensor.set_(part, 0, array.shape)

    return map_arrays(move, tree), list(allocated.values())


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """Let this thread allocate while another captures a CUDA graph, which by default fails both."""
    exchange, mode = _capture_mode_exchange(), ctypes.pointer(ctypes.c_int(_THREAD_LOCAL))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


@functools.cache
def _capture_mode_exchange() -> Any:
    """The driver's call that swaps a thread's mode with the one given. torch does not offer it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:  # as with ROCm
        return lambda mode: None
    return driver.cuThreadExchangeStreamCaptureMode


def _block_of(array: NDArray[Any]) -> _Block | None:
    owner = getattr(array.base, "base", None)
    return owner if type(owner) is _Block and array.flags.carray else None


def _pack(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Copies of `arrays` in one new block."""
    if not arrays:
        return []
    *offsets, nbytes = accumulate((round_up(x.nbytes) for x in arrays), initial=0)
    room, copies = allocate(nbytes), []
    for array, offset in zip(map(shareable, arrays), offsets, strict=True):
        copies.append(copy := np.ndarray(array.shape, array.dtype, room, offset))
        if array.nbytes < _LARGE:
            copy[...] = array
        else:
            torch.from_numpy(copy).copy_(torch.from_numpy(array))
    return copies


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)
