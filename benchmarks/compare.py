"""Times trajectories beside every peer that is installed: `python -m benchmarks.compare`.

Like is set against like: a peer that takes or gives tensors against our time with tensors, and
dense sequences against dense ones.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from . import peers, tables, work
from .contenders import ours
from .peers import NUMPY, OURS, PEERS
from .timing import RESULTS, Run, Timings, environment, repeated

TENSORS, LOOPED, COPY = "… with tensors", "flashbax in a jitted loop", "one copy"
OTHERS = [*PEERS, LOOPED, NUMPY]


class Row(NamedTuple):
    """`target` is the lead to keep over the fastest library that is called from Python."""

    title: str
    work: str
    size: int
    target: float


ROWS = [
    Row("push one step", "push", 100, 3),
    Row("uniform batch of 32", "uniform", 32, 7),
    Row("uniform batch of 256", "uniform", 256, 7),
    Row("uniform batch of 4096", "uniform", 4096, 4.5),
    Row("3-step batch of 256", "nstep", 256, 6.5),
    Row("prioritized 256, sample and update", "prioritized", 256, 6.5),
    Row("64 sequences of 16", "sequences", 64, 5),
    Row("frames, batch of 32", "frames", 32, 1.4),
    Row("frames, batch of 512", "frames", 512, 1.2),
]


class Result(NamedTuple):
    """`leads` has each other column's time as a multiple of our matching one."""

    row: Row
    timings: Timings
    leads: dict[str, float]

    @property
    def over_libraries(self) -> dict[str, float]:
        return {name: lead for name, lead in self.leads.items() if name in PEERS}


def counterpart(name: str, row: Row) -> str:
    """Our column to set against `name`. Stable-Baselines3 takes arrays, but gives tensors."""
    tensors = name == "TorchRL" or (name == "Stable-Baselines3" and row.work != "push")
    return TENSORS if tensors else OURS


def contenders(row: Row, steps: work.Steps, names: list[str]) -> dict[str, work.Case]:
    """The case of each column that has this work, once its batches have been checked."""
    cases = dict(peers.cases(row.work, steps, row.size, names))
    if row.work == "push":
        cases[TENSORS] = ours.push(steps, row.size, tensors=True)
    else:
        cases[TENSORS] = ours.as_tensors(cases[OURS])
    if (flashbax := cases.get("flashbax")) and flashbax.loop:
        cases[LOOPED] = flashbax._replace(run=flashbax.loop)
    for name, case in cases.items():
        for _ in range(row.size + 1 if row.work == "push" else 2):
            result = case.run()
        try:
            work.check(row.work, row.size, steps, case.read(result))
        except AssertionError as error:
            raise SystemExit(f"{name} gave a wrong batch for {row.title!r}: {error}") from None
    return cases


def contiguous_copy(frames: Any, count: int) -> Run:
    """As many bytes as a batch has, from a random place, into memory that is used again."""
    rng, outputs = np.random.default_rng(0), [frames[:count].copy(), frames[:count].copy()]

    def run() -> None:
        outputs.reverse()
        outputs[0][:] = frames[(begin := rng.integers(len(frames) - count)) : begin + count]

    return run


def measure(row: Row, steps: work.Steps, names: list[str], runs: int) -> Result:
    cases = contenders(row, steps, names)
    functions = {name: case.run for name, case in cases.items()}
    if row.work == "frames":
        functions[COPY] = contiguous_copy(steps.state, 2 * work.STACK * row.size)
    timings = repeated(functions, runs, seconds=0.02)
    if LOOPED in cases:
        for run in timings:
            run[LOOPED] /= cases[LOOPED].loop_calls
    leads = {x: timings.ratio(x, counterpart(x, row)) for x in OTHERS if x in functions}
    return Result(row, timings, leads)


def table(results: list[Result]) -> str:
    columns = [OURS, TENSORS, *OTHERS]
    lines = [
        [
            result.row.title,
            *(tables.microseconds(result.timings.get(name)) for name in columns),
            tables.against_fastest(result.over_libraries),
        ]
        for result in results
    ]
    notes = [
        f"{row.title}: {timings.ratio(OURS, COPY):.2f}× the time of one contiguous copy"
        for row, timings, _ in results
        if row.work == "frames"
    ]
    heads = ["work (µs a call)", *columns, "against the fastest library from Python"]
    return "\n".join([tables.markdown(heads, lines), "", *notes])


def targets(results: list[Result]) -> str:
    lines = [
        [result.row.title, tables.times(lead), tables.verdict(lead, least=result.row.target)]
        for result in results
        if (lead := min(result.over_libraries.values(), default=None))
    ]
    return tables.markdown(["work", "lead", "target"], lines)


def save_plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(OTHERS, "osD^vx+", strict=True):
        points = [(r.leads[name], y) for y, r in enumerate(results) if name in r.leads]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=name, markersize=7, alpha=0.85)
    axes.axvline(1, color="black", label=OURS)
    ticks = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xscale("log")
    axes.set_xlabel("time a call, as a multiple of ours: tensors against tensors (right is slower)")
    axes.set_yticks(range(len(results)), [result.row.title for result in results])
    axes.set_xticks(ticks, [f"{x}×" for x in ticks])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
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
    report = {
        "environment": environment(*peers.PACKAGES),
        "rows": [x.row._asdict() | {"leads": x.leads, "runs": x.timings} for x in results],
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "compare.json").write_text(json.dumps(report, indent=2))
    (RESULTS / "compare.md").write_text(table(results), encoding="utf-8")
    save_plot(results, RESULTS / "compare.png")
    print(table(results).rstrip(), targets(results), report["environment"], sep="\n\n")


if __name__ == "__main__":
    main()
