import re

import pytest

from trajectories.examples import fasttd3


def run(monkeypatch, capsys, flags):
    monkeypatch.setattr("sys.argv", ["fasttd3", *flags.split()])
    fasttd3.main()
    return float(re.search(r"mean return: (.*)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_short_run_begins_to_swing_the_poles_up(monkeypatch, capsys, device):
    flags = f"--device {device} --steps 500 --batch-size 128"
    assert run(monkeypatch, capsys, flags) > 40


def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, "--envs 0")
    assert "must be positive" in capsys.readouterr().err
