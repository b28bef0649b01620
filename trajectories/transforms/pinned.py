"""Sending a batch to a CUDA device in one copy that nothing waits for. It imports torch."""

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
from .._util.devices import allocate, block_of
from ..traces.storage.memory import round_up
from .values import map_arrays, shareable

_LARGE = 1 << 19  # bytes, from which torch's threads copy faster than numpy
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def send(tree: Any, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
    """`tree` with its arrays on `device`, and the memory that was allocated there for them.

    The copies are queued on the current stream. Whatever was not pinned may be changed on return.
    """
    arrays: list[Array] = []
    map_arrays(arrays.append, tree)
    packed = iter(_pack([x for x in arrays if not (is_tensor(x) or block_of(x))]))
    allocated: dict[Any, torch.Tensor] = {}

    def move(array: Array) -> torch.Tensor:
        if is_tensor(array):
            if array.device != device:
                array = on_device(array, device)
                allocated[id(array)] = array.values() if array.is_nested else array
            return array
        array = array if block_of(array) else next(packed)
        block = array.base.base
        if block not in allocated:
            allocated[block] = block.host.to(device, non_blocking=True)
        return block.part(allocated[block], array)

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
