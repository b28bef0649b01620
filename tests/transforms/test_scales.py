"""Ranges, taking actions back to their units, and goals under hindsight."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories.integrations.gymnasium import Transformed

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


def test_actions_that_are_left_alone_get_one_warning_unless_that_was_asked_for(recwarn):
    for normalize in (taught(restore=False), tj.Normalize()):
        assert normalize.inverse(1.0) == 1
    assert not recwarn
    normalize = taught()
    assert [normalize.inverse(1.0), normalize.inverse(1.0)] == [1, 1]
    assert ["restore=True" in str(x.message) for x in recwarn] == [True]
    with pytest.warns(UserWarning, match="learnt nothing of trace 'action'"):
        assert tj.Normalize("action", restore=True).inverse(1.0) == 1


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


@pytest.mark.parametrize(
    ("names", "goals", "warned"),
    [
        ("state", [5.0, 5.001], 1),
        ("state", [1.0, 4.0], 0),
        ([("state", "desired_goal")], [1.0, 4.0], 1),
        ([("state", "observation")], [5.0, 5.001], 0),
    ],
)
def test_goals_on_different_scales_get_one_warning_under_hindsight(names, goals, warned):
    traces, places = tj.CircularTraces(20), np.arange(6.0)
    for goal in goals:
        states = {"observation": places, "achieved_goal": places, "desired_goal": np.full(6, goal)}
        state, after = ({k: x[part] for k, x in states.items()} for part in (np.s_[:-1], np.s_[1:]))
        traces.extend(state=state, next_state=after, reward=np.zeros(5), truncated=places[1:] == 5)
    sampler = tj.HindsightSampler(batch_size=8, reward=lambda a, d, _: -abs(a - d), seed=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(tj.Normalize(names), traces).sample()
        trajectory = build(tj.Compose(tj.Normalize(names)), traces, sampler)
        trajectory.sample(), trajectory.sample()
    assert ["different scales" in str(x.message) for x in caught] == [True] * warned
