import copy
import pickletools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import trajectories as tj
from trajectories._util.trees import leaves
from trajectories.integrations.sb3 import ReplayBuffer

from ..helpers import assert_same

BOX = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (3, 4, 5), np.uint8)
DICT = spaces.Dict(box=BOX, image=IMAGE, cell=spaces.Discrete(3))


def small():
    return {"learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}, "seed": 0}


class Noise(gym.Env):
    """Random observations and rewards. Episodes end at random: in either way, or in both."""

    def __init__(self, observations=BOX, actions=BOX):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


def noise(observations=BOX, actions=BOX, n_envs=1):
    return make_vec_env(lambda: Noise(observations, actions), n_envs, seed=0)


def feed(env, *into, steps=30):
    obs = env.reset()
    for _ in range(steps):
        action = np.stack([env.action_space.sample() for _ in range(env.num_envs)])
        after, reward, done, infos = env.step(action)
        next_obs = copy.deepcopy(after)
        for i in np.flatnonzero(done):
            for path, value in leaves(infos[i]["terminal_observation"]):
                dict(leaves(next_obs))[path][i] = value
        for buffer in into:
            buffer.add(obs, next_obs, action, reward, done, infos)
        obs = after


def build(kind, env, size=1_000, **options):
    return kind(size, env.observation_space, env.action_space, "cpu", env.num_envs, **options)


def transitions(buffer, env=None):
    """Each distinct transition in a sample so large that it has them all, by its first state."""
    np.random.seed(0)  # noqa: NPY002
    sample = buffer.sample(3_000, env)
    arrays = {path: x.numpy() for path, x in leaves(sample._asdict()) if x is not None}
    exact = [arrays[path] for path in sorted(arrays) if path[0] not in ("rewards", "discounts")]
    table = np.hstack([array.reshape(3_000, -1) for array in [*exact, arrays["rewards",].round(2)]])
    rows = np.unique(table, axis=0, return_index=True)[1]
    return {path: array[rows] for path, array in arrays.items()}


def assert_same_transitions(ours, theirs):
    assert ours.keys() == theirs.keys()
    for path, expected in theirs.items():
        if path[0] in ("rewards", "discounts") and ("discounts",) in theirs:  # summed in float64
            np.testing.assert_allclose(ours[path], expected, atol=1e-6, strict=True)
        else:
            assert_same(ours[path], expected, str(path))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (BOX, spaces.Discrete(3)),
        (spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (2, 2), np.float64)),
        (spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiBinary(3), spaces.MultiBinary(2)),
        (IMAGE, BOX),
        (DICT, BOX),
    ],
)
def test_the_same_steps_give_the_same_transitions(observations, actions, timeouts, n_envs):
    env = noise(observations, actions, n_envs)
    kind = buffers.DictReplayBuffer if observations is DICT else buffers.ReplayBuffer
    ours, theirs = (
        build(k, env, handle_timeout_termination=timeouts) for k in (ReplayBuffer, kind)
    )
    feed(env, ours, theirs)
    assert type(ours.sample(1)) is type(theirs.sample(1))
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert len(transitions(ours)["dones",]) == 30 * n_envs
    assert_same_transitions(transitions(ours), transitions(theirs))


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("normalize", [None, {"clip_reward": 0.4}, {"norm_reward": False}])
def test_returns_and_normalization_are_those_of_sb3(n, normalize):
    env, options = noise(n_envs=2), {"n_steps": n, "gamma": 0.9} if n > 1 else {}
    kind = buffers.NStepReplayBuffer if n > 1 else buffers.ReplayBuffer
    ours, theirs = (build(k, env, **options) for k in (ReplayBuffer, kind))
    feed(env, ours, theirs)
    if normalize:
        feed(normalize := VecNormalize(env, **normalize))
    assert_same_transitions(transitions(ours, normalize), transitions(theirs, normalize))


def test_dict_observations_get_the_returns_of_their_parts():
    env, options = noise(DICT), {"n_steps": 3, "gamma": 0.9}
    ours = build(ReplayBuffer, env, **options)

    class OnlyBox(buffers.NStepReplayBuffer):
        def add(self, obs, next_obs, *rest):
            super().add(obs["box"], next_obs["box"], *rest)

    feed(env, ours, theirs := OnlyBox(1_000, BOX, BOX, "cpu", **options))
    found = transitions(ours).items()
    boxes = {path[:1]: array for path, array in found if path[1:] in ((), ("box",))}
    assert_same_transitions(boxes, transitions(theirs))


