"""What holds for every trace that is not stored as it was pushed: compressed, JPEG or text."""

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same

FRAMES = np.random.default_rng(0).integers(256, size=(200, 32, 32), dtype=np.uint8)
SCREENS = FRAMES * (np.arange(32) == 0)[:, None]  # which differ from each other in few places


@pytest.mark.parametrize("kind", [True, tj.JPEG()])
def test_a_slow_stream_pins_no_disk(kind, tmp_path):
    traces = tj.CircularTraces(200, num_envs=2, compressed={"state": kind}, directory=tmp_path)
    for t in range(50):
        traces.stream(0).add_episode(state=FRAMES[t : t + 101])
        traces.stream(1).push(state=FRAMES[t], next_state=FRAMES[t + 1])
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4 * traces.nbytes
    alone = tj.CircularTraces(200, compressed={"state": kind})
    alone.add_episode(state=FRAMES[:51])
    assert_same(traces["state"][-50:], alone["state"])


@pytest.mark.parametrize("compressed", [(), "state", {"state": tj.JPEG(50)}, {"state": tj.JPEG()}])
def test_an_open_episode_goes_on_in_a_copy_out_of_jpeg(compressed):
    frames = FRAMES[:12].reshape(6, 2, 32, 32)
    source = tj.CircularTraces(99, num_envs=2, compressed={"state": tj.JPEG()})
    source.extend(state=frames[:3], next_state=frames[1:4])
    target = tj.CircularTraces(99, num_envs=2, compressed=compressed)
    target.extend_from(source)
    target.extend(state=frames[3:5], next_state=frames[4:])
    episodes = target.episodes()
    assert (episodes.steps.tolist(), episodes.open.tolist()) == ([5, 5], [True, True])
    assert target.cuts == 0
    if not isinstance(compressed, dict):
        assert_same(target["state"][:3], source["state"][:3])
        assert_same(target["next_state"][2:5], frames[3:, 0])


PICTURE, TEXT = tj.Trace((32, 32), "uint8"), tj.Trace((), "U9")
STATE = {"screen": PICTURE, "camera": PICTURE, "words": TEXT}
SCHEMA = {"state": STATE, "log": PICTURE, "reward": tj.Trace(), "task": TEXT}


def seen(t):
    pair = SCREENS[[t, t + 100]]
    return {"screen": pair, "camera": pair, "words": [f"left {t:02}", f"also {t:02}"]}


def step(t, after, **changes):
    others = {"log": SCREENS[[after, t]], "task": [f"to {after:02}"] * 2, "reward": [1.0, 1.0]}
    return {"state": seen(t), "next_state": seen(after)} | others | changes


def refuse_nan(steps):
    """Before a `Normalize`, it sees each push once that is encoded, and not yet stored."""
    if np.isnan(steps.reward).any():
        raise ValueError("a reward is NaN")
    return steps


@pytest.mark.parametrize("refusals", [1, 20])
def test_a_refused_push_causes_no_cut_and_no_wrong_frame(refusals, tmp_path):
    def played(refusals):
        compressed = {("state", "screen"): True, ("state", "camera"): tj.JPEG(), "log": True}
        traces = tj.CircularTraces(16, SCHEMA, num_envs=2, compressed=compressed)
        transform = tj.Compose(refuse_nan, tj.Normalize("reward"))
        into = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), None, transform)
        for t in [0, 1, 2, 10, 11, 12, 13, 14, 15]:
            for i in range(refusals * (t == 10)):
                with pytest.raises(tj.SchemaError, match="autoreset"):
                    into.push(**step(3, 20 + i))
            for i in range(refusals):
                with pytest.raises(ValueError, match="reward"):
                    into.push(**step(90 if i % 2 else t, 20 + i, reward=[np.nan, 1]))
            into.push(**step(t, t + 1, truncated=[t == 2] * 2))
        return traces

    expected, traces = played(0), played(refusals)
    traces.save(tmp_path / "replay")
    for each in (traces, tj.load(tmp_path / "replay")):
        assert_same(each[:], expected[:])
        each.push(**step(16, 17))
        assert each.cuts == 0
