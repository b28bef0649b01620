"""trajectories."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import trajectories as tj

from ..timing import Run
from ..work import ALPHA, BETA, ENVS, GAMMA, SHIFT, STACK, WINDOW, Case, N, Steps


def filled(steps: Steps, kind: Any = tj.CircularTraces, copies: int = 1, **options: Any) -> Any:
    """Traces that just hold `copies` of the steps. An episode spends one more row."""
    traces = kind(copies * (len(steps.reward) + int(steps.terminated.sum())), **options)
    if traces.num_envs:
        steps = steps.side_by_side(traces.num_envs)
    for _ in range(copies):
        traces.extend(**steps._asdict())
    return traces


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch.state, batch.next_state, batch.reward


def pushing(store: Callable[..., None], source: Iterator[Any], truncated: Any = False) -> Run:
    """Hands the source's next step to `store`, with its keywords spelt out as in a user's loop."""

    def run() -> None:
        state, action, reward, next_state, terminated = next(source)
        store(
            state=state,
            action=action,
            reward=reward,
            next_state=next_state,
            terminated=terminated,
            truncated=truncated,
        )

    return run


def push(steps: Steps, size: int, tensors: bool = False) -> Case:
    traces, source = filled(steps), steps.one_by_one()
    if tensors:
        source = itertools.cycle(zip(*map(tj.to_torch, steps.head()), strict=True))
    run = pushing(traces.push, source)
    return Case(run, lambda _: tuple(traces[x][-size:] for x in ("state", "next_state", "reward")))


def uniform(steps: Steps, size: int, **options: Any) -> Case:
    traces, sampler = filled(steps), tj.BatchSampler(batch_size=size, seed=0, **options)
    return Case(lambda: sampler.sample(traces), read)


def nstep(steps: Steps, size: int) -> Case:
    traces, sampler = filled(steps), tj.NStepBatchSampler(n=N, gamma=GAMMA, batch_size=size, seed=0)
    return Case(lambda: sampler.sample(traces), read)


def prioritized(steps: Steps, size: int) -> Case:
    traces = filled(steps, tj.CircularPrioritizedTraces, alpha=ALPHA, beta=BETA)
    sampler, errors = (
        tj.BatchSampler(batch_size=size, seed=0),
        steps.reward[:size] + np.float32(0.1),
    )

    def run() -> Any:
        batch = sampler.sample(traces)
        traces.update_priorities(batch.key, errors)
        return batch

    return Case(run, read)


def sequences(steps: Steps, size: int) -> Case:
    traces, sampler = filled(steps), tj.SequenceSampler(n=WINDOW, batch_size=size, seed=0)
    return Case(lambda: sampler.sample(traces), read)


def frames(steps: Steps, size: int) -> Case:
    return uniform(steps, size, stack=STACK)


def as_tensors(case: Case) -> Case:
    to_device = tj.ToDevice("cpu")
    return Case(lambda: to_device(case.run()), case.read)


def pipeline(trajectory: tj.Trajectory, source: Iterator[Any], truncated: Any = False) -> Case:
    push = pushing(trajectory.push, source, truncated)

    def run() -> Any:
        push()
        return trajectory.sample()

    return Case(run, read)


def sac(steps: Steps, size: int) -> Case:
    schema = {"state": tj.Trace(17), "action": tj.Trace(6), "reward": tj.Trace()}
    trajectory = tj.Trajectory(
        filled(steps, schema=schema),
        tj.BatchSampler(batch_size=size, seed=0),
        transform=tj.Compose(tj.Normalize("state"), tj.ToDevice("cpu")),
    )
    return pipeline(trajectory, steps.one_by_one())


def drq(steps: Steps, size: int) -> Case:
    trajectory = tj.Trajectory(
        filled(steps),
        tj.BatchSampler(batch_size=size, stack=STACK, seed=0),
        transform=tj.Compose(tj.RandomShift(SHIFT, per="array", seed=0), tj.ToDevice("cpu")),
    )
    return pipeline(trajectory, steps.one_by_one())


def parallel(steps: Steps, size: int) -> Case:
    trajectory = tj.Trajectory(
        filled(steps, num_envs=ENVS),
        tj.BatchSampler(batch_size=size, seed=0),
        transform=tj.ToDevice("cpu"),
    )
    return pipeline(trajectory, steps.all_at_once(), np.zeros(ENVS, bool))
