import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj
from trajectories.returns import lambda_returns, retrace

from .helpers import play

ENDS = ("terminated", "truncated", "open")


def episodes(*specs):
    """Traces of (rewards, end) episodes."""
    traces = tj.CircularTraces(None)
    for rewards, end in specs:
        traces.end_episode()
        for t, reward in enumerate(rewards):
            flags = {end: True} if t == len(rewards) - 1 and end != "open" else {}
            traces.push(state=t, reward=reward, next_state=t + 1, **flags)
    return traces


def windows(traces, n):
    sampler = tj.MultiStepSampler(n=n, batch_size=1)
    return sampler.gather(traces, sampler.eligible(traces))


def recursive_lambda(r, terminated, v, gamma, lam, t):
    if terminated[t]:
        return r[t]
    if t == len(r) - 1:
        return r[t] + gamma * v[t]
    later = recursive_lambda(r, terminated, v, gamma, lam, t + 1)
    return r[t] + gamma * ((1 - lam) * v[t] + lam * later)


def recursive_retrace(r, terminated, q, v, ratio, gamma, lam, t):
    if terminated[t]:
        return r[t]
    if t == len(r) - 1:
        return r[t] + gamma * v[t]
    later = recursive_retrace(r, terminated, q, v, ratio, gamma, lam, t + 1)
    return r[t] + gamma * (v[t] + lam * min(1, ratio[t + 1]) * (later - q[t + 1]))


def each_step(definition, traces, *numbers):
    return [
        definition(*window, *numbers, t)
        for window in zip(*(trace.tolist() for trace in traces), strict=True)
        for t in range(len(window[0]))
    ]


@settings(max_examples=60, deadline=None)
@given(
    specs=st.lists(st.tuples(st.integers(1, 12), st.sampled_from(ENDS)), min_size=1, max_size=4),
    n=st.integers(1, 13),
    gamma=st.sampled_from([0, 0.5, 0.99, 1]),
    lam=st.sampled_from([0, 0.3, 0.9, 1]),
    convert=st.sampled_from([np.asarray, torch.as_tensor]),
)
def test_both_targets_equal_their_recursive_definitions(specs, n, gamma, lam, convert):
    rng = np.random.default_rng(n)
    batch = windows(episodes(*[(rng.normal(size=length), end) for length, end in specs]), n)
    q, v, logs = rng.normal(size=(3, len(batch.reward.values)))
    q, v, ratios = (batch.reward.with_values(convert(x)) for x in (q, v, np.exp(logs)))
    stored = batch.reward, batch.terminated

    result = lambda_returns(batch, next_values=v, gamma=gamma, lam=lam)
    expected = each_step(recursive_lambda, (*stored, v), gamma, lam)
    np.testing.assert_allclose(result.values, expected, atol=1e-12)

    result = retrace(batch, q=q, next_values=v.values, ratios=ratios, gamma=gamma, lam=lam)
    expected = each_step(recursive_retrace, (*stored, q, v, ratios), gamma, lam)
    np.testing.assert_allclose(result.values, expected, atol=1e-12)
    assert type(result.values) is type(v.values)
    assert result.lengths.tolist() == batch.steps.tolist()


@pytest.mark.parametrize(("end", "last"), [("terminated", 2), ("truncated", 52), ("open", 52)])
def test_only_termination_stops_the_bootstrap(end, last):
    batch = windows(episodes(([1, 2], end)), n=3)
    result = lambda_returns(batch, next_values=[10, 100, 100], gamma=0.5, lam=0.5)
    assert result.tolist() == [[1 + 0.5 * (5 + last / 2), last], [last]]


def test_lambda_one_is_the_n_step_target():
    traces = episodes(([1, 2, 3, 4], "terminated"), ([5, 6, 7], "truncated"), ([8, 9], "open"))
    batch = windows(traces, n=3)
    folded = tj.NStepBatchSampler(n=3, gamma=0.5, batch_size=1).gather(traces, batch.key)
    result = lambda_returns(batch, next_values=batch.next_state, gamma=0.5, lam=1)
    expected = folded.reward + folded.discount * folded.next_state
    assert [window[0] for window in result] == expected.tolist()


