import sys

import numpy as np
import pytest

from trajectories.examples import apex

pytestmark = pytest.mark.xdist_group("ray")


def test_a_short_run_learns_that_an_upright_pole_is_worth_many_steps(ray, tmp_path):
    weights = apex.train(tmp_path, actors=1, shards=1, rounds=2, seed=0)
    assert apex.q_values(weights, np.zeros(4)).min() > 5  # an untrained network says about 0


def test_a_bad_flag_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["apex", "--shards", "0"])
    with pytest.raises(SystemExit):
        apex.main()
    assert "--shards must be at least 1" in capsys.readouterr().err
