import pickle

import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_frequencies, assert_same, play


def distance(achieved, desired, steps):
    return -np.abs(desired - achieved).sum(-1)


def observation(at):
    return {"achieved_goal": np.float64([at, -at]), "desired_goal": np.float32([99, 99]), "t": at}


def walks(into=None):
    """Steps from 0 to 4, then from 10 to 12."""
    into = tj.CircularTraces(20) if into is None else into
    for at in (0, 1, 2, 3, 10, 11):
        into.push(
            state=observation(at), next_state=observation(at + 1), reward=7, truncated=at == 3
        )
    return into


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", [2, 3, 4]), ("final", [4]), ("episode", [1, 2, 3, 4])]
)
def test_goals_are_uniform_over_the_strategys_steps(strategy, goals):
    traces = walks()
    before = traces[:]
    batch = tj.HindsightSampler(
        batch_size=30_000, reward=distance, strategy=strategy, seed=0
    ).sample(traces)
    desired, second = batch.state["desired_goal"], batch.state["t"] == 1
    assert_frequencies(desired[second, 0], dict.fromkeys(goals, 0.8 / len(goals)) | {99: 0.2})
    assert_frequencies(desired[:1000, 0] == 99, {True: 0.2, False: 0.8})
    assert_same(batch.next_state["desired_goal"], desired)
    expected = distance(batch.next_state["achieved_goal"], desired, None)
    assert (batch.reward == np.where(desired[:, 0] == 99, 7, expected)).all()
    assert not batch.terminated.any()
    assert_same(traces[:], before)


def test_the_functions_see_the_relabelled_rows_once_a_batch():
    calls = []

    def reached(achieved, desired, steps):
        calls.append(steps)
        assert_same(achieved, steps.next_state["achieved_goal"])
        return torch.as_tensor((achieved == desired).all(-1))

    sampler = tj.HindsightSampler(batch_size=99, reward=distance, terminated=reached, seed=0)
    batch = sampler.sample(walks(tj.CircularPrioritizedTraces(20)))
    relabelled = batch.state["desired_goal"][:, 0] != 99
    assert [steps.key.tolist() for steps in calls] == [batch.key[relabelled].tolist()]
    assert_same(batch.terminated, batch.reward == 0)
    assert batch.terminated.any()
    assert batch.weight.shape == (99,)
    sampler.share = 0
    assert (sampler.sample(walks()).reward.tolist(), len(calls)) == ([7] * 99, 1)


def test_a_goal_may_be_a_structure():
    def state(at):
        return {"achieved_goal": {"x": at, "y": (at,)}, "desired_goal": {"y": (0,), "x": 0}}

    traces = tj.CircularTraces(9)
    traces.push(state=state(1), next_state=state(2), reward=0)
    sampler = tj.HindsightSampler(batch_size=1, share=1, reward=lambda a, d, _: a["x"] + d["y"][0])
    batch = sampler.sample(traces)
    assert (batch.reward, batch.state["desired_goal"]["x"]) == (4, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda a, d, s: a - d}, r"reward function.*4 relabelled rows.*shape \(4, 2\)"),
        ({"reward": lambda a, d, s: 0.0}, r"reward function.*shape \(\)"),
        ({"terminated": lambda a, d, s: a[:, 0] + 2}, "terminated function.*bool"),
        ({"achieved": "position"}, r"'state'\['position'\].*'achieved_goal'"),
        ({"desired": "t"}, r"one shape.*\(2,\) and \(\)"),
        ({"strategy": "last"}, "strategy must be"),
        ({"share": 1.5}, "share must be"),
        ({"reward": 3}, "reward must be a function"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tj.HindsightSampler(**{"batch_size": 4, "reward": distance, "share": 1} | options).sample(
            walks()
        )


def test_a_state_that_is_no_dict_is_named():
    with pytest.raises(tj.SchemaError, match="'state' is no dict"):
        tj.HindsightSampler(batch_size=1, reward=distance).sample(
            play(tj.CircularTraces(9), [1, 2])
        )


@pytest.mark.parametrize("mmap", [False, True])
def test_a_resumed_trajectory_relabels_as_the_unbroken_one_does(mmap, tmp_path):
    def sampler():
        return tj.HindsightSampler(batch_size=50, reward=distance)

    transform = tj.Compose(tj.Normalize([("state", "t")]), tj.ToDevice("cpu"))
    unbroken = walks(tj.Trajectory(tj.CircularTraces(20), sampler(), None, transform))
    unbroken.sampler.share = 0.5
    unbroken.sample()
    unbroken.save(tmp_path / "run")
    with pytest.raises(TypeError, match=r"HindsightSampler.*load\(path, sampler"):
        tj.load(tmp_path / "run")
    copies = (
        tj.load(tmp_path / "run", sampler=sampler(), mmap=mmap),
        pickle.loads(pickle.dumps(unbroken)),
    )
    assert_same([each.sample() for each in copies], [unbroken.sample()] * 2)
