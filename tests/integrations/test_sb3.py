import copy
import pickle
import pickletools
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

import trajectories as tj
from trajectories._util.trees import leaves
from trajectories.integrations.sb3 import ReplayBuffer, adopt

from ..helpers import assert_same

BOX = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (3, 4, 5), np.uint8)
DICT = spaces.Dict(box=BOX, image=IMAGE, cell=spaces.Discrete(3))
PARTS = spaces.Dict(box=BOX, cell=spaces.Discrete(3))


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
            assert (ours[path].dtype, ours[path].shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(ours[path], expected, atol=1e-6)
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
    options = {"replay_buffer_kwargs": {"n_steps": 2}, "gamma": 0.5, **small()}
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **options).learn(40)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded = DQN.load(tmp_path / "model.zip", make_vec_env("CartPole-v1"))
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    assert_same(transitions(loaded.replay_buffer), transitions(model.replay_buffer))
    assert loaded.learn(8).replay_buffer.size() == 48

    words = [word for _, word, _ in pickletools.genops((tmp_path / "buffer.pkl").read_bytes())]
    ours = {word for word in words if isinstance(word, str) and word.startswith("trajectories")}
    assert ours == {"trajectories.integrations.sb3", "trajectories.traces.circular"}


def unrelated(buffer, count):
    for t in range(count):
        state = np.full((1, 2), 10 * t, np.float32)
        buffer.add(state, state + 1, np.zeros((1, 2)), np.array([t]), np.array([False]), [{}])


@pytest.mark.parametrize("count", [4, 7])
def test_unrelated_transitions_are_all_kept_and_reported_once(count):
    with pytest.warns(tj.BoundaryWarning, match="not the `next_obs` of the step before") as caught:
        unrelated(buffer := build(ReplayBuffer, noise(), 4), count)
    assert len(caught) == 1
    assert buffer.traces["reward"].tolist() == list(range(count))[-4:]


def test_a_cut_in_the_middle_of_a_learn_is_reported():
    def jump(variables, _):
        variables["self"]._last_obs += variables["self"].num_timesteps == 3
        return True

    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **small())
    with pytest.warns(tj.BoundaryWarning, match="was cut there"):
        model.learn(4, jump)


ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def arrays(buffer):
    return {name: getattr(buffer, name) for name in ARRAYS}


