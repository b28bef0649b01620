"""Dense sequences beside ragged windows, beside the peers' own, and at ten times the capacity."""

import numpy as np

import trajectories as tj

from .. import peers, work
from ..contenders import ours
from ..ratios import Pair
from ..timing import Run
from ..work import WINDOW, Steps
from .batches import vectors

SIZE, MILLION = 64, 1_000_000


def sampling(
    steps: Steps, traces: tj.CircularTraces, ends: str, burn_in: int = 0, share: float | None = None
) -> Run:
    """`share` is that of the starts that should be eligible."""
    sampler = tj.SequenceSampler(n=WINDOW, batch_size=SIZE, ends=ends, burn_in=burn_in, seed=0)
    batch = sampler.sample(traces)
    check(steps, batch, ends, burn_in)
    if share is not None:
        eligible = sampler.eligible(traces)
        found = len(eligible) / len(traces)
        assert abs(found / share - 1) < 0.1, f"{found:.3%} of the starts are eligible"
        assert np.isin(batch.key, eligible).all(), "a start is not eligible"
    return lambda: sampler.sample(traces)


def check(steps: Steps, batch: tj.Batch, ends: str, burn_in: int) -> None:
    start = batch.state[:, burn_in, 0].astype(int)
    at = (start[:, None] + np.arange(-burn_in, WINDOW)) % len(steps.reward)
    ended = steps.terminated[at[:, burn_in:]]
    same_episode = ended.cumsum(axis=1) - ended == 0
    valid = batch.valid
    assert valid.shape == (SIZE, burn_in + WINDOW), f"the shape is {valid.shape}"
    assert (valid[:, burn_in:] == (same_episode | (ends == "cross"))).all(), "wrong mask"
    assert ends != "inside" or same_episode.all(), "a sequence leaves its episode"
    for name in ("state", "action", "reward", "next_state"):
        assert np.array_equal(batch[name][valid], getattr(steps, name)[at[valid]]), f"wrong {name}"
        assert not batch[name][~valid].any(), f"{name} is not padded with zeros"


def beside_ragged(ends: str) -> Pair:
    steps, traces = vectors()
    ragged = tj.MultiStepSampler(n=WINDOW, batch_size=SIZE, seed=0)
    work.check("sequences", SIZE, steps, ours.read(ragged.sample(traces).padded(WINDOW)[0]))
    return sampling(steps, traces, ends), lambda: ragged.sample(traces)


def of_peer(name: str, tensors: bool = False) -> Pair:
    steps, _ = vectors()
    theirs, own = peers.module(name).sequences(steps, SIZE), ours.sequences(steps, SIZE)
    if tensors:
        own = ours.as_tensors(own)
    for case in (theirs, own):
        work.check("sequences", SIZE, steps, case.read(case.run()))
    return theirs.run, own.run


def tenfold(ends: str) -> Pair:
    steps, traces = vectors()
    return sampling(steps, ours.filled(steps, copies=10), ends), sampling(steps, traces, ends)


def tenfold_with_few(ends: str) -> Pair:
    """One start in a hundred is eligible."""
    if ends == "inside":
        return short_episodes(1_000, copies=10), short_episodes(1_000)
    return short_streams(ends, copies=10), short_streams(ends)


def with_fewer(period: int) -> Pair:
    return short_episodes(period), short_episodes(1_000)


def short_episodes(period: int, copies: int = 1) -> Run:
    """Episodes of 15 steps, too short for a sequence. One a period has 25, and so ten starts."""
    place = np.arange(MILLION) % period
    terminated = np.where(place < period - 25, place % 15 == 14, place == period - 1)
    steps, _ = vectors()
    steps = work.chained(steps.state, steps.action, terminated)
    return sampling(steps, ours.filled(steps, copies=copies), "inside", share=10 / period)


def short_streams(ends: str, copies: int = 1) -> Run:
    """Streams of 16 steps, of which most have lost a step that every burn-in of 16 needs.

    No episode is too short for "pad" or "cross", so only this can make their starts rare. An
    intact stream has 16 starts for "pad", and one for "cross".
    """
    streams = MILLION // WINDOW
    steps = work.vectors(streams * (WINDOW + 1), episode=WINDOW + 1)
    traces = tj.CircularTraces(copies * MILLION, num_envs=copies * streams)
    intact = np.arange(copies * streams) % 100 < (1 if ends == "pad" else WINDOW)
    rows = steps._replace(terminated=np.zeros_like(steps.terminated)).side_by_side(streams)
    for t in range(WINDOW + 1):
        step = {name: np.concatenate([x[t]] * copies) for name, x in rows._asdict().items()}
        traces.push(**step, where=~intact if t == WINDOW else None)
    newest = np.roll(steps.terminated, -1)  # in an intact stream, where a padded sequence stops
    return sampling(steps._replace(terminated=newest), traces, ends, WINDOW, share=0.01)
