import pickle

import numpy as np
import pytest

import trajectories as tj
from trajectories.traces.circular import store_of

from ..helpers import assert_frequencies, assert_same, everything, play


def two_episodes(kind=tj.CircularTraces, **options):
    return play(play(kind(20, **options), [1, 2, 3, 4], "terminated"), [11, 12, 13])


@pytest.mark.parametrize(
    ("ends", "states"),
    [
        ("inside", [[0, 1, 2, 3]]),
        ("pad", [[0, 1, 2, 3], [1, 2, 3, 0], [2, 3, 0, 0], [0, 11, 12, 0], [11, 12, 0, 0]]),
        ("cross", [[0, 1, 2, 3], [1, 2, 3, 11], [2, 3, 11, 12]]),
    ],
)
def test_each_kind_of_end(ends, states):
    sampler = tj.SequenceSampler(n=3, burn_in=1, ends=ends, once="reward", batch_size=1)
    batch, states = everything(sampler, two_episodes()), np.array(states)
    assert_same((batch.state, batch.next_state), (states, states + (states > 0)))
    assert_same((batch.valid, batch.first), (states > 0, states % 10 == 1))
    assert_same(batch.steps, (states[:, 1:] > 0).sum(1))
    assert batch.reward.tolist() == [next(filter(None, row)) for row in states.tolist()]
    assert (batch.step_key[:, 1] == batch.key).all()


@pytest.mark.parametrize(
    ("ends", "states", "next_states"),
    [
        ("inside", [1], [4]),
        ("pad", [1, 1, 2, 11, 11], [4, 4, 4, 13, 13]),
        ("cross", [1, 1, 2], [4, 12, 13]),
    ],
)
def test_once_a_next_state_is_that_of_the_last_valid_place(ends, states, next_states):
    once = ["state", "next_state"]
    sampler = tj.SequenceSampler(n=3, burn_in=1, ends=ends, once=once, batch_size=1)
    batch = everything(sampler, two_episodes())
    assert (batch.state.tolist(), batch.next_state.tolist()) == (states, next_states)


@pytest.mark.parametrize("ends", ["inside", "cross"])
@pytest.mark.parametrize(("burn_in", "starts"), [(0, [2, 3, 4, 5]), (1, [3, 4, 5])])
def test_sequences_never_join_the_newest_step_to_the_oldest(ends, burn_in, starts):
    sampler = tj.SequenceSampler(n=3, burn_in=burn_in, ends=ends, batch_size=9000, seed=0)
    states = sampler.sample(play(tj.CircularTraces(6), range(9))).state
    assert (np.diff(states) == 1).all()
    assert_frequencies(states[:, burn_in], dict.fromkeys(starts, 1))


@pytest.mark.parametrize("priorities", [[1] * 5, [1e200, 1e9, 1e-9, 1e100, 5]])
def test_only_a_start_with_n_steps_is_drawn_whatever_the_priorities(priorities):
    traces = tj.CircularPrioritizedTraces(9, alpha=1, eps=0)
    play(play(traces, [1, 2, 3], "truncated"), [11, 12, 13, 14], "truncated")
    traces.update_priorities(traces["key"], priorities)
    batch = tj.SequenceSampler(n=3, batch_size=50).sample(traces)
    assert (batch.state.tolist(), batch.weight.tolist()) == ([[11, 12, 13]] * 50, [1] * 50)


@pytest.mark.parametrize("others", [1, 1e9])
def test_rare_starts_are_drawn_by_their_priorities(others):
    traces, states = tj.CircularPrioritizedTraces(None, alpha=1, eps=0), np.arange(300)
    traces.extend(state=states, next_state=-states, truncated=states >= 0, priority=[others] * 300)
    traces.extend(state=[1, 2, 3, 4], next_state=[2, 3, 4, 5], priority=[1, 0, 3, others])
    batch = tj.SequenceSampler(n=2, batch_size=4000, seed=0).sample(traces)
    assert_frequencies(batch.state[:, 0], {1: 1, 3: 3})


@pytest.mark.parametrize(("ends", "run"), [("inside", "episode has 3"), ("cross", "stream has 5")])
def test_with_no_start_the_longest_run_and_the_length_are_given(ends, run):
    sampler = tj.SequenceSampler(n=6, ends=ends, batch_size=2)
    with pytest.raises(tj.NotEnoughData, match=f"n=6 steps.*{run} steps"):
        sampler.sample(two_episodes())
    with pytest.raises(tj.NotEnoughData, match=r"n=6 steps.*has 0 steps"):
        sampler.sample(tj.CircularTraces(9))
    sampler.n = 2
    assert sampler.sample(two_episodes()).state.shape == (2, 2)


