"""Writing to one stream of many, and to steps that are already stored."""

import itertools

import numpy as np

import trajectories as tj

from .. import work
from ..contenders import ours
from ..ratios import Pair
from ..work import EPISODE, WINDOW, Steps
from .pushes import CAPACITY, Form, check_stored, fill


def one_stream_of(streams: int, *, extend: bool) -> Pair:
    """Each stream in turn gets a whole episode, as from actors that run at their own pace."""
    episode = work.vectors(EPISODE)
    many, single = tj.CircularTraces(CAPACITY, num_envs=streams), tj.CircularTraces(CAPACITY)
    repeated = Steps(*(np.concatenate([column] * streams) for column in episode))
    calls, runs = 1 if extend else EPISODE, []
    for traces, targets in ((many, map(many.stream, range(streams))), (single, [single] * streams)):
        writers = [
            ours.pushing(x.extend, itertools.repeat(episode), np.zeros(EPISODE, bool))
            if extend
            else ours.pushing(x.push, episode.one_by_one())
            for x in targets
        ]
        turns = itertools.cycle([writer for writer in writers for _ in range(calls)])
        runs.append(lambda turns=turns: next(turns)())
        for _ in range(streams * calls):
            runs[-1]()
        check_stored(traces, repeated, Form())
    fill(many, repeated.side_by_side(streams))
    fill(single, repeated)
    return runs[0], runs[1]


def update(width: int) -> Pair:
    """The latents of 64 sequences of 16, at other steps in each call."""
    steps, rng = work.vectors(100_000), np.random.default_rng(0)
    traces = tj.CircularTraces(len(steps.state))
    traces.extend(**steps._asdict(), latent=rng.random((len(steps.state), width), np.float32))
    sequences = tj.SequenceSampler(n=WINDOW, batch_size=64, names=["reward"], seed=0)
    drawn = [sequences.sample(traces).step_key.copy() for _ in range(200)]
    reader = tj.BatchSampler(batch_size=drawn[0].size, names=["latent"])

    # Values that follow from their keys agree where sequences overlap.
    latent = (drawn[0][..., None] % 1_000 + np.arange(width)).astype(np.float32)
    traces.update(drawn[0], latent=latent)
    found = reader.gather(traces, drawn[0].ravel()).latent
    assert np.array_equal(found, latent.reshape(-1, width)), "wrong latent"

    written, read = itertools.cycle(drawn), itertools.cycle([x.ravel() for x in reversed(drawn)])
    return (
        lambda: traces.update(next(written), latent=latent),
        lambda: reader.gather(traces, next(read)),
    )
