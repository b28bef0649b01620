"""Timing several things fairly on a machine whose speed drifts."""

import gc
import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def interleaved(
    functions: Mapping[str, Callable[[], Any]], rounds: int = 9, seconds: float = 0.03
) -> dict[str, float]:
    """Each function's median microseconds a call, over rounds in which they take turns."""
    calls = {}
    for name, function in functions.items():
        _time(function, 3)
        calls[name] = max(int(seconds / _time(function, 5)), 3)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    gc.collect()
    for _ in range(rounds):
        for name, function in functions.items():
            _time(function, calls[name] // 10 + 1)  # the one before has emptied the caches
            samples[name].append(_time(function, calls[name]))
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def _time(function: Callable[[], Any], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        _batch = function()  # held until the next has come, as in a training loop
    return (time.perf_counter() - began) / calls


def environment(*packages: str) -> dict[str, Any]:
    """The hardware, and the versions of those `packages` that are installed."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    installed = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    versions = {name: installed.get(name, "absent") for name in ("numpy", "numba", *packages)}
    cpu = models[0] if models else platform.processor()
    return {"cpu": cpu, "cores": os.cpu_count(), "python": platform.python_version()} | versions
