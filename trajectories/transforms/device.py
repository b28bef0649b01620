"""The device stage: everything becomes a tensor on one device."""

from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy
from .._util.devices import find_device
from .._util.parts import built_in, is_built_in
from .._util.trees import Path, is_branch, walk
from ..batch import Batch, batch_of
from ..kernels.tables import DTYPES
from ..ragged import Ragged, trusted
from .base import Mode, Stage, Transform
from .values import dtype_name, map_arrays, shareable

if TYPE_CHECKING:
    from torch import Tensor

_ndarray = np.ndarray


@built_in
class ToDevice(Transform):
    """Turns every array of a batch, dict, tuple or list, to any depth, into a tensor on `device`.

    None, text and Python's own numbers pass through. On the CPU, tensors share the arrays' memory.
    To CUDA, arrays cross in one copy from pinned memory, and the call does not wait for it. That
    path has not been run on a GPU.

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
        self._from_numpy = torch.from_numpy
        self._on_cpu = self._target.type == "cpu"
        self._uncast = {x for x in DTYPES if x.kind != "f" or self._dtype in (None, x.name)}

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
        if self._on_cpu and type(batch) is Batch:  # the hot path: plain, and fit to share
            from_numpy, uncast, traces = self._from_numpy, self._uncast, batch.__dict__.copy()
            offsets = shared = None
            try:
                for name, trace in traces.items():
                    if type(trace) is dict and all(type(x) is _ndarray for x in trace.values()):
                        traces[name] = vars(self(batch_of(trace.copy())))
                        continue
                    x = trace.values if type(trace) is Ragged else trace
                    if not (type(x) is _ndarray and x.flags.carray and x.dtype in uncast):
                        break
                    traces[name] = from_numpy(x)
                    if x is not trace:
                        if offsets is None:
                            offsets, shared = trace.offsets, from_numpy(shareable(trace.offsets))
                        if trace.offsets is not offsets:
                            break
                        traces[name] = trusted(traces[name], shared)
                else:
                    return batch_of(traces)
            except (TypeError, ValueError):
                pass
        if self._target.type != "cuda":
            return self._cast(map_arrays(self._move, batch))
        from .pinned import send

        return self._cast(send(batch, self._target)[0])

    def apply(self, array: Array) -> Array:
        """The array as a tensor on the device."""
        return self(array)

    def inverse(self, action: Any) -> Any:
        """Every array of `action` on `orig_device`, or as numpy. The copy is complete on return."""
        if self._origin is None:
            return map_arrays(as_numpy, action)
        return map_arrays(lambda array: self._tensor(array).to(self._origin), action)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What "auto" means is decided anew."""
        vars(self).update(state)
        ToDevice.__init__(self, self._device, self._dtype, self._orig_device)

    def run_in_mode(self, batch: Any, mode: Mode) -> Any:
        return ToDevice.__call__(self, batch)

    def _tensor(self, array: Array) -> Any:
        return self._from_numpy(shareable(array)) if type(array) is _ndarray else array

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

    def _move(self, array: Array) -> Any:
        tensor = self._tensor(array)
        if self._target.type == "mps" and tensor.is_floating_point() and tensor.itemsize == 8:
            tensor = tensor.float()  # MPS has no float64
        return tensor.to(self._target)


def on_host(stages: list[Stage]) -> list[Stage]:
    """Stages for a result that only the host reads. A user's own may need the device."""
    if not all(map(is_built_in, stages)):
        return stages
    return [ToDevice("cpu", x.get_config()["dtype"]) if type(x) is ToDevice else x for x in stages]
