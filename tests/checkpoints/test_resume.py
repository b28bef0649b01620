import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_same, python
from .common import feed, filled

PIXELS = [("state", "pixels")]


class Counting:
    """A user's sampler, with state."""

    calls = 0

    def sample(self, traces):
        self.calls += 1
        return {"calls": self.calls}

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def double(batch):
    return tj.Batch(batch, reward=2 * batch.reward)


def elaborate():
    shared = tj.NStepBatchSampler(n=2, gamma=0.9, batch_size=3, stack=2, padding="zero")
    sampler = tj.MetaSampler(
        one=shared,
        many=tj.MultiBatchSampler(shared, 2),
        ragged=tj.MultiStepSampler(n=3, batch_size=2, names=["state", "reward"]),
        episodes=tj.EpisodesSampler(batch_size=2, partial=True),
    )
    shared.n = 3
    transform = tj.Compose(
        tj.RandomShift(1, names=PIXELS), tj.Normalize("reward"), tj.ToDevice("cpu")
    )
    controller = tj.InsertSampleRatioController(Fraction(2, 3), threshold=4)
    return tj.Trajectory(filled(times=0), sampler, controller, transform)


def go_on(trajectory, start):
    return [list(feed(trajectory, 1, t)) for t in range(start, start + 9)]


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
def test_a_resumed_trajectory_draws_what_the_unbroken_one_does(way, tmp_path):
    unbroken = elaborate()
    go_on(unbroken, 0)
    feed(unbroken, 2, 9)  # which leaves batches owed
    unbroken.save(tmp_path / "run")
    resumed = {
        "file": lambda: tj.load(tmp_path / "run"),
        "pickle": lambda: pickle.loads(pickle.dumps(unbroken)),
        "deepcopy": lambda: copy.deepcopy(unbroken),
    }[way]()
    assert repr(resumed) == repr(unbroken)
    assert_same(go_on(resumed, 11), go_on(unbroken, 11))


@pytest.mark.parametrize(
    ("part", "make", "name"),
    [
        ("transform", lambda: double, "double"),
        ("transform", lambda: tj.Compose(double, tj.RandomShift(1, names=PIXELS)), "double"),
        (
            "sampler",
            lambda: tj.MetaSampler(a=Counting(), b=tj.BatchSampler(batch_size=9)),
            "Counting",
        ),
    ],
)
def test_a_users_own_code_is_passed_again_and_gets_its_state(part, make, name, tmp_path):
    unbroken = tj.Trajectory(filled(), **{"sampler": tj.BatchSampler(batch_size=9), part: make()})
    unbroken.sample()
    unbroken.save(tmp_path / "run")
    with pytest.raises(TypeError, match=rf"{name}.*load\(path, {part}=...\)"):
        tj.load(tmp_path / "run")
    assert_same(tj.load(tmp_path / "run", **{part: make()}).sample(), unbroken.sample())


def test_blocking_and_prefetching_survive(tmp_path):
    controller = tj.AsyncInsertSampleRatioController(0.7, 3, slack=50, timeout=9)
    with tj.Trajectory(
        filled(times=0), tj.BatchSampler(batch_size=2), controller, prefetch=2
    ) as run:
        next(iter(feed(run, 9)))
        run.save(tmp_path / "run")
    with tj.load(tmp_path / "run") as resumed:
        assert repr(resumed.controller) == repr(controller)
        assert len(next(iter(resumed)).key) == 2


def train(episodes, source, target):
    """The DQN example's agent on prioritized replay, from the folder `source` if there is one."""
    import gymnasium as gym

    from trajectories.examples.dqn import Agent

    torch.manual_seed(0)
    agent, env = Agent(4, 2, tj.ToDevice("cpu")), gym.make("CartPole-v1")
    trajectory = tj.Trajectory(
        tj.CircularPrioritizedTraces(100),
        tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=16, seed=0),
        tj.InsertSampleRatioController(0.7, threshold=20),
        tj.Compose(tj.Normalize(), tj.ToDevice("cpu")),
    )
    if source:
        trajectory = tj.load(f"{source}/replay")
        agent = torch.load(f"{source}/agent", weights_only=False)
    for episode in episodes:
        (state, _), rng, done = env.reset(seed=episode), np.random.default_rng(episode), False
        while not done:
            action = tj.to_int(rng.integers(2) if rng.random() < 0.5 else agent.act(state))
            after, reward, done, _, _ = env.step(action)
            trajectory.push(
                state=state, action=action, reward=reward, next_state=after, terminated=done
            )
            state = after
            for batch in trajectory:
                agent.learn(batch)
                trajectory.traces.update_priorities(batch.key, agent.q(batch.state)[:, 0])
    trajectory.save(f"{target}/replay")
    torch.save(agent, f"{target}/agent")
    return agent


def test_a_dqn_run_resumed_in_a_new_process_ends_with_the_same_weights(tmp_path):
    unbroken = train(range(16), None, tmp_path / "unbroken")
    stopped = train(range(8), None, tmp_path)
    python(
        "-c",
        f"import sys, {__name__} as t; t.train(range(8, 16), *sys.argv[1:])",
        tmp_path,
        tmp_path,
    )
    resumed = torch.load(tmp_path / "agent", weights_only=False)
    assert 50 < stopped.updates < resumed.updates == unbroken.updates
    assert_same(resumed.q.state_dict(), unbroken.q.state_dict())


class Annealing(tj.NStepBatchSampler):
    """A user's subclass, with state beside ours."""

    calls = 0
    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict

    def sample(self, traces):
        self.calls += 1
        self.n = max(5 - self.calls, 1)
        return super().sample(traces)


def test_a_sampler_that_is_passed_again_is_matched_by_name_and_gets_every_setting(tmp_path):
    def make(*order):
        options = {"n": 1, "gamma": 0.5, "batch_size": 9}
        each = {"a": Annealing(**options), "b": tj.NStepBatchSampler(**options), "c": Counting()}
        return tj.MetaSampler(**{name: each[name] for name in order})

    unbroken = tj.Trajectory(filled(), make(*"abc"))
    unbroken.sample()
    unbroken.sampler.samplers["b"].gamma, unbroken.sampler.samplers["b"].n = 0.9, 3
    unbroken.save(tmp_path / "run")
    assert_same(tj.load(tmp_path / "run", sampler=make(*"cba")).sample(), unbroken.sample())
    with pytest.raises(TypeError, match=r"saved with a MetaSampler of \['a', 'b', 'c'\]"):
        tj.load(tmp_path / "run", sampler=make(*"ab"))
    assert len(tj.load(tmp_path / "run", traces_only=True)) == len(unbroken.traces)


def test_another_sampler_replaces_ours_but_a_transform_must_fit_the_saved_state(tmp_path):
    elaborate().save(tmp_path / "run")
    other = tj.BatchSampler(batch_size=4)
    assert tj.load(tmp_path / "run", sampler=other).sampler is other
    with pytest.raises(TypeError, match=r"saved with .*RandomShift.* does not fit"):
        tj.load(tmp_path / "run", transform=tj.ToDevice("cpu"))
