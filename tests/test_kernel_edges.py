"""Edges of the kernels that random examples meet too seldom. `make mutants` finds such gaps."""

import contextlib
import pickle
import warnings

import numpy as np
import pytest

import trajectories as tj
from trajectories.traces.circular import writer_of

from . import model
from .helpers import assert_same, everything, play


def warnings_of(traces, steps, many):
    """Write steps that have a time axis, all at once or one by one."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if many:
            traces.extend(**steps)
        else:
            for t in range(len(steps["state"])):
                traces.push(**{name: values[t] for name, values in steps.items()})
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize(
    ("end", "state", "reward", "refused"),
    [
        ("terminated", 2, 0, True),
        ("terminated", 2, 5, False),  # an environment may begin where it ended
        ("terminated", 2, None, False),
        ("terminated", 7, 0, False),
        ("truncated", 2, 5, True),
        (None, 2, 0, False),
    ],
)
def test_only_a_step_that_looks_like_a_reset_is_refused(end, state, reward, refused, many):
    steps = {"state": [[1], [state]], "next_state": [[2], [3]]}
    steps |= {end: [[True], [False]]} if end else {}
    steps |= {} if reward is None else {"reward": [[1], [reward]]}
    with pytest.raises(tj.SchemaError, match="autoreset") if refused else contextlib.nullcontext():
        assert warnings_of(tj.CircularTraces(9, num_envs=1), steps, many) == []


def test_plain_steps_never_look_like_a_reset():
    traces = tj.CircularTraces(9, num_envs=1, transitions=False)
    assert warnings_of(traces, {"state": [[1], [1]], "truncated": [[True], [False]]}, True) == []


def test_an_extend_names_its_first_cut_and_counts_each_as_an_episode():
    traces = tj.CircularTraces(9, shifted=("state", "action"))
    controller = tj.EpisodeSampleRatioController()
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), controller)
    steps = {"state": [1, 7, 8, 9], "next_state": [2, 8, 9, 10], "terminated": [0, 0, 0, 1]}
    steps |= {"action": [1, 2, 7, 8], "next_action": [2, 3, 8, 9]}
    [message] = warnings_of(trajectory, steps, True)
    assert "trace 'state'" in message
    assert (traces.cuts, controller.inserted) == (2, 3)


@pytest.mark.parametrize("width", [1, 5000])
def test_a_step_follows_the_last_that_where_selected(width):
    traces, wide = tj.CircularTraces(9, num_envs=1), np.ones((1, width))
    traces.push(state=wide, next_state=2 * wide)
    traces.extend(
        state=[9 * wide, 2 * wide], next_state=[9 * wide, 3 * wide], where=[[False], [True]]
    )
    assert (traces["state"][:, -1].tolist(), traces.cuts) == ([1, 2], 0)


def test_a_pushed_priority_raises_the_largest_and_must_be_below_the_limit():
    traces = tj.CircularPrioritizedTraces(9)
    for t, priority in enumerate([5.0, 2.0]):
        traces.push(state=t, next_state=t + 1, priority=priority)
    with pytest.raises(ValueError, match="must be finite and below") as error:
        traces.push(state=2, next_state=3, priority=np.inf)
    limit = float(str(error.value).partition("below ")[2].split()[0])
    with pytest.raises(ValueError, match="must be finite and below"):
        traces.push(state=2, next_state=3, priority=limit)
    assert (len(traces), traces.max_priority) == (2, 5)


def test_steps_of_priority_zero_weigh_one():
    traces = tj.CircularPrioritizedTraces(9, eps=0)
    traces.add_episode(state=[0, 1, 2], priority=[0, 0], reward=[0, 0])
    assert tj.BatchSampler(batch_size=1).gather(traces, traces["key"]).weight.tolist() == [1, 1]


@pytest.mark.parametrize("capacity", range(3, 9))
def test_dropped_steps_are_not_counted_while_they_are_overwritten(capacity):
    traces = tj.CircularTraces(capacity)
    for number in range(6):
        traces.add_episode(state=[0, 1, 2])
        if number == 0:
            traces.drop(traces["key"])
        assert len(traces) == len(traces["key"])


def test_a_stream_that_is_exactly_full_is_not_the_emptiest():
    traces = tj.CircularTraces(8, num_envs=2)
    for stream, rows in (0, 2), (0, 3), (1, 4):
        traces.stream(stream).add_episode(state=np.arange(rows))
    traces.add_episode(state=[7, 8])
    assert traces.locate(traces["key"][traces["state"] == 7]).stream.tolist() == [1]


def walk(traces, capacity, streams, seed):
    """Short episodes, drops and new priorities. Yields the model after each turn."""
    its_model, random = model.Model(capacity, streams), np.random.default_rng(seed)
    states = 1000 * np.arange(streams)
    for _ in range(50):
        for stream in random.integers(streams, size=random.choice([0, 1, 1, 1, 2, 5])):
            ends = random.random() < (0.7, 0.35, 0.15)[seed % 3]
            step = {"state": states[stream], "next_state": states[stream] + 1}
            step |= {"terminated": ends, "truncated": False}
            traces.stream(stream).push(**step)
            its_model.push(stream, step)
            states[stream] += 1 + ends
        if starts := its_model.starts():
            chosen = random.choice([-1, random.integers(len(starts))])
            if random.random() < 0.12:
                traces.drop(traces["key"][[chosen]])
                its_model.drop([starts[chosen]])
            elif isinstance(traces, tj.CircularPrioritizedTraces):
                traces.update_priorities(traces["key"][[chosen]], [random.uniform(0.1, 9)])
            yield its_model


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("capacity", "streams"), [(6, 1), (15, 1), (26, 2)])
def test_a_sequence_that_crosses_ends_has_the_models_starts(capacity, streams, seed):
    traces = tj.CircularTraces(capacity, num_envs=streams)
    shapes = [(1, 1, None), (3, 2, None), (2, 1, 3), (2, 3, 2)]
    samplers = [
        tj.SequenceSampler(n=n, burn_in=burn_in, stack=stack, ends="cross", batch_size=1)
        for n, burn_in, stack in shapes
    ]
    for its_model in walk(traces, capacity, streams, seed):
        for sampler, (n, burn_in, stack) in zip(samplers, shapes, strict=True):
            found = [
                model.sequence(its_model, *x, n, burn_in, "cross", stack)
                for x in its_model.starts(stack)
            ]
            expected = [[x is not None for x in places] for places in found if places]
            assert everything(sampler, traces).valid.tolist() == expected


def assert_draws_as_if_resumed(samplers, traces):
    def draw(sampler, traces):
        return len(sampler.eligible(traces)) and sampler.sample(traces).key

    copies, resumed = pickle.loads(pickle.dumps((samplers, traces)))
    for sampler, copy in zip(samplers, copies, strict=True):
        assert_same(draw(sampler, traces), draw(copy, resumed))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [tj.CircularTraces, tj.CircularPrioritizedTraces])
def test_a_sampler_that_keeps_up_draws_what_a_resumed_one_does(kind, seed):
    traces, options = kind(40, num_envs=2), {"batch_size": 64, "seed": seed}
    samplers = [
        tj.BatchSampler(**options),
        tj.BatchSampler(newest=7, **options),
        tj.BatchSampler(stack=3, newest=99, **options),
        tj.SequenceSampler(n=3, burn_in=2, ends="cross", newest=99, **options),
        tj.OffsetSampler(offsets={"state": [0]}, margin=(2, 1), newest=99, **options),
    ]
    for _ in walk(traces, 40, 2, seed):
        assert_draws_as_if_resumed(samplers, traces)


def test_draws_among_the_newest_follow_the_window_both_ways():
    traces = tj.CircularPrioritizedTraces(99)
    sampler = tj.BatchSampler(batch_size=200, newest=4, seed=0)
    for start, stop, newest in (0, 6, 4), (6, 9, 4), (9, 10, 8), (10, 11, 2):
        sampler.newest = newest
        traces.extend(state=np.arange(start, stop), next_state=np.arange(start, stop) + 1)
        assert set(sampler.sample(traces).state) == set(range(stop - newest, stop))


@pytest.mark.parametrize("drops", range(3))
@pytest.mark.parametrize("updates", range(3))
def test_no_count_of_drops_and_updates_hides_the_next(drops, updates):
    for later_drops, later_updates in (1, 0), (0, 1), (0, 2), (0, 3):
        traces = tj.CircularPrioritizedTraces(28)
        samplers = [tj.BatchSampler(batch_size=64, newest=7, seed=0)]
        for _ in range(7):
            traces.add_episode(state=np.arange(4))
        for dropped, updated in (drops, updates), (later_drops, later_updates):
            for _ in range(dropped):
                traces.drop(traces["key"][[-4]])
            for age in range(updated):
                traces.update_priorities(traces["key"][[-1 - age]], [3 * traces.max_priority])
            assert_draws_as_if_resumed(samplers, traces)


def test_a_stack_is_lost_with_the_last_life_that_it_reaches_into():
    traces = play(tj.CircularTraces(4), [1, 2, 3], "terminated")
    writer_of(traces).join_stacks(None)  # as `Record` does after a lost life
    play(traces, [4, 5, 6, 7])
    batch = everything(tj.BatchSampler(batch_size=1, stack=3), traces)
    assert batch.state.tolist() == [[3, 4, 5], [4, 5, 6]]


@pytest.mark.parametrize("length", range(2, 7))
def test_neither_a_stack_nor_a_burn_in_reaches_back_past_a_clear(length):
    traces = play(tj.CircularTraces(4), range(1, 1 + length))
    traces.clear()
    writer_of(traces).join_stacks(None)
    play(traces, [11, 12, 13])
    stacks = everything(tj.BatchSampler(batch_size=1, stack=2), traces)
    assert stacks.state.tolist() == [[11, 11], [11, 12]]
    sequences = everything(tj.SequenceSampler(n=1, burn_in=1, ends="cross", batch_size=1), traces)
    assert sequences.state.tolist() == [[0, 11], [11, 12]]


def test_an_end_that_where_leaves_out_does_not_clear_the_suspicion_of_resets():
    traces, ends = tj.CircularTraces(9, num_envs=1), [[True], [True]]
    traces.extend(state=[[7], [1]], next_state=[[8], [2]], truncated=ends, where=[[False], [True]])
    with pytest.raises(tj.SchemaError, match="autoreset"):
        traces.push(state=[2], next_state=[3])
