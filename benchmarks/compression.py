"""The size and speed of compressed frames: `python -m benchmarks.compression`.

It reads /proc, so it needs Linux. The first run plays the games, which takes most of a minute.
"""

import functools
import statistics
from typing import Any

import numpy as np

import trajectories as tj
from trajectories.commands import harness
from trajectories.commands.bench import Uniform
from trajectories.commands.harness import StepArrays, Work

from . import footage, tables, timing
from .footage import GAMES, STACK
from .memory import in_new_process, resident
from .timing import OURS, repeated

SIZE = 32  # stacks in a batch
RAW_BYTES = 35 * 10**7  # of the frames in a buffer: about 50,000 of Atari's
RAW = "raw"


def filled(steps: StepArrays, **options: Any) -> Uniform:
    capacity = RAW_BYTES // steps["state"][0].nbytes
    return harness.filled(Uniform, Work(steps, capacity, SIZE, stack=STACK, options=options))


def resident_a_step(content: str) -> float:
    """After the ring has wrapped and been sampled. The first buffer only loads the kernels."""
    steps = footage.CONTENTS[content]()
    first = Uniform(Work(steps, 100, SIZE, stack=STACK, options={"compressed": "state"}))
    first.extend(harness.first(steps, 200))
    first.sample()

    before, buffer = resident(), filled(steps, compressed="state")
    buffer.extend(steps)
    for _ in range(100):
        buffer.sample()
    return (resident() - before) / len(buffer.traces)


def other_ways(steps: StepArrays) -> dict[str, Any]:
    # Imported here, since every new process imports this module, and has no use for torch.
    from .contenders.compressors import COMPRESSORS

    others = {name: make(steps, SIZE) for name, make in COMPRESSORS.items()}
    traces, sampler = tj.CircularTraces(None), tj.BatchSampler(batch_size=SIZE, stack=STACK)
    traces.extend(**steps)
    for name, other in others.items():
        index, frames = other.run()
        expected = sampler.gather(traces, sampler.eligible(traces)[index])
        assert np.array_equal(frames[:, :-1], expected.state), f"{name} gave a wrong state"
        assert np.array_equal(frames[:, 1:], expected.next_state), f"{name} gave a wrong next state"
    return others


def measure(content: str, runs: int) -> tuple[dict[str, float], timing.Timings, timing.Timings]:
    """The bytes a step, the batches and the pushes."""
    steps = footage.CONTENTS[content]()
    raw, compressed = filled(steps), filled(steps, compressed="state")
    expected, found = raw.sample(), compressed.sample()
    assert all(np.array_equal(expected[name], found[name]) for name in expected), "batches differ"
    others = other_ways(steps)
    sizes = {RAW: raw.nbytes / len(raw.traces), OURS: in_new_process(resident_a_step, content)}
    sizes |= {name: other.bytes_a_step for name, other in others.items()}

    batches = {RAW: raw.sample, OURS: compressed.sample} | {k: x.run for k, x in others.items()}
    pushes = {RAW: harness.pushing(raw, steps), OURS: harness.pushing(compressed, steps)}
    timed = functools.partial(repeated, runs=runs, rounds=5, seconds=0.008)
    return sizes, timed(batches), timed(pushes)


def main() -> None:
    args = timing.command_line(__doc__).parse_args()
    results = {x: measure(x, args.runs) for x in timing.chosen(footage.CONTENTS, args.text)}
    lines, games = [], []
    for content, (sizes, batches, pushes) in results.items():
        cells = [f"{size:,.0f} / {batches.time(name):,.0f}" for name, size in sizes.items()]
        lines.append([content, *cells, tables.times(pushes.ratio(OURS, RAW))])
        if content in GAMES:
            games.append((sizes[OURS] / 1e3, batches.ratio(OURS, RAW), pushes.ratio(OURS, RAW)))
    print(tables.markdown(["bytes a step / µs a batch", *sizes, "our push against raw"], lines))
    if games:
        size, batch, push = map(statistics.mean, zip(*games, strict=True))
        print(
            f"\nOn average over {len(games)} games, a million frames take {size:.2f} GB. "
            f"A batch takes {batch:.1f} times as long as a raw one, and a push {push:.1f} times."
        )
    print("", timing.environment("ale-py", "lz4", "zstandard", "torchrl"), sep="\n")


if __name__ == "__main__":
    main()
