import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import trajectories as tj
from trajectories.integrations.minari import load_dataset, save_dataset

from ..helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # about missing metadata

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
SPACES = {"observation_space": spaces.Box(0, 99, ()), "action_space": spaces.Discrete(99)}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


class Camera(gym.Env):
    observation_space = spaces.Dict(
        pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        parts=spaces.Tuple((spaces.Discrete(4), spaces.Box(-1, 1, (2,), np.float64))),
    )
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


def episode(states, **changes):
    """An episode with neither flag, whose actions and rewards are its states."""
    states = np.array(states, np.float32)
    steps, flags = states[:-1], np.zeros(len(states) - 1, bool)
    fields = dict(zip(FIELDS, (states, steps.astype(int), steps, flags, flags), strict=True))
    return EpisodeBuffer(**fields | changes)


def create(*episodes):
    return minari.create_dataset_from_buffers("given-v0", list(episodes), **SPACES)


def contents(dataset):
    return [{name: getattr(each, name) for name in FIELDS} for each in dataset]


def lengths(traces):
    return tj.EpisodesSampler(partial=True).sample(traces).steps.tolist()


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("make", [Camera, lambda: gym.make("CartPole-v1")])
def test_a_collected_dataset_round_trips_exactly(make, jpeg):
    env = minari.DataCollector(make(), jpeg_encoding=jpeg)
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    original = env.create_dataset("test/original-v0")
    env.close()
    traces = load_dataset("test/original-v0")
    assert (len(traces), traces.cuts) == (original.total_steps, 0)
    save_dataset(traces, "test/copy-v0", env=make())
    copy = minari.load_dataset("test/copy-v0")
    assert (copy.total_episodes, copy.total_steps) == (4, original.total_steps)
    assert_same(contents(copy), contents(original))


@pytest.mark.parametrize("given", [False, True])
def test_text_round_trips_and_has_the_width_of_its_space(given):
    both = {
        "observation_space": spaces.Dict(task=spaces.Text(9), x=SPACES["observation_space"]),
        "action_space": spaces.Text(2),
    }
    observations = {"task": ["", "öffne", "go"], "x": np.float32([1, 2, 3])}
    episodes = [episode([1, 2, 3], observations=observations, actions=["a", "longer"])]
    original = minari.create_dataset_from_buffers("text-v0", episodes, **both)
    traces = load_dataset(original, tj.CircularTraces(9) if given else None)
    assert traces["next_state"]["task"].tolist() == ["öffne", "go"]
    assert (traces.schema["state"]["task"].dtype, traces.schema["action"].dtype) == ("U9", "U6")
    [copy] = save_dataset(traces, "copy-v0", **both)
    assert (copy.observations["task"], copy.actions) == (["", "öffne", "go"], ["a", "longer"])
    with pytest.raises(tj.SchemaError, match=r"'action' is .*U6.* its space is Discrete"):
        save_dataset(traces, "wrong-v0", **both | {"action_space": spaces.Discrete(2)})


def test_episodes_without_a_flag_stay_apart_even_if_one_begins_where_the_other_ends():
    original = create(episode([1, 2, 3]), episode([3, 4]))
    traces = load_dataset(original)
    assert traces["next_state"].tolist() == [2, 3, 4]
    expected = contents(original)
    for each in expected:
        each["truncations"][-1] = True  # or readers that go by the flags would join them
    assert_same(contents(save_dataset(traces, "copy-v0", **SPACES)), expected)
    assert not traces["truncated"].any()


def test_steps_that_do_not_fit_are_refused_with_a_capacity_that_holds_them():
    dataset, traces = create(episode([1, 2, 3]), episode([5, 6, 7])), tj.CircularTraces(4)
    with pytest.raises(ValueError, match=r"4 steps do not fit .* capacity 4,.* capacity of 5 "):
        load_dataset(dataset, traces)
    assert (len(traces), len(load_dataset(dataset, tj.CircularTraces(5)))) == (0, 4)


def test_a_dtype_holds_every_episode():
    dataset = create(episode([1, 2], rewards=np.array([1])), episode([3, 4], rewards=[0.1]))
    assert load_dataset(dataset)["reward"].tolist() == [1, 0.1]


def test_a_filtered_dataset_is_added_to_given_traces_as_episodes_of_its_own():
    dataset = create(episode([1, 2, 3]), episode([5, 6]), episode([7, 8, 9]))
    traces = tj.CircularPrioritizedTraces(20)
    traces.push(state=0.0, action=0, reward=0, next_state=1.0)
    assert load_dataset(dataset.filter_episodes(lambda each: len(each) == 2), traces) is traces
    assert (traces["state"].tolist(), lengths(traces)) == ([0, 1, 2, 7, 8], [1, 2, 2])


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros(2)}, r"2 rewards need 3 observations.*\(2,\)"),
        ({"actions": np.zeros(3, int)}, r"2 rewards need 2 actions.*\(3,\)"),
        ({"observations": np.zeros((3, 2))}, "'state' takes shape"),
        ({"truncations": np.array([0, 2])}, "'truncated' holds bool"),
    ],
)
def test_a_malformed_episode_is_named_and_nothing_is_stored(changes, message, given):
    dataset, traces = create(episode([1, 2]), episode([3, 4, 5], **changes)), tj.CircularTraces(9)
    with pytest.raises(tj.SchemaError, match=f"episode 1 of 'given-v0': .*{message}"):
        load_dataset(dataset, traces if given else None)
    assert traces.schema is None


def test_every_stored_step_of_every_stream_is_written():
    traces = tj.CircularTraces(6, num_envs=2)
    for t in range(5):
        state = np.array([t, 10 + t], np.float32)
        traces.push(state=state, action=[t, t], reward=state, next_state=state + 1)
    written = contents(save_dataset(traces, "streams-v0", **SPACES))
    assert [each["observations"].tolist() for each in written] == [[2, 3, 4, 5], [12, 13, 14, 15]]
    assert [each["truncations"].tolist() for each in written] == [[False, False, True]] * 2


@pytest.mark.parametrize(
    ("dataset_id", "options", "error", "message"),
    [
        ("given-v0", SPACES, FileExistsError, "left alone"),
        ("../new-v0", SPACES, ValueError, "a dataset id looks like"),
        ("new", SPACES, ValueError, "a dataset id looks like"),
        ("new-v0", {}, ValueError, "observation space and action space"),
        ("new-v0", {"env": "CartPole-v1"}, tj.SchemaError, "'state' is Trace.*space is Box"),
    ],
)
def test_a_refused_save_changes_no_file(root, dataset_id, options, error, message):
    traces = load_dataset(create(episode([1, 2])))
    before = sorted(root.parent.rglob("*"))
    with pytest.raises(error, match=message):
        save_dataset(traces, dataset_id, **options)
    assert sorted(root.parent.rglob("*")) == before


def test_traces_on_a_device_are_read_into_and_written():
    traces = tj.CircularTraces(9, device="cpu")
    load_dataset(create(episode([1, 2, 3])), traces)
    assert save_dataset(traces, "device-v0", **SPACES)[0].observations.tolist() == [1, 2, 3]


def test_plain_steps_are_read_but_not_written(root):
    traces = tj.CircularTraces(9, transitions=False)
    load_dataset(create(episode([1, 2, 3]), episode([7, 8])), traces)
    assert (traces["state"].tolist(), traces.episodes().steps.tolist()) == ([1, 2, 7], [2, 1])
    with pytest.raises(tj.SchemaError, match="transitions=False"):
        save_dataset(traces, "plain-v0", **SPACES)
    assert not (root / "plain-v0").exists()
