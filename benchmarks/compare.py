"""Times trajectories beside every peer that is installed: `python -m benchmarks.compare`.

With any of the shape flags of `python -m trajectories bench`, the rows have that shape instead.
A peer that takes or gives tensors is set against our time with tensors.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from trajectories.commands import bench, harness
from trajectories.commands.harness import EPISODE, Timer, Work, timer

from . import peers, tables, timing
from .baseline import Baseline
from .peers import NUMPY, PEERS
from .timing import BASELINE, OURS, RESULTS, Timings

TENSORS, LOOPED, PUSH = "… with tensors", "flashbax in a jitted loop", "Push"
VECTORS = {"capacity": 1_000_000}
FRAMES = {"state": (84, 84), "action": (1,), "dtype": "uint8", "stack": 4, "capacity": 18_000}
WIDE = {"state": (96,), "action": (24,), "num_envs": 4096, "capacity": 32 * 4096}

#: The kind of work and its settings, by title.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "push one step": (PUSH, VECTORS),
    "push 4,096 environments": (PUSH, WIDE),
    "uniform batch of 32": ("Uniform", VECTORS | {"batch_size": 32}),
    "uniform batch of 256": ("Uniform", VECTORS),
    "uniform batch of 4096": ("Uniform", VECTORS | {"batch_size": 4096}),
    "3-step batch of 256": ("NStep", VECTORS),
    "prioritized 256, sample and update": ("Prioritized", VECTORS),
    "64 sequences of 16": ("Sequences", VECTORS | {"batch_size": 64, "n": 16}),
    "frames, batch of 32": ("Uniform", FRAMES | {"batch_size": 32}),
    "frames, batch of 512": ("Uniform", FRAMES | {"batch_size": 512}),
}


class Result(NamedTuple):
    """`leads` has each other column's time as a multiple of our matching one."""

    title: str
    timings: Timings
    leads: dict[str, float]


def make_work(settings: dict[str, Any], others: int = 0) -> Work:
    """With room for whole episodes, so that a peer's write head lies at the end of one."""
    work = bench.make_work(others=others, **settings)
    rows = work.rows // EPISODE * EPISODE or work.rows
    return dataclasses.replace(work, capacity=rows * (work.num_envs or 1))


def share(seconds_a_call: Timer, count: int) -> Timer:
    return lambda calls: seconds_a_call(calls) / count


def push_timers(work: Work, names: list[str], kind: str = "Uniform") -> dict[str, Timer]:
    steps, timers = harness.first(work.steps, EPISODE), {}
    count = len(steps["reward"])
    small = dataclasses.replace(work, steps=steps, capacity=count * (work.num_envs or 1))
    for name, buffer in peers.filled(kind, work, names):
        fresh = type(buffer)(small)
        push = harness.pushing(fresh, steps)
        for _ in range(count):
            push()
        peers.check(name, kind, small, fresh, fresh.sample())
        timers[name] = timer(harness.pushing(buffer, steps))
        if name == "flashbax":
            timers[LOOPED] = share(timer(buffer.push_loop(steps)), count)
    return timers


def batch_timers(work: Work, names: list[str], kind: str) -> dict[str, Timer]:
    timers = {}
    for name, buffer in peers.filled(kind, work, names):
        peers.check(name, kind, work, buffer, buffer.sample())
        timers[name] = timer(bench.sampling(buffer, work.device))
        if name == "flashbax":
            calls = 10 if work.stack or work.batch_size > 1000 or kind == "Prioritized" else 100
            peers.check(name, kind, work, buffer, (loop := buffer.sample_loop(calls))())
            timers[LOOPED] = share(timer(loop), calls)
    return timers


def make_timers(kind: str, settings: dict[str, Any], names: list[str]) -> dict[str, Timer]:
    work = make_work(settings, others=len(names) // 2)  # few of them store whole stacks
    timers = push_timers(work, names) if kind == PUSH else batch_timers(work, names, kind)
    if {"TorchRL", "Stable-Baselines3"} & set(names):
        if kind == PUSH:
            timers[TENSORS] = push_timers(work, [OURS], "PushedTensors")[OURS]
        else:
            on_device = dataclasses.replace(work, device=work.device or "cpu")
            timers[TENSORS] = batch_timers(on_device, [OURS], kind)[OURS]
    return timers


def counterpart(name: str, kind: str) -> str:
    """Our column to set against `name`. Stable-Baselines3 takes arrays, but gives tensors."""
    tensors = name == "TorchRL" or (name == "Stable-Baselines3" and kind != PUSH)
    return TENSORS if tensors else OURS


def save_plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([*PEERS, LOOPED, NUMPY], "osD^vx+", strict=True):
        points = [(r.leads[name], y) for y, r in enumerate(results) if name in r.leads]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=name, markersize=7, alpha=0.85)
    axes.axvline(1, color="black", label=OURS)
    ticks = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xscale("log")
    axes.set_xlabel("time a call, as a multiple of ours: tensors against tensors (right is slower)")
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.set_xticks(ticks, [f"{x}×" for x in ticks])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = timing.command_line(__doc__, baseline=True)
    peers.add_flag(parser)
    parser.add_argument("--plot", type=Path, default=RESULTS / "compare.png", metavar="IMAGE")
    bench.add_flags(parser)
    args = parser.parse_args()
    own = ("text", "runs", "baseline", "peers", "plot", "against")
    shape = {name: x for name, x in vars(args).items() if name not in own and x is not None}
    rows = {kind: (kind, shape) for kind in (PUSH, *bench.OURS)} if shape else ROWS
    others = [*peers.picked(args.peers, [*PEERS, NUMPY]), *map(str, args.against or [])]
    baseline = Baseline(args.baseline) if args.baseline else None

    results = []
    for title in timing.chosen(rows, args.text):
        kind, settings = rows[title]
        timers = make_timers(kind, settings, [OURS, *others])
        if baseline:
            timers[BASELINE] = baseline.timers(make_timers, kind, settings, [OURS])[OURS]
        timings = timing.timed(timers, args.runs)
        leads = {name: timings.ratio(name, counterpart(name, kind)) for name in timers}
        results.append(Result(title, timings, leads))
        del timers  # before the next row's buffers are filled

    order = dict.fromkeys([OURS, TENSORS, *PEERS, LOOPED, *others])
    columns = [name for name in order if any(name in x.leads for x in results)]
    lines = [
        [
            title,
            *(tables.microseconds(timings.get(name)) for name in columns),
            tables.against_fastest({name: leads[name] for name in PEERS if name in leads}),
        ]
        for title, timings, leads in results
    ]
    heads = ["work (µs a call)", *columns, "against the fastest library from Python"]
    print(tables.markdown(heads, lines), end="\n\n")
    if baseline:
        print(tables.beside_baseline({x.title: x.timings for x in results}), end="\n\n")
    print(timing.environment(*peers.PACKAGES))
    save_plot(results, args.plot)


if __name__ == "__main__":
    main()
