"""Crossing between the host and a torch device. torch is imported by the calls that need it.

A copy's cost is mostly its launch, so arrays cross together. To CUDA that is in a block of pinned
memory, which nothing waits for:

    block   | state        | action  | reward  |

A block is used once. torch's allocator reuses its memory, and never while a copy still reads it.
"""

import functools
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.tables import DTYPES
from .arrays import is_tensor, library


def find_device(device: Any) -> Any:
    """The `torch.device` that tensors sent to `device` report, if this machine has it."""
    import torch

    if not isinstance(device, str | torch.device):
        raise TypeError(
            f"a device must be 'auto', a string or a torch.device, but got {reprlib.repr(device)}."
        )
    if device == "auto":
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} is not available here: {reason}") from None


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The one that holds a torch dtype's numbers, if traces can. It is `as_numpy`'s choice."""
    wider = np.dtype(np.float32) if dtype.is_floating_point else None
    return next((each for each in DTYPES if torch_dtype(each) is dtype), wider)


def dtype_on(device: Any, dtype: Any) -> Any:
    """The numpy or torch dtype that stands for `dtype` there: MPS has no float64."""
    if device.type != "mps":
        return dtype
    if isinstance(dtype, np.dtype):
        return np.dtype(np.float32) if dtype.name == "float64" else dtype
    torch = sys.modules["torch"]
    return torch.float32 if dtype is torch.float64 else dtype


def narrowed(array: Any, device: Any) -> Any:
    """An array or a tensor, where it is, in a dtype that `device` has."""
    if is_tensor(array):
        return array.to(dtype_on(device, array.dtype)) if device.type == "mps" else array
    array = np.asarray(array)
    return array.astype(dtype_on(device, array.dtype), copy=False)


def is_ordinary(value: Any) -> bool:
    """Whether it is a plain, dense tensor of real numbers."""
    return (
        is_tensor(value)
        and type(value) in ((torch := library(value)).Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
        and numpy_dtype(value.dtype) is not None
    )


class Block:
    """The owner of pinned bytes, which every array in them leads back to."""

    def __init__(self, nbytes: int) -> None:
        import torch

        self.host = torch.empty(max(nbytes, 1), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._address = self.host.data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "data": (self._address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def span(self, array: NDArray[Any]) -> slice:
        begin = array.ctypes.data - self._address
        return slice(begin, begin + array.nbytes)

    def part(self, sent: Any, array: NDArray[Any]) -> Any:
        """The tensor of one of its arrays, in the copy `sent`.

        Each gets a storage of its own. Among views of one storage, autograd and torch.compile take
        a change in place to one for a change to all.
        """
        tensor = library(sent).empty(0, dtype=torch_dtype(array.dtype), device=sent.device)
        return tensor.set_(sent.untyped_storage()[self.span(array)], 0, array.shape)


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """The bytes of a new block."""
    return np.asarray(Block(nbytes))


def block_of(array: NDArray[Any]) -> Block | None:
    owner = getattr(array.base, "base", None)
    return owner if type(owner) is Block and array.flags.carray else None


def upload(arrays: Sequence[NDArray[Any]], device: Any) -> list[Any]:
    """These arrays as tensors there. For CUDA they lie in one block, and the CPU shares them."""
    if device.type != "cuda" or (block := block_of(arrays[0])) is None:
        return [sys.modules["torch"].from_numpy(narrowed(x, device)).to(device) for x in arrays]
    end = max(block.span(array).stop for array in arrays)
    sent = block.host[: max(end, 1)].to(device, non_blocking=True)
    return [block.part(sent, array) for array in arrays]


def download(tensors: Sequence[Any]) -> list[NDArray[Any]]:
    """Ordinary tensors of one device as arrays, for one copy and one wait."""
    if not tensors:
        return []
    torch, dtypes = library(tensors[0]), [np.dtype(numpy_dtype(x.dtype)) for x in tensors]
    plain = (
        x.detach().resolve_neg().to(torch_dtype(t)) for x, t in zip(tensors, dtypes, strict=True)
    )
    pieces = [x.unsqueeze(-1).view(torch.uint8).reshape(-1) for x in plain]
    joined, arrays = torch.cat(pieces).cpu().numpy(), []
    for tensor, piece, dtype in zip(tensors, pieces, dtypes, strict=True):
        own, joined = joined[: len(piece)], joined[len(piece) :]
        arrays.append(own.copy().view(dtype).reshape(tensor.shape))
    return arrays
