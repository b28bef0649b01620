import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajectories as tj
from trajectories.testing import filled_traces

from ..helpers import assert_same, everything, play


def n_step(traces, n=3, gamma=0.5, **options):
    return everything(tj.NStepBatchSampler(n=n, gamma=gamma, batch_size=1, **options), traces)


def test_windows_stop_at_a_termination_and_at_the_write_head():
    traces = play(play(tj.CircularTraces(20), range(1, 7), "terminated"), range(7, 12))
    batch = everything(tj.MultiStepSampler(n=3, batch_size=1), traces)
    assert batch.reward.tolist() == [
        *([1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5], [5]),
        *([7, 8, 9], [8, 9, 10], [9, 10], [10]),
    ]
    assert [window[0] for window in batch.state] == [1, 2, 3, 4, 5, 7, 8, 9, 10]


def test_a_truncated_step_keeps_its_own_next_state_and_bootstraps():
    traces = play(play(tj.CircularTraces(9), [0, 1, 2], "truncated"), [100, 101])
    batch = n_step(traces)
    assert batch.next_state.tolist() == [2, 2, 101]
    assert batch.terminated.tolist() == [False, False, False]
    assert batch.truncated.tolist() == [True, True, False]
    assert batch.discount.tolist() == [0.25, 0.5, 0.5]


def test_a_return_does_not_run_past_the_write_head_of_a_full_ring():
    batch = n_step(play(tj.CircularTraces(4), range(1, 8)))
    assert batch.state.tolist() == [3, 4, 5, 6]
    assert batch.reward.tolist() == [6.25, 8, 8, 6]
    assert batch.discount.tolist() == [0.125, 0.125, 0.25, 0.5]


def test_a_stack_never_mixes_episodes():
    traces = play(play(tj.CircularTraces(20), range(1, 6), "terminated"), [10, 11])
    batch = everything(tj.BatchSampler(batch_size=1, stack=4), traces)
    assert batch.state[-1].tolist() == [10, 10, 10, 10]
    assert batch.next_state[-2:].tolist() == [[2, 3, 4, 5], [10, 10, 10, 11]]
    batch = everything(tj.BatchSampler(batch_size=1, stack=4, padding="zero"), traces)
    assert batch.next_state[-1].tolist() == [0, 0, 10, 11]


@given(filled_traces(), st.integers(1, 8))
def test_a_window_is_a_slice_of_one_episode(filled, n):
    traces, episodes = filled
    batch = everything(tj.MultiStepSampler(n=n, batch_size=1), traces)
    windows = [e.steps[t : t + n] for e in episodes for t in range(len(e.steps))]
    for name in windows[0][0]:
        assert batch[name].tolist() == [[step[name] for step in steps] for steps in windows]


@given(filled_traces())
def test_one_step_returns_are_the_plain_batch(filled):
    traces, _ = filled
    plain, folded = everything(tj.BatchSampler(batch_size=1), traces), n_step(traces, n=1)
    assert_same({name: folded[name] for name in plain}, plain)


@given(filled_traces())
def test_partial_episodes_are_all_that_is_stored(filled):
    traces, episodes = filled
    batch = tj.EpisodesSampler(partial=True).sample(traces)
    assert batch.state.tolist() == [[step["state"] for step in e.steps] for e in episodes]


def test_rewards_are_summed_in_float64():
    traces = play(tj.CircularTraces(9), range(4), rewards=[1e8, 1, -1e8])
    assert n_step(traces, gamma=1).reward[0] == 1


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f8"])
def test_a_vector_reward_of_any_dtype_is_summed_as_floats(dtype):
    rewards = np.array([[3, -2, 0], [0, 100, 1]]).astype(dtype)
    if dtype == "f2":
        rewards[0] = [6e-8, -np.inf, 0.1]
    traces = tj.CircularTraces(9, {"state": tj.Trace(), "reward": tj.Trace(3, dtype)})
    batch = n_step(play(traces, range(3), rewards=rewards))
    expected = rewards[0].astype("f8") + 0.5 * rewards[1].astype("f8")
    assert_same(batch.reward[0], expected.astype("f8" if dtype == "f8" else "f4"))


def test_n_step_returns_need_a_reward():
    traces = tj.CircularTraces(4)
    traces.push(state=0, next_state=1)
    with pytest.raises(tj.SchemaError, match="need a trace 'reward'"):
        n_step(traces)


def test_names_limits_the_traces_but_not_the_batchs_own_fields():
    traces = play(tj.CircularTraces(9), [1, 2, 3], "terminated")
    batch = n_step(traces, names=["next_state", "discount"])
    assert list(batch) == ["next_state", "key", "steps", "discount"]
    assert (batch.next_state.tolist(), batch.discount.tolist()) == ([3, 3], [0, 0])
    with pytest.raises(tj.SchemaError, match=r"no trace 'obs'.*'state'"):
        n_step(traces, names="obs")


