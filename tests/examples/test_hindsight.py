import re

import pytest

from trajectories.examples import hindsight


def run(monkeypatch, capsys, flags):
    """The percentage of goals that the trained agent reaches."""
    monkeypatch.setattr("sys.argv", ["hindsight", "--device", "cpu", *flags.split()])
    hindsight.main()
    return float(re.search(r"goals reached: (.*)%", capsys.readouterr().out)[1])


def test_hindsight_reaches_most_goals_of_15_bits(monkeypatch, capsys):
    assert run(monkeypatch, capsys, "--bits 15 --steps 16000") > 90


def test_the_same_agent_without_hindsight_reaches_almost_none(monkeypatch, capsys):
    assert run(monkeypatch, capsys, "--bits 15 --steps 16000 --no-hindsight") < 10


@pytest.mark.parametrize("flag", ["--bits", "--steps"])
def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys, flag):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, f"{flag} 0")
    assert "must be positive" in capsys.readouterr().err
