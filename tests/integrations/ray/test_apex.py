import sys

import pytest

from trajectories.examples import apex

pytestmark = pytest.mark.xdist_group("ray")


def test_a_short_run_learns(ray, tmp_path):
    weights = apex.train(tmp_path, actors=1, shards=1, rounds=8, seed=0)
    assert apex.evaluate(weights, 30, seed=0) > 40  # a random policy gets about 22


def test_a_bad_flag_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["apex", "--shards", "0"])
    with pytest.raises(SystemExit):
        apex.main()
    assert "--shards must be at least 1" in capsys.readouterr().err
