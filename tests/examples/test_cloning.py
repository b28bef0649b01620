import re

import pytest

import trajectories as tj
from trajectories.examples import cloning

from ..integrations.robots import LENGTHS, write_lerobot


def run(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["cloning", "--device", "cpu", *map(str, arguments)])
    cloning.main()


def test_a_short_run_beats_repeating_the_position(monkeypatch, tmp_path, capsys):
    folder, plot = write_lerobot(tmp_path), tmp_path / "curve.png"
    run(monkeypatch, folder, "--epochs", 100, "--chunk", 4, "--seed", 0, "--plot", plot)
    policy, still = map(float, re.findall(r": ([\d.]+)\n", capsys.readouterr().out))
    assert policy < 0.7 * still
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_training_from_the_videos_gives_the_same_errors(monkeypatch, tmp_path, capsys):
    folder, printed = write_lerobot(tmp_path), []
    for flags in [], ["--no-decode"]:
        run(monkeypatch, folder, "--epochs", 2, "--plot", tmp_path / "curve.png", *flags)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


def test_no_episode_is_on_both_sides_of_the_split():
    traces = tj.CircularTraces(99, transitions=False)
    for episode, length in enumerate(LENGTHS):
        traces.add_episode(episode=[episode] * length)
    held_out, training = cloning.split(traces, 0)
    assert len(held_out) + len(training) == sum(LENGTHS)
    assert sorted([*set(held_out["episode"]), *set(training["episode"])]) == [0, 1, 2, 3]


@pytest.mark.parametrize(("flags", "message"), [("--epochs 0", "positive"), ("", "no folder")])
def test_a_bad_argument_is_a_usage_error(monkeypatch, capsys, flags, message):
    with pytest.raises(SystemExit):
        run(monkeypatch, "someone/pusht", *flags.split())
    assert message in capsys.readouterr().err
