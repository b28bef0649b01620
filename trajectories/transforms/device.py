"""The device stage: everything becomes a tensor on one device."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, is_tensor, on_device
from .._util.devices import allocate, block_of, find_device, narrowed
from .._util.parts import built_in, is_built_in
from .._util.trees import Path, is_branch, walk
from ..batch import Batch
from ..ragged import Ragged
from ..traces.storage.memory import round_up
from .base import Mode, Stage, Transform
from .values import as_tensor, check_dtype_on, dtype_name, map_arrays

if TYPE_CHECKING:
    from torch import Tensor


@built_in
class ToDevice(Transform):
    """Turns every array of a batch, dict, tuple or list, to any depth, into a tensor on `device`.

    None, text and Python's own numbers pass through. On the CPU, tensors share the arrays' memory.
    To CUDA, arrays cross in one copy from pinned memory, and the call does not wait for it. That
    path has not been run on a GPU. MPS has no float64, so there it becomes float32.

    On the CPU it copies only read-only arrays and layouts that torch lacks. On CUDA, a batch's
    tensors are parts of one allocation, which lives as long as any of them. `record_stream` has no
    effect on them, and they cannot go through `torch.multiprocessing`: use a `clone()` of each for
    either. A tensor that is pinned already crosses as it is, so leave it unchanged until then.

    What does wait for a GPU: `to_torch(x, device=...)`, and indexing or iterating a `Ragged`.
    Padding and the returns wait inside `torch.compile`, or if the offsets were made or changed
    there. Inside a function of your own, a `ToDevice` is hidden from prefetching and runs on its
    thread. MPS can abort the process then.

    Args:
        device: "auto" (the accelerator if there is one, else the CPU), a string or a
            `torch.device`.
        dtype: a floating dtype, for the floating traces only. A batch's `discount` and `weight`
            stay float32 if it is narrower, since bfloat16 rounds 0.999 to 1.
        orig_device: where `inverse` takes actions; by default, to numpy.
    """

    def __init__(self, device: Any, dtype: Any = None, orig_device: Any = None) -> None:
        import torch

        self._target = find_device(device)
        self._kind = self._target.type  # which torch spells anew each time
        self._origin = None if orig_device is None else find_device(orig_device)
        self._device = str(device)
        self._orig_device = None if orig_device is None else str(orig_device)
        self._dtype = None if dtype is None else dtype_name(dtype)
        if self._dtype is not None and "float" not in self._dtype:
            raise ValueError(
                f"dtype casts the floating traces, so it must be a float, but got {dtype!r}. "
                "Use Cast for others."
            )
        self._floats: Any = None if self._dtype is None else getattr(torch, self._dtype)
        check_dtype_on(self._target, self._floats)

    @property
    def device(self) -> Any:
        """The `torch.device` that the tensors are on."""
        return self._target

    @overload
    def __call__(self, batch: Batch) -> Batch: ...
    @overload
    def __call__(self, batch: Ragged) -> Ragged: ...
    @overload
    def __call__(self, batch: "NDArray[Any] | Tensor") -> "Tensor": ...
    @overload
    def __call__(self, batch: Any) -> Any: ...
    def __call__(self, batch: Any) -> Any:
        if self._kind == "cuda":
            return self._cast(_send(batch, self._target)[0])
        move = _to_cpu if self._kind == "cpu" else functools.partial(_move, self._target)
        return self._cast(map_arrays(move, batch))

    def apply(self, array: Array) -> Array:
        """The array as a tensor on the device."""
        return self(array)

    def inverse(self, action: Any) -> Any:
        """Every array of `action` on `orig_device`, or as numpy. The copy is complete on return."""
        if self._origin is None:
            return map_arrays(as_numpy, action)
        return map_arrays(functools.partial(_move, self._origin), action)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What "auto" means is decided anew."""
        vars(self).update(state)
        ToDevice.__init__(self, self._device, self._dtype, self._orig_device)

    def run_in_mode(self, batch: Any, mode: Mode) -> Any:
        return ToDevice.__call__(self, batch)

    def leaves_host(self) -> bool:
        return self._kind != "cpu"

    def allocator(self) -> Callable[[int], Any] | None:
        return allocate if self._kind == "cuda" and is_built_in(self) else None

    def send_ahead(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """To CUDA, the batch crosses at once, on a side stream."""
        import torch

        device = self._target
        if device.type != "cuda" or not is_built_in(self):
            return super().send_ahead(make)
        with torch.cuda.device(device):  # a new thread is on GPU 0, and would make a context there
            batch, side = make(), _side_stream(device)
            with torch.cuda.stream(side):
                batch, allocated = _send(batch, device)
                arrived = side.record_event()

        def receive() -> Any:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(arrived)
            for memory in allocated:  # or it would return to the side stream while kernels read it
                memory.record_stream(stream)
            return batch

        return receive

    def _cast(self, tree: Any) -> Any:
        if self._floats is None:
            return tree
        kept: set[Path] = set()

        def opens(path: Path, node: Any) -> bool:
            if isinstance(node, Batch) and self._floats.itemsize < 4:
                kept.update([(*path, "discount"), (*path, "weight")])
            return isinstance(node, list) or is_branch(path, node)

        def cast(tensor: Any) -> Any:
            return tensor.to(self._floats) if tensor.is_floating_point() else tensor

        return walk(lambda path, x: x if path in kept else map_arrays(cast, x), tree, (), opens)


def on_host(stages: list[Stage]) -> list[Stage]:
    """Stages for a result that only the host reads. A user's own may need the device."""
    if not all(map(is_built_in, stages)):
        return stages
    return [ToDevice("cpu", x.get_config()["dtype"]) if type(x) is ToDevice else x for x in stages]


def _to_cpu(array: Array) -> Any:
    return as_tensor(array) if isinstance(array, np.ndarray) else array.cpu()


def _move(device: Any, array: Array) -> Any:
    tensor = as_tensor(array) if isinstance(array, np.ndarray) else array
    return narrowed(tensor, device).to(device)


def _send(tree: Any, device: Any) -> tuple[Any, list["Tensor"]]:
    """`tree` with its arrays on `device`, and the memory that was allocated there for them.

    The copies are queued on the current stream. Whatever was not pinned may be changed on return.
    """
    arrays: list[Array] = []
    map_arrays(arrays.append, tree)
    packed = iter(_pack([x for x in arrays if not (is_tensor(x) or block_of(x))]))
    allocated: dict[Any, Tensor] = {}

    def move(array: Array) -> Any:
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


def _pack(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Copies of `arrays` in one new block."""
    if not arrays:
        return []
    *offsets, nbytes = accumulate((round_up(x.nbytes) for x in arrays), initial=0)
    room, copies = allocate(nbytes), []
    for array, offset in zip(arrays, offsets, strict=True):
        copies.append(np.ndarray(array.shape, array.dtype.name, room, offset))
        as_tensor(copies[-1]).copy_(as_tensor(array))  # on torch's threads, if it is large
    return copies


@functools.cache
def _side_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)
