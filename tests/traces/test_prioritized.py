import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_frequencies, everything, play

SAMPLERS = [
    lambda **options: tj.BatchSampler(**options),
    lambda **options: tj.NStepBatchSampler(n=3, gamma=0.9, **options),
    lambda **options: tj.MultiStepSampler(n=3, **options),
]


def keys_of(traces, stack=None):
    return tj.BatchSampler(batch_size=1, stack=stack).eligible(traces)


def drawn_states(traces):
    return tj.BatchSampler(batch_size=50_000, seed=0).sample(traces).state


def weights(traces):
    return everything(tj.BatchSampler(batch_size=1), traces).weight.tolist()


def exact(capacity, **options):
    return tj.CircularPrioritizedTraces(capacity, **{"alpha": 1, "beta": 1, "eps": 0} | options)


@pytest.mark.parametrize("make", SAMPLERS)
@pytest.mark.parametrize("stack", [None, 3])
def test_frequencies_and_weights_follow_the_priorities(make, stack):
    traces = tj.CircularPrioritizedTraces(120, num_envs=3, alpha=0.7, beta=0.5, eps=0.1)
    for t in range(70):
        state = np.full(3, t)
        ends = [t % 9 == 8, False, False]
        traces.push(
            state=state,
            reward=state + 1,
            next_state=state + 1,
            terminated=ends,
            where=[1, 1, t < 5],
        )
    keys = keys_of(traces)
    priorities = np.random.default_rng(0).normal(size=len(keys)) * 3
    traces.update_priorities(keys, priorities)
    masses = dict(zip(keys.tolist(), (abs(priorities) + 0.1) ** 0.7, strict=True))

    batch = make(batch_size=200_000, stack=stack, seed=0).sample(traces)
    assert_frequencies(batch.key, {key: masses[key] for key in keys_of(traces, stack).tolist()})
    drawn = np.array([masses[key] for key in batch.key.tolist()])
    np.testing.assert_allclose(batch.weight, (drawn.min() / drawn) ** 0.5, rtol=1e-6)
    assert batch.weight.dtype == np.float32


def test_a_huge_priority_leaves_no_residue():
    traces = play(exact(4), [0, 1, 2])
    for priority in (1e12, 1):
        traces.update_priorities(keys_of(traces)[:1], [priority])
    assert_frequencies(drawn_states(traces), {0: 1, 1: 1})


@pytest.mark.parametrize("capacity", [1, 7, 8, 63, 64, 600])
def test_the_newest_step_is_drawn_as_often_as_its_priority_says(capacity):
    traces = play(exact(capacity), range(2 * capacity + 2))
    newest = 2 * capacity + 1
    traces.push(state=newest, reward=0, next_state=0, priority=capacity)
    assert_frequencies(drawn_states(traces) == newest, {True: capacity, False: capacity - 1})


def test_an_update_for_an_overwritten_key_leaves_the_new_step_alone():
    traces = play(exact(2), [0, 1, 2])
    old = keys_of(traces)
    play(traces, [2, 3, 4, 5])
    traces.update_priorities(old, [100, 100])
    play(traces, [5, 6])
    assert weights(traces) == [1, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_priority_that_is_not_finite_changes_nothing(bad):
    traces = play(exact(4), [0, 1, 2])
    with pytest.raises(tj.SchemaError, match="finite"):
        traces.update_priorities(keys_of(traces), [5, bad])
    with pytest.raises(tj.SchemaError, match="finite"):
        traces.push(state=2, reward=0, next_state=3, priority=bad)
    assert weights(play(traces, [2, 3])) == [1, 1, 1]


def test_keys_that_never_named_a_step_change_nothing():
    traces = play(play(exact(9), [0, 1], "terminated"), [5, 6])
    first, second = keys_of(traces)
    for key in (-2, first + 1, second + 1, second + 2, 2**63 - 1):
        with pytest.raises(KeyError, match=str(key)):
            traces.update_priorities([first, key], [5, 5])
    with pytest.raises(tj.SchemaError, match="expected 2 priorities"):
        traces.update_priorities([first, second], [5])
    with pytest.raises(TypeError, match="keys must be integers"):
        traces.update_priorities([0.5, 1.5], [first, second])
    assert weights(traces) == [1, 1]


def test_a_new_step_gets_the_largest_priority_to_the_power_alpha_once():
    traces = play(exact(9, alpha=0.5), [0, 1, 2])
    traces.update_priorities(keys_of(traces), [6.25, 1])
    traces.update_priorities(keys_of(traces), [4, 1])
    assert weights(play(traces, [2, 3])) == pytest.approx([1 / 2, 1, 1 / 2.5])


def test_the_last_of_duplicates_wins_and_tensors_are_welcome():
    traces = play(exact(9), [0, 1, 2])
    keys = torch.from_numpy(keys_of(traces)[[0, 0, 0]])
    traces.update_priorities(keys, torch.tensor([[8.0], [2.0], [-4.0]], requires_grad=True))
    assert weights(play(traces, [2, 3])) == [0.25, 1, 0.25]


def test_ineligible_starts_may_hold_nearly_all_the_priority():
    traces = play(exact(6), range(11))
    traces.update_priorities(keys_of(traces), [1e200, 1e200, 1e200, 1, 2, 3])
    before = weights(traces)
    batch = tj.BatchSampler(batch_size=50_000, stack=4, seed=0).sample(traces)
    assert_frequencies(batch.state[:, -1], {7: 1, 8: 2, 9: 3})
    assert weights(traces) == before
    assert_frequencies(drawn_states(traces), {4: 1, 5: 1, 6: 1})


def test_without_eps_a_zero_priority_is_never_drawn():
    traces = play(exact(9), [0, 1, 2])
    traces.update_priorities(keys_of(traces), [0, 1e-320])
    assert set(drawn_states(traces)) == {1}
    traces.update_priorities(keys_of(traces), [0, 0])
    with pytest.raises(tj.NotEnoughData, match="priority 0"):
        drawn_states(traces)


def test_beta_can_be_annealed():
    traces = play(exact(9), [0, 1, 2])
    traces.update_priorities(keys_of(traces), [1, 4])
    traces.beta = 0.5
    assert weights(traces) == [1, 0.5]


@pytest.mark.parametrize("name", ["alpha", "beta", "eps"])
@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf, "1"])
def test_bad_settings_are_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        tj.CircularPrioritizedTraces(4, **{name: value})
