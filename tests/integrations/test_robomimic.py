import h5py
import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations.robomimic import load_dataset

from ..helpers import assert_same
from .robots import FRAMES, LENGTHS, SHAPE, counted, picture, write_robomimic

ALL = np.arange(sum(LENGTHS))


@pytest.fixture
def path(tmp_path, in_pieces_of_four_steps):
    return write_robomimic(tmp_path / "demos.hdf5")


def test_demos_are_episodes_in_the_order_of_their_numbers(path):
    traces = load_dataset(path)
    state = {
        "joints": ALL[:, None] * [1.0, -1.0],
        "top": np.stack([picture(frame) for frame in ALL]).transpose(0, 3, 1, 2),
        "depth": np.float32(ALL[:, None, None, None] * np.ones((1, *SHAPE))),
    }
    expected = {"state": state, "action": ALL[:, None] + [0.5, 0], "reward": ALL / 4}
    expected |= {"episode_index": np.repeat([0, 1, 2, 10], LENGTHS), "key": traces["key"]}
    expected |= {"terminated": ALL == 5, "truncated": np.isin(ALL, (14, 19, 26))}
    assert_same(dict(traces[:]), expected)


def test_the_final_state_comes_from_next_obs(path):
    traces = load_dataset(path, transitions=True, jpeg=90)
    later = traces["next_state"]
    assert counted(later["top"]) == later["joints"][:, 0].tolist() == list(ALL + 1)
    assert (traces.episodes().steps.tolist(), list(traces.compressed)) == (
        list(LENGTHS),
        [("state", "top")],
    )


def test_without_next_obs_no_transition_is_invented(tmp_path):
    traces = load_dataset(write_robomimic(tmp_path / "demos.hdf5", False), transitions=True)
    assert traces.episodes().steps.tolist() == [6, 8, 4, 6]
    assert counted(traces["next_state"]["top"])[4:7] == [5, 5, 7]


def test_a_split_episodes_cameras_and_a_size_are_chosen(path):
    assert load_dataset(path, split="train").episodes().steps.tolist() == [6, 5, 7]
    state = load_dataset(path, split="train", episodes=[10], cameras=["top"], size=(4, 6))["state"]
    assert (set(state), state["top"].shape) == ({"joints", "top"}, (7, 3, 4, 6))
    assert counted(state["top"]) == FRAMES[3].tolist()
    with pytest.raises(tj.SchemaError, match=r"'valid', but its masks are \['train'\]"):
        load_dataset(path, split="valid")
    with pytest.raises(ValueError, match=r"episodes= has 1, but .* \[0, 2, 10\]"):
        load_dataset(path, split="train", episodes=[1])


def test_isaac_labs_demos_have_no_rewards_and_groups_of_observations(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.int64([[1], [2]])
        file["data/demo_1/actions"] = [[0.5], [1.5]]
        for demo in file["data"].values():
            demo["obs/policy/hands"] = np.zeros((2, 2, 21, 3))
            demo["initial_state/articulation/robot/joint_position"] = np.zeros((1, 9))
    traces = load_dataset(tmp_path / "demos.hdf5", size=(8, 8))
    assert traces["action"][:, 0].tolist() == [1, 2, 0.5, 1.5]
    assert traces.schema["state"] == {"policy/hands": tj.Trace((2, 21, 3), "float64")}
    assert list(traces.schema) == ["state", "action", "episode_index"]


def edit(path, change):
    with h5py.File(path, "a") as file:
        for demo, frames in zip((0, 1, 2, 10), FRAMES, strict=True):
            change(file[f"data/demo_{demo}"], frames)
    return path


@pytest.mark.parametrize("next_obs", [False, True])
def test_no_step_bootstraps_through_success_but_plain_steps_keep_the_demo_whole(tmp_path, next_obs):
    done = [3, 4, 5, 8, 18]

    def succeed(demo, frames):
        demo["dones"][:] = np.isin(frames, done)

    path = edit(write_robomimic(tmp_path / "demos.hdf5", next_obs), succeed)
    steps = load_dataset(path, transitions=True)[:]
    frames = steps.state["joints"][:, 0]
    assert frames[steps.terminated].tolist() == done
    assert frames[steps.truncated].tolist() == ([14, 19, 26] if next_obs else [13, 25])
    assert counted(steps.next_state["top"][~steps.terminated]) == [*frames[~steps.terminated] + 1]
    plain = load_dataset(path).episodes()
    assert plain.steps.tolist() == list(LENGTHS)
    assert plain.terminated.tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("terminated", "due"), [(None, [5]), (False, []), ("fell", [7, 19]), ("success", [14, 26])]
)
def test_terminated_names_an_array_or_an_attribute(path, terminated, due):
    def mark(demo, frames):
        demo["fell"], demo.attrs["success"] = np.isin(frames, (7, 19))[:, None] * 2, len(frames) > 6

    traces = load_dataset(edit(path, mark), terminated=terminated, transitions=True)
    assert np.flatnonzero(traces["terminated"]).tolist() == due
    with pytest.raises(tj.SchemaError, match=r"episode 0 .*'lost'"):
        load_dataset(path, terminated="lost")


