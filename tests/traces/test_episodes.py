"""Listing, adding, copying and dropping whole episodes, and plain steps."""

import pickle

import numpy as np
import pytest
import torch

import trajectories as tj
from trajectories.traces.circular import writer_of

from ..helpers import assert_same, everything, play


def columns(traces, *names):
    return [traces[name].tolist() for name in names]


def test_the_table_of_episodes():
    traces = tj.CircularTraces(10)
    assert len(traces.episodes().key) == 0
    play(play(traces, [1, 2, 3, 4], "terminated"), [10, 11, 12], "truncated")
    play(traces, [20, 21]).end_episode()
    table = play(traces, [30, 31, 32]).episodes()
    assert {name: x.tolist() for name, x in table.items()} == {
        "key": traces["key"][[0, 2, 4, 5]].tolist(),
        "stream": [0, 0, 0, 0],
        "steps": [2, 2, 1, 2],
        "terminated": [True, False, False, False],
        "truncated": [False, True, False, False],
        "open": [False, False, False, True],
        "whole": [False, True, True, True],
        "reward": [5, 21, 20, 61],
    }


def test_a_dataframe_takes_the_table():
    pandas = pytest.importorskip("pandas")
    table = play(tj.CircularTraces(9), [1, 2, 3]).episodes()
    assert pandas.DataFrame(dict(table)).reward.tolist() == [3]


def test_at_gives_the_keys_shape_and_zeros_for_what_is_not_stored():
    traces = play(tj.CircularTraces(3), [1, 2, 3, 4, 5])
    batch = traces.at(torch.tensor([[1, 0], [-1, 3]]), names=["state", "next_state"])
    expected = {
        "state": [[2, 0], [0, 4]],
        "next_state": [[3, 0], [0, 5]],
        "key": [[1, -1], [-1, 3]],
    }
    assert {name: x.tolist() for name, x in batch.items()} == expected
    assert_same(traces.at(2), traces[1])
    with pytest.raises(KeyError, match="never named"):
        traces.at([99])
    with pytest.raises(KeyError, match=r"traces\.at"):
        traces[traces["reward"] > 2]
    with pytest.raises(ValueError, match=r"traces\.at"):
        tj.BatchSampler(batch_size=1).gather(traces, [[1, 2]])


@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_nothing_holds_a_dropped_nan_before_or_after_a_resume_or_a_lap(kind):
    def check(traces):
        assert not np.isnan(traces["state"]).any()
        assert len(traces) == len(traces["key"]) == traces.episodes().steps.sum()
        for sampler in (
            tj.NStepBatchSampler(n=4, gamma=1, stack=4, batch_size=50),
            tj.SequenceSampler(n=2, burn_in=3, ends="cross", stack=2, batch_size=50),
            tj.OffsetSampler(offsets={"state": range(-5, 5)}, batch_size=50),
            tj.EpisodesSampler(partial=True, batch_size=50),
        ):
            for batch in (everything(sampler, traces), sampler.sample(traces)):
                states = getattr(batch.state, "values", batch.state)
                assert not (np.isnan(states) | (states > 1000)).any()

    traces = kind(14)
    for states in ([1.0, 2, 3], [7777.0, np.nan, 7777], [4.0, 5, 6, 7]):
        play(traces, states, "truncated")
    bad = traces["key"][np.isnan(traces["state"])]
    assert (traces.drop(bad), traces.drop(bad), traces.locate(bad).stored[0]) == (2, 0, False)
    assert np.float32(7777).tobytes() not in pickle.dumps(traces)
    for t in range(10, 30):
        check(traces)
        check(pickle.loads(pickle.dumps(traces)))
        play(traces, [t, t + 1])


def test_a_sequence_does_not_cross_a_gap():
    traces = tj.CircularTraces(20)
    for states in ([1, 2, 3], [10, 11], [20, 21, 22]):
        play(traces, states, "terminated")
    traces.drop(traces["key"][2])
    sampler = tj.SequenceSampler(n=2, burn_in=1, ends="cross", batch_size=1)
    assert everything(sampler, traces).state.tolist() == [[0, 1, 2], [0, 20, 21]]


def test_after_an_open_episode_is_dropped_the_next_step_begins_one():
    traces = play(tj.CircularTraces(9), [1, 2, 3])
    traces.drop(traces["key"][:1])
    with pytest.raises(tj.NotEnoughData):
        tj.BatchSampler(batch_size=3).sample(traces)
    table = play(traces, [3, 4]).episodes()
    assert (table.steps.tolist(), table.whole.tolist(), traces.cuts) == ([1], [True], 0)


def test_a_bad_key_drops_nothing():
    traces = play(tj.CircularTraces(9), [1, 2, 3])
    with pytest.raises(KeyError):
        traces.drop([0, 99])
    assert len(traces) == 2


def test_extend_from_copies_chosen_episodes_and_carries_max_priority():
    source, target = tj.CircularPrioritizedTraces(20), tj.CircularPrioritizedTraces(20)
    for states in ([1, 2, 3], [10, 11, 12], [20, 21]):
        play(source, states, "terminated")
    source.max_priority = 7
    target.extend_from(source, episodes=source["key"][[4, 1, 0]])
    play(target, [5, 6])
    assert target["state"].tolist() == [1, 2, 20, 5]
    assert np.allclose(target["priority"], [1, 1, 1, 7])


