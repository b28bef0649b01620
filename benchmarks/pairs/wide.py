"""Wide simulators, long extends, and starts that are hard to find."""

import functools
import itertools
from typing import Any

import numpy as np

import trajectories as tj

from .. import work
from ..contenders import ours
from ..ratios import Pair
from ..timing import Run
from ..work import ENVS, EPISODE, GAMMA, WINDOW, N
from .batches import vectors
from .windows import MILLION, SIZE

STATE, ACTION, LAP = 96, 24, 256


@functools.cache
def simulator() -> tuple[list[dict[str, Any]], tj.CircularTraces]:
    """Steps that follow each other round and round, and full traces. Episodes end at random."""
    rng, turns = np.random.default_rng(0), 4
    states = rng.random((turns, ENVS, STATE), np.float32)
    steps = [
        {
            "state": states[t % turns],
            "action": states[t % turns, :, :ACTION].copy(),
            "reward": rng.random(ENVS, np.float32),
            "next_state": states[(t + 1) % turns],
            "terminated": rng.random(ENVS) < 1 / EPISODE,
            "truncated": np.zeros(ENVS, bool),
        }
        for t in range(16 * turns)
    ]
    traces = tj.CircularTraces(LAP * ENVS, num_envs=ENVS)
    for step in itertools.islice(itertools.cycle(steps), 5 * len(steps)):
        traces.push(**step)
    assert (traces.full, traces.cuts) == (True, 0), "the steps do not follow each other"
    return steps, traces


def assigning(steps: list[dict[str, Any]], places: int) -> Run:
    """numpy's slice assignment of the same arrays, into a ring of so many places."""
    columns = {name: np.ones((places, *x.shape), x.dtype) for name, x in steps[0].items()}
    turns = zip(itertools.cycle(range(places)), itertools.cycle(steps))

    def assign() -> None:
        place, step = next(turns)
        for name, values in step.items():
            columns[name][place] = values

    return assign


def wide_push() -> Pair:
    steps, traces = simulator()
    source = itertools.cycle(steps)
    return lambda: traces.push(**next(source)), assigning(steps, LAP)


def rewards_alone() -> Pair:
    _, traces = simulator()
    options: Any = {"n": N, "gamma": GAMMA, "batch_size": 32_768, "seed": 0}
    some, whole = (
        tj.NStepBatchSampler(names=("reward",), **options),
        tj.NStepBatchSampler(**options),
    )
    assert np.array_equal(some.sample(traces).reward, whole.sample(traces).reward), "wrong reward"
    return lambda: some.sample(traces), lambda: whole.sample(traces)


def long_extend(count: int) -> Pair:
    steps = work.vectors(count)._asdict() | {"truncated": np.zeros(count, bool)}
    traces = tj.CircularTraces(MILLION)
    while not traces.full:
        traces.extend(**steps)
    assert np.array_equal(traces["next_state"][-count:], steps["next_state"]), "wrong next state"
    return lambda: traces.extend(**steps), assigning([steps], MILLION // count)


def rare_starts() -> Pair:
    """Ten starts in a million steps, beside nearly all. Pushes add only short episodes."""
    place, (steps, _) = np.arange(MILLION), vectors()
    ends = np.where(place < MILLION - 25, place % 15 == 14, place == MILLION - 1)
    ends[-26] = True

    def run(ends: Any, starts: range) -> Run:
        traces = ours.filled(work.chained(steps.state, steps.action, ends))
        sampler = tj.SequenceSampler(n=WINDOW, batch_size=SIZE, seed=0)
        assert len(sampler.eligible(traces)) in starts, "the wrong number of starts"
        push = ours.pushing(traces.push, steps.one_by_one(15))
        return lambda: (push(), sampler.sample(traces))

    return run(ends, range(10, 11)), run(work.ends(MILLION, MILLION), range(MILLION - 99, MILLION))


def starved() -> Pair:
    """Steps that are never starts keep their first priority, while the others' fall."""
    steps, _ = vectors()

    def run(share: float | None) -> Run:
        traces = ours.filled(steps, tj.CircularPrioritizedTraces, alpha=1, eps=0)
        sampler = tj.SequenceSampler(n=WINDOW, batch_size=SIZE, seed=0)
        starts = sampler.eligible(traces)
        priority = (1 / share - 1) * (len(traces) - len(starts)) / len(starts) if share else 1
        traces.update_priorities(starts, np.full(len(starts), priority))
        errors = np.full(SIZE, priority)
        return lambda: traces.update_priorities(sampler.sample(traces).key, errors)

    return run(0.99), run(None)
