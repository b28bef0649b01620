import copy
from fractions import Fraction

import numpy as np
import pytest

import trajectories as tj

from .helpers import play


def make(controller=None, sampler=None, transform=None, **options):
    sampler = sampler or tj.BatchSampler(batch_size=2)
    return tj.Trajectory(tj.CircularTraces(50, **options), sampler, controller, transform)


@pytest.mark.parametrize(
    ("ratio", "exact"),
    [
        (1, 1),
        (0.7, Fraction(7, 10)),
        (1 / 3, Fraction(1, 3)),
        (2.5, 2.5),
        (np.float32(0.1), Fraction(1, 10)),
    ],
)
@pytest.mark.parametrize("threshold", [0, 1, 5])
def test_batches_follow_the_ratio_in_exact_fractions(ratio, exact, threshold):
    trajectory, sampled = make(tj.InsertSampleRatioController(ratio, threshold)), 0
    for inserted in range(1, 200):
        play(trajectory, [inserted, inserted + 1])
        before = sampled
        while inserted >= threshold and sampled <= (inserted - threshold) * exact:
            sampled += 1
        assert len(list(trajectory)) == sampled - before
    assert (trajectory.controller.inserted, trajectory.controller.sampled) == (199, sampled)


@pytest.mark.parametrize(("ratio", "batches"), [(1, 80), (0.125, 10), (Fraction(1, 40), 2)])
@pytest.mark.parametrize("resume", ["never", "copy", "checkpoint"])
def test_a_new_ratio_applies_to_the_steps_to_come(ratio, batches, resume, tmp_path):
    trajectory = play(make(tj.InsertSampleRatioController(0.25)), range(1001))
    assert len(list(trajectory)) == 250
    trajectory.controller.ratio = ratio
    trajectory.save(tmp_path / "run")
    others = {"copy": copy.deepcopy(trajectory), "checkpoint": tj.load(tmp_path / "run")}
    trajectory = others.get(resume, trajectory)
    assert list(trajectory) == []
    assert len(list(play(trajectory, range(1000, 1081)))) == batches


def test_a_schedule_of_ratios_keeps_what_each_step_earned():
    trajectory, earned = make(tj.InsertSampleRatioController(threshold=10)), 0
    for t in range(1, 300):
        trajectory.controller.ratio = Fraction(50, t)
        play(trajectory, [t, t + 1])
        earned += Fraction(50, t) * (t > 10)
    assert len(list(trajectory)) == int(earned) + 1


def test_only_steps_that_were_stored_through_the_trajectory_count():
    trajectory = make(num_envs=2)
    trajectory.traces.push(state=[0, 0], next_state=[1, 1])
    assert list(trajectory) == []
    trajectory.extend(state=[[1, 1], [2, 2]], next_state=[[2, 2], [3, 3]], where=[[1, 1], [1, 0]])
    with pytest.raises(tj.SchemaError):
        trajectory.push(state=[3, 2], next_state=[0.5, 0.5])
    trajectory.sample()
    assert len(list(trajectory)) == 3


def test_with_nothing_eligible_iteration_stops_and_keeps_its_credit():
    trajectory = play(make(sampler=tj.EpisodesSampler()), [1, 2, 3])
    assert list(trajectory) == []
    assert len(list(play(trajectory, [3, 4], "terminated"))) == 3


def test_leaving_the_loop_or_failing_in_it_counts_only_what_was_yielded():
    trajectory = play(make(), range(5))
    next(iter(trajectory))
    trajectory.transform = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(trajectory)
    trajectory.transform = len
    assert list(trajectory) == [6, 6, 6]


def test_the_episode_controller_counts_every_kind_of_end():
    trajectory = make(tj.EpisodeSampleRatioController(ratio=0.5, threshold=2))
    assert list(play(trajectory, [1, 2, 3], "terminated")) == []
    assert len(list(play(trajectory, [1, 2, 3], "truncated"))) == 1
    play(trajectory, [1, 2]).end_episode()
    trajectory.end_episode()
    with pytest.warns(tj.BoundaryWarning):
        play(play(trajectory, [1, 2]), [7, 8])
    assert (trajectory.controller.inserted, len(list(trajectory))) == (4, 1)


@pytest.mark.parametrize(
    "arguments",
    [{"ratio": 0}, {"ratio": -1}, {"ratio": np.inf}, {"threshold": -1}, {"threshold": 1.5}],
)
def test_bad_controller_settings_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        tj.InsertSampleRatioController(**arguments)


@pytest.mark.parametrize("part", ["traces", "sampler", "controller", "transform"])
def test_a_wrong_part_is_refused_by_name(part):
    parts = {"traces": tj.CircularTraces(4), "sampler": tj.BatchSampler(batch_size=1)}
    with pytest.raises(TypeError, match=f"{part} must be"):
        tj.Trajectory(**parts | {part: 32})


def test_a_learning_transform_takes_every_extend_that_the_traces_take():
    normalize = tj.Normalize()
    trajectory = make(transform=normalize, schema={"state": tj.Trace(2)})
    states = tuple(np.float32([t, -t]) for t in range(4))  # as `zip(*transitions)` gives them
    trajectory.extend(state=states[:-1], next_state=states[1:])
    assert (len(trajectory.traces), normalize.count["state"]) == (3, 3)
    assert normalize.mean["state"].tolist() == [1, -1]


def test_the_habits_of_other_buffers_are_told_the_call():
    trajectory = play(tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=2)), range(3))
    for part in (trajectory, trajectory.traces, trajectory.sampler):
        with pytest.raises((TypeError, AttributeError), match="The sampler has the batch_size"):
            part.sample(32)
    with pytest.raises(AttributeError, match="NStepBatchSampler gives one, also with n=1"):
        _ = trajectory.sample().discount


def test_a_trajectory_updates_the_priorities_of_its_traces():
    trajectory = tj.Trajectory(tj.CircularPrioritizedTraces(9), tj.BatchSampler(batch_size=2))
    play(trajectory, range(4)).update_priorities([2, 0], [5, 3])
    assert np.allclose(trajectory.traces["priority"], [3, 1, 5])
    with pytest.raises(TypeError, match="CircularPrioritizedTraces"):
        play(make(), range(4)).update_priorities([0], [1])
