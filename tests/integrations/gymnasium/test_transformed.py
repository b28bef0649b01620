import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import trajectories as tj
from trajectories.integrations.gymnasium import Record, Transformed

gym.register_envs(ale_py)
pytestmark = pytest.mark.filterwarnings("ignore:.*(unwrapped version|infinity|Casting input)")


def test_atari_passes_gymnasiums_checker_and_stays_in_its_space():
    transform = tj.Compose(
        tj.Crop(160, top=34, channels_last=True),
        tj.RandomShift(channels_last=True),
        tj.CenterCrop(8, channels_last=True, out_names="middle"),
        tj.ScaleImage(to_channels_first=True),
    )
    env = Transformed(gym.make("ALE/Pong-v5"), transform)
    assert env.observation_space["state"] == spaces.Box(0, 1, (3, 160, 160), np.float32)
    assert env.observation_space["middle"] == spaces.Box(0, 255, (8, 8, 3), np.uint8)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    for _ in range(30):
        observation = env.step(env.action_space.sample())[0]
        assert observation in env.observation_space
    screen = env.unwrapped.ale.getScreenRGB()[34:194].transpose(2, 0, 1)
    np.testing.assert_allclose(observation["state"], screen / 255, rtol=1e-6)


class Sampled(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def box(low, high, dtype, shape=(2,)):
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def square(batch):
    return tj.Batch(batch, state={**batch.state, "x": batch.state["x"] ** 2})


X = {"names": [("state", "x")]}


@pytest.mark.parametrize(
    ("before", "transform", "after"),
    [
        (box(-1, 2, np.float64), tj.Cast("float32"), box(-1, 2, np.float32)),
        (box(0, 200, np.int64), tj.Cast("uint8", **X), box(0, 200, np.uint8)),
        (box(0, 300, np.int64), tj.Cast("uint8", **X), box(0, 255, np.uint8)),
        (box(0, np.inf, np.float32), tj.Cast("int8", **X), box(0, 127, np.int8)),
        (box(-np.inf, 1, np.float32), tj.Cast("int64", **X), box(-(2**63), 1, np.int64)),
        (box(0, 9, np.float32), tj.Normalize(**X), box(-np.inf, np.inf, np.float32)),
        (spaces.Discrete(3, start=1), tj.Cast("float32", **X), box(1, 3, np.float32, ())),
        (box(0, 9, np.uint8), tj.Normalize(**X), box(-np.inf, np.inf, np.float32)),
        (box(0, 9, np.uint8), tj.Normalize(**X, clip=5), box(-5, 5, np.float32)),
        (box(-1, 1, np.float32), square, box(-np.inf, np.inf, np.float32)),
        (
            box(3, 9, np.uint8, (1, 1)),
            tj.Crop(1, 2, pad=True, **X),
            spaces.Box(np.uint8([[3, 0]]), np.uint8([[9, 0]]), dtype=np.uint8),
        ),
    ],
)
def test_bounds_follow_the_transform_and_other_parts_keep_their_spaces(before, transform, after):
    rest = (spaces.Discrete(4), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]), spaces.Text(3))
    env = Transformed(Sampled(spaces.Dict(x=before, rest=spaces.Tuple(rest))), transform)
    assert env.observation_space == spaces.Dict(x=after, rest=spaces.Tuple(rest))
    if not isinstance(transform, tj.Cast):  # which refuses the values that do not fit
        assert all(env.reset()[0] in env.observation_space for _ in range(5))


def test_tensors_come_out_and_actions_go_back_through_inverse():
    env = Transformed(gym.make("FrozenLake-v1", is_slippery=False), tj.ToDevice("cpu"))
    assert env.observation_space == spaces.Discrete(16)
    assert torch.equal(env.reset(seed=0)[0], torch.tensor(0))
    assert torch.equal(env.step(torch.tensor(2))[0], torch.tensor(1))


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(ValueError, match=r"float32 of shape \(4,\)"):
        Transformed(gym.make("CartPole-v1"), tj.Crop(2))
    with pytest.raises(TypeError, match="vector"):
        Transformed(gym.make_vec("CartPole-v1"), tj.Cast("float32"))


def test_a_record_inside_stores_raw_observations_and_gets_the_keywords():
    transform = tj.Compose(tj.ToDevice("cpu"), tj.Normalize())
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), None, transform)
    env = Transformed(Record(gym.make("CartPole-v1"), trajectory), transform)
    env.reset(seed=0)
    env.step(torch.tensor(1), log_prob=torch.tensor(-0.5))
    assert trajectory.traces["log_prob"].tolist() == [-0.5]
    assert np.array_equal(trajectory.traces["state"][0], gym.make("CartPole-v1").reset(seed=0)[0])


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_record_refuses_observations_that_its_batches_would_transform_again(num_envs):
    normalize, traces = tj.Normalize(), tj.CircularTraces(8, num_envs=num_envs)

    def make():
        return gym.Wrapper(Transformed(gym.make("CartPole-v1"), normalize))

    env = gym.vector.SyncVectorEnv([make] * num_envs) if num_envs else make()
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), None, tj.Normalize())
    Record(env, trajectory)
    trajectory.transform = tj.Compose(normalize, tj.ToDevice("cpu"))
    with pytest.raises(ValueError, match=r"Normalize.*twice.*Transformed\(Record\("):
        Record(env, trajectory)