@pytest.mark.parametrize("spell", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("states", "terminated", "nexts"),
    [
        ([1, 2, 3], False, [2, 3]),
        ([1, 2, 3], True, [2, 3]),
        ([1, 2], True, [2, 2]),
        ([1, 2], False, [2]),
    ],
)
def test_add_episode_invents_no_transition(spell, states, terminated, nexts):
    traces = play(tj.CircularTraces(9), [0, 1])
    trajectory = tj.Trajectory(traces, tj.EpisodesSampler(), tj.EpisodeSampleRatioController())
    trajectory.add_episode(state=spell(states), reward=spell([5, 6]), terminated=terminated)
    assert columns(traces, "state", "next_state") == [[0, *states[: len(nexts)]], [1, *nexts]]
    table = traces.episodes()
    assert (table.terminated[1], table.truncated[1]) == (terminated, not terminated)
    assert (trajectory.controller.inserted, traces.cuts) == (2, 0)


def test_add_episode_takes_text_and_the_emptiest_stream():
    traces = tj.CircularTraces(40, num_envs=2, transitions=False)
    for length, task in [(5, "pick"), (2, "place it"), (2, "push"), (2, "pull"), (1, "")]:
        traces.add_episode(state={"task": task, "x": np.arange(length)}, task=task)
    table = traces.episodes()
    assert table.stream.tolist() == [0, 0, 1, 1, 1]
    assert traces.at(table.key).task.tolist() == ["pick", "", "place it", "push", "pull"]


@pytest.mark.parametrize(
    ("episode", "words"),
    [
        ({"state": [1, 2, 3, 4], "reward": [1, 2]}, "'reward' has 2 entries and 'state' has 4"),
        ({"state": [1], "reward": [1, 2]}, "'reward' has 2 entries and 'state' has 1"),
        ({"state": [1, 2], "reward": 1}, "'reward' is 1"),
        ({"state": [1], "reward": [1], "next_state": [2]}, "no 'next_state'"),
        ({"state": [1, 2.5], "reward": [1]}, "2.5"),
        ({"reward": [1]}, "'state' is missing"),
    ],
)
def test_a_bad_episode_is_named_and_ends_no_other(episode, words):
    traces = play(tj.CircularTraces(9), [0, 1])
    with pytest.raises(tj.SchemaError, match=words):
        traces.add_episode(**episode)
    assert (len(traces), traces.episodes().open.tolist()) == (1, [True])


def test_plain_steps_end_only_by_flags_or_by_hand():
    traces = tj.CircularTraces(9, transitions=False)
    traces.push(state=1, reward=1)
    traces.extend(state=[7, 3], reward=[1, 1], terminated=[True, False])
    traces.end_episode()
    traces.add_episode(state=[4, 5], reward=[1, 1])
    copy = tj.CircularTraces(9, transitions=False)
    copy.extend_from(pickle.loads(pickle.dumps(traces)))
    copy.extend_from(play(tj.CircularTraces(9), [8, 9]))
    assert copy.episodes().steps.tolist() == [2, 1, 2, 1]
    assert everything(tj.BatchSampler(batch_size=1, stack=2), copy).state[:, 0].tolist() == [
        1,
        1,
        3,
        4,
        4,
        8,
    ]


@pytest.mark.parametrize(
    "call",
    [
        tj.NStepBatchSampler(n=2, gamma=1, batch_size=1).sample,
        tj.BatchSampler(batch_size=1, names="next_state").sample,
        tj.OffsetSampler(offsets={"next_state": 0}, batch_size=1).sample,
        tj.CircularTraces(9).extend_from,
        lambda traces: traces.push(state=1, reward=1, next_state=2),
    ],
)
def test_what_needs_a_next_state_refuses_plain_steps(call):
    traces = tj.CircularTraces(9, transitions=False)
    traces.push(state=1, reward=1)
    with pytest.raises(tj.SchemaError, match="transitions=False"):
        call(traces)


def test_a_clear_before_the_first_push_misleads_no_sampler():
    traces, sampler = tj.CircularTraces(9), tj.BatchSampler(batch_size=1)
    traces.clear()
    with pytest.raises(tj.NotEnoughData):
        sampler.sample(traces)
    assert sampler.sample(play(traces, [5, 6])).state.tolist() == [5]


def test_plain_steps_have_no_stacks_into_the_last_life():
    traces, plain = (
        play(tj.CircularTraces(9), [1, 2, 3], "terminated"),
        tj.CircularTraces(9, transitions=False),
    )
    writer_of(traces).join_stacks(None)
    plain.extend_from(play(traces, [4, 5]))
    sampler = tj.BatchSampler(batch_size=1, stack=3)
    assert everything(sampler, traces).state[-1].tolist() == [2, 3, 4]
    assert everything(sampler, plain).state[-1].tolist() == [4, 4, 4]


def test_short_copies_into_full_traces_starve_no_stream():
    traces, short = tj.CircularTraces(40, num_envs=2), tj.CircularTraces(9)
    short.add_episode(state=[1, 1])
    for _ in range(4):
        traces.add_episode(state=[0] * 11)
    for _ in range(30):
        traces.extend_from(short)
    assert traces["state"].all()


def test_a_refused_first_episode_with_text_fixes_no_schema():
    traces = tj.CircularTraces(9)
    with pytest.raises(tj.SchemaError, match="priority"):
        traces.add_episode(state=np.arange(4), task="a", priority=[1, 1, 1])
    assert traces.schema is None
