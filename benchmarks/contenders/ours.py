"""trajectories."""

from typing import Any

import numpy as np

import trajectories as tj

from ..work import ALPHA, BETA, EPISODE, GAMMA, STACK, WINDOW, Case, N, Steps


def filled(steps: Steps, kind: Any = tj.CircularTraces, **options: Any) -> Any:
    traces = kind(len(steps.state) + len(steps.state) // EPISODE, **options)
    traces.extend(**steps._asdict())
    return traces


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch.state, batch.next_state, batch.reward


def push(steps: Steps, size: int) -> Case:
    traces, source = filled(steps), steps.one_by_one()

    def run() -> None:
        state, action, reward, next_state, terminated = next(source)
        traces.push(
            state=state,
            action=action,
            reward=reward,
            next_state=next_state,
            terminated=terminated,
            truncated=False,
        )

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


def windows(steps: Steps, size: int) -> Case:
    traces, sampler = filled(steps), tj.MultiStepSampler(n=WINDOW, batch_size=size, seed=0)
    return Case(lambda: sampler.sample(traces), lambda batch: read(batch.padded(WINDOW)[0]))


def frames(steps: Steps, size: int) -> Case:
    return uniform(steps, size, stack=STACK)
