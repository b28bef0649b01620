"""The size and speed of compressed frames: `python -m benchmarks.compression`.

It reads /proc, so it needs Linux. The first run plays the games, which takes about three minutes.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import trajectories as tj

from . import footage, footprints, ratios, tables
from .contenders import ours
from .footage import GAMES, RANDOM
from .footprints import Footprint
from .memory import in_new_process
from .timing import Run, Timings, environment, repeated
from .work import STACK, Steps

SIZE = 32  # stacks in a batch
RAW_BYTES = 7 * 10**8  # of the frames in a buffer: about 100,000 of Atari's
LAP = 50_000  # steps
MILLION, LAPS = "a full million", "laps of still and noise"
RAW, OURS = "raw", "trajectories"


class Result(NamedTuple):
    """`others` has the bytes a step of each other way to compress."""

    content: str
    footprint: Footprint
    others: dict[str, float]
    batches: Timings
    pushes: Timings

    @property
    def gigabytes(self) -> float:
        """Resident, for a million steps."""
        return self.footprint.resident / 1e3


def sampling(traces: tj.CircularTraces) -> Run:
    return functools.partial(tj.BatchSampler(batch_size=SIZE, stack=STACK, seed=0).sample, traces)


def check_same(raw: tj.CircularTraces, compressed: tj.CircularTraces) -> None:
    """The last batch is of the newest steps."""
    sampler = tj.BatchSampler(batch_size=SIZE, stack=STACK)
    expected, found = (
        [*(run() for run in [sampling(x)] * 8), sampler.gather(x, sampler.eligible(x)[-SIZE:])]
        for x in (raw, compressed)
    )
    for a, b in zip(expected, found, strict=True):
        assert all(np.array_equal(a[name], b[name]) for name in a), "the batches differ"


def other_ways(steps: Steps, raw: tj.CircularTraces) -> dict[str, Any]:
    # Imported here, since every new process imports this module, and has no use for torch.
    from .contenders.compressors import COMPRESSORS

    others = {name: make(steps, SIZE) for name, make in COMPRESSORS.items()}
    sampler = tj.BatchSampler(batch_size=SIZE, stack=STACK)
    for name, other in others.items():
        index, frames = other.run()
        expected = sampler.gather(raw, sampler.eligible(raw)[index])
        assert np.array_equal(frames[:, :-1], expected.state), f"{name} gave a wrong state"
        assert np.array_equal(frames[:, 1:], expected.next_state), f"{name} gave a wrong next state"
    return others


def measure(content: str, runs: int) -> Result:
    steps = footage.CONTENTS[content]()
    copies = round(RAW_BYTES / steps.state.nbytes)
    footprint = in_new_process(footprints.wrapped, content, copies * len(steps.state))
    traces = {
        RAW: ours.filled(steps, copies=copies),
        OURS: ours.filled(steps, copies=copies, compressed=("state",)),
    }
    check_same(*traces.values())
    others = other_ways(steps, traces[RAW])
    samples = {name: sampling(each) for name, each in traces.items()}
    batches = repeated(samples | {name: x.run for name, x in others.items()}, runs, 7, 0.008)

    writers = {name: ours.pushing(x.push, steps.one_by_one(2_000)) for name, x in traces.items()}
    for writer in writers.values():
        for _ in range(2_000):
            writer()
    check_same(*traces.values())
    pushes = repeated(writers, runs, 7, 0.008)
    sizes = {name: other.bytes_a_step for name, other in others.items()}
    return Result(content, footprint, sizes, batches, pushes)


def size_table(results: Sequence[Result]) -> str:
    heads = ["bytes a step", RAW, f"{OURS}, resident", "… by nbytes", "raw / resident"]
    lines = [
        [
            content,
            *(f"{x:,.0f}" for x in (size.raw, size.resident, size.reported)),
            tables.times(size.raw / size.resident),
            *(f"{x:,.0f}" for x in others.values()),
        ]
        for content, size, others, *_ in results
    ]
    return tables.markdown([*heads, *results[0].others], lines)


def time_table(results: Sequence[Result]) -> str:
    others = list(results[0].others)
    lines = [
        [
            content,
            *(tables.microseconds(batches.time(name)) for name in (RAW, OURS, *others)),
            tables.times(batches.ratio(OURS, RAW)),
            tables.microseconds(pushes.time(OURS)),
            tables.times(pushes.ratio(OURS, RAW)),
        ]
        for content, _, _, batches, pushes in results
    ]
    heads = [f"µs for {SIZE} stacks", RAW, OURS, *others, "ours / raw", "our push", "… / raw"]
    return tables.markdown(heads, lines)


def limit(title: str, value: float, most: float, unit: str = "×") -> list[str]:
    return [title, f"{value:.3f}{unit}", tables.verdict(value, most=most, unit=unit)]


def limits(results: Sequence[Result], million: bool) -> list[list[str]]:
    lines, games = [], [result for result in results if result.content in GAMES]
    worst = max(games, key=lambda x: x.gigabytes).content if games else "enduro"
    if games:
        sizes, mean = [x.gigabytes for x in games], f"mean of {len(games)} games"
        batch = statistics.mean(x.batches.ratio(OURS, RAW) for x in games)
        push = statistics.mean(x.pushes.ratio(OURS, RAW) for x in games)
        lines += [
            limit(f"a million steps, scaled up, {mean}", statistics.mean(sizes), 0.8, " GB"),
            limit(f"a million steps, scaled up, {worst}", max(sizes), 1.5, " GB"),
            limit(f"a batch against raw, {mean}", batch, 1.3),
            limit(f"a push against raw, {mean}", push, 2.5),
        ]
    if million:
        size = in_new_process(footprints.wrapped, worst, 1_000_000).resident / 1e3
        lines.append(limit(f"a full million steps, wrapped, {worst}", size, 1.5, " GB"))
    for size in (result.footprint for result in results if result.content == RANDOM):
        lines.append(limit(f"{RANDOM}, resident against raw", size.resident / size.raw, 1.03))
    return lines


def lap_table() -> str:
    compressed, raw = (in_new_process(footprints.laps, LAP, x) for x in (True, False))
    lines = [
        [
            name,
            *(f"{size / 1e6:,.1f}" for size in (lap.resident, lap.reported)),
            *(tables.microseconds(1e6 * x) for x in (lap.median, lap.longest, plain.longest)),
        ]
        for name, lap, plain in zip(footprints.LAPS, compressed, raw, strict=True)
    ]
    heads = ["resident, MB", "nbytes, MB", "median push, µs", "longest, µs", "longest if raw, µs"]
    return tables.markdown([f"lap of {LAP:,} steps", *heads], lines)


def main() -> None:
    chosen, runs = ratios.command_line(__doc__, [*footage.CONTENTS, MILLION, LAPS])
    results = [measure(content, runs) for content in chosen if content in footage.CONTENTS]
    if results:
        print(size_table(results), time_table(results), sep="\n\n", end="\n\n", flush=True)
    if lines := limits(results, MILLION in chosen):
        print(tables.markdown(["figure", "value", "limit"], lines), end="\n\n", flush=True)
    if LAPS in chosen:
        print(lap_table(), end="\n\n")
    print(environment("ale-py", "lz4", "zstandard", "torchrl"))


if __name__ == "__main__":
    main()
