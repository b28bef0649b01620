"""The resident memory that buffers add: `python -m benchmarks.memory`.

Each case runs in a new process, after a small buffer of the same kind has loaded the kernels. It
reads /proc, so it needs Linux, and the frames need 7.2 GB.
"""

import argparse
import mmap
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import trajectories as tj

from . import tables

STEPS = 1_000_000
EPISODE = 1_000  # steps
FRAMES = {
    "state": tj.Trace((84, 84), "uint8"),
    "action": tj.Trace((), "int64"),
    "reward": tj.Trace(),
}
VECTORS = {"state": tj.Trace(17), "action": tj.Trace(6), "reward": tj.Trace()}
RAW_VECTOR_BYTES = 4 * (17 + 6 + 1) + 2  # each state once, the action, the reward and two flags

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
) -> tuple[int, int]:
    """The bytes added when built, and when holding `STEPS` and sampled."""
    steps, episodes = episode(schema), STEPS // EPISODE
    sampler = tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=32, stack=stack, seed=0)
    small = kind(100, schema)
    small.extend(**steps)
    sampler.sample(small)

    before = resident()
    traces = kind(STEPS + episodes, schema)  # an episode spends one more row
    built = resident() - before
    for _ in range(episodes):
        traces.extend(**steps)
    for _ in range(1_000):
        sampler.sample(traces)
    full = resident() - before
    assert len(traces) == STEPS
    return built, full


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    kinds = tj.CircularTraces, tj.CircularPrioritizedTraces
    frames = [in_new_process(measure, kind, FRAMES, 4) for kind in kinds]
    vectors = [in_new_process(measure, kind, VECTORS, None) for kind in kinds]
    rows = {
        "a million 84×84 frames, sampled in stacks of 4": [
            f"{full / 1e9:.2f} GB" for _, full in frames
        ],
        "a vector step, above its raw bytes with each state once": [
            f"{full / STEPS - RAW_VECTOR_BYTES:.0f} bytes" for _, full in vectors
        ],
        "a buffer of vectors that is built but still empty": [
            f"{built / 1e6:.2f} MB" for built, _ in vectors
        ],
    }
    lines = [[title, *cells] for title, cells in rows.items()]
    print(tables.markdown(["resident memory", "plain", "prioritized"], lines))


if __name__ == "__main__":
    main()
