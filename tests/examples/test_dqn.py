import re
import sys

import pytest

from trajectories.examples import dqn


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["dqn", *map(str, arguments)])
    dqn.main()


def test_a_short_run_learns_and_saves_its_curve(monkeypatch, tmp_path, capsys):
    run(monkeypatch, "--steps", 4000, "--device", "cpu", "--plot", tmp_path / "curve.png")
    score = re.fullmatch(r"greedy mean return: ([\d.]+)", capsys.readouterr().out.splitlines()[-1])
    assert float(score[1]) > 60  # a random policy gets about 22
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flag", "value"), [("--env", "Pendulum-v1"), ("--steps", "0")])
def test_a_bad_flag_is_explained(monkeypatch, capsys, flag, value):
    with pytest.raises(SystemExit):
        run(monkeypatch, flag, value)
    assert value in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("flag", "value"), [("--device", "cuda:99"), ("--n", "0")])
def test_the_package_explains_a_setting_that_it_refuses(monkeypatch, flag, value):
    with pytest.raises(ValueError, match=value):
        run(monkeypatch, flag, value)