@pytest.mark.parametrize("observations", [BOX, DICT, spaces.Discrete(5)])
def test_the_arrays_and_rows_are_those_of_sb3(observations):
    env = noise(observations, n_envs=2)
    kind = buffers.DictReplayBuffer if observations is DICT else buffers.ReplayBuffer
    ours, theirs = (build(k, env, 200) for k in (ReplayBuffer, kind))
    assert_same(arrays(ours), arrays(theirs))
    feed(env, ours, theirs)
    assert_same(arrays(ours), arrays(theirs))
    samples = []
    for buffer in (ours, theirs):
        np.random.seed(0)  # noqa: NPY002
        samples.append(buffer._get_samples(np.arange(30))[:5])
    assert_same(*samples)
    with pytest.raises(IndexError, match="row 30 is empty"):
        ours._get_samples(np.array([30]))
    for _, array in leaves(arrays(ours)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_in_a_full_buffer_a_row_whose_step_has_gone_repeats_a_newer_one():
    env = noise()
    ours, theirs = (build(kind, env, 12) for kind in (ReplayBuffer, buffers.ReplayBuffer))
    feed(env, ours, theirs)
    mine, right = (np.roll(each.rewards[:, 0], -each.pos) for each in (ours, theirs))
    assert ours.size() < 12
    assert_same(mine[-ours.size() :], right[-ours.size() :])
    assert set(mine) == set(ours.traces["reward"])
    assert_same(ours._get_samples(np.arange(12)).rewards, ours.rewards)


def stacked(observations, n_envs=2):
    env = VecFrameStack(noise(observations, n_envs=n_envs), 3)
    return VecTransposeImage(env) if observations is PIXELS else env


PIXELS, PLANES = spaces.Box(0, 255, (7, 8, 2), np.uint8), spaces.Box(0, 1, (2, 5))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("observations", "frame"),
    [
        (PIXELS, tj.Trace((2, 7, 8), "uint8")),
        (BOX, tj.Trace(2)),
        (spaces.Dict(box=BOX, planes=PLANES), {"box": tj.Trace(2), "planes": tj.Trace((2, 5))}),
    ],
)
def test_stacked_frames_are_stored_once_and_give_the_same_transitions(
    observations, frame, compressed
):
    env = stacked(observations)
    kind = buffers.DictReplayBuffer if isinstance(frame, dict) else buffers.ReplayBuffer
    ours, theirs = build(ReplayBuffer, env, stack=3, compressed=compressed), build(kind, env)
    feed(env, ours, theirs)
    ours = pickle.loads(pickle.dumps(ours))
    assert ours.traces.schema["state"] == frame
    assert_same(arrays(ours), arrays(theirs))
    assert_same_transitions(transitions(ours), transitions(theirs))


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        *(
            (shape, "f4", None)
            for shape in [(10, 10, 4), (7, 7, 3), (8, 8, 2), (4, 6, 6), (1, 5, 7)]
        ),
        *((shape, "u1", None) for shape in [(7, 7, 3), (8, 8, 3), (1, 8, 8), (20, 16, 1)]),
        *((shape, "f4", "first") for shape in [(1, 8, 12), (1, 10, 40), (2, 8, 16), (3, 8)]),
        ((2, 8, 16), "u1", None),
        ((4, 6, 6), "u1", "last"),
    ],
)
def test_frames_are_cut_along_the_axis_that_sb3_stacked_them_on(shape, dtype, order):
    env = VecFrameStack(noise(spaces.Box(0, 255, shape, dtype)), 4, order)
    ours, theirs = build(ReplayBuffer, env, stack=4), build(buffers.ReplayBuffer, env)
    feed(env, ours, theirs, steps=12)
    assert ours.traces.schema["state"] == tj.Trace(shape, dtype)
    assert_same(arrays(ours), arrays(theirs))


def test_a_pickled_buffer_keeps_the_axis_of_the_frames_that_it_stores():
    env = VecFrameStack(noise(spaces.Box(0, 1, (2, 8, 16))), 4, "first")
    ours, theirs = build(ReplayBuffer, env, stack=4), build(buffers.ReplayBuffer, env)
    schema = ours.traces.schema | {"state": tj.Trace((2, 8, 16))}
    ours.traces = tj.CircularTraces(ours.traces.capacity, schema, num_envs=env.num_envs)
    feed(env, ours := pickle.loads(pickle.dumps(ours)), theirs, steps=12)
    assert_same(arrays(ours), arrays(theirs))


def test_compressed_observations_take_less_memory():
    env = noise(spaces.Box(0, 0, (64, 64), np.uint8))
    raw, packed = (build(ReplayBuffer, env, 100, compressed=x) for x in (False, True))
    feed(env, raw, packed, steps=100)
    assert packed.traces.nbytes < raw.traces.nbytes / 2


def test_a_second_learn_begins_a_new_stack_even_on_the_same_frame():
    def still():
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), np.ones_like, None)

    model = DQN("MlpPolicy", VecFrameStack(make_vec_env(still), 2), **small())
    adopt(model, stack=2)
    older = model.learn(4).learn(4).replay_buffer.observations[:8, 0, 0]
    assert older.tolist() == [0, 1, 1, 1] * 2