def test_n_gamma_and_batch_size_can_change_as_training_goes():
    traces = play(tj.CircularTraces(9), [1, 2, 3, 4])
    sampler = tj.NStepBatchSampler(n=1, gamma=1, batch_size=2)
    sampler.sample(traces)
    sampler.n, sampler.gamma = 2, 0.5
    for sampler.batch_size in range(1, 40):
        batch = sampler.sample(traces)
        assert len(batch.reward) == sampler.batch_size
        assert batch.reward.tolist() == [{1: 2, 2: 3.5, 3: 3}[state] for state in batch.state]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, value)
            for name in ("n", "batch_size", "stack")
            for value in (0, -1, 2.0, True, 2**70)
            if (name, value) != ("batch_size", 0)
        ),
        *(("gamma", value) for value in (-0.1, 1.1, np.nan, "0.9", None)),
        ("padding", "edge"),
        ("seed", -1),
        ("names", [1]),
    ],
)
def test_bad_arguments_are_refused_at_once(name, value):
    arguments = {"n": 3, "gamma": 0.9, "batch_size": 4}
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        tj.NStepBatchSampler(**arguments | {name: value})
    if name in arguments:
        sampler = tj.NStepBatchSampler(**arguments)
        with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
            setattr(sampler, name, value)
        assert getattr(sampler, name) == arguments[name]


@pytest.mark.parametrize("huge", [{"batch_size": 2**60}, {"stack": 2**60}])
@pytest.mark.parametrize("kind", [tj.BatchSampler, tj.EpisodesSampler])
def test_a_batch_that_cannot_fit_is_refused(kind, huge):
    with pytest.raises(MemoryError, match="this batch needs"):
        kind(**{"batch_size": 1} | huge).sample(play(tj.CircularTraces(9), [1, 2], "terminated"))


def test_gather_refuses_keys_that_name_no_step():
    traces, sampler = play(tj.CircularTraces(9), [1, 2, 3]), tj.BatchSampler(batch_size=1)
    for key in (-1, 2, 3, 10**15, -(2**63), 2**63 - 1):
        with pytest.raises(KeyError, match="not eligible"):
            sampler.gather(traces, [0, key])
    with pytest.raises(KeyError, match="nothing has been pushed"):
        sampler.gather(tj.CircularTraces(9), [0])
    assert sampler.gather(traces, []).state.shape == (0,)


def test_not_enough_data_says_why():
    with pytest.raises(tj.NotEnoughData, match="nothing has been pushed"):
        tj.BatchSampler(batch_size=1).sample(tj.CircularTraces(9))
    traces = play(tj.CircularTraces(2), range(9))
    with pytest.raises(tj.NotEnoughData, match="stack of 4 frames"):
        tj.BatchSampler(batch_size=1, stack=4).sample(traces)
    with pytest.raises(tj.NotEnoughData, match=r"2 steps stored.*partial=True"):
        tj.EpisodesSampler().sample(traces)


def test_samplers_combine():
    traces = play(tj.CircularTraces(9), [1, 2, 3], "terminated")
    many = tj.MultiBatchSampler(tj.BatchSampler(batch_size=50, seed=0), 3)
    batches = tj.MetaSampler(whole=tj.EpisodesSampler(), many=many).sample(traces)
    assert batches["whole"].state.tolist() == [[1, 2]]
    assert len({batch.state.tobytes() for batch in batches["many"]}) == 3
    with pytest.raises(TypeError, match="whole must be an object with sample"):
        tj.MetaSampler(whole=tj.EpisodesSampler)
    with pytest.raises(ValueError, match="count"):
        tj.MultiBatchSampler(many, 0)


def test_a_sampler_that_draws_after_every_push_never_stacks_an_overwritten_frame():
    traces, sampler = tj.CircularTraces(20), tj.BatchSampler(batch_size=200, stack=4, seed=0)
    for episode, t in np.ndindex(5, 10):
        state = 100 * episode + t
        traces.push(state=state, next_state=state + 1, terminated=t == 9)
        stacks = sampler.sample(traces).state
        newest = stacks[:, -1:]
        assert_same(stacks, np.maximum(newest + np.arange(-3, 1), newest // 100 * 100))


@pytest.mark.parametrize("n", [64, 65, 99])
def test_a_long_window_has_n_steps_or_all_that_are_left(n):
    traces = play(play(tj.CircularTraces(None), range(81), "terminated"), range(100, 103))
    batch = everything(tj.NStepBatchSampler(n=n, gamma=1, batch_size=1), traces)
    assert batch.steps.tolist() == [min(n, 80 - t) for t in range(80)] + [2, 1]
    assert_same(batch.next_state, batch.state + batch.steps)
