"""The newest steps, epochs, empty batches and rare starts."""

import pickle
import sys
import time

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_frequencies, assert_same, everything

SAMPLERS = [
    lambda **x: tj.BatchSampler(stack=2, **x),
    lambda **x: tj.NStepBatchSampler(n=3, gamma=0.5, **x),
    lambda **x: tj.MultiStepSampler(n=3, **x),
    lambda **x: tj.SequenceSampler(n=2, burn_in=1, **x),
    lambda **x: tj.OffsetSampler(offsets={"state": [-1, 2]}, **x),
    lambda **x: tj.EpisodesSampler(**x),
]


def filled(lengths, kind=tj.CircularTraces, capacity=300, **options):
    """Step t of episode e has state and reward 100 e + t."""
    traces = kind(capacity, **options)
    for number, length in enumerate(lengths):
        states = 100 * number + np.arange(length + 1)
        traces.add_episode(state=states, reward=states[:-1])
    return traces


def keys_of(epoch):
    return [key for batch in epoch for key in batch.key.tolist()]


def test_the_newest_steps_of_each_stream_are_drawn_equally_often():
    traces = filled([5, 4, 3, 1], num_envs=3)
    sampler = tj.BatchSampler(batch_size=6000, newest=6, seed=0)
    assert_frequencies(sampler.sample(traces).state, dict.fromkeys([3, 4, 102, 103, 202, 300], 1))
    sampler.newest = 1
    assert everything(sampler, traces).state.tolist() == [4, 103, 300]
    sampler.newest = None
    assert len(sampler.eligible(traces)) == 13


def test_priorities_count_among_the_newest():
    traces = filled([6], tj.CircularPrioritizedTraces, alpha=1, eps=0)
    sampler = tj.BatchSampler(batch_size=4000, newest=2, seed=0)
    for priorities in ([1e30, 1, 1, 1, 1, 3], [1, 1, 1, 1, 2, 1]):
        traces.update_priorities(traces["key"], priorities)
        assert_frequencies(sampler.sample(traces).state, {4: priorities[4], 5: priorities[5]})


@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_rare_starts_follow_pushes_and_drops_and_resume_exactly(kind):
    traces = filled([2] * 300 + [5] + [2] * 300, kind, capacity=2000)
    sampler = tj.SequenceSampler(n=5, batch_size=600, seed=0)
    assert set(sampler.sample(traces).state[:, 0]) == {30_000}
    traces.add_episode(state=np.arange(7), reward=np.arange(6))
    assert_frequencies(sampler.sample(traces).state[:, 0], dict.fromkeys([30_000, 0, 1], 1))
    copies = pickle.loads(pickle.dumps((sampler, traces)))
    assert_same(copies[0].sample(copies[1]), sampler.sample(traces))
    traces.drop(traces["key"][-1])
    assert set(sampler.sample(traces).state[:, 0]) == {30_000}
    traces.extend(
        state=np.arange(1500),
        reward=np.zeros(1500),
        next_state=np.zeros(1500),
        terminated=[1] * 1500,
    )
    with pytest.raises(tj.NotEnoughData):
        sampler.sample(traces)