def test_stack_refuses_what_could_not_be_restored():
    with pytest.raises(tj.SchemaError, match=r"stack=3 .* shape is \(2,\)"):
        build(ReplayBuffer, noise(), stack=3)
    buffer = build(ReplayBuffer, noise(), stack=2)
    with pytest.raises(tj.SchemaError, match="moved on by one frame"):
        buffer.add([0, 1], [2, 3], [0, 0], 0, False, [{}])
    for done in (True, False, False):  # at the beginning, after an end, and after a cut
        with pytest.raises(tj.SchemaError, match="padded with zeros"):
            buffer.add([5, 5], [5, 6], [0, 0], 0, False, [{}])
        with warnings.catch_warnings(action="ignore", category=tj.BoundaryWarning):
            buffer.add([0, 1], [1, 2], [0, 0], 0, done, [{}])
    assert buffer.observations[: buffer.size(), 0].tolist() == [[0, 1]] * 3


def test_after_adopt_a_stack_goes_on_from_the_stored_one_and_from_no_other():
    model = sac(stacked(BOX), buffer_size=200).learn(20)
    twin = sac(stacked(BOX), buffer_size=200).learn(20).learn(20, reset_num_timesteps=False)
    buffer = adopt(model, stack=3)
    with pytest.raises(tj.SchemaError, match="to follow the one before"):
        buffer.add(np.ones((2, 6)), np.ones((2, 6)), np.ones((2, 2)), [0, 0], [0, 0], [{}, {}])
    model.learn(20, reset_num_timesteps=False)
    assert_same(buffer.observations, twin.replay_buffer.observations)


def sac(env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return SAC(policy, env, **{"buffer_size": 40, **small(), "learning_starts": 999} | options)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_models_own_n_steps_and_gamma_reach_the_buffer():
    buffer = sac(noise(), n_steps=3, gamma=0.5, replay_buffer_class=ReplayBuffer).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (3, 0.5)


def test_a_model_trains_on_its_own_gamma_and_n_steps_whatever_its_buffer_had():
    def train(kwargs, loaded=None):
        options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": kwargs}
        model = sac(noise(), gamma=0.5, **options).learn(30)
        if loaded:  # the same steps, as a model with other settings would have saved them
            vars(model.replay_buffer).update(loaded)
            model.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
        model.train(2, 8)
        assert set(transitions(model.replay_buffer)["discounts",].ravel()) == {0.5, 0.25, 0.125}
        return weights(model)

    expected = train({"n_steps": 3})
    assert torch.equal(train({"n_steps": 3, "gamma": 0.9}), expected)
    assert torch.equal(train({"n_steps": 3}, {"n_steps": 1, "gamma": 0.9}), expected)


@pytest.mark.parametrize("n", [1, 2])
def test_a_buffer_that_sums_other_steps_than_its_model_is_refused(n):
    model = sac(noise(), n_steps=n)
    model.replay_buffer = build(ReplayBuffer, noise(), n_steps=3, gamma=0.99)
    with pytest.raises(ValueError, match=f"n_steps={n}, but its replay buffer has 3.*adopt"):
        model.learn(9).train(1, 8)
    adopt(model, n_steps=3)
    model.train(1, 8)
    assert (model.replay_buffer.n_steps, model.replay_buffer.size()) == (3, 9)


@pytest.mark.parametrize("steps", [24, 70])
@pytest.mark.parametrize(
    ("env", "options", "keywords"),
    [
        (lambda: noise(n_envs=2), {"n_steps": 3, "gamma": 0.5}, {}),
        (lambda: noise(PARTS), {}, {"compressed": True}),
    ],
)
def test_adopt_keeps_every_transition_and_the_models_returns(env, options, keywords, steps):
    model = sac(env(), **options).learn(steps)
    old = model.replay_buffer
    new = adopt(model, **keywords)
    assert type(new) is ReplayBuffer
    assert (new, new.pos, new.full) == (model.replay_buffer, old.pos, old.full)
    assert_same(arrays(new), arrays(old))
    assert_same_transitions(transitions(new), transitions(old))
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.traces.cuts == 0


@pytest.mark.parametrize("piece", [1 << 24, 100])
def test_adopt_takes_stacks_apart_and_joins_them_again(piece, monkeypatch):
    monkeypatch.setattr("trajectories.integrations.sb3._PIECE_BYTES", piece)
    model = sac(stacked(BOX), buffer_size=200).learn(20).learn(20)
    expected = arrays(model.replay_buffer)
    for stack, width in [(3, 2), (None, 6)]:
        buffer = adopt(model, stack=stack)
        assert buffer.traces["state"].shape == (40, width)
        assert_same(arrays(buffer), expected)


def test_adopt_finds_the_axis_of_stacks_whose_shape_fits_both():
    model = sac(VecFrameStack(noise(spaces.Box(0, 1, (2, 8, 16))), 4, "first")).learn(12)
    expected = arrays(model.replay_buffer)
    for size in (None, 500):
        buffer = adopt(model, stack=4, buffer_size=size)
        assert buffer.traces.schema["state"] == tj.Trace((2, 8, 16))
        assert_same(buffer.observations[:12], expected["observations"][:12])


def test_adopt_reads_a_buffer_that_shares_its_observations():
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = sac(noise(), optimize_memory_usage=True, **options).learn(50)
    expected = transitions(model.replay_buffer)
    assert_same_transitions(transitions(adopt(model)), expected)


def test_after_a_stock_buffer_is_loaded_adopt_brings_back_the_models_returns(tmp_path):
    sac(noise()).learn(30).save_replay_buffer(tmp_path / "stock.pkl")
    adopt(model := sac(noise(), gamma=0.5), n_steps=3)
    model.save(tmp_path / "model.zip")
    model = SAC.load(tmp_path / "model.zip", noise())
    assert (type(model.replay_buffer), model.replay_buffer.n_steps) == (ReplayBuffer, 3)
    model.load_replay_buffer(tmp_path / "stock.pkl")
    assert set(transitions(adopt(model))["discounts",].ravel()) == {0.5, 0.25, 0.125}
    assert model.replay_buffer.size() == 30


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3), (2, 16)])
def test_a_buffer_of_other_n_envs_is_named_and_adopt_deals_it_out(before, after):
    adopt(old := sac(noise(n_envs=before), n_steps=2, buffer_size=99))
    expected = transitions(old.learn(30).replay_buffer)
    model = sac(noise(n_envs=after), n_steps=2)
    model.replay_buffer = old.replay_buffer
    with pytest.raises(tj.SchemaError, match=f"n_envs={before}.*adopt"):
        model.learn(1)
    buffer = adopt(model)
    assert_same_transitions(transitions(buffer), expected)
    assert set(buffer.rewards[: buffer.pos].ravel()) <= set(buffer.traces["reward"])
    assert model.learn(1).replay_buffer.n_envs == after


