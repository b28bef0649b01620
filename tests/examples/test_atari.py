import pytest

import trajectories as tj
from trajectories.examples import atari


def run(monkeypatch, flags):
    monkeypatch.setattr("sys.argv", ["atari", "--device", "cpu", *flags.split()])
    atari.main()


def test_a_short_run_updates_at_the_ratio_and_sets_priorities(monkeypatch, capsys):
    batches, learn = [], atari.learn

    def watched(batch, *rest):
        batches.append(batch)
        return learn(batch, *rest)

    monkeypatch.setattr(atari, "learn", watched)
    run(monkeypatch, "--steps 120 --envs 2 --capacity 80 --warm-up 100")
    assert "updates: 6\n" in capsys.readouterr().out
    assert batches[0].state.shape == (32, 4, 84, 84)
    assert batches[0].weight.min() == 1 > batches[-1].weight.min()


@pytest.mark.parametrize(("flag", "compressed"), [("", ("state",)), ("--raw", ())])
def test_frames_are_compressed_by_default(monkeypatch, flag, compressed):
    made, make = [], tj.Trajectory
    monkeypatch.setattr(tj, "Trajectory", lambda *parts: made.append(parts[0]) or make(*parts))
    run(monkeypatch, f"--steps 1 --envs 1 --capacity 80 {flag}")
    assert made[0].compressed == compressed


@pytest.mark.parametrize("flags", ["--game Pong-v5", "--envs 0", "--capacity 8"])
def test_a_bad_flag_is_a_usage_error(monkeypatch, capsys, flags):
    with pytest.raises(SystemExit):
        run(monkeypatch, flags)
    assert f"{flags.split()[0]} must" in capsys.readouterr().err
