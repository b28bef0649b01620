import json
import sys

import numpy as np
import pytest

import trajectories as tj
from trajectories.__main__ import main

from .helpers import play, python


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
    assert summary["schema"][0] == {"path": ["state"], "shape": [], "dtype": "int64"}


def test_info_prints_text_and_draws(info, path):
    assert "returns         mean 6.5, std 3.5, min 3, max 10" in info(path, "--plot")
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_info_copes_with_no_steps_and_with_nan(info, path):
    tj.CircularTraces(None).save(path)
    assert "unbounded" in info(path, "--plot")
    play(tj.CircularTraces(9), [1, 2], "terminated", rewards=[np.nan]).save(path)
    assert json.loads(info(path, "--json"))["returns"]["mean"] is None


def test_info_explains_a_bad_file_without_a_traceback(info, path):
    with pytest.raises(SystemExit, match="the checkpoint itself"):
        info(path, "--plot", path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=r"replay.*cut short"):
        info(path)
    with pytest.raises(SystemExit, match="No such file"):
        info(path.with_name("missing"))
