import re
import sys

import numpy as np
import pytest

from trajectories.examples import apex

pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.parametrize("shards", [None, 1], ids=["processes", "ray"])
def test_a_short_run_learns_that_an_upright_pole_is_worth_many_steps(shards, request):
    if shards:
        request.getfixturevalue("ray")
    weights = apex.train(actors=1, shards=shards, rounds=2, seed=0)
    assert apex.q_values(weights, np.zeros(4)).min() > 5  # an untrained network says about 0


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [("--shards", "0", "--shards must be at least 1"), ("--device", "abacus", "device.*'abacus'")],
)
def test_a_bad_flag_is_explained(flag, value, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["apex", flag, value])
    monkeypatch.delattr(apex, "local_cluster")
    with pytest.raises(SystemExit):
        apex.main()
    assert re.search(message, capsys.readouterr().err)


def test_the_device_flag_reaches_the_network(monkeypatch):
    def learner(device):
        raise SystemExit({weight.device.type for weight in original(device).q.parameters()})

    original = apex.Learner
    monkeypatch.setattr(sys, "argv", ["apex", "--device", "meta"])
    monkeypatch.setattr(apex, "Learner", learner)
    with pytest.raises(SystemExit, match="meta"):
        apex.main()
