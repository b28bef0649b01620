"""Offsets, the newest steps, epochs and episodes: `python -m benchmarks.choosing`.

Batches have 256 samples, of steps with 17 numbers of state and 6 of action, in episodes of 200.
"""

import functools
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

import trajectories as tj

from . import ratios, work
from .contenders import ours
from .pairs.batches import vectors
from .ratios import Pair, Row
from .timing import Run
from .work import EPISODE, WINDOW

SIZE = 256
OFFSETS = {"state": [-1, 0], "action": range(WINDOW)}


class Chunks(torch.utils.data.Dataset[dict[str, Any]]):
    """Slices arrays in memory, and pads at an episode's ends by repeating."""

    def __init__(self, steps: work.Steps) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps.state)

    def __getitem__(self, index: int) -> dict[str, Any]:
        first, sample = index - index % EPISODE, {}
        for name, offsets in OFFSETS.items():
            low, high, column = (
                index + offsets[0],
                index + offsets[-1] + 1,
                getattr(self.steps, name),
            )
            if first <= low and high <= first + EPISODE:
                sample[name] = column[low:high]
            else:
                sample[name] = column[np.arange(low, high).clip(first, first + EPISODE - 1)]
        return sample


def chunks() -> Run:
    steps, traces = vectors()
    sampler = tj.OffsetSampler(offsets=OFFSETS, names=(), batch_size=SIZE, seed=0)
    batch = sampler.sample(traces)
    for i, index in enumerate(batch.state[:, 1, 0].astype(int)):
        for name, expected in Chunks(steps)[index].items():
            assert np.array_equal(batch[name][i], expected), f"wrong {name}"
    return lambda: sampler.sample(traces)


def beside_sequences() -> Pair:
    sampler = tj.SequenceSampler(n=WINDOW, batch_size=SIZE, names=list(OFFSETS), seed=0)
    return chunks(), lambda: sampler.sample(vectors()[1])


def of_a_dataloader() -> Pair:
    loader = torch.utils.data.DataLoader(Chunks(vectors()[0]), SIZE, shuffle=True, drop_last=True)
    sample, to_device = chunks(), tj.ToDevice("cpu")
    return partial(next, forever(lambda: loader)), lambda: to_device(sample())


def forever(make: Any) -> Any:
    return itertools.chain.from_iterable(make() for _ in itertools.count())


@functools.lru_cache(1)
def millions(count: int) -> tj.CircularTraces:
    return ours.filled(vectors()[0], copies=count)


def newest(count: int) -> Pair:
    traces = ours.filled(vectors()[0], copies=count)
    push = ours.pushing(traces.push, vectors()[0].one_by_one())
    recent, plain = (
        tj.BatchSampler(batch_size=SIZE, newest=100_000),
        tj.BatchSampler(batch_size=SIZE),
    )
    assert np.isin(recent.sample(traces).key, traces["key"][-100_000:]).all(), "a step is too old"
    return lambda: (push(), recent.sample(traces)), lambda: (push(), plain.sample(traces))


def in_an_epoch(count: int) -> Pair:
    """A whole epoch, with its shuffling, beside as many plain batches."""
    traces, sampler = millions(count), tj.BatchSampler(batch_size=SIZE, seed=0)
    length = len(sampler.epoch(traces))
    plain = partial(sampler.sample, traces)
    return (
        lambda: sum(len(batch.key) for batch in sampler.epoch(traces)),
        lambda: sum(len(plain().key) for _ in range(length)),
    )


def half_dropped(count: int) -> Pair:
    whole, half = millions(count), ours.filled(vectors()[0], copies=count)
    assert half.drop(half.episodes().key[::2]) == len(half) == len(whole) // 2, "not half"
    sampler = tj.BatchSampler(batch_size=SIZE, seed=0)
    return partial(sampler.sample, half), partial(sampler.sample, whole)


def listing() -> Pair:
    steps, traces = vectors()
    assert np.allclose(traces.episodes().reward, steps.reward.reshape(-1, EPISODE).sum(1)), "wrong"
    return traces.episodes, lambda: traces["reward"]


def dropping(count: int, episodes: int) -> Run:
    """It adds so many episodes and drops them again, which leaves the traces as large."""
    traces, steps = ours.filled(vectors()[0], copies=count), vectors()[0].head(episodes * EPISODE)
    keys = traces.episodes().key[-episodes:].copy()

    def run() -> None:
        traces.extend(**steps._asdict())
        keys[:] += episodes * (EPISODE + 1)
        assert traces.drop(keys) == episodes * EPISODE

    return run


ROWS = [
    Row("2 states and 16 actions", "sequences of 16", beside_sequences, 1),
    Row("a Dataset under a DataLoader", "ours with tensors", of_a_dataloader, least=20),
    *(
        Row(f"{title}, {count}M steps", reference, partial(pair, count), 2)
        for count in (1, 10)
        for title, reference, pair in [
            ("a push and a batch with newest=100,000", "without it", newest),
            ("an epoch", "as many plain batches", in_an_epoch),
            ("a batch with half the episodes dropped", "with none", half_dropped),
        ]
    ),
    Row("episodes() of 1M steps", 'traces["reward"]', listing, 1),
    Row("add and drop an episode, 10M steps", "1M", lambda: (dropping(10, 1), dropping(1, 1)), 1.5),
    Row("add and drop 100 episodes", "10", lambda: (dropping(1, 100), dropping(1, 10)), 10),
]

if __name__ == "__main__":
    ratios.main(__doc__, ROWS)
