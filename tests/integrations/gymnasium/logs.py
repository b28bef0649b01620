"""Environments that keep their own account of what happened, and comparisons with it."""

import copy

import gymnasium as gym
import numpy as np

import trajectories as tj
from trajectories._util.trees import leaves

NAMES = ("state", "action", "reward", "next_state", "terminated", "truncated")


class Counter(gym.Env):
    """Shows 0, 1, 2, … and then 100, 101, …, always in the same array."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(9)

    def __init__(self, length=2, end="terminated"):
        self.length, self.end = length, end
        self.shown, self.resets = np.zeros(1, np.float32), 0

    def reset(self, *, seed=None, options=None):
        self.shown[0], self.resets = 100 * self.resets, self.resets + 1
        return self.shown, {}

    def step(self, action):
        self.shown += 1
        count = int(self.shown[0])
        over = count % 100 == self.length
        return (
            self.shown,
            count,
            over and self.end == "terminated",
            over and self.end == "truncated",
            {},
        )


class Log(gym.Wrapper):
    """Lists the steps of one environment, underneath any autoreset."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **kwargs):
        state, info = self.env.reset(**kwargs)
        self.state = copy.deepcopy(state)
        return state, info

    def step(self, action):
        outcome = state, reward, terminated, truncated, _ = self.env.step(action)
        step = copy.deepcopy((self.state, action, reward, state, terminated, truncated))
        self.steps.append(dict(zip(NAMES, step, strict=True)))
        self.state = step[3]
        return outcome


def assert_stored(traces, logs, **stacking):
    """The traces hold exactly the steps of `logs`, which has a list for each stream."""
    steps = [step for log in logs for step in log]
    assert (len(traces), traces.cuts) == (len(steps), 0)
    sampler = tj.BatchSampler(batch_size=1, **stacking)
    batch = sampler.gather(traces, sampler.eligible(traces))
    for name in NAMES:
        logged = [dict(leaves(step[name])) for step in steps]
        for path, stored in leaves(batch[name]):
            expected = np.array([each[path] for each in logged])
            assert np.array_equal(stored, expected), (name, path)


def moves(traces):
    """The stored (state, next_state) pairs of `Counter`s."""
    return list(zip(traces["state"][:, 0], traces["next_state"][:, 0], strict=True))
