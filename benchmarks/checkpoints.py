"""Saving, loading and mapping 2 GB, on Linux: `python -m benchmarks.checkpoints [FOLDER]`."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import trajectories as tj

from . import work

SIZE = 2 * 10**9
PRIVATE_CAP = 400 * 10**6


def status(field: str) -> int:
    lines = map(str.split, Path("/proc/self/status").read_text().splitlines())
    return next(1024 * int(line[1]) for line in lines if line[0] == f"{field}:")


def measured(action: Callable[[], Any]) -> tuple[float, int]:
    """The seconds that `action` takes, and what it adds to the peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, began = status("VmRSS"), time.perf_counter()
    _result = action()
    return time.perf_counter() - began, status("VmHWM") - before


def numpy_save(path: Path, array: Any) -> None:
    with path.open("wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def compare(title: str, steps: work.Steps, folder: Path) -> None:
    probe = tj.CircularTraces(1000)
    probe.extend(**next(steps.episodes())._asdict())
    probe.save(folder / "probe")
    tj.load(folder / "probe")  # so that no kernel is compiled on the clock
    traces = tj.CircularTraces(SIZE * 1000 // probe.nbytes)
    while not traces.full:
        traces.extend(**steps._asdict())
    array, path = np.ones(traces.nbytes, np.uint8), folder / title

    rounds = []
    for _ in range(3):
        path.unlink(missing_ok=True)
        baseline, _ = measured(lambda: numpy_save(folder / "array", array))
        (folder / "array").unlink()
        save, save_peak = measured(lambda: traces.save(path))
        load, load_peak = measured(lambda: tj.load(path))
        extra = save_peak / traces.nbytes, load_peak / traces.nbytes - 1
        rounds.append((baseline, save / baseline, load / baseline, *extra))
    baseline, save, load, save_peak, load_peak = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{title}, {traces.nbytes / 1e9:.1f} GB: numpy.save and a sync take {baseline:.2f} s; "
        f"save {save:.2f}× that, peak memory {save_peak:+.1%}; load {load:.2f}×, {load_peak:+.1%}"
    )


def sample_under_a_cap(path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (PRIVATE_CAP, PRIVATE_CAP))
    try:
        tj.load(path)
    except MemoryError:
        print(f"with private memory capped at {PRIVATE_CAP / 1e9} GB, a plain load fails")
    else:
        raise SystemExit("the cap does not hold")
    for options in ({"mmap": True}, {"directory": path.parent}):
        traces, sampler = tj.load(path, **options), tj.BatchSampler(batch_size=32, stack=work.STACK)
        sampler.sample(traces)
        began = time.perf_counter()
        for _ in range(2000):
            sampler.sample(traces)
        each = (time.perf_counter() - began) / 2000
        print(
            f"  {next(iter(options))}=: {traces.nbytes / 1e9:.1f} GB, {1e6 * each:.0f} µs a batch"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--capped"]:
        sample_under_a_cap(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or ["."])[0]) as name:
            compare("vectors", work.vectors(), Path(name))
            compare("frames", work.frames(10_000), Path(name))
            command = [sys.executable, "-m", __spec__.name, "--capped", f"{name}/frames"]
            subprocess.run(command, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
