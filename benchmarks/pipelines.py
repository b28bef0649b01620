"""Whole pipelines beside the best that each peer offers: `python -m benchmarks.pipelines`.

A call stores one step of every environment, and gives a batch that a learner can use: torch
tensors, or JAX arrays from flashbax.
"""

import functools
from typing import Any

import numpy as np

from trajectories.commands import bench, harness
from trajectories.commands.harness import EPISODE, Timer, Work

from . import peers, tables, timing
from .baseline import Baseline
from .compare import FRAMES, VECTORS
from .contenders.by_hand import edged
from .peers import PEERS
from .timing import BASELINE, OURS

#: The kind of work and its settings, by title.
ROWS = {
    "SAC: float64 observations, normalized, batch of 256": ("Sac", VECTORS | {"dtype": "float64"}),
    "DrQ: 256 stacks of 4×84×84, shifted": ("Drq", FRAMES),
    "4,096 environments, batch of 32,768": (
        "Parallel",
        {"num_envs": 4096, "capacity": 4096 * EPISODE, "batch_size": 32_768},
    ),
}


def is_normalized(work: Work, found: Any, raw: Any) -> bool:
    states = work.steps["state"]
    expected = (raw.reshape(found.shape) - states.mean(axis=0)) / states.std(axis=0)
    return found.dtype == np.float32 and np.allclose(found, expected, atol=1e-2)


def is_shifted(seen: list[Any], found: Any, raw: Any) -> bool:
    """Each of the first stacks is a crop, at places that are spread and are not those `seen`."""
    places = []
    for crop, stack in zip(found[:16], edged(raw[:16, 0]), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(stack, crop.shape)
        places += np.flatnonzero((windows == crop).all(axis=(-3, -2, -1))).tolist()
    seen.append(places)
    return len(places) == 16 and len(set(places)) > 4 and seen.count(places) == 1


def make_timers(kind: str, settings: dict[str, Any], names: list[str]) -> dict[str, Timer]:
    work, timers = bench.make_work(others=len(names) // 2, **settings), {}
    for name, buffer in peers.filled(kind, work, names):
        push = harness.pushing(buffer, harness.first(work.steps, EPISODE))

        def call(push: Any = push, buffer: Any = buffer) -> Any:
            push()
            return buffer.sample()

        matches = {
            "Sac": functools.partial(is_normalized, work),
            "Drq": functools.partial(is_shifted, []),
            "Parallel": peers.same,
        }
        peers.check(name, kind, work, buffer, call(), matches[kind])
        timers[name] = harness.timer(call)
    return timers


def main() -> None:
    parser = timing.command_line(__doc__, baseline=True)
    peers.add_flag(parser)
    args = parser.parse_args()
    names = [OURS, *peers.picked(args.peers, list(PEERS))]
    baseline, results = Baseline(args.baseline) if args.baseline else None, {}
    print(tables.header(["pipeline (µs a call)", *names, "against the fastest library"]))
    for title in timing.chosen(ROWS, args.text):
        timers = make_timers(*ROWS[title], names)
        if baseline:
            timers[BASELINE] = baseline.timers(make_timers, *ROWS[title], [OURS])[OURS]
        results[title] = timings = timing.timed(timers, args.runs, seconds=0.05)
        cells = [tables.microseconds(timings.get(name)) for name in names]
        leads = {name: timings.ratio(name, OURS) for name in PEERS if name in timers}
        print(tables.line([title, *cells, tables.against_fastest(leads)]), flush=True)
        del timers  # before the next row's buffers are filled
    if baseline:
        print("", tables.beside_baseline(results), sep="\n")
    print("", timing.environment(*peers.PACKAGES), sep="\n")


if __name__ == "__main__":
    main()