def test_adopt_with_a_smaller_size_keeps_the_newest_steps():
    model = sac(noise()).learn(30)
    rewards = model.replay_buffer.rewards[:30, 0]
    buffer = adopt(model, buffer_size=8)
    assert 4 <= buffer.size() <= model.buffer_size == 8
    assert_same(buffer.traces["reward"], rewards[-buffer.size() :])


def test_a_refused_adoption_leaves_the_model_as_it_was():
    model = sac(noise()).learn(9)
    before = model.replay_buffer, model.replay_buffer_class, dict(model.replay_buffer_kwargs)
    with pytest.raises(ValueError, match=r"gamma must be the model's 0\.99"):
        adopt(model, gamma=0.5)
    with pytest.raises(tj.SchemaError, match="moved on by one frame"):
        adopt(model, stack=2)
    assert (model.replay_buffer, model.replay_buffer_class, model.replay_buffer_kwargs) == before
    model.replay_buffer = sac(noise(PARTS)).learn(2).replay_buffer
    with pytest.raises(tj.SchemaError, match="but its replay buffer has"):
        adopt(model)
    with pytest.raises(TypeError, match="off-policy"):
        adopt(PPO("MlpPolicy", noise()))
    goals = make_vec_env(lambda: BitFlippingEnv(2, continuous=True))
    with pytest.raises(TypeError, match="HerReplayBuffer"):
        adopt(sac(goals, replay_buffer_class=HerReplayBuffer))
