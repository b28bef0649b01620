"""An accelerator in name, and the CPU in fact. It notes what a real one would do, or do wrong.

Tensors hold real values. Each one's storage says which device it is on, or that it is pinned.
"""

import contextlib
import itertools
import threading
import weakref
from dataclasses import dataclass, field

import pytest
import torch
from torch.overrides import TorchFunctionMode

from trajectories.transforms import device as to_device

CPU = torch.device("cpu")
READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
COUNTS = {"nonzero", "masked_select", "unique"}  # the size of their result depends on values
INDEXES = {"__getitem__", "__setitem__", "index_copy_", "index_fill_", "index_select", "gather"}


@dataclass(eq=False)
class Stream:
    device: torch.device
    clock: itertools.count
    seen: dict = field(default_factory=dict)  # how far it has waited for each other stream

    def record_event(self):
        return self, next(self.clock)

    def wait_event(self, event):
        self.seen[event[0]] = event[1]


@dataclass
class Memory:
    stream: Stream
    time: int
    claimed: list = field(default_factory=list)


def memory_of(tensor):
    return getattr(tensor.untyped_storage(), "memory", None)


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def tensors_in(tree):
    if isinstance(tree, tuple | list):
        return [tensor for part in tree for tensor in tensors_in(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class Accelerator:
    """What has happened since it was `installed`.

    Attributes:
        copies: the stream of each copy from the host.
        sent, fetched: the bytes of each copy from the host, and to it.
        waits: the name of each call that made the host wait.
        faults: the reads that a real device could get wrong.
        pinned: the size of each allocation of pinned memory.
        live: the bytes held now, on the device and pinned.
        contexts: the devices that the process has begun to use.
        threads: the threads that used one.
    """

    def __init__(self):
        self.copies, self.waits, self.faults, self.pinned = [], [], [], []
        self.sent, self.fetched = [], []
        self.live, self.contexts, self.threads = {}, set(), set()
        self._clock, self._here = itertools.count(), threading.local()
        self._defaults, self._queued = {}, []

    def finish(self):
        """Let the queued copies happen, as late as they might."""
        if any(not torch.equal(source, then) for source, then in self._queued):
            self.faults.append("host memory changed during its copy")
        self._queued.clear()

    @contextlib.contextmanager
    def no_waits(self):
        self.waits.clear()
        yield
        assert self.waits == []

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch, Mode(self):
            self._patch(patch)
            yield self

    def _patch(self, patch):
        run, part_of = threading.Thread.run, torch.UntypedStorage.__getitem__

        def run_in_mode(thread):
            with Mode(self) if "prefetch" in thread.name else contextlib.nullcontext():
                run(thread)

        def part(storage, index):
            result = part_of(storage, index)
            if isinstance(index, slice):
                vars(result).update(vars(storage), borrowed=True)
            return result

        def record_stream(tensor, stream):  # torch skips a storage that its allocator did not make
            if not hasattr(tensor.untyped_storage(), "borrowed"):
                memory_of(tensor).claimed.append(stream)

        patch.setattr(torch.Tensor, "record_stream", record_stream, raising=False)
        patch.setattr(threading.Thread, "run", run_in_mode)
        patch.setattr(torch.UntypedStorage, "__getitem__", part)
        patch.setattr(torch.cuda, "Stream", lambda device: Stream(device, self._clock))
        patch.setattr(torch.cuda, "current_stream", self._current)
        patch.setattr(torch.cuda, "stream", self._on_stream)
        patch.setattr(torch.cuda, "device", self._on_device)
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(to_device, "_side_stream", to_device._side_stream.__wrapped__)

    def _device(self):
        return getattr(self._here, "device", torch.device("cuda:0"))  # as a new thread's is

    def _current(self, device):
        default = self._defaults.setdefault(device, Stream(device, self._clock))
        return vars(self._here).get(str(device), default)

    @contextlib.contextmanager
    def _on_device(self, device):
        before, self._here.device = self._device(), device
        yield
        self._here.device = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        vars(self._here)[str(stream.device)] = stream
        yield
        del vars(self._here)[str(stream.device)]
        self.contexts.add(self._device())  # torch sets that device's stream again

    def _hold(self, tensor, **marks):
        storage, key = tensor.untyped_storage(), next(self._clock)
        vars(storage).update(marks)
        self.live[key] = storage.nbytes()
        weakref.finalize(storage, self.live.pop, key)
        return tensor

    def pin(self, tensor):
        self.pinned.append(tensor.nbytes)
        return self._hold(tensor, pinned=True)

    def place(self, tensor, device):
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        self.contexts.add(device)
        self.threads.add(threading.current_thread())
        return self._hold(tensor, memory=Memory(self._current(device), next(self._clock)))

    def read(self, name, memory):
        stream = self._current(memory.stream.device)
        if stream is not memory.stream:
            if stream.seen.get(memory.stream, -1) < memory.time:
                self.faults.append(f"{name} does not wait for the stream that writes its input")
            if stream not in memory.claimed:
                self.faults.append(f"{name} reads memory that another stream may reuse")

    def move(self, tensor, device, dtype, non_blocking):
        memory, converted = memory_of(tensor), tensor.to(dtype or tensor.dtype, copy=True)
        if memory is not None:
            self.read("to", memory)
            if device == CPU:
                self.waits.append("a copy to the host")
                self.fetched.append(tensor.nbytes)
                return converted
        else:
            self.copies.append(self._current(device))
            self.sent.append(tensor.nbytes)
            if non_blocking and is_pinned(tensor) and converted.dtype == tensor.dtype:
                raw = tensor.detach().reshape(-1).view(torch.uint8)
                self._queued.append((raw, raw.clone()))
            else:
                self.waits.append("a copy from the host")
        return self.place(converted, device)


class Mode(TorchFunctionMode):
    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, name, kwargs = self.accelerator, function.__name__, dict(kwargs or {})
        inputs = tensors_in([args, list(kwargs.values())])
        memories = [memory for x in inputs if (memory := memory_of(x))]
        here = memories[0].stream.device if memories else CPU
        if name == "__get__":
            known = {"device": here} | {f"is_{x}": here.type == x for x in ("cpu", "cuda", "mps")}
            attribute = getattr(function.__self__, "__name__", None)
            return known[attribute] if attribute in known else function(*args)
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "numpy" and memories and kwargs.get("force"):
            return gpu.move(args[0].detach(), CPU, None, False).numpy()
        if name == "pin_memory":
            return args[0] if is_pinned(args[0]) else gpu.pin(args[0].clone())

        target = kwargs.pop("device", None)
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            target, args = args[1], (args[0], *args[2:])
        target = torch.device("cpu" if name == "cpu" else target or here)
        target = target if target == CPU else torch.device(target.type, target.index or 0)
        if name in ("to", "cpu", "as_tensor", "tensor") and target != here:
            dtype = kwargs.get("dtype")
            return gpu.move(torch.as_tensor(args[0]), target, dtype, kwargs.get("non_blocking"))
        if name == "copy_" and memory_of(args[0]) and not memory_of(args[1]):
            gpu.move(args[1], here, args[0].dtype, kwargs.get("non_blocking"))
            return function(*args)
        if kwargs.pop("pin_memory", False):
            return gpu.pin(function(*args, **kwargs))
        if memories:
            self.check(name, args, kwargs, inputs)
        result = function(*args, **kwargs)
        new = [x for x in tensors_in(result) if memory_of(x) is None and target != CPU]
        if new or name in READS:
            for memory in memories:
                gpu.read(name, memory)
        for tensor in new:
            gpu.place(tensor, target)
        return result

    def check(self, name, args, kwargs, inputs):
        """Of a call that has a tensor on the device."""
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        by_tensor = tensors_in(indices) or name in INDEXES - {"__getitem__", "__setitem__"}
        if by_tensor and args[0].dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise NotImplementedError(f"{name} is not implemented for {args[0].dtype}")
        if not indices and any(memory_of(x) is None and x.ndim for x in inputs):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if (
            name in READS | COUNTS
            or (name == "repeat_interleave" and "output_size" not in kwargs)
            or any(isinstance(x, list) for x in indices)
            or any(x.dtype == torch.bool or memory_of(x) is None for x in tensors_in(indices))
            or (name == "__setitem__" and by_tensor and not tensors_in(args[2]))
        ):
            self.accelerator.waits.append(name)
