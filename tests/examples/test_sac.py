import re

import pytest

from trajectories.examples import sac


def run(monkeypatch, capsys, flags):
    monkeypatch.setattr("sys.argv", ["sac", "--device", "cpu", *flags.split()])
    sac.main()
    return float(re.search(r"mean return: (.*)", capsys.readouterr().out)[1])


def test_a_short_run_swings_the_pendulum_up(monkeypatch, capsys):
    assert run(monkeypatch, capsys, "--steps 2000 --n 3") > -600  # a long run gets about -150


def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, "--steps 0")
    assert "must be positive" in capsys.readouterr().err