@pytest.mark.parametrize("name", ["valid", "first", "step_key"])
def test_a_trace_with_the_name_of_a_field_must_be_left_out(name):
    traces = tj.CircularTraces(9)
    traces.push(state=1, next_state=2, **{name: 7})
    assert tj.BatchSampler(batch_size=1).sample(traces)[name] == 7
    with pytest.raises(tj.SchemaError, match=f"'{name}'.*names="):
        tj.SequenceSampler(n=1, batch_size=1).sample(traces)
    assert tj.SequenceSampler(n=1, batch_size=1, names="state").sample(traces)[name] != 7


@pytest.mark.parametrize("bad", [{"ends": "wrap"}, {"burn_in": -1}, {"n": 0}, {"once": [3]}])
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must be"):
        tj.SequenceSampler(**{"n": 2, "batch_size": 1} | bad)


def test_an_unknown_trace_in_once_and_a_batch_too_large_are_refused():
    with pytest.raises(tj.SchemaError, match="no trace 'hidden'"):
        tj.SequenceSampler(n=2, batch_size=1, once="hidden").sample(two_episodes())
    with pytest.raises(MemoryError, match="this batch needs"):
        tj.SequenceSampler(n=2**40, ends="pad", batch_size=2**30).sample(two_episodes())


@pytest.mark.parametrize("way", [{}, {"mmap": True}, {"directory": "rows"}, None])
def test_a_resumed_trajectory_draws_the_same_sequences(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sampler = tj.SequenceSampler(n=2, burn_in=1, ends="cross", once=["reward"], batch_size=9)
    unbroken = tj.Trajectory(two_episodes(tj.CircularPrioritizedTraces), sampler)
    unbroken.sample()
    unbroken.save("replay")
    resumed = pickle.loads(pickle.dumps(unbroken)) if way is None else tj.load("replay", **way)
    assert repr(resumed) == repr(unbroken)
    assert_same(resumed.sample(), unbroken.sample())


def test_large_prefetched_sequences_share_one_shift_and_reach_the_device():
    frames = np.broadcast_to(np.arange(84 * 84, dtype=np.int16).reshape(84, 84), (30, 84, 84))
    sampler = tj.SequenceSampler(n=8, batch_size=16, stack=2, ends="pad", seed=0)
    transform = tj.Compose(tj.RandomShift(3, seed=0), tj.ToDevice("cpu"))
    with tj.Trajectory(tj.CircularTraces(99), sampler, None, transform, prefetch=2) as trajectory:
        trajectory.extend(state=frames, next_state=frames)
        batch = next(iter(trajectory))
    centres = batch.state[..., 42, 42]
    assert (centres == centres[:, :1, :1] * batch.valid[..., None]).all()
    assert len(centres[:, 0, 0].unique()) > 4
    assert not batch.valid.all()


@pytest.mark.parametrize("ends", ["inside", "pad", "cross"])
def test_the_mass_of_the_starts_is_exact_in_a_tree_of_several_levels(ends):
    rng, traces = np.random.default_rng(0), tj.CircularPrioritizedTraces(3000, alpha=1, eps=0)
    states = np.arange(4000)
    cut, priority = rng.random(4000) < 0.005, rng.integers(1, 99, 4000)
    traces.extend(state=states, next_state=states + 1, truncated=cut, priority=priority)
    sampler = tj.SequenceSampler(n=9, burn_in=3, stack=2, ends=ends, batch_size=1)
    starts = everything(sampler, traces).state[:, 3, -1]
    assert sampler.eligible_mass(store_of(traces)) == priority[starts].sum()


def test_streams_too_short_for_any_sequence_say_so_once_they_are_full():
    sampler = tj.SequenceSampler(n=8, ends="cross", batch_size=2)
    trajectory = tj.Trajectory(tj.CircularTraces(12, num_envs=2), sampler)
    with pytest.warns(UserWarning, match="only 7 rows: raise the capacity") as caught:  # noqa: PT031
        for t in range(20):
            trajectory.push(state=[t, t], next_state=[t + 1, t + 1])
            assert (list(trajectory), len(caught)) == ([], t >= 6)
