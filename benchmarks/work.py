"""The steps that every contender stores, and the checks on what it gives back."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

EPISODE, GAMMA, N, WINDOW, STACK, ALPHA, BETA = 200, 0.99, 3, 16, 4, 0.6, 0.4


class Steps(NamedTuple):
    """Episodes that all terminate. A state begins with its step's index, so it can be traced."""

    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminated: Any

    def episodes(self) -> Iterator["Steps"]:
        for begin in range(0, len(self.state), EPISODE):
            yield Steps(*(column[begin : begin + EPISODE] for column in self))

    def one_by_one(self) -> Iterator[tuple[Any, ...]]:
        """Steps for ever, as an environment gives them: arrays, a float and a bool."""
        first = next(self.episodes())
        listed = first._replace(reward=first.reward.tolist(), terminated=first.terminated.tolist())
        return itertools.cycle(list(zip(*listed, strict=True)))


class Case(NamedTuple):
    """`run` is what is timed. `read` turns its result into (state, next_state, reward)."""

    run: Callable[[], Any]
    read: Callable[[Any], tuple[Any, Any, Any]]


def vectors(count: int = 1_000_000, episode: int = EPISODE) -> Steps:
    rng = np.random.default_rng(0)
    state = rng.random((count, 17), np.float32)
    state[:, 0] = np.arange(count)
    return _steps(state, rng.random((count, 6), np.float32), episode)


def frames(count: int = 100_000) -> Steps:
    rng = np.random.default_rng(0)
    state = np.tile(rng.integers(256, size=(1000, 84, 84), dtype=np.uint8), (count // 1000, 1, 1))
    state[:, 0, :4] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
    return _steps(state, rng.integers(6, size=count), EPISODE)


def _steps(state: Any, action: Any, episode: int) -> Steps:
    terminated = np.arange(len(state)) % episode == episode - 1
    next_state = np.roll(state, -1, axis=0)
    next_state[terminated] = 0
    reward = np.random.default_rng(1).random(len(state), np.float32)
    return Steps(state, action, reward, next_state, terminated)


def stacks(episode: Steps) -> tuple[Any, Any]:
    """An episode's stacked states and next states, for the libraries that are given stacks."""
    every = np.concatenate([episode.state, episode.next_state[-1:]])
    stacked = every[np.maximum(np.arange(len(every))[:, None] + np.arange(1 - STACK, 1), 0)]
    return stacked[:-1], stacked[1:]


def check(work: str, size: int, steps: Steps, result: tuple[Any, Any, Any]) -> None:
    """Raise unless `result` holds `size` right samples.

    Some peers leave episode ends to the user, so only samples away from one are judged.
    """
    state, next_state, reward = (np.asarray(array) for array in result)
    if work == "frames":
        index = state[:, -1, 0, :4].copy().view("<u4")[:, 0].astype(int)
    else:
        index = state.reshape(len(state), -1)[:, 0].astype(int)
    assert len(index) == size, f"{len(index)} samples, not {size}"
    assert work == "push" or len(set(index)) > size // 2, "the draws are not spread"
    inside = (index % EPISODE >= STACK) & (index % EPISODE < EPISODE - WINDOW)
    t = index[inside, None]
    assert len(t) > size // 2
    at = t + {"frames": np.arange(1 - STACK, 1), "windows": np.arange(WINDOW)}.get(work, 0)
    rewards = steps.reward[at if work == "windows" else t]
    if work == "nstep":
        rewards = steps.reward[t + np.arange(N)] @ GAMMA ** np.arange(N)
    assert np.array_equal(state[inside].ravel(), steps.state[at].ravel()), "wrong state"
    after = steps.next_state[at + (N - 1 if work == "nstep" else 0)]
    assert np.array_equal(next_state[inside].ravel(), after.ravel()), "wrong next state"
    assert np.allclose(reward[inside].ravel(), rewards.ravel(), atol=1e-5), "wrong reward"
