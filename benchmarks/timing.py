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
PATIENCE = 10  # seconds, after which a run begins no further round

Run = Callable[[], Any]


class Timings(list[dict[str, float]]):
    """Microseconds a call by name, for each of several runs."""

    def time(self, name: str) -> float:
        return statistics.median(run[name] for run in self)

    def get(self, name: str) -> float | None:
        return self.time(name) if name in self[0] else None

    def ratio(self, name: str, reference: str) -> float:
        """Taken within each run, so that a drift between runs cancels."""
        return statistics.median(run[name] / run[reference] for run in self)


def repeated(
    functions: Mapping[str, Run], runs: int = 3, rounds: int = 9, seconds: float = 0.03
) -> Timings:
    return Timings(interleaved(functions, rounds, seconds) for _ in range(runs))


def interleaved(
    functions: Mapping[str, Run], rounds: int = 9, seconds: float = 0.03
) -> dict[str, float]:
    """Each function's median microseconds a call, over rounds in which they take turns."""
    calls = {name: _calls_within(function, seconds) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    gc.collect()
    deadline = time.perf_counter() + PATIENCE
    for _ in range(rounds):
        for name, function in functions.items():
            if calls[name] > 1:
                _time(function, calls[name] // 10 + 1)  # the one before has emptied the caches
            samples[name].append(_time(function, calls[name]))
        if time.perf_counter() > deadline:
            break
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def _calls_within(function: Run, seconds: float) -> int:
    """How many calls make a turn: at least three, unless one alone takes 50 ms."""
    if all(_time(function, 1) > 0.05 for _ in range(2)):
        return 1
    _time(function, 2)
    return max(int(seconds / _time(function, 5)), 3)


def _time(function: Run, calls: int) -> float:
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
