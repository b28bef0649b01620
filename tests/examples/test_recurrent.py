import re

import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories.examples import recurrent


def run(monkeypatch, capsys, flags):
    """The trained agent's mean return, of a possible 10."""
    monkeypatch.setattr("sys.argv", ["recurrent", "--device", "cpu", *flags.split()])
    recurrent.main()
    return float(re.search(r"greedy mean return: (.*)", capsys.readouterr().out)[1])


def test_a_short_run_gets_through_the_maze(monkeypatch, capsys):
    assert run(monkeypatch, capsys, "--steps 8000") > 9


def test_the_same_agent_without_memory_can_only_guess(monkeypatch, capsys):
    assert run(monkeypatch, capsys, "--steps 8000 --no-memory") < 1.5  # guessing gets 1


def test_stored_memory_and_burn_in_give_the_values_that_the_agent_acted_on():
    torch.manual_seed(0)
    q = recurrent.Network(forgetful=False)
    sampler = tj.SequenceSampler(
        n=recurrent.LENGTH,
        burn_in=recurrent.BURN_IN,
        ends="pad",
        once=("memory",),
        batch_size=256,
        seed=0,
    )
    traces = tj.CircularTraces(2_000, num_envs=recurrent.ENVS)
    never = tj.InsertSampleRatioController(ratio=1, threshold=10_000)  # the network stays as it is
    recurrent.train(q, tj.Trajectory(traces, sampler, never), 800, np.random.default_rng(0))

    batch = tj.ToDevice("cpu")(sampler.sample(traces))
    assert not batch.valid[:, 0].all()  # some burn-ins reach back before their episode
    states, memories = tj.to_torch((traces["state"], traces["memory"]))
    acted_on = q.head(q.remember(states, memories))
    place = {key: i for i, key in enumerate(sampler.eligible(traces).tolist())}
    starts = [place[key] for key in batch.key.tolist()]
    torch.testing.assert_close(q(batch)[:, 0], acted_on[starts])


def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, capsys, "--steps 0")
    assert "--steps must" in capsys.readouterr().err
