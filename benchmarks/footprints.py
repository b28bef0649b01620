"""The resident memory of compressed traces. Run each function in a new process, on Linux."""

import gc
import itertools
import time
from typing import Any, NamedTuple

import numpy as np

import trajectories as tj

from . import footage
from .contenders import ours
from .memory import resident
from .work import STACK, Steps

LAPS = ("still", "still", "noise", "noise", "still", "still")


class Footprint(NamedTuple):
    """Bytes a stored step: resident, by `nbytes`, and by the `nbytes` of raw traces."""

    resident: float
    reported: float
    raw: float


class Lap(NamedTuple):
    """Bytes held at its end, and the seconds of its pushes."""

    resident: int
    reported: int
    median: float
    longest: float


def warmed_up(steps: Steps, **options: Any) -> tj.CircularTraces:
    """Small traces that have wrapped and been sampled, so that every kernel is loaded."""
    traces = tj.CircularTraces(100, **options)
    traces.extend(**steps.head()._asdict())
    push = ours.pushing(traces.push, steps.one_by_one())
    for _ in range(400):
        push()
    tj.BatchSampler(batch_size=32, stack=STACK).sample(traces)
    return traces


def wrapped(content: str, capacity: int) -> Footprint:
    """After a lap and a quarter of the ring, and a thousand batches."""
    steps = footage.CONTENTS[content]()
    sampler = tj.BatchSampler(batch_size=32, stack=STACK, seed=0)
    sampler.sample(warmed_up(steps, compressed=("state",)))
    raw = tj.CircularTraces(1_000)
    raw.extend(**steps.head(1_000)._asdict())

    before = resident()
    traces, chunks = tj.CircularTraces(capacity, compressed=("state",)), list(steps.episodes())
    pushed = 0
    for chunk in itertools.cycle(chunks):
        traces.extend(**chunk._asdict())
        if (pushed := pushed + len(chunk.state)) >= 1.25 * capacity:
            break
    for _ in range(1_000):
        sampler.sample(traces)
    added = resident() - before

    newest = sampler.gather(traces, sampler.eligible(traces)[-len(chunk.state) :])
    assert np.array_equal(newest.state[:, -1], chunk.state), "wrong frames"
    assert traces.full
    return Footprint(added / len(traces), traces.nbytes / len(traces), raw.nbytes / raw.capacity)


def laps(capacity: int, compressed: bool) -> list[Lap]:
    """Each of `LAPS` in turn, pushed a step at a time."""
    noise, screen = footage.random_bytes(), footage.game("ms_pacman").state[1_000]
    still = np.repeat(screen[None], len(noise.state), axis=0)
    contents = {"noise": noise, "still": noise._replace(state=still, next_state=still)}
    options: dict[str, Any] = {"compressed": ("state",)} if compressed else {}
    sampler = tj.BatchSampler(batch_size=1)
    sources = {name: steps.one_by_one(len(steps.state)) for name, steps in contents.items()}
    for steps in contents.values():
        warmed_up(steps, **options)
    seconds, results = np.ones(capacity), []

    gc.collect()
    gc.freeze()  # so that no push waits for a search of the imported modules
    before, traces = resident(), tj.CircularTraces(capacity, **options)
    for name in LAPS:
        push = ours.pushing(traces.push, sources[name])
        for i in range(capacity):
            began = time.perf_counter()
            push()
            seconds[i] = time.perf_counter() - began
        results.append(Lap(resident() - before, traces.nbytes, np.median(seconds), seconds.max()))
        newest = sampler.gather(traces, sampler.eligible(traces)[-1:]).state[0]
        assert np.array_equal(newest, contents[name].state[-1]), "wrong frame"
    return results