def test_a_full_buffer_keeps_the_newest_steps_and_reset_forgets_them():
    env = noise()
    ours, theirs = (build(kind, env, 12) for kind in (ReplayBuffer, buffers.ReplayBuffer))
    feed(env, ours, theirs)
    assert (ours.pos, ours.full) == (theirs.pos, True)
    assert 6 <= ours.size() <= 12
    assert_same(ours.traces["reward"], np.roll(theirs.rewards[:, 0], -theirs.pos)[-ours.size() :])
    ours.reset()
    assert (ours.size(), ours.pos, ours.full) == (0, 0, False)


def test_a_step_may_lack_its_axis_of_one_but_may_not_be_transposed():
    buffer, image = build(ReplayBuffer, noise(IMAGE)), IMAGE.sample()
    buffer.add(image, image, [0, 1], 2.0, True, [{}])
    assert_same(buffer.sample(1).observations, image[None])
    with pytest.raises(tj.SchemaError, match=r"'state' takes shape \(1, 3, 4, 5\)"):
        buffer.add(image.T, image.T, [0, 1], 2.0, True, [{}])
    assert (buffer.size(), buffer.pos) == (1, 1)


def test_n_steps_need_a_gamma():
    with pytest.raises(ValueError, match="needs the model's gamma"):
        build(ReplayBuffer, noise(), n_steps=3)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_the_same_draws_train_the_same_weights(algorithm):
    class Both(ReplayBuffer):
        """Draws with ours, and if `swap`, returns the same rows of SB3's buffer instead."""

        def __init__(self, *arguments, swap, **options):
            super().__init__(*arguments, **options)
            self.swap, self.theirs = swap, buffers.ReplayBuffer(*arguments, **options)

        def add(self, *step):
            super().add(*step)
            self.theirs.add(*step)

        def sample(self, batch_size, env=None):
            sample = super().sample(batch_size, env)
            same = sample.rewards.numpy() == self.theirs.rewards[:, 0]
            return self.theirs._get_samples(same.argmax(1), env) if self.swap else sample

    def train(swap, steps=60):
        env = noise(actions=spaces.Discrete(3) if algorithm is DQN else BOX)
        options = {"replay_buffer_class": Both, "replay_buffer_kwargs": {"swap": swap}}
        return weights(
            algorithm("MlpPolicy", env, buffer_size=99, **options, **small()).learn(steps)
        )

    ours = train(swap=False)
    assert torch.equal(ours, train(swap=True))
    assert not torch.equal(ours, train(swap=False, steps=1))


def test_the_models_seed_fixes_a_run_with_every_feature_on():
    def train():
        env = VecNormalize(noise(spaces.Dict(a=BOX, b=BOX), n_envs=2))
        options = {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99}, **small()}
        return SAC("MultiInputPolicy", env, replay_buffer_class=ReplayBuffer, **options).learn(40)

    model = train()
    assert model.replay_buffer.traces.cuts == 0
    assert torch.equal(weights(model), weights(train()))


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("optimize", [False, True])
def test_a_second_learn_begins_a_new_episode_that_the_first_does_not_run_into(optimize):
    options = {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": optimize}
    model = DQN("MlpPolicy", "CartPole-v1", **options, **small()).learn(4).learn(4)
    traces = model.replay_buffer.traces
    assert tj.EpisodesSampler(partial=True).sample(traces).steps.tolist() == [4, 4]
    assert not traces["terminated"].any()


def test_a_saved_buffer_loads_into_a_saved_model_and_names_no_internals(tmp_path):
    options = {"replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.5}, **small()}
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **options).learn(40)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded = DQN.load(tmp_path / "model.zip", make_vec_env("CartPole-v1"))
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    assert_same(transitions(loaded.replay_buffer), transitions(model.replay_buffer))
    assert loaded.learn(8).replay_buffer.size() == 48

    words = [word for _, word, _ in pickletools.genops((tmp_path / "buffer.pkl").read_bytes())]
    ours = {word for word in words if isinstance(word, str) and word.startswith("trajectories")}
    assert ours == {"trajectories.integrations.sb3"}
