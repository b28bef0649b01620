"""The resident memory that buffers add, against its limits: `python -m benchmarks.memory`.

Each case runs in a new process, after a small buffer of the same kind has loaded the kernels. It
reads /proc, so it needs Linux, and the frames need 7.2 GB. It fails if a figure is over.
"""

import argparse
import mmap
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import trajectories as tj

STEPS = 1_000_000
EPISODE = 1_000  # steps
FRAMES = {
    "state": tj.Trace((84, 84), "uint8"),
    "action": tj.Trace((), "int64"),
    "reward": tj.Trace(),
}
VECTORS = {"state": tj.Trace(17), "action": tj.Trace(6), "reward": tj.Trace()}
RAW_VECTOR_BYTES = 4 * (17 + 6 + 1) + 2  # each state once, the action, the reward and two flags

#: What was measured, its value, its limit and their unit.
Row = tuple[str, float, float, str]
T = TypeVar("T")


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """There, no memory that earlier work has freed can hide what `function` takes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def episode(schema: dict[str, tj.Trace]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    data = {
        name: rng.integers(1, 255, (EPISODE + 1, *trace.shape), "uint8").astype(trace.dtype)
        for name, trace in schema.items()
    }
    steps = {name: values[:-1] for name, values in data.items()}
    return steps | {"next_state": data["state"][1:], "truncated": np.arange(EPISODE) == EPISODE - 1}


def measure(
    kind: Callable[..., tj.CircularTraces], schema: dict[str, tj.Trace], stack: int | None
) -> tuple[int, int, int]:
    """The bytes added when built, when a tenth full, and when holding `STEPS` and sampled."""
    steps, episodes = episode(schema), STEPS // EPISODE
    sampler = tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=32, stack=stack, seed=0)
    small = kind(100, schema)
    small.extend(**steps)
    sampler.sample(small)

    before = resident()
    traces = kind(STEPS + episodes, schema)  # an episode spends one more row
    built, tenth = resident() - before, 0
    for count in range(1, episodes + 1):
        traces.extend(**steps)
        if count == episodes // 10:
            tenth = resident() - before
    for _ in range(1_000):
        sampler.sample(traces)
    full = resident() - before
    assert len(traces) == STEPS
    return built, tenth, full


def rows(case: str) -> Iterator[Row]:
    frames = case == "frames"
    for kind in (tj.CircularTraces, tj.CircularPrioritizedTraces):
        prioritized = kind is tj.CircularPrioritizedTraces
        name = f"{case}, prioritized" if prioritized else case
        arguments = (FRAMES, 4) if frames else (VECTORS, None)
        built, tenth, full = in_new_process(measure, kind, *arguments)
        # The allocator's header touches a page of each array, and that may be a 2 MB one.
        yield f"{name}: built, still empty", built / 1e6, 4.5, "MB"
        yield f"{name}: a tenth full", 100 * tenth / full, 20, "% of full"
        if frames:
            yield f"{name}: a million, stack=4", full / 1e9, 7.2, "GB"
        else:
            above = full / STEPS - RAW_VECTOR_BYTES
            yield f"{name}: above the raw bytes", above, 32 if prioritized else 16, "bytes a step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("vectors", "frames"), help="measure one kind of step")
    only = parser.parse_args().only
    within = True
    for case in [only] if only else ["vectors", "frames"]:
        for name, value, limit, unit in rows(case):
            within &= value <= limit
            verdict = "ok" if value <= limit else "OVER"
            print(f"{name:<44}{value:8.3f} {unit:<13} limit {limit:<4} {verdict}", flush=True)
    sys.exit(0 if within else 1)


if __name__ == "__main__":
    main()
