"""Batches that are transformed, padded, gathered or drawn from many streams, beside plain ones."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import trajectories as tj
from trajectories.returns import lambda_returns

from .. import work
from ..contenders import ours
from ..ratios import Pair
from ..timing import Run
from ..work import GAMMA, SHIFT, STACK, WINDOW, N, Steps

CROP, LAMBDA = 76, 0.95


@functools.cache
def vectors() -> tuple[Steps, tj.CircularTraces]:
    steps = work.vectors()
    return steps, ours.filled(steps)


@functools.cache
def frames() -> tuple[Steps, tj.CircularTraces]:
    steps = work.frames(30_000)
    return steps, ours.filled(steps)


def three_step(size: int) -> tj.NStepBatchSampler:
    return tj.NStepBatchSampler(n=N, gamma=GAMMA, batch_size=size, seed=0)


def with_and_without(transform: tj.Transform, *, size: int, images: bool = False) -> Pair:
    """Two trajectories that draw the same steps, as long as they are called equally often."""
    steps, traces = frames() if images else vectors()

    def trajectory(transform: tj.Transform | None) -> tj.Trajectory:
        stacks = tj.BatchSampler(batch_size=size, stack=STACK, seed=0)
        return tj.Trajectory(traces, stacks if images else three_step(size), transform=transform)

    pair = trajectory(transform).sample, trajectory(None).sample
    _, plain = (sample() for sample in pair)
    work.check("frames" if images else "nstep", size, steps, ours.read(plain))
    return pair


def states(pair: Pair) -> list[tuple[Any, Any]]:
    """A state and a next state, each as the work gives it and as the reference does."""
    changed, plain = (sample() for sample in pair)
    return [(changed[name], plain[name]) for name in ("state", "next_state")]


def to_device(size: int) -> Pair:
    pair = with_and_without(tj.ToDevice("cpu"), size=size)
    assert all(np.array_equal(tensor.numpy(), array) for tensor, array in states(pair))
    return pair


def normalized(size: int) -> Pair:
    pair = with_and_without(tj.Normalize("state"), size=size)
    mean, deviation = work.moments(vectors()[0].state)
    assert all(np.allclose(y, (x - mean) / deviation, atol=1e-3) for y, x in states(pair))
    return pair


def shifted(size: int) -> Pair:
    pair = with_and_without(tj.RandomShift(SHIFT, seed=0), size=size, images=True)
    for moved, plain in states(pair):
        work.check_crops(moved, work.edged(plain))
    return pair


def cropped(size: int) -> Pair:
    pair = with_and_without(tj.RandomCrop(CROP, seed=0), size=size, images=True)
    for crops, plain in states(pair):
        work.check_crops(crops, plain)
    return pair


def scaled(size: int) -> Pair:
    pair = with_and_without(tj.ScaleImage(), size=size, images=True)
    assert all(np.allclose(y, x / 255) for y, x in states(pair))
    return pair


def from_streams(streams: int) -> Pair:
    steps = work.vectors(64 * streams, episode=64)
    many, one, sampler = ours.filled(steps, num_envs=streams), ours.filled(steps), three_step(256)
    other = three_step(256)
    pair = (lambda: sampler.sample(many)), (lambda: other.sample(one))
    for sample in pair:
        work.check("nstep", 256, steps, ours.read(sample()))
    return pair


def joined() -> Pair:
    (steps, traces), half, whole = vectors(), three_step(128), three_step(256)
    pair = (
        lambda: tj.concatenate([half.sample(traces), half.sample(traces)]),
        lambda: whole.sample(traces),
    )
    for sample in pair:
        work.check("nstep", 256, steps, ours.read(sample()))
    return pair


def padded() -> Pair:
    (steps, traces), sampler = vectors(), tj.MultiStepSampler(n=WINDOW, batch_size=64, seed=0)
    work.check("sequences", 64, steps, ours.read(sampler.sample(traces).padded()[0]))
    return lambda: sampler.sample(traces).padded(), lambda: sampler.sample(traces)


def returns() -> Pair:
    (_, traces), sampler = vectors(), tj.MultiStepSampler(n=WINDOW, batch_size=64, seed=0)

    def run() -> Any:
        batch = sampler.sample(traces)
        values = batch.reward.values  # as good as a critic's
        return batch, lambda_returns(batch, next_values=values, gamma=GAMMA, lam=LAMBDA)

    batch, targets = run()
    for rewards, ended, found in zip(batch.reward, batch.terminated, targets, strict=True):
        target = rewards[-1]
        for reward, end in zip(rewards[::-1], ended[::-1], strict=True):
            target = reward + GAMMA * (not end) * ((1 - LAMBDA) * reward + LAMBDA * target)
        assert np.isclose(found[0], target, rtol=1e-4), "wrong return"
    return run, lambda: sampler.sample(traces)


def gathered(*counts: int) -> Pair:
    """Each count of keys in turn, beside their mean by a sampler with that `batch_size`."""
    steps, traces = vectors()

    def gathering(batch_size: int, counts: Sequence[int]) -> Run:
        sampler = three_step(batch_size)
        keys = itertools.cycle([three_step(count).sample(traces).key.copy() for count in counts])
        for count in counts:
            work.check("nstep", count, steps, ours.read(sampler.gather(traces, next(keys))))
        return lambda: sampler.gather(traces, next(keys))

    mean = sum(counts) // len(counts)
    return gathering(32, counts), gathering(mean, [mean] * len(counts))
