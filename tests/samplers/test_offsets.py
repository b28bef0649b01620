"""Traces at their own distances from the start."""

import itertools

import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_same, everything


def letters(*episodes, capacity=20, **options):
    """A step's state and action are its letter's code. The last next_state is a dot."""
    traces = tj.CircularTraces(capacity, **options)
    for episode in episodes:
        codes = list(episode.encode())
        traces.add_episode(state=codes + [ord(".")] * traces.transitions, action=codes)
    return traces


def spelled(batch, name):
    """Capitals are not valid, and "_" is zeros."""
    return [
        "".join(
            (chr(x) if ok else chr(x).upper()) if x else "_" for x, ok in zip(*row, strict=True)
        )
        for row in zip(batch[name].tolist(), batch.valid[name].tolist(), strict=True)
    ]


def sampler(offsets, **options):
    return tj.OffsetSampler(offsets=offsets, **{"batch_size": 4, "seed": 0} | options)


@pytest.mark.parametrize("transitions", [True, False])
def test_a_place_outside_the_episode_holds_its_nearest_step(transitions):
    traces = letters("abcd", "xy", transitions=transitions)
    batch = everything(sampler({"state": [-1, 0, 2], "action": range(3)}), traces)
    assert spelled(batch, "state") == ["Aac", "abd", "bcD", "cdD", "XxY", "xyY"]
    assert spelled(batch, "action") == ["abc", "bcd", "cdD", "dDD", "xyY", "yYY"]
    assert list(batch) == ["state", "action", "terminated", "truncated", "valid", "key"]


def test_zero_padding_and_twins():
    offsets = {"state": [2, -1], "next_state": [0, 1]}
    batch = everything(sampler(offsets, padding="zero", names=[]), letters("abc"))
    assert spelled(batch, "state") == ["c_", "_a", "_b"]
    assert spelled(batch, "next_state") == ["bc", "c.", "._"]
    assert list(batch) == ["state", "next_state", "valid", "key"]


def test_a_margin_leaves_out_starts():
    batch = everything(sampler({"action": range(3)}, margin=(1, 1)), letters("abcd", "xy"))
    assert spelled(batch, "action") == ["bcd", "cdD"]
    with pytest.raises(tj.NotEnoughData, match=r"margin=\(0, 4\)"):
        sampler({"action": 0}, margin=(0, 4)).sample(letters("abcd"))


def test_no_offset_reaches_before_what_is_left_of_an_episode():
    traces = letters("abcdef", "xy", capacity=7)
    assert bytes(traces["state"].tolist()) == b"cdefxy"
    assert spelled(everything(sampler({"state": [-2]}), traces), "state") == ["c", "d", "X", "X"]


def test_a_nested_path_and_a_single_offset():
    traces = tj.CircularTraces(9, transitions=False)
    traces.add_episode(state={"wrist": [1, 2, 3], "joints": [4, 5, 6]}, action=[7, 8, 9])
    batch = everything(sampler({("state", "wrist"): [-1, 0], "action": 1}), traces)
    assert batch.state["wrist"].tolist() == [[1, 1], [1, 2], [2, 3]]
    assert (batch.state["joints"].tolist(), batch.action.tolist()) == ([4, 5, 6], [8, 9, 9])
    assert batch.valid["state"]["wrist"][:, 0].tolist() == [False, True, True]
    assert batch.valid["action"].tolist() == [True, True, False]
    nested = sampler({"state": {"wrist": torch.tensor([-1, 0])}, "action": np.int8(1)})
    assert_same(everything(nested, traces), batch)


@pytest.mark.parametrize(
    ("offsets", "error", "words"),
    [
        ({"action": []}, ValueError, "'action' are empty"),
        ({"action": [0.5]}, TypeError, "'action'.*0.5"),
        ({"action": [[0]]}, TypeError, "'action'"),
        ({"action": [2**62]}, ValueError, "'action'"),
        ({}, TypeError, "one or more"),
        ([0, 1], TypeError, "must map"),
        ({"state": 0, ("state", "wrist"): 1}, ValueError, "both"),
        ({"key": [0, 1]}, tj.SchemaError, "no trace 'key'"),
        ({"actoin": [0]}, tj.SchemaError, "no trace 'actoin'"),
    ],
)
def test_bad_offsets_are_named(offsets, error, words):
    with pytest.raises(error, match=words):
        sampler(offsets).sample(letters("abcd"))


def test_a_checkpoint_resumes_its_draws(tmp_path):
    traces = tj.CircularPrioritizedTraces(9, transitions=False)
    traces.add_episode(state=({"a": np.arange(6)}, np.arange(6)), priority=np.arange(6))
    chunks = sampler({("state", 0, "a"): range(2), ("state", 1): -1}, margin=(0, 1), newest=5)
    (trajectory := tj.Trajectory(traces, chunks)).save(tmp_path / "replay")
    loaded = tj.load(tmp_path / "replay")
    assert repr(loaded.sampler) == repr(chunks)
    assert_same(loaded.sample(), trajectory.sample())


@pytest.mark.parametrize("offsets", [range(10**9), range(10**30), itertools.count()])
def test_too_many_offsets_are_refused_before_they_are_listed(offsets):
    with pytest.raises(ValueError, match="'action' has more than 100,000 offsets"):
        tj.OffsetSampler(offsets={"action": offsets}, batch_size=1)
