import importlib
import json
import sys

import numpy as np
import pytest

import trajectories as tj
from trajectories.__main__ import main

from .helpers import play, python
from .integrations import robots


@pytest.fixture
def path(tmp_path):
    traces = play(tj.CircularTraces(50), [1, 2, 3], "terminated")
    play(play(traces, [10, 20], "truncated"), [7, 8, 9]).save(tmp_path / "replay")
    return tmp_path / "replay"


@pytest.fixture
def info(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trajectories", "info", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def test_info_gives_the_fill_the_episodes_and_their_returns(path):
    summary = json.loads(python("-m", "trajectories", "info", path, "--json").stdout)
    assert (summary["steps"], summary["episodes"], summary["whole_episodes"]) == (5, 3, 2)
    assert summary["returns"] == {"mean": 6.5, "std": 3.5, "min": 3, "max": 10}
    assert summary["bytes"] == path.stat().st_size
    assert summary["schema"][0] == {"path": ["state"], "shape": [], "dtype": "int64"} | {
        "min": 1,
        "max": 20,  # only a last next_state has it
        "nans": 0,
    }
    assert summary["lengths"] == {"mean": 1.5, "std": 0.5, "min": 1, "max": 2}
    listed = [summary["each_episode"][name] for name in ("key", "steps", "end", "return")]
    assert listed == [[0, 3, 5], [2, 1, 2], ["terminated", "truncated", "open"], [3, 10, 15]]


def test_info_prints_text_and_draws(info, path):
    assert "returns         mean 6.5, std 3.5, min 3, max 10" in info(path, "--plot")
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_info_copes_with_no_steps_and_with_nan(info, path):
    tj.CircularTraces(None).save(path)
    assert "unbounded" in info(path, "--plot")
    play(tj.CircularTraces(9), [1, 2], "terminated", rewards=[np.nan]).save(path)
    assert json.loads(info(path, "--json"))["returns"]["mean"] is None


@pytest.mark.parametrize("at_once", [1, 1000, 1 << 24])
def test_info_finds_each_nan_once_and_none_that_was_dropped(info, path, monkeypatch, at_once):
    monkeypatch.setattr("trajectories.traces.address.PIECE_BYTES", at_once)
    traces, nan = tj.CircularTraces(99, num_envs=2), np.nan
    for x in [nan, 99, 1], [1, 2, 3, 4, nan], [-np.inf, nan, 5], [6, 7]:
        state = {"x": np.float32(x), "twice": np.float32([x, x]).T}
        traces.add_episode(state=state, reward=np.arange(len(x) - 1), task="go")
    keys = traces.episodes().key  # the first and third are in stream 0
    traces.drop(keys[:1])
    traces.save(path)
    x, twice, reward, task = json.loads(info(path, "--json"))["schema"]
    assert (x["min"], x["max"], x["nans"], twice["nans"]) == (None, 7, 2, 4)
    assert np.isnan(traces.at([x["first_nan"]]).next_state["x"]).all()
    assert (reward["min"], reward["max"], reward["nans"], "first_nan" in reward) == (0, 3, 0, False)
    assert "nans" not in task
    assert "'state'['x']: float32 (), from -inf to 7, 2 NaN, the first at key 7\n" in info(path)


def test_info_lists_the_last_episodes_of_plain_steps(info, path):
    traces = tj.CircularTraces(None, transitions=False)
    for length in range(1, 23):
        traces.add_episode(action=np.arange(length))
    traces.save(path)
    lines = info(path, "--plot").splitlines()
    assert [int(x.split()[2]) for x in lines if x.endswith("truncated")] == list(range(3, 23))
    assert "lengths         mean 11.5, std 6.34429, min 1, max 22" in lines
    assert "returns         none" in lines


def test_info_explains_a_bad_file_without_a_traceback(info, path):
    with pytest.raises(SystemExit, match="the checkpoint itself"):
        info(path, "--plot", path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=r"replay.*cut short"):
        info(path)
    with pytest.raises(SystemExit, match="No such file"):
        info(path.with_name("missing"))


@pytest.mark.parametrize(
    ("name", "write", "camera"),
    [("cube", robots.write_lerobot, "images.top"), ("lift.hdf5", robots.write_robomimic, "top")],
)
def test_info_describes_a_robot_dataset_without_decoding_it(
    info, tmp_path, monkeypatch, name, write, camera
):
    importlib.import_module("trajectories.integrations.lerobot")  # which holds on to `fill`
    monkeypatch.delattr("trajectories.integrations._datasets.fill")
    summary = json.loads(info(path := write(tmp_path / name), "--json"))
    assert summary["each_episode"]["steps"] == list(robots.LENGTHS)
    assert summary["each_episode"]["return"] == [sum(frames) / 4 for frames in robots.FRAMES]
    assert {"path": ["state", camera], "shape": [3, 32, 48], "dtype": "uint8"} in summary["schema"]
    assert summary["decoded_bytes"] > 2 * 27 * 3 * 32 * 48
    assert f"'state'['{camera}']: uint8 (3, 32, 48)\n" in info(path, "--plot")
