import re

import pytest

from trajectories.examples import retrace


def run(monkeypatch, capsys, *flags):
    monkeypatch.setattr("sys.argv", ["retrace", "--device", "cpu", *flags])
    retrace.main()
    return capsys.readouterr().out


def test_a_short_run_balances_far_longer_than_chance(monkeypatch, capsys):
    output = run(monkeypatch, capsys, "--steps", "3000")
    assert float(re.search(r"greedy mean return: (.*)", output)[1]) > 100  # chance gets 22


def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, "--steps", "0")
    assert "must be positive" in capsys.readouterr().err
