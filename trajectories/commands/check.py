"""`python -m trajectories check` holds this installation's results to plain numpy."""

import importlib
import pickle
import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..controllers import InsertSampleRatioController
from ..samplers.windows import BatchSampler, NStepBatchSampler
from ..traces.circular import CircularTraces
from ..traces.prioritized import CircularPrioritizedTraces
from ..trajectory import Trajectory
from ..transforms.device import ToDevice
from ..transforms.values import to_numpy

_EPISODE, _STEPS, _N, _GAMMA, _STACK = 10, 100, 3, 0.5, 2

#: A step's action is its time, and so says what all its other values must be.
_TIMES = np.arange(_STEPS, dtype=np.int64)
_ENDS = _TIMES % _EPISODE == _EPISODE - 1
_TERMINATED = _ENDS & (_TIMES // _EPISODE % 2 == 0)
_ROWS = _TIMES + _TIMES // _EPISODE  # an episode has one state more than it has steps


def _states() -> dict[str, Any]:
    random, rows = np.random.default_rng(0), _ROWS[-1] + 2
    return {
        "image": random.integers(256, size=(rows, 84, 84), dtype=np.uint8),
        "joints": random.standard_normal((rows, 7), np.float32),
    }


def _filled(spell: Callable[[Any], Any] = np.asarray, device: Any = None) -> CircularTraces:
    """A ring that has wrapped round, from arrays that went through `spell`."""
    traces, states = CircularPrioritizedTraces(64, device=device), _states()
    for t, row in enumerate(_ROWS):
        traces.push(
            state={name: spell(x[row]) for name, x in states.items()},
            next_state={name: spell(x[row + 1]) for name, x in states.items()},
            action=_TIMES[t],
            reward=float(t),
            terminated=_TERMINATED[t],
            truncated=bool(_ENDS[t] and not _TERMINATED[t]),
        )
    return traces


def _compare(name: str, got: Any, expected: Any) -> None:
    if got.dtype != expected.dtype or not np.array_equal(got, expected):
        raise ValueError(f"{name} differs from numpy's")


def _pushes(spell: Callable[[Any], Any], device: Any = None) -> None:
    filled = pickle.loads(pickle.dumps(_filled(spell, device))) if device else _filled(spell)
    times, traces = _TIMES[-len(filled) :], to_numpy(filled[:])
    _compare("action", traces["action"], times)
    _compare("reward", traces["reward"], times.astype(np.float32))
    _compare("terminated", traces["terminated"], _TERMINATED[times])
    for name, states in _states().items():
        _compare(f"state {name}", traces["state"][name], states[_ROWS[times]])
        _compare(f"next_state {name}", traces["next_state"][name], states[_ROWS[times] + 1])


def _batches(transform: ToDevice | None = None, prefetch: int = 0, device: Any = None) -> None:
    """They are large enough for several threads, and all are kept, so none may reuse another."""
    sampler = NStepBatchSampler(n=_N, gamma=_GAMMA, stack=_STACK, batch_size=256, seed=0)
    controller, states = InsertSampleRatioController(), _states()
    traces = _filled(device=device)
    with Trajectory(traces, sampler, controller, transform, prefetch=prefetch) as trajectory:
        controller.inserted = 8
        batches = list(trajectory)
    if len(batches) != 8:
        raise ValueError(f"8 batches were due, but {len(batches)} came")
    for batch in map(to_numpy, batches):
        t = batch.action
        steps = np.minimum(_N, _EPISODE - t % _EPISODE)
        reward = sum(_GAMMA**i * (t + i) * (i < steps) for i in range(_N))
        discount = _GAMMA**steps * ~_TERMINATED[t + steps - 1]
        _compare("reward", batch.reward, np.asarray(reward, np.float32))
        _compare("discount", batch.discount, discount.astype(np.float32))
        for trace, rows in ("state", _ROWS[t]), ("next_state", _ROWS[t] + steps):
            first = _ROWS[t - t % _EPISODE]
            stacks = np.maximum(rows[:, None] + np.arange(1 - _STACK, 1), first[:, None])
            for name, values in states.items():
                _compare(f"{trace} {name}", batch[trace][name], values[stacks])


def _transfer_rate(to_device: ToDevice) -> str:
    sample = Trajectory(_filled(), BatchSampler(batch_size=512), transform=to_device).sample
    nbytes, best = 2 * sample().state["image"].nbytes, np.inf
    for _ in range(5):
        begin = time.perf_counter()
        for _ in range(4):
            batch = sample()
        batch.next_state["image"][-1, -1, -1].item()  # which waits for the device
        best = min(best, (time.perf_counter() - begin) / 4)
    return f": {nbytes / best / 1e9:.1f} GB/s"


def versions() -> str:
    names = "trajectories", "numpy", "numba", "llvmlite", "torch"
    libraries = ", ".join(f"{x} {importlib.import_module(x).__version__}" for x in names)
    python = f"{platform.python_implementation()} {platform.python_version()}"
    if "t" in getattr(sys, "abiflags", ""):
        python += " (free-threaded)"
    return f"{libraries} and {python} on {platform.system()} {platform.machine()}"


def run(device: str) -> None:
    import torch

    print(versions())
    to_device = ToDevice(device)
    where = to_device.device
    print(f"device {where}", torch.cuda.get_device_name(where) if where.type == "cuda" else "")
    failures = 0
    tensor = partial(torch.tensor, device=where)
    trials: dict[str, Callable[[], Any]] = {
        "pushes of arrays": partial(_pushes, np.asarray),
        "pushes of strided arrays": partial(_pushes, lambda x: np.stack([x, x], -1)[..., 0]),
        f"pushes of tensors on {where}": partial(_pushes, tensor),
        "batches": _batches,
        f"batches on {where}": partial(_batches, to_device),
        f"prefetched batches on {where}": partial(_batches, to_device, prefetch=2),
        f"pushes into traces on {where}, and their checkpoint": partial(_pushes, tensor, where),
        f"batches from traces on {where}": partial(_batches, device=where),
        f"sampling images and sending them to {where}": partial(_transfer_rate, to_device),
    }
    for name, trial in trials.items():
        try:
            print(f"{'ok':8}{name}{trial() or ''}", flush=True)
        except Exception as error:
            print(f"{'FAILED':8}{name}: {error!r}", flush=True)
            failures += 1
    if failures:
        sys.exit(f"{failures} of these checks failed.")
