"""Cost by capacity, episodes and streams, and start-up: `python -m benchmarks.scaling`."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import trajectories as tj

from . import work
from .timing import repeated

BASE = (10**6, 200)
BUFFERS = {
    "1M": BASE,
    "10M": (10**7, 200),
    "episodes of 2": (10**6, 2),
    "of 100,000": (10**6, 10**5),
}

START_UP = """
import time, numba
numba.njit(lambda: 0)()  # numba's own start-up
began = time.perf_counter()
import trajectories as tj
traces = tj.CircularTraces(9)
traces.push(state=0, reward=1, next_state=1)
tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=4).sample(traces)
print(time.perf_counter() - began)
"""


def operations(capacity: int, episode: int) -> dict[str, Callable[[], Any]]:
    steps = work.vectors(episode=episode)
    plain, prioritized = tj.CircularTraces(capacity), tj.CircularPrioritizedTraces(capacity)
    for traces in (plain, prioritized):
        while not traces.full:
            traces.extend(**steps._asdict())
    rows = itertools.islice(zip(*steps, strict=True), max(episode, 200))
    source = itertools.cycle(
        [dict(zip(steps._fields, row, strict=True), truncated=False) for row in rows]
    )
    single, small = tj.BatchSampler(batch_size=256), tj.BatchSampler(batch_size=32)
    folded = tj.NStepBatchSampler(n=work.N, gamma=work.GAMMA, batch_size=256)
    ragged = tj.MultiStepSampler(n=work.WINDOW, batch_size=64)
    errors = steps.reward[:256] + 0.1
    return {
        "push": lambda: plain.push(**next(source)),
        "uniform 32": lambda: small.sample(plain),
        "uniform 256": lambda: single.sample(plain),
        "3-step 256": lambda: folded.sample(plain),
        "64 windows": lambda: ragged.sample(plain),
        "prioritized 256": lambda: prioritized.update_priorities(
            single.sample(prioritized).key, errors
        ),
    }


def flatness() -> None:
    buffers = {name: operations(*shape) for name, shape in BUFFERS.items()}
    print("time as a multiple of that with 1M steps in episodes of 200, median of three runs")
    for operation in buffers["1M"]:
        functions = {name: each[operation] for name, each in buffers.items()}
        timings = repeated(functions, seconds=0.02)
        ratios = {name: timings.ratio(name, "1M") for name in list(BUFFERS)[1:]}
        print(f"  {operation}:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()))


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", START_UP]
        cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
    print(f"import and a first batch: {cold:.1f} s cold, {statistics.median(warm):.2f} s warm")


if __name__ == "__main__":
    flatness()
    start_up()
