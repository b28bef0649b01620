"""Importing the package, a first push and a first batch: `python -m benchmarks.start_up`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from . import tables, timing
from .baseline import ROOT, checkout
from .timing import BASELINE, OURS

PROGRAM = """
import time, numba, numpy
numba.njit(lambda: 0)()  # numba's own start-up
began = time.perf_counter()
import trajectories as tj
traces, state = tj.CircularTraces(1000), numpy.zeros(4, "float32")
traces.push(state=state, action=0, reward=1.0, next_state=state, terminated=True, truncated=False)
tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=4).sample(traces)
print(time.perf_counter() - began)
"""


def seconds(folder: Path) -> list[float]:
    """With an empty cache, and then with what that left there. `folder` is first on the path."""
    with tempfile.TemporaryDirectory() as cache:
        command, variables = [sys.executable, "-c", PROGRAM], {"NUMBA_CACHE_DIR": cache}
        return [
            float(subprocess.check_output(command, cwd=folder, env=os.environ | variables))
            for _ in range(2)
        ]


def main() -> None:
    args = timing.command_line(__doc__, baseline=True).parse_args()
    folders = {OURS: ROOT, BASELINE: checkout(args.baseline)} if args.baseline else {OURS: ROOT}
    print(tables.header(["seconds to a first batch", "with an empty cache", "afterwards"]))
    runs = [{name: seconds(folder) for name, folder in folders.items()} for _ in range(args.runs)]
    for name in folders:
        cold, warm = map(statistics.median, zip(*(run[name] for run in runs), strict=True))
        print(tables.line([name, f"{cold:.1f}", f"{warm:.2f}"]), flush=True)


if __name__ == "__main__":
    main()
