"""A save in mid-epoch holds its place."""

import copy
import pickle

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same
from .test_choosing import SAMPLERS, filled, keys_of
from .test_hindsight import distance, walks


@pytest.fixture(params=["file", "pickle"])
def saved(request, tmp_path):
    """A function that saves a trajectory and loads it."""

    def through_a_file(run):
        run.save(tmp_path / "run")
        return tj.load(tmp_path / "run")

    return through_a_file if request.param == "file" else lambda x: pickle.loads(pickle.dumps(x))


def build(lengths=(4, 7, 2, 5, 5), **options):
    return tj.Trajectory(filled(lengths), tj.BatchSampler(batch_size=3, seed=0), **options)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"drop_last": True, "part": (1, 2)}, {"keys": [6, 0, 2, 1]}]
)
def test_the_next_epoch_is_the_rest_and_then_all_is_as_unbroken(saved, prefetch, options):
    run, batches, resumed = build(prefetch=prefetch), [], []
    for batch in run.epoch(**options):
        batches.append(batch)
        resumed.append(saved(run))
    following = list(run.epoch(**options))
    for done, each in enumerate(resumed, 1):
        rest = each.epoch(**options)
        assert len(rest) == len(batches) - done
        assert_same(list(rest), batches[done:])
        assert_same(list(each.epoch(**options)), following)


@pytest.mark.parametrize("make", SAMPLERS)
def test_a_sampler_alone_holds_its_place_whatever_comes_and_goes(make):
    traces, sampler = filled([4, 7, 2, 5, 5]), make(batch_size=2)
    batches = iter(sampler.epoch(traces))
    next(batches)
    traces.drop(0)
    resumed = pickle.loads(pickle.dumps(sampler))
    traces.add_episode(state=np.arange(9), reward=np.zeros(8))
    assert_same(list(resumed.epoch(traces)), list(batches))


def test_a_place_outlasts_further_saves(saved):
    run = build()
    batches = iter(run.epoch())
    next(batches)
    waiting = saved(saved(run))
    unbegun = waiting.epoch()
    begun = saved(waiting)
    rest = iter(begun.epoch())
    assert_same(next(rest), next(batches))
    assert keys_of(saved(begun).epoch()) == keys_of(batches) == keys_of(unbegun)[3:]
    assert len(saved(waiting).epoch()) == 8


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loop_that_was_left_has_no_place(saved, prefetch):
    run = build(prefetch=prefetch)
    epoch = run.epoch()
    for _ in epoch:
        break
    assert_same(list(saved(run).epoch()), list(run.epoch()))


def test_other_epochs_of_the_sampler_neither_take_its_place_nor_move_it(saved):
    run, held_out = build(), filled([3, 3])
    forgotten, batches = iter(run.epoch()), iter(run.epoch())
    next(forgotten), next(batches), next(batches)
    list(run.epoch()), list(run.sampler.epoch(held_out))
    resumed = saved(run)
    assert len(keys_of(resumed.sampler.epoch(held_out))) == 6
    assert len(keys_of(resumed.epoch(shuffle=False))) == 23
    assert sorted(keys_of(resumed.epoch(keys=[1, 2]))) == [1, 2]
    assert keys_of(resumed.epoch()) == keys_of(batches)
    assert len(keys_of(resumed.epoch())) == 23


def saved_in_the_second_of(first, second):
    sampler = tj.BatchSampler(batch_size=2, seed=0)
    list(sampler.epoch(first))
    batches = iter(sampler.epoch(second))
    next(batches)
    return pickle.loads(pickle.dumps(sampler)), keys_of(batches)


def test_larger_traces_with_the_same_keys_leave_a_place_to_its_own():
    training, held_out = filled([5, 5, 5]), filled([5])
    resumed, rest = saved_in_the_second_of(training, held_out)
    assert len(keys_of(resumed.epoch(training))) == 15
    assert keys_of(resumed.epoch(held_out)) == rest


@pytest.mark.parametrize(("saved_with", "resumed_with"), [([5], [5]), ([5, 5], [5, 5, 5])])
def test_a_place_that_may_be_of_other_traces_is_refused_once(saved_with, resumed_with):
    resumed, _ = saved_in_the_second_of(filled(saved_with), filled([5]))
    traces = filled(resumed_with)
    with pytest.raises(ValueError, match="a sampler of its own"):
        resumed.epoch(traces)
    assert len(keys_of(resumed.epoch(traces))) == len(traces)


@pytest.mark.parametrize("count", [2, 3, 1])
def test_every_rank_resumes_from_the_checkpoint_of_one(saved, count):
    runs = [build([12, 12]) for _ in range(2)]
    loops = [iter(run.epoch(part=(rank, 2))) for rank, run in enumerate(runs)]
    for loop in loops:
        next(loop)
    parts = [keys_of(saved(runs[0]).epoch(part=(rank, count))) for rank in range(count)]
    unbroken = [keys_of(loop) for loop in loops]
    assert sorted(np.ravel(parts)) == sorted(np.ravel(unbroken))
    assert count != 2 or parts == unbroken


def test_a_long_epoch_resumes_with_another_batch_size(saved):
    run = tj.Trajectory(filled([3000], capacity=None), tj.BatchSampler(batch_size=700))
    batches = iter(run.epoch())
    next(batches)
    resumed = saved(run)
    resumed.sampler.batch_size = 999
    assert keys_of(resumed.epoch()) == keys_of(batches)


def test_hindsight_resumes_with_the_same_goals(tmp_path):
    sampler = tj.HindsightSampler(batch_size=2, reward=distance)
    run, again = tj.Trajectory(walks(), sampler), copy.deepcopy(sampler)
    batches = iter(run.epoch())
    next(batches)
    run.save(tmp_path / "run")
    assert_same(list(tj.load(tmp_path / "run", sampler=again).epoch()), list(batches))


@pytest.mark.parametrize("lengths", [[3000], [1, 2] * 400])
def test_a_place_is_exact_over_streams_and_costs_bytes_by_the_episode(saved, lengths):
    traces = filled(lengths, capacity=None, num_envs=3)
    run = tj.Trajectory(traces, tj.BatchSampler(batch_size=500))
    at_rest = len(pickle.dumps(run.sampler))
    batches = iter(run.epoch())
    next(batches)
    assert len(pickle.dumps(run.sampler)) < at_rest + 200 + 40 * len(lengths)
    assert keys_of(saved(run).epoch()) == keys_of(batches)
