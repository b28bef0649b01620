"""A setting on the wrong object is refused, rather than kept and never read."""

import pickle

import pytest

import trajectories as tj


def build():
    return tj.Trajectory(tj.CircularPrioritizedTraces(9), tj.BatchSampler(batch_size=2))


@pytest.mark.parametrize(
    ("pick", "name", "cure"),
    [
        (lambda run: run, "beta", r"CircularPrioritizedTraces: trajectory\.traces\.beta"),
        (lambda run: run, "batch_size", r"trajectory\.sampler\.batch_size"),
        (lambda run: run, "ratio", r"trajectory\.controller\.ratio"),
        (lambda run: run, "notes", "subclass"),
        (lambda run: run.sampler, "beta", r"trajectory\.traces\.beta"),
        (lambda run: run.sampler, "gamma", "the samplers that take it"),
        (lambda run: run.sampler, "batchsize", "Did you mean 'batch_size'"),
        (lambda run: run.epoch(), "batch_size", r"trajectory\.sampler\.batch_size"),
        (lambda run: tj.HindsightSampler(batch_size=1, reward=min), "strategy", "subclass"),
        (lambda run: run.controller, "n", r"trajectory\.sampler\.n"),
        (lambda run: tj.MetaSampler(a=run.sampler), "batch_size", "the samplers that take it"),
        (lambda run: tj.MultiBatchSampler(run.sampler, 2), "n", "the samplers that take it"),
    ],
)
def test_an_unknown_attribute_is_refused_with_its_owner(pick, name, cure):
    thing = pick(build())
    with pytest.raises(AttributeError, match=rf"{type(thing).__name__} has no .*'{name}'.*{cure}"):
        setattr(thing, name, 1)
    assert not hasattr(thing, name)


class Logged(tj.Trajectory):
    pass


def test_a_subclass_has_attributes_of_its_own():
    run = Logged(tj.CircularTraces(9), tj.BatchSampler(batch_size=2))
    run.beta = 1
    assert pickle.loads(pickle.dumps(run)).beta == 1


def test_a_pickle_with_further_attributes_opens_and_keeps_them():
    run = build()
    for thing in (run, run.sampler, run.controller):
        vars(thing)["notes"] = 1
    run = pickle.loads(pickle.dumps(run))
    for thing in (run, run.sampler, run.controller):
        thing.notes += 1
        assert thing.notes == 2
