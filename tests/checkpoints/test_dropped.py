"""No checkpoint or pickle has anything of an episode that was dropped."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same, interrupted

PICTURE, TEXT = tj.Trace((16, 16), "uint8"), tj.Trace((), "U20")
STATE = dict.fromkeys(["plain", "screen", "camera"], PICTURE) | {"words": TEXT}
SCHEMA = {"state": STATE, "log": PICTURE, "reward": tj.Trace(), "task": TEXT}
COMPRESSED = {("state", "screen"): True, ("state", "camera"): tj.JPEG(), "log": True}


def recorded(capacity, secret, hidden):
    """Five episodes of four steps, the last one open. Number `hidden` depends on `secret`."""
    traces = tj.CircularPrioritizedTraces(capacity, SCHEMA, compressed=COMPRESSED)
    for episode in range(5):
        seed = secret if episode == hidden else episode
        pictures = np.random.default_rng(seed).integers(256, size=(5, 16, 16), dtype=np.uint8)
        screens = pictures * (np.arange(16) == 0)[:, None]  # so that they are coded as differences
        states = {
            "plain": pictures,
            "screen": screens,
            "camera": pictures,
            "words": np.array([f"seen {seed:03} at {t}" for t in range(5)]),
        }
        traces.extend(
            state={name: x[:-1] for name, x in states.items()},
            next_state={name: x[1:] for name, x in states.items()},
            log=screens[1:],
            reward=np.full(4, seed / 7),
            task=[f"task {seed:03}"] * 4,
            truncated=np.arange(4) == (3 if episode < 4 else -1),
        )
    return traces


def key_of(traces, episode):
    return traces.episodes().key[episode - 5]


@pytest.mark.parametrize(("capacity", "hidden"), [(None, 0), (None, 2), (17, 1), (17, 3), (17, 4)])
def test_a_file_is_the_same_whatever_the_dropped_episode_held(capacity, hidden, tmp_path):
    files = []
    for secret in (101, 202):
        traces = recorded(capacity, secret, hidden)
        assert traces.drop(key_of(traces, hidden)) > 0
        traces.save(tmp_path / "replay")
        files.append(((tmp_path / "replay").read_bytes(), pickle.dumps(traces)))
        for mmap in (False, True):
            assert_same(tj.load(tmp_path / "replay", mmap=mmap)[:], traces[:])
    assert files[0] == files[1]


@pytest.mark.parametrize("hidden", [2, 4])
def test_after_a_ctrl_c_in_drop_a_file_has_the_whole_episode_or_nothing_of_it(hidden):
    whole, without = (recorded(17, secret, hidden) for secret in (101, 202))
    without.drop(key := key_of(whole, hidden))
    outcomes = {pickle.dumps(whole): 0, pickle.dumps(without): 0}
    traces = recorded(17, 101, hidden)
    for at in itertools.count():
        if len(traces) < len(whole):
            traces = recorded(17, 101, hidden)
        if not interrupted(lambda: traces.drop(key), at):  # noqa: B023
            break
        outcomes[pickle.dumps(traces)] += 1
    assert min(outcomes.values()) > 5


@pytest.mark.parametrize("mmap", [False, True])
def test_what_format_3_kept_of_one_is_gone_when_it_is_saved_again(mmap, tmp_path):
    """Frame t is 16 t all over, and the episode of frames 4 to 7 was dropped."""
    old = Path(__file__).with_name("format_3.safetensors")
    run = tj.load(old, mmap=mmap)
    run.save(tmp_path / "replay")
    before, after = old.read_bytes(), (tmp_path / "replay").read_bytes()
    for t in range(4, 8):
        assert bytes([16 * t] * 64) in before
        assert bytes([16 * t] * 8) not in after
    pictures = len(run.traces) + len(run.traces.episodes().key)
    assert after.count(b"JFIF") == pictures
    assert_same(tj.load(tmp_path / "replay").traces[:], run.traces[:])
