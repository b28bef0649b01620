"""Pushes and batches during a save of 2 GB: `python -m benchmarks.saving`.

The frames are random, so compression leaves them as large. TMPDIR picks the disk.
"""

import dataclasses
import tempfile
import time
from pathlib import Path

import numpy as np

from trajectories.commands import bench, harness

from . import tables, timing
from .compare import FRAMES
from .timing import Run

CAPACITY = 2 * 10**9 // 84**2
KINDS = {"raw": {}, "compressed": {"compressed": "state"}}
#: The seconds that a loop sleeps after each push and batch.
LOOPS = {"with 1 ms between steps": 0.001, "flat out": 0}


def during_a_save(
    buffer: bench.Uniform, push: Run, path: Path, pause: float
) -> tuple[float, float]:
    """The seconds of the save, and of the longest call meanwhile, which may be `save` itself."""
    began = time.perf_counter()
    saved = buffer.traces.save(path, wait=False)
    longest = time.perf_counter() - began
    while not saved.done():
        longest = max(longest, *(harness.timer(call)(1) for call in (push, buffer.sample)))
        if pause:
            time.sleep(pause)
    saved.result()
    return time.perf_counter() - began, longest


def rows(kind: str, path: Path, runs: int) -> list[list[str]]:
    work = bench.make_work(**FRAMES | {"capacity": CAPACITY, "batch_size": 32})
    buffer = harness.filled(bench.Uniform, dataclasses.replace(work, options=KINDS[kind]))
    push = harness.pushing(buffer, work.steps)
    for call in (push, buffer.sample):  # so that no kernel is loaded on the clock
        call()
    seen: dict[str, list[tuple[float, ...]]] = {loop: [] for loop in LOOPS}
    for _ in range(runs):
        still = harness.timer(lambda: buffer.traces.save(path))(1)
        for loop, pause in LOOPS.items():
            path.unlink()
            seconds, longest = during_a_save(buffer, push, path, pause)
            seen[loop].append((seconds, seconds / still, longest, longest / seconds))
        path.unlink()
    lines = []
    for loop, figures in seen.items():
        seconds, slower, longest, share = np.median(figures, axis=0)
        cells = f"{seconds:.1f}", tables.times(slower), f"{1e3 * longest:.1f}", f"{share:.1%}"
        lines.append([f"{kind}, {loop}", *cells])
    return lines


def main() -> None:
    args = timing.command_line(__doc__).parse_args()
    heads = ["seconds", "against still traces", "longest push or batch, ms", "… of the save's time"]
    print(tables.header(["a save of 2 GB of frames", *heads]))
    for kind in timing.chosen(KINDS, args.text):
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(kind, Path(folder) / "traces", args.runs):
                print(tables.line(row), flush=True)


if __name__ == "__main__":
    main()
