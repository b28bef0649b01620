"""Times trajectories beside every peer that is installed: `python -m benchmarks.compare`."""

import argparse
import importlib
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import trajectories as tj

from . import work
from .timing import RESULTS, environment, interleaved

OURS, TENSORS, NUMPY, COPY = "trajectories", "… with ToDevice", "plain numpy", "one copy"
MODULES = {
    OURS: "ours",
    "cpprb": "with_cpprb",
    "Stable-Baselines3": "with_sb3",
    "Tianshou": "with_tianshou",
    "TorchRL": "with_torchrl",
    "flashbax": "with_flashbax",
    NUMPY: "plain",
}
PEERS = [name for name in MODULES if name not in (OURS, NUMPY)]
PACKAGES = ("torch", "cpprb", "stable-baselines3", "tianshou", "torchrl", "flashbax", "jax")


class Row(NamedTuple):
    title: str
    work: str
    size: int
    target: float


ROWS = [
    Row("push one step", "push", 100, 2),
    Row("uniform batch of 32", "uniform", 32, 4),
    Row("uniform batch of 256", "uniform", 256, 4),
    Row("uniform batch of 4096", "uniform", 4096, 1.8),
    Row("3-step batch of 256", "nstep", 256, 3.5),
    Row("prioritized 256, sample and update", "prioritized", 256, 4),
    Row("64 windows of up to 16", "windows", 64, 4.5),
    Row("frames, batch of 32", "frames", 32, 1.4),
    Row("frames, batch of 512", "frames", 512, 1.2),
]


def contenders(row: Row, steps: work.Steps, names: list[str]) -> dict[str, Any]:
    """What to time for each library that has this work, once its batches have been checked."""
    runs = {}
    for name in names:
        try:
            module = importlib.import_module(f"{__package__}.contenders.{MODULES[name]}")
            if not hasattr(module, row.work):
                continue
            case = getattr(module, row.work)(steps, row.size)
        except ImportError as error:
            print(f"{name} is absent from {row.title!r}: {str(error).splitlines()[0]}")
            continue
        for _ in range(row.size + 1 if row.work == "push" else 2):
            result = case.run()
        try:
            work.check(row.work, row.size, steps, case.read(result))
        except AssertionError as error:
            raise SystemExit(f"{name} gave a wrong batch for {row.title!r}: {error}") from None
        runs[name] = case.run
    if row.work != "push":
        sample, to_tensors = runs[OURS], tj.ToDevice("cpu")
        runs[TENSORS] = lambda: to_tensors(sample())
    if row.work == "frames":
        runs[COPY] = contiguous_copy(steps.state, 2 * work.STACK * row.size)
    return runs


def contiguous_copy(frames: Any, count: int) -> Any:
    """As many bytes as a batch has, from a random place, into memory that is used again."""
    rng, outputs = np.random.default_rng(0), [frames[:count].copy(), frames[:count].copy()]

    def run() -> None:
        outputs.reverse()
        outputs[0][:] = frames[(begin := rng.integers(len(frames) - count)) : begin + count]

    return run


def measure(row: Row, steps: work.Steps, names: list[str], runs: int) -> dict[str, Any]:
    functions = contenders(row, steps, names)
    timings = [interleaved(functions) for _ in range(runs)]
    times = {name: statistics.median(run[name] for run in timings) for name in functions}
    ratios = {name: statistics.median(run[name] / run[OURS] for run in timings) for name in times}
    fastest = min((name for name in PEERS if name in times), key=ratios.__getitem__, default=None)
    return row._asdict() | {
        "microseconds": times,
        "ratios": ratios,
        "fastest": fastest,
        "runs": timings,
    }


def table(results: list[dict[str, Any]]) -> str:
    columns = [OURS, TENSORS, *PEERS, NUMPY]
    lines = [["work (µs a call)", *columns, "against the fastest library", "target"]]
    lines.append(["---"] + ["---:"] * (len(columns) + 2))
    for result in results:
        times, fastest = result["microseconds"], result["fastest"]
        cells = [f"{times[x]:,.{int(times[x] < 100)}f}" if x in times else "–" for x in columns]
        verdict = f"**{result['ratios'][fastest]:.1f}×** {fastest}" if fastest else "–"
        lines.append([result["title"], *cells, verdict, f"{result['target']}×"])
    notes = [
        f"{result['title']}: {1 / result['ratios'][COPY]:.2f}× the time of one contiguous copy"
        for result in results
        if COPY in result["ratios"]
    ]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def save_plot(results: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([*PEERS, NUMPY], "osD^v+", strict=True):
        points = [(r["ratios"][name], y) for y, r in enumerate(results) if name in r["ratios"]]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=name, markersize=7, alpha=0.85)
    axes.axvline(1, color="black", label=OURS)
    axes.set(xscale="log", xlabel="time a call, as a multiple of ours (further right is slower)")
    axes.set_yticks(range(len(results)), [result["title"] for result in results])
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], [f"{x}×" for x in (1, 2, 5, 10, 20, 50, 100)])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=7, frameon=False, columnspacing=1)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=sorted({row.work for row in ROWS}))
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, NUMPY], default=[*PEERS, NUMPY])
    parser.add_argument("--runs", type=int, default=3, help="ratios are the median over these")
    args = parser.parse_args()

    results = []
    for make in (work.vectors, work.frames):
        rows = [row for row in ROWS if (row.work == "frames") == (make is work.frames)]
        if rows := [row for row in rows if row.work in (args.work or [row.work])]:
            steps = make()
            results += [measure(row, steps, [OURS, *args.peers], args.runs) for row in rows]
    report = {"environment": environment(*PACKAGES), "rows": results}
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "compare.json").write_text(json.dumps(report, indent=2))
    (RESULTS / "compare.md").write_text(table(results), encoding="utf-8")
    save_plot(results, RESULTS / "compare.png")
    print(table(results), report["environment"], sep="\n")


if __name__ == "__main__":
    main()
