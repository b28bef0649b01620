"""How cost grows with capacity, episodes and streams: `python -m benchmarks.scaling`."""

import dataclasses

import numpy as np

import trajectories as tj
from trajectories._util.trees import map_leaves
from trajectories.commands import bench, harness
from trajectories.commands.harness import Work

from . import tables, timing
from .timing import Run

BASE = "a million steps"
#: The capacity, the steps of an episode, and the streams.
BUFFERS = {
    BASE: (10**6, 200, None),
    "10 million steps": (10**7, 200, None),
    "episodes of 2": (10**6, 2, None),
    "episodes of 100,000": (10**6, 10**5, None),
    "4,096 streams": (10**6, 200, 4096),
}


def make_work(capacity: int, episode: int, num_envs: int | None) -> Work:
    """States stay the same, so that steps can end their episodes anywhere."""
    work = bench.make_work(capacity=capacity, num_envs=num_envs)
    length = episode if num_envs else max(episode, harness.MOST_STEPS)
    steps = map_leaves(lambda x: np.repeat(x[:1], length, axis=0), work.steps)
    steps["next_state"] = steps["state"]
    steps["terminated"][episode - 1 :: episode] = True
    return dataclasses.replace(work, steps=steps)


def operations(work: Work) -> dict[str, Run]:
    plain, prioritized = (harness.filled(x, work) for x in (bench.Uniform, bench.Prioritized))
    small = tj.BatchSampler(batch_size=32, seed=0)
    folded = tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=256, seed=0)
    ragged = tj.MultiStepSampler(n=16, batch_size=64, seed=0)
    runs = {
        "uniform batch of 32": lambda: small.sample(plain.traces),
        "uniform batch of 256": plain.sample,
        "3-step batch of 256": lambda: folded.sample(plain.traces),
        "64 windows of up to 16": lambda: ragged.sample(plain.traces),
        "prioritized 256, sample and update": prioritized.sample,
    }
    if not work.num_envs:
        runs["push"] = harness.pushing(plain, work.steps)
    return runs


def main() -> None:
    args = timing.command_line(__doc__).parse_args()
    buffers = {name: operations(make_work(*shape)) for name, shape in BUFFERS.items()}
    others = list(BUFFERS)[1:]
    print(tables.header([f"time, against {BASE} in episodes of 200", *others]))
    for title in timing.chosen(buffers[BASE], args.text):
        runs = {name: each[title] for name, each in buffers.items() if title in each}
        timings = timing.repeated(runs, args.runs, rounds=5, seconds=0.015)
        cells = [f"{timings.ratio(x, BASE):.2f}" if x in runs else tables.ABSENT for x in others]
        print(tables.line([title, *cells]), flush=True)


if __name__ == "__main__":
    main()
