import pickle
from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.parametrize(("padding", "pad"), [("repeat", 12), ("zero", 0)])
def test_a_stack_gets_the_goal_in_each_real_frame_and_the_functions_single_steps(padding, pad):
    def reward(achieved, desired, steps):
        assert (steps.state["t"].tolist(), desired.shape) == ([10, 3], (2, 2))
        return distance(achieved, desired, steps)

    options = {"share": 1, "strategy": "final", "stack": 3, "padding": padding}
    sampler, traces = tj.HindsightSampler(batch_size=1, reward=reward, **options), walks()
    batch = sampler.gather(traces, sampler.eligible(traces)[[4, 3]])
    assert batch.state["desired_goal"][..., 0].tolist() == [[pad, pad, 12], [4, 4, 4]]
    assert batch.next_state["desired_goal"][..., 0].tolist() == [[pad, 12, 12], [4, 4, 4]]
    assert batch.reward.tolist() == [-2, 0]


@pytest.mark.parametrize(
    "names", [["reward", "key"], [("state", "t")], ["next_state", "truncated"]]
)
def test_names_give_that_part_of_the_whole_batch(names):
    traces, options = walks(tj.CircularPrioritizedTraces(20)), {"batch_size": 9, "seed": 0}
    whole = tj.HindsightSampler(reward=distance, **options).sample(traces)
    part = tj.HindsightSampler(reward=distance, names=names, **options).sample(traces)
    expected = {x: whole[x] for x in [*names, "key", "weight"] if isinstance(x, str)}
    nested = {"state": {"t": whole.state["t"]}} if ("state", "t") in names else {}
    assert_same(part, expected | nested)


def test_an_epoch_of_the_newest_steps_is_relabelled_and_a_batch_may_be_empty():
    sampler = tj.HindsightSampler(
        batch_size=2, reward=distance, share=1, strategy="final", newest=3
    )
    run = walks(tj.Trajectory(tj.CircularTraces(20), sampler))
    assert [x.reward.tolist() for x in run.epoch(shuffle=False)] == [[0, -2], [0]]
    sampler.batch_size = 0
    assert run.sample().state["desired_goal"].shape == (0, 2)


def test_goals_that_are_pictures_are_decoded_first_and_the_functions_hold_no_lock():
    def reward(achieved, desired, steps):
        with ThreadPoolExecutor(1) as other:
            assert other.submit(len, traces).result(10) == 2
        return (desired - achieved).mean((1, 2))

    traces = tj.CircularTraces(9, compressed={"state": tj.JPEG(100)})
    frames = np.uint8([40, 80, 160]).repeat(64).reshape(3, 8, 8)
    traces.add_episode(state={"achieved_goal": frames, "desired_goal": 0 * frames}, reward=[7, 7])
    sampler = tj.HindsightSampler(batch_size=20, reward=reward, share=1, strategy="final", seed=0)
    [batch] = tj.Trajectory(traces, tj.MultiBatchSampler(sampler, 1)).sample()
    assert (batch.state["desired_goal"] == 160).all()
    assert_same(batch.reward, np.float32([80, 0])[batch.key])


def test_plain_steps_are_refused_by_the_keyword():
    with pytest.raises(tj.SchemaError, match=r"HindsightSampler.*transitions=False"):
        tj.HindsightSampler(batch_size=1, reward=distance).sample(
            tj.CircularTraces(9, transitions=False)
        )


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
        ({"terminated": "kept"}, 'terminated must be a function .* or "stored"'),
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
        return tj.HindsightSampler(batch_size=50, reward=distance, stack=2)

    transform = tj.Compose(tj.Normalize([("state", "t")]), tj.ToDevice("cpu"))
    unbroken = walks(tj.Trajectory(tj.CircularTraces(20), sampler(), None, transform))
    unbroken.sampler.share, unbroken.sampler.newest, unbroken.sampler.batch_size = 0.5, 4, 30
    unbroken.sample()
    unbroken.save(tmp_path / "run")
    with pytest.raises(TypeError, match=r"HindsightSampler.*load\(path, sampler"):
        tj.load(tmp_path / "run")
    copies = (
        tj.load(tmp_path / "run", sampler=sampler(), mmap=mmap),
        pickle.loads(pickle.dumps(unbroken)),
    )
    assert_same([each.sample() for each in copies], [unbroken.sample()] * 2)


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("later", [0, 7])
def test_a_terminated_step_is_refused_until_the_flag_is_decided(num_envs, later):
    def add(steps, terminated=False):
        goals = {"achieved_goal": np.arange(steps + 1), "desired_goal": np.full(steps + 1, -1)}
        traces.add_episode(state=goals, reward=np.zeros(steps), terminated=terminated)

    traces = tj.CircularTraces(90, num_envs=num_envs)
    options = {"batch_size": 1, "reward": lambda a, d, _: d - a, "names": "reward"}
    sampler = tj.HindsightSampler(**options)
    for steps in range(1, 20):  # round the ring
        add(steps)
        sampler.sample(traces)
    add(1, terminated=True)
    for _ in range(later):
        add(2)
    for each in (
        sampler,
        sampler,
        pickle.loads(pickle.dumps(tj.HindsightSampler(batch_size=1, reward=distance))),
    ):
        with pytest.raises(ValueError, match='terminated="stored"'):
            each.sample(traces)
    stored = tj.HindsightSampler(**options | {"names": None}, terminated="stored")
    assert_same(stored.gather(traces, traces["key"]).terminated, traces["terminated"])
    traces.drop(traces["key"][traces["terminated"]])
    assert len(sampler.sample(traces).key) == 1
    traces.clear()
    add(1, terminated=True)
    with pytest.raises(ValueError, match='terminated="stored"'):
        sampler.sample(traces)