def test_isaac_labs_default_recording(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, steps, success in (0, 2, True), (1, 0, False), (2, 3, False):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=steps, success=success)
            demo["initial_state/robot"] = np.zeros((1, 9))
            if steps:
                demo["obs"] = demo["actions"] = 10 * number + np.arange(steps)[:, None]
    steps = load_dataset(tmp_path / "demos.hdf5", transitions=True)[:]
    assert (steps.state.tolist(), steps.next_state[-1]) == ([[0], [1], [20], [21]], 22)
    assert steps.terminated.tolist() == [False, True, False, False]
    assert steps.episode_index.tolist() == [0, 0, 2, 2]


def test_further_arrays_come_under_their_own_names(path):
    def add(demo, frames):
        for name in "actions_abs", "weight", "states", "action_dict/gripper", f"only_{frames[0]}":
            demo[name] = frames
        demo["camera_matrix"] = np.eye(3)

    traces = load_dataset(edit(path, add))
    assert set(traces.schema) == {"state", "action", "reward", "episode_index"} | {
        "actions_abs",
        "weight_",
    }
    assert traces["actions_abs"].tolist() == traces["weight_"].tolist() == list(ALL)
    features = ["actions_abs", "obs/joints", "action_dict/gripper", "states"]
    traces = load_dataset(path, features=features, cameras=["top"])
    assert set(traces.schema) == {"state", "episode_index", *features} - {"obs/joints"}
    assert set(traces.schema["state"]) == {"joints", "top"}


@pytest.mark.parametrize("axis", [1, 3])
def test_only_colour_pictures_are_smoothed_wherever_their_channels_are(path, axis):
    mask = np.random.default_rng(0).choice(np.uint8([0, 40]), (*SHAPE, 1))

    def add(demo, frames):
        del demo["next_obs"]
        demo["obs/labels"] = np.moveaxis([mask] * len(frames), 3, axis)
        demo["obs/side"] = np.moveaxis([picture(frame) + mask for frame in frames], 3, axis)

    traces = load_dataset(edit(path, add), size=(16, 16), jpeg=90)
    state = traces["state"]
    assert (state["labels"] == mask[1::2, 1::3, 0]).all()
    assert state["side"].shape == (len(ALL), 3, 16, 16)
    assert abs(state["side"][:, 2] - 120.0).max() < 20
    assert set(traces.compressed) == {("state", "top"), ("state", "side")}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("actions", None, "no 'actions'"),
        ("actions", np.zeros((6, 2)), r"'actions' has shape \(6, 2\), but 7 steps"),
        ("actions", np.zeros((7, 3)), "'action' takes shape"),
        ("obs/top", None, "differ in 'state'..top"),
        ("obs/top", np.zeros((6, *SHAPE, 3), "u1"), "'obs/top' has shape"),
        ("next_obs/joints", np.zeros((7, 3)), "'next_obs/joints' has shape"),
        ("rewards", None, "differ in 'reward'"),
    ],
)
def test_a_malformed_demo_is_named_and_nothing_is_stored(path, name, value, message):
    with h5py.File(path, "a") as file:
        del file["data/demo_10"][name]
        if value is not None:
            file["data/demo_10"][name] = value
    with pytest.raises(tj.SchemaError, match=rf"episode 10 .* of .*demos.hdf5: .*{message}"):
        load_dataset(path, into := tj.CircularTraces(99))
    assert (len(into), into.schema) == (0, None)


def test_a_file_that_is_not_one_of_demos_is_named(path):
    for content, message in [
        (path.read_bytes()[:5000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tj.SchemaError, match=f"demos.hdf5: .*{message}"):
            load_dataset(path)
    h5py.File(path, "w").close()
    with pytest.raises(tj.SchemaError, match="no group 'data'"):
        load_dataset(path)
    with pytest.raises(FileNotFoundError, match=r"other\.hdf5"):
        load_dataset(path.with_name("other.hdf5"))
