import h5py
import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations.robomimic import load_dataset
from trajectories.traces import datasets

from ..helpers import assert_same
from .robots import FRAMES, LENGTHS, SHAPE, counted, picture, write_robomimic

ALL = np.arange(sum(LENGTHS))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "_PIECE_BYTES", 1)  # so pieces have four steps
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
