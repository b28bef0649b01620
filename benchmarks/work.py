"""The steps that every contender stores, and the checks on what it gives back."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .timing import Run

EPISODE, GAMMA, N, WINDOW, STACK, ALPHA, BETA = 200, 0.99, 3, 16, 4, 0.6, 0.4
SHIFT, ENVS = 4, 4096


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

    def head(self, count: int = EPISODE) -> "Steps":
        """The first steps, of which the last ends its episode."""
        first = Steps(*(column[:count] for column in self))
        return first._replace(terminated=np.append(first.terminated[:-1], True))

    def one_by_one(self, count: int = EPISODE) -> Iterator[tuple[Any, ...]]:
        """The first steps for ever, as an environment gives them: arrays, a float and a bool."""
        first = self.head(count)
        listed = first._replace(reward=first.reward.tolist(), terminated=first.terminated.tolist())
        return itertools.cycle(list(zip(*listed, strict=True)))

    def side_by_side(self, streams: int) -> "Steps":
        """As `[time, stream, …]`, where each stream has an equal run of the steps."""
        runs = (column.reshape(streams, -1, *column.shape[1:]) for column in self)
        return Steps(*(np.ascontiguousarray(run.swapaxes(0, 1)) for run in runs))

    def all_at_once(self) -> Iterator["Steps"]:
        """One step of each of `ENVS` environments, for ever."""
        return itertools.cycle([Steps(*x) for x in zip(*self.side_by_side(ENVS), strict=True)])


class Case(NamedTuple):
    """`run` is what is timed. `read` turns its result into (state, next_state, reward).

    `loop`, if there is one, does the work `loop_calls` times in one compiled call.
    """

    run: Run
    read: Callable[[Any], tuple[Any, Any, Any]]
    loop: Run | None = None
    loop_calls: int = 1


def vectors(count: int = 1_000_000, episode: int = EPISODE) -> Steps:
    rng = np.random.default_rng(0)
    state = rng.random((count, 17), np.float32)
    state[:, 0] = np.arange(count)
    return chained(state, rng.random((count, 6), np.float32), ends(count, episode))


def frames(count: int = 100_000) -> Steps:
    rng = np.random.default_rng(0)
    state = np.tile(rng.integers(256, size=(1000, 84, 84), dtype=np.uint8), (count // 1000, 1, 1))
    state[:, 0, :4] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
    return chained(state, rng.integers(6, size=count), ends(count))


def ends(count: int, episode: int = EPISODE) -> Any:
    return np.arange(count) % episode == episode - 1


def chained(state: Any, action: Any, terminated: Any) -> Steps:
    """Steps that lead from each state to the next, or to zeros at an episode's end."""
    next_state = np.roll(state, -1, axis=0)
    next_state[terminated] = 0
    reward = np.random.default_rng(1).random(len(state), np.float32)
    return Steps(state, action, reward, next_state, terminated)


def stacks(episode: Steps) -> tuple[Any, Any]:
    """An episode's stacked states and next states, for the libraries that are given stacks."""
    every = np.concatenate([episode.state, episode.next_state[-1:]])
    both = every[np.maximum(np.arange(len(every))[:, None] + np.arange(1 - STACK, 1), 0)]
    return both[:-1], both[1:]


def stacked(episode: Steps) -> Steps:
    state, next_state = stacks(episode)
    return episode._replace(state=state, next_state=next_state)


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
    episode = steps.terminated.argmax() + 1
    inside = (index % episode >= STACK) & (index % episode < episode - WINDOW)
    t = index[inside, None]
    assert len(t) > size // 2
    at = t + {"frames": np.arange(1 - STACK, 1), "sequences": np.arange(WINDOW)}.get(work, 0)
    rewards = steps.reward[at if work == "sequences" else t]
    if work == "nstep":
        rewards = steps.reward[t + np.arange(N)] @ GAMMA ** np.arange(N)
    assert np.array_equal(state[inside].ravel(), steps.state[at].ravel()), "wrong state"
    after = steps.next_state[at + (N - 1 if work == "nstep" else 0)]
    assert np.array_equal(next_state[inside].ravel(), after.ravel()), "wrong next state"
    assert np.allclose(reward[inside].ravel(), rewards.ravel(), atol=1e-5), "wrong reward"


def moments(states: Any) -> tuple[Any, Any]:
    """The mean and the standard deviation."""
    return states.mean(axis=0, dtype=float), states.std(axis=0, dtype=float)


def edged(stacks: Any) -> Any:
    """With `SHIFT` copies of each edge around every frame. A crop of that is a shift."""
    return np.pad(stacks, [(0, 0), (0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT)], "edge")


def check_crops(crops: Any, stacks: Any) -> list[int]:
    """Where each of the first crops is cut from its stack. The places must be spread."""
    places = []
    for crop, stack in zip(crops[:16], stacks[:16], strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(stack, crop.shape)
        found = np.flatnonzero((windows == crop).all(axis=(-3, -2, -1)))
        assert len(found), "not a crop of its stack"
        places.append(int(found[0]))
    assert len(set(places)) > 4, "the crops are not spread"
    return places


def numbered(steps: Steps) -> Steps:
    """With each step's index as its reward, which no transform of the states can blur."""
    return steps._replace(reward=np.arange(len(steps.reward), dtype=np.float32))
