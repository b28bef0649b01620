"""Ranges, taking actions back to their units, n-step sums, chunks, and goals under hindsight."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories.integrations.gymnasium import Transformed

from ..helpers import assert_same
from .test_compose import through_json
from .test_normalize import build, lone

ACTIONS = np.array([[100, -4, 7], [300, -2, 7], [120, -3, 7]], "f4")


def taught(names="action", **arguments):
    normalize = tj.Normalize(names, **arguments)
    normalize.update({"action": ACTIONS})
    return normalize


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor])
def test_the_range_of_what_was_pushed_becomes_minus_one_to_one(dtype, form):
    trajectory = build(normalize := tj.Normalize(mode="range"))
    for state in ACTIONS.astype(dtype):
        trajectory.push(state=state, next_state=10 * state, truncated=True)
    result = tj.to_numpy(normalize(form(ACTIONS.astype(dtype))))
    np.testing.assert_allclose(result, [[-1, -1, 0], [1, 1, 0], [-0.8, 0, 0]], rtol=1e-6)


def test_a_range_leaves_out_what_is_not_finite():
    normalize = tj.Normalize(mode="range")
    for steps in ([np.inf], [np.nan, 4, -np.inf], [np.nan], [2, np.inf, np.nan, 3]):
        normalize.update(np.array(steps))
    assert normalize.observation([2.0, 4, 5]).tolist() == [-1, 1, 2]


def test_a_range_goes_on_after_a_save(tmp_path):
    trajectory = build(normalize := tj.Normalize(mode="range"))
    trajectory.extend(**lone([2.0, 4.0]))
    trajectory.save(tmp_path / "replay")
    loaded = tj.load(tmp_path / "replay").transform
    for each in (through_json(normalize), pickle.loads(pickle.dumps(normalize)), loaded):
        each.update(np.array([6.0]))
        assert each.observation([2.0, 6]).tolist() == [-1, 1]


def test_a_state_without_a_range_is_refused_where_one_is_needed():
    ranged, standard = taught(mode="range"), tj.Normalize("action")
    with pytest.raises(ValueError, match="needs a range"):
        ranged.load_state_dict(taught().state_dict())
    standard.load_state_dict(ranged.state_dict())
    assert standard.state_dict() == taught().state_dict()


@pytest.mark.parametrize("mode", ["standard", "range"])
@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("actions", [ACTIONS[0], ACTIONS, np.stack([ACTIONS] * 2)])
def test_restore_takes_an_action_or_a_chunk_back(mode, form, actions):
    normalize = through_json(taught(mode=mode, restore=True))
    restored = normalize.inverse(normalize(form(actions)))
    assert (type(restored), restored.dtype) == (type(form(actions)), form(actions).dtype)
    np.testing.assert_allclose(tj.to_numpy(restored), actions, rtol=1e-6)


def test_only_the_named_parts_of_an_action_are_restored():
    normalize = tj.Normalize([("action", "arm")], mode="range", restore=True)
    normalize.update({"action": {"arm": np.array([100.0, 300])}})
    assert normalize.inverse({"arm": 1.0, "grip": 1}) == {"arm": 300, "grip": 1}


def test_actions_are_left_alone_only_if_that_was_asked_for_or_they_are_not_named():
    for normalize in (taught(restore=False), tj.Normalize()):
        assert normalize.inverse(1.0) == 1
    with pytest.raises(ValueError, match=r"restore=True.*restore=False"):
        tj.Compose(taught()).inverse(1.0)
    with pytest.raises(ValueError, match="learnt nothing of trace 'action'"):
        tj.Normalize("action", restore=True).inverse(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tj.Normalize(mode="minmax"), "'standard' or 'range'.*'minmax'"),
        (lambda: tj.Normalize("state", restore=True), "needs 'action'"),
        (lambda: taught(restore=True).inverse(np.zeros(1)), r"\(3,\).*'action' has shape \(1,\)"),
    ],
)
def test_bad_input_says_what_came(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Robot(gym.Env):
    observation_space = action_space = gym.spaces.Box(-500, 500, (3,))

    def step(self, action):
        return action, 0.0, False, False, {}


def test_an_environment_gets_its_own_units_from_a_policy_that_sees_the_scaled_space():
    transform = tj.Compose(tj.ToDevice("cpu"), taught(mode="range", restore=True))
    env = Transformed(Robot(), transform)
    assert env.action_space == gym.spaces.Box(-1, 1, (3,))
    assert env.step(torch.tensor([1.0, -1, 0]))[0].tolist() == [300, -4, 7]
    assert Transformed(Robot(), taught(restore=False)).action_space == Robot.action_space


def reaching():
    """Two episodes that pass through 0 to 5, for goals that hardly differ."""
    traces, places = tj.CircularTraces(20), np.arange(6.0)
    for goal in (5.0, 5.001):
        states = {"observation": places, "achieved_goal": places, "desired_goal": np.full(6, goal)}
        state, after = ({k: x[part] for k, x in states.items()} for part in (np.s_[:-1], np.s_[1:]))
        traces.extend(state=state, next_state=after, reward=np.zeros(5), truncated=places[1:] == 5)
    return traces


def hindsight():
    return tj.HindsightSampler(batch_size=32, reward=lambda a, d, _: -abs(a - d), seed=0)


@pytest.mark.parametrize("names", ["state", [("state", "desired_goal")]])
@pytest.mark.parametrize("joins", ["at once", "taught", "appended"])
def test_achieved_and_desired_goals_share_one_scale_under_hindsight(names, joins):
    traces, normalize, transform = reaching(), tj.Normalize(names), tj.Compose()
    if joins == "taught":
        normalize.update(traces)
    if joins != "appended":
        transform.append(normalize)
    trajectory = build(transform, traces, tj.MetaSampler(her=hindsight()))
    if joins == "appended":
        transform.append(normalize)
    batch, raw = trajectory.sample()["her"], hindsight().sample(traces)
    goals = np.concatenate([traces["state"][x] for x in ("achieved_goal", "desired_goal")])
    for name in ("desired_goal", "achieved_goal")[: 2 if names == "state" else 1]:
        expected = (raw.state[name] - goals.mean()) / goals.std()
        np.testing.assert_allclose(batch.state[name], expected, atol=1e-6)
        for each in (normalize, through_json(normalize), pickle.loads(pickle.dumps(normalize))):
            assert_same(each.observation(raw.state)[name], batch.state[name])
    assert set(normalize.count.values()) == {10}


def test_goals_keep_their_own_scales_without_hindsight():
    build(normalize := tj.Normalize(), reaching()).sample()
    assert normalize.mean["state", "achieved_goal"] == 2


REWARDS = np.array([9.0, 11, 14, 6, 10, 12, 8])


def rewarded():
    """An episode of four steps that terminates, and one of three that is truncated."""
    traces, time = tj.CircularTraces(20), np.arange(7)
    flags = {"terminated": time == 3, "truncated": time == 6}
    traces.extend(state=time, next_state=time + 1, reward=REWARDS, **flags)
    return traces


def sums(traces, keys, n, gamma, mode="standard"):
    scaled = (REWARDS - 10) / (REWARDS.std() if mode == "standard" else 4)
    windows = [scaled[t : min(t + n, 4 if t < 4 else 7)] for t in traces.at(keys).state]
    return [sum(gamma**i * x for i, x in enumerate(window)) for window in windows]


@pytest.mark.parametrize("gamma", [0, 0.5, 0.99, 1])
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize(("mode", "earlier"), [("standard", ()), ("range", [tj.ToDevice("cpu")])])
def test_an_n_step_reward_is_the_discounted_sum_of_normalized_rewards(gamma, size, mode, earlier):
    traces, gammas = rewarded(), {"one": gamma, "other": 0.3}
    each = {
        k: tj.NStepBatchSampler(n=3, gamma=x, batch_size=size, seed=0) for k, x in gammas.items()
    }
    transform = tj.Compose(*earlier, tj.Normalize("reward", mode=mode))
    trajectory = build(transform, traces, tj.MultiBatchSampler(tj.MetaSampler(**each), 10))
    for batches in tj.to_numpy(trajectory.sample()):
        for name, batch in batches.items():
            expected = sums(traces, batch.key, 3, gammas[name], mode)
            np.testing.assert_allclose(batch.reward, expected, atol=1e-5)


def test_without_a_trajectory_gamma_comes_from_the_batch_or_the_batch_is_refused():
    traces, normalize = rewarded(), tj.Normalize("reward")
    sampler, keys = tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=1), traces["key"]
    normalize.update(traces)
    batch = sampler.gather(traces, keys)
    np.testing.assert_allclose(normalize(batch).reward, sums(traces, keys, 3, 0.9), atol=1e-5)
    with pytest.raises(ValueError, match="needs the gamma"):
        normalize(sampler.gather(traces, keys[1:4]))
    with pytest.raises(ValueError, match=r"n-step sums.*update\(traces\)"):
        normalize.update(batch)
    assert normalize.count == {"reward": 7}


def test_a_function_may_replace_single_rewards_before_it_but_not_their_sums():
    def clipped(batch):
        return tj.Batch(batch, reward=batch.reward.clip(8, 12))

    def sample(n):
        sampler = tj.NStepBatchSampler(n=n, gamma=0.9, batch_size=32, seed=0)
        return build(tj.Compose(clipped, tj.Normalize("reward")), rewarded(), sampler).sample()

    single, rewards = sample(1), REWARDS.clip(8, 12)
    expected = (rewards[single.state] - rewards.mean()) / rewards.std()
    np.testing.assert_allclose(single.reward, expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"clipped replaces trace 'reward'.*n-step sums"):
        sample(3)


def relative(batch):
    state = batch.state.reshape(len(batch.state), *[1] * (batch.action.ndim - 2), 1)
    return tj.Batch(batch, action=batch.action - state)


def moving():
    traces, places = tj.CircularTraces(20), np.arange(10.0)[:, None]
    traces.extend(
        state=places, next_state=places + 1, action=places + 1, truncated=places[:, 0] == 9
    )
    return traces, tj.OffsetSampler(offsets={"action": range(4)}, batch_size=3, seed=0)


@pytest.mark.parametrize("between", [(), [tj.ToDevice("cpu")]])
def test_chunks_that_a_function_replaced_are_refused_until_it_is_taught_them_and_frozen(between):
    traces, sampler = moving()
    with pytest.raises(ValueError, match=r"relative replaces trace 'action'.*frozen = True"):
        build(tj.Compose(relative, *between, tj.Normalize("action")), traces, sampler).sample()

    transform = tj.Compose(relative, *between, normalize := tj.Normalize("action"))
    for batch in sampler.epoch(traces):
        transform.update(batch)
    normalize.frozen = True
    chunks = tj.to_numpy(list(build(transform, traces, sampler).epoch()))
    scaled = np.concatenate([batch.action[batch.valid["action"]] for batch in chunks])
    assert normalize.count == {"action": 10 + 9 + 8 + 7}
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=1e-6)


def test_a_function_may_replace_single_steps_and_other_traces_or_come_after():
    traces, chunks = moving()
    for sampler, stages in [
        (tj.BatchSampler(batch_size=3), [relative, tj.Normalize("action")]),
        (chunks, [lambda batch: tj.Batch(batch, state=batch.state + 1), tj.Normalize("action")]),
        (chunks, [tj.to_torch, tj.Normalize("action"), relative]),
    ]:
        assert len(build(tj.Compose(*stages), traces, sampler).sample().action) == 3


@pytest.mark.parametrize(
    "sampler",
    [
        tj.SequenceSampler(n=3, ends="pad", batch_size=1),
        tj.OffsetSampler(offsets={"reward": range(3)}, batch_size=1),
        tj.MultiStepSampler(n=3, batch_size=1),
    ],
)
def test_update_learns_from_the_valid_places_of_any_window(sampler):
    traces, normalize = rewarded(), tj.Normalize("reward")
    normalize.update(sampler.gather(traces, traces["key"]))
    seen = np.concatenate([REWARDS[t : min(t + 3, 4 if t < 4 else 7)] for t in range(7)])
    assert normalize.count == {"reward": len(seen)}
    assert normalize.mean["reward"] == pytest.approx(seen.mean())
    assert normalize.variance["reward"] == pytest.approx(seen.var())
