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


@pytest.mark.parametrize(
    ("flags", "message"), [("--envs 0", "must be positive"), ("--device cuda:99", "not available")]
)
def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys, flags, message):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, flags)
    assert message in capsys.readouterr().err