def test_whole_episodes_give_monte_carlo_returns():
    batch = tj.EpisodesSampler().sample(episodes(([1, 2, 4], "terminated"), ([8], "terminated")))
    result = lambda_returns(batch, next_values=np.ones(4), gamma=0.5, lam=1)
    assert result.tolist() == [[3, 4, 4], [8]]


def test_a_nan_stays_in_its_window_and_unused_values_do_not_matter():
    batch = tj.EpisodesSampler().sample(
        episodes(([1, 2], "terminated"), ([3, np.nan, 4], "truncated"), ([5], "truncated"))
    )
    nan, inf = np.nan, np.inf
    result = retrace(
        batch,
        q=[nan, 1, inf, 1, 1, nan],
        next_values=[1, nan, 1, 1, 1, 1],
        ratios=[inf, inf, 1, 1, 1, 1],
        gamma=1,
    )
    np.testing.assert_array_equal(result.values, [3, 2, nan, nan, 5, 6])


def test_gradients_reach_the_values_and_float32_stays_float32():
    batch = tj.ToDevice("cpu")(windows(episodes(([1, 2], "truncated")), n=2))
    values = torch.zeros(3, requires_grad=True)
    result = lambda_returns(batch, next_values=values, gamma=0.5, lam=0.5)
    result[0][0].backward()
    assert values.grad.tolist() == [0.25, 0.125, 0]
    assert result.values.dtype == torch.float32


def test_targets_and_a_networks_values_combine_with_their_batch_as_jagged_tensors():
    reward = tj.Ragged(np.array([1, 2, 4], "f4"), [0, 1, 3])
    batch = tj.Batch(reward=reward, terminated=reward.with_values(np.zeros(3, bool)))
    values = reward.with_values(torch.tensor([10.0, 20.0, 40.0]))
    targets = lambda_returns(batch, next_values=values, gamma=1, lam=0)
    assert (targets.nested() - values.nested() - reward.nested()).values().tolist() == [0, 0, 0]


def test_a_batch_of_no_windows_has_no_targets():
    batch = tj.MultiStepSampler(n=2, batch_size=1).gather(episodes(([1], "open")), [])
    assert retrace(batch, q=[], next_values=[], ratios=[], gamma=1).tolist() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((3, 2))}, r"q must have .* \(3,\), but got shape \(3, 2\)"),
        ({"next_values": np.ones(2)}, r"next_values must have .* but got shape \(2,\)"),
        ({"ratios": [1, -0.5, 1]}, "got -0.5.*logarithms"),
        ({"ratios": [1, np.nan, 1]}, "got nan"),
        ({"gamma": 1.5}, "gamma"),
        ({"lam": -1}, "lam"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = dict.fromkeys(["q", "next_values", "ratios"], np.ones(3)) | {"gamma": 0.9}
    with pytest.raises(ValueError, match=message):
        retrace(windows(episodes(([1, 2], "open")), n=2), **good | change)


def test_a_dense_batch_is_refused():
    batch = tj.BatchSampler(batch_size=2).sample(episodes(([1, 2], "open")))
    with pytest.raises(TypeError, match="MultiStepSampler"):
        lambda_returns(batch, next_values=np.ones(2), gamma=1, lam=1)


def test_a_reversed_view_is_taken_beside_tensors():
    batch = tj.MultiStepSampler(n=2, batch_size=4, seed=0).sample(
        play(tj.CircularTraces(9), range(5))
    )
    values = np.arange(len(batch.reward.values), dtype=np.float32)[::-1]
    returns = lambda_returns(tj.to_torch(batch), next_values=values, gamma=0.5, lam=0.5)
    assert (
        returns.tolist() == lambda_returns(batch, next_values=values, gamma=0.5, lam=0.5).tolist()
    )