@pytest.mark.parametrize("make", SAMPLERS)
def test_an_epoch_has_each_start_once_in_a_new_order_and_no_weight(make):
    traces = filled([4, 7, 2, 5] * 3, tj.CircularPrioritizedTraces, num_envs=2)
    sampler = make(batch_size=5, seed=0)
    starts, epoch = sampler.eligible(traces).tolist(), sampler.epoch(traces)
    assert sorted(keys_of(epoch)) == sorted(starts)
    assert keys_of(epoch) == keys_of(make(batch_size=5, seed=0).epoch(traces))
    assert keys_of(epoch) != keys_of(sampler.epoch(traces))
    assert keys_of(sampler.epoch(traces, shuffle=False)) == starts
    assert len(epoch) == len(list(epoch)) == -(-len(starts) // 5)
    assert [len(x.key) for x in sampler.epoch(traces, drop_last=True)] == [5] * (len(starts) // 5)
    for batch in epoch:
        assert_same(
            batch, {k: x for k, x in sampler.gather(traces, batch.key).items() if k != "weight"}
        )

    traces.drop(starts[0])
    assert sorted(keys_of(epoch)) == sorted(sampler.eligible(traces))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", SAMPLERS)
@pytest.mark.parametrize("seeds", [(1, 1), (0, 1), (None, None)])
def test_the_parts_of_an_epoch_share_no_start_and_are_equally_long(make, seeds):
    traces, samplers = filled([4, 7, 2, 5, 3]), [make(batch_size=2, seed=x) for x in seeds]
    samplers[0].sample(traces)
    one, other = (samplers[rank].epoch(traces, part=(rank, 2)) for rank in (0, 1))
    assert not set(keys_of(one)) & set(keys_of(other))
    assert len(one) == len(other)
    assert len(keys_of(one)) == len(keys_of(other)) == len(samplers[0].eligible(traces)) // 2


def test_the_seed_picks_what_a_part_leaves_out_and_unshuffled_parts_are_runs():
    traces, sampler = filled([9]), tj.BatchSampler(batch_size=9, seed=0)
    taken = {frozenset(keys_of(sampler.epoch(traces, part=(0, 2)))) for _ in range(60)}
    assert taken == {frozenset({0, 2, 4, 6, 8} - {key}) for key in (0, 2, 4, 6, 8)}
    assert keys_of(sampler.epoch(traces, shuffle=False, part=(1, 2))) == [4, 5, 6, 7]


@pytest.mark.parametrize("make", SAMPLERS)
def test_an_epoch_of_keys_has_the_eligible_among_them_once(make):
    traces, sampler = filled([4, 7, 2, 5, 3, 6], num_envs=2), make(batch_size=2, seed=0)
    keys = traces["key"][traces["state"] % 100 != 1][::-1]
    expected = [key for key in keys if key in sampler.eligible(traces)]
    assert keys_of(sampler.epoch(traces, keys=[*keys, *keys], shuffle=False)) == expected
    assert sorted(keys_of(tj.Trajectory(traces, sampler).epoch(keys=keys))) == sorted(expected)
    parts = [sampler.epoch(traces, keys=x, part=(i, 2)) for i, x in enumerate([keys, keys[::-1]])]
    assert len({*keys_of(parts[0]), *keys_of(parts[1])}) == len(expected) // 2 * 2
    assert list(sampler.epoch(traces, keys=[])) == []


def test_an_epoch_refuses_a_mask_and_keys_of_other_traces():
    traces, sampler = filled([4]), tj.BatchSampler(batch_size=2)
    with pytest.raises(TypeError, match="keys must be integers"):
        sampler.epoch(traces, keys=traces["state"] > 1)
    with pytest.raises(KeyError, match="key 99 never"):
        sampler.epoch(traces, keys=[0, 99])


@pytest.mark.parametrize("part", [(2, 2), (-1, 2), (0, 0), (0.5, 2), 1])
def test_a_bad_part_is_named_and_the_draws_stay(part):
    traces, sampler = filled([9]), tj.BatchSampler(batch_size=9, seed=0)
    with pytest.raises((ValueError, TypeError), match="part"):
        sampler.epoch(traces, part=part)
    assert_same(sampler.sample(traces), tj.BatchSampler(batch_size=9, seed=0).sample(traces))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_trajectorys_epoch_is_transformed_and_not_counted(prefetch):
    traces, sampler = filled([4, 7]), tj.BatchSampler(batch_size=3, seed=0)
    trajectory = tj.Trajectory(traces, sampler, None, tj.Normalize("reward"), prefetch=prefetch)
    epoch = trajectory.epoch()
    rewards = np.concatenate([batch.reward for batch in epoch])
    assert (len(epoch), len(rewards), trajectory.controller.sampled) == (4, 11, 0)
    assert np.allclose([rewards.mean(), rewards.std()], [0, 1], atol=1e-5)
    assert keys_of(epoch) == keys_of(tj.BatchSampler(batch_size=3, seed=0).epoch(traces))


@pytest.mark.parametrize("make", SAMPLERS)
@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_a_share_of_a_mix_can_fall_to_nothing(make, kind):
    traces, nothing = filled([4], kind), filled([4], kind)
    nothing.clear()
    some, none = make(batch_size=3).sample(traces), pickle.loads(pickle.dumps(make(batch_size=0)))
    assert len(none.sample(nothing).key) == 0
    assert_same(tj.concatenate([some, none.sample(nothing)]), tj.concatenate([some]))


def test_a_prefetched_epoch_gives_nothing_that_was_dropped_and_loses_nothing_else():
    traces = filled([4, 20, 7])
    epoch = tj.Trajectory(traces, tj.BatchSampler(batch_size=2), prefetch=4).epoch(shuffle=False)
    batches, states = iter(epoch), []
    states += next(batches).state.tolist()
    time.sleep(0.05)  # so that there is something to throw away
    traces.drop(traces.episodes().key[1])
    states += next(batches).state.tolist()
    with traces.lock:  # which the other thread cannot get
        states += next(batches).state.tolist()
    states += [state for batch in batches for state in batch.state.tolist()]
    assert states == traces["state"].tolist()


def test_a_batch_size_that_is_set_during_a_draw_counts_from_the_next():
    def grow(frame, event, argument):
        sampler.batch_size = (
            10**5
            if event == "return" and frame.f_code.co_name == "at_random"
            else sampler.batch_size
        )

    traces, sampler = filled([4]), tj.BatchSampler(batch_size=3)
    sys.setprofile(grow)
    try:
        batch = sampler.sample(traces)
    finally:
        sys.setprofile(None)
    assert (len(batch.key), sampler.batch_size) == (3, 10**5)
