"""A few lines of numpy, with no checks."""

import itertools
from typing import Any

import numpy as np

from ..work import ALPHA, BETA, EPISODE, GAMMA, STACK, WINDOW, Case, N, Steps

rng = np.random.default_rng(0)


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch[0], batch[3], batch[2]


def push(steps: Steps, size: int) -> Case:
    states, actions, rewards, next_states, dones = columns = [column.copy() for column in steps]
    source, rows = steps.one_by_one(), itertools.count()

    def run() -> int:
        i = next(rows) % len(states)
        states[i], actions[i], rewards[i], next_states[i], dones[i] = next(source)
        return i + 1

    return Case(run, lambda end: read([column[end - size : end] for column in columns]))


def take(steps: Steps, index: Any) -> list[Any]:
    return [column.take(index, axis=0) for column in steps]


def uniform(steps: Steps, size: int) -> Case:
    return Case(lambda: take(steps, rng.integers(len(steps.state), size=size)), read)


def draw_windows(steps: Steps, size: int, length: int) -> tuple[Any, Any]:
    """Indices, and a mask of those within the first one's episode."""
    index = rng.integers(len(steps.state) - length, size=(size, 1)) + np.arange(length)
    done = steps.terminated.take(index)
    return index, done.cumsum(axis=1) - done == 0


def nstep(steps: Steps, size: int) -> Case:
    powers = (GAMMA ** np.arange(N)).astype(np.float32)

    def run() -> Any:
        index, alive = draw_windows(steps, size, N)
        first, count = index[:, 0], alive.sum(axis=1)
        last = first + count - 1
        return (
            steps.state.take(first, axis=0),
            steps.action.take(first, axis=0),
            (steps.reward.take(index) * alive) @ powers,
            steps.next_state.take(last, axis=0),
            GAMMA**count * ~steps.terminated.take(last),
        )

    return Case(run, read)


def prioritized(steps: Steps, size: int) -> Case:
    masses, errors = np.ones(len(steps.state)), steps.reward[:size] + 0.1

    def run() -> Any:
        sums = masses.cumsum()
        index = sums.searchsorted(rng.random(size) * sums[-1])
        weight = (masses[index].min() / masses[index]) ** BETA
        masses[index] = errors**ALPHA
        return *take(steps, index), weight

    return Case(run, read)


def sequences(steps: Steps, size: int) -> Case:
    def run() -> Any:
        index, alive = draw_windows(steps, size, WINDOW)
        return *take(steps, index), alive

    return Case(run, read)


def frames(steps: Steps, size: int) -> Case:
    back = np.arange(1 - STACK, 1)

    def run() -> Any:
        index = rng.integers(len(steps.state) - 1, size=size)
        t, first = index[:, None], index[:, None] // EPISODE * EPISODE
        state, after = (steps.state.take(np.maximum(t + back + i, first), axis=0) for i in (0, 1))
        return state, steps.action[index], steps.reward[index], after, steps.terminated[index]

    return Case(run, read)
