import pytest

import trajectories as tj
from trajectories.examples import atari


def run(monkeypatch, flags):
    monkeypatch.setattr("sys.argv", ["atari", "--device", "cpu", *flags.split()])
    atari.main()


def test_a_short_run_updates_at_the_ratio_and_sets_priorities(monkeypatch, capsys):
    batches, learn = [], atari.Agent.learn

    def watched(agent, batch: tj.Batch):
        batches.append(batch)
        return learn(agent, batch)

    monkeypatch.setattr(atari.Agent, "learn", watched)
    run(monkeypatch, "--steps 120 --envs 2 --capacity 80 --warm-up 100")
    assert "updates: 6\n" in capsys.readouterr().out
    assert batches[0].state.shape == (32, 4, 84, 84)
    assert batches[0].weight.min() == 1 > batches[-1].weight.min()


@pytest.mark.parametrize(("flag", "compressed"), [("", ("state",)), ("--raw", ())])
def test_frames_are_compressed_by_default(monkeypatch, flag, compressed):
    given = []
    monkeypatch.setattr(atari, "train", lambda *arguments: given.extend(arguments) or [])
    run(monkeypatch, f"--envs 1 --capacity 80 {flag}")
    assert given[2].traces.compressed == compressed


@pytest.mark.parametrize("flags", ["--game Pong-v5", "--envs 0", "--capacity 8"])
def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys, flags):
    with pytest.raises(SystemExit):
        run(monkeypatch, flags)
    assert f"{flags.split()[0]} must" in capsys.readouterr().err
