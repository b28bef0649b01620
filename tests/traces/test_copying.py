import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj
from trajectories.testing import filled_traces

from ..helpers import assert_same, everything, play


def episodes(traces, partial=True):
    batch = everything(tj.EpisodesSampler(partial=partial), traces)
    names = "state", "next_state", "terminated", "truncated"
    return list(zip(*(batch[name].tolist() for name in names), strict=True))


def test_streams_do_not_join():
    small, large = tj.CircularTraces(4, num_envs=2), tj.CircularTraces(99)
    small.push(state=[0, 1], reward=[1, 100], next_state=[1, 2])
    large.extend_from(small)
    sampler = tj.NStepBatchSampler(n=2, gamma=0.5, batch_size=1)
    assert everything(sampler, large).reward.tolist() == [1, 100]


@settings(max_examples=50)
@given(filled_traces(), st.sampled_from([None, 1, 2, 3]))
def test_every_episode_comes_along_with_its_end(filled, num_envs):
    source, stored = filled
    target = tj.CircularTraces(None, num_envs=num_envs)
    target.extend_from(source)
    same = (num_envs or 1) == source.num_envs
    assert (episodes(target) if same else sorted(episodes(target))) == episodes(source)
    assert len(episodes(target, False)) == sum(x.end != "open" or not same for x in stored)
    assert target.cuts == 0


def test_episodes_go_to_the_emptiest_stream_oldest_first_and_join_nothing_there():
    source, target = tj.CircularTraces(99), tj.CircularTraces(99, num_envs=2)
    for states in ([1, 2, 3, 4], [4, 5], [5, 6], [6, 7], [7, 8]):
        play(source, states).end_episode()
    play(target.stream(1), [3, 4])
    target.extend_from(source)
    assert [x[0] for x in episodes(target)] == [[1, 2, 3], [6], [3], [4], [5], [7]]


def test_dtypes_priorities_compression_and_capacity_may_differ():
    frames = np.repeat(np.arange(2001.0)[:, None], 500, axis=1)
    source = tj.CircularPrioritizedTraces(None, alpha=0.5, compressed="state")
    source.extend(state=frames[:-1], next_state=frames[1:], priority=-np.arange(2000))
    target = tj.CircularPrioritizedTraces(1500, {"state": tj.Trace(500, "int16")}, alpha=1)
    target.extend_from(source)
    assert_same(target["state"], frames[500:-1].astype("int16"))
    assert target["priority"] == pytest.approx(np.arange(500, 2000))
    assert len(episodes(target)) == 1


def test_a_step_that_does_not_fit_leaves_the_target_as_it_was():
    states = np.zeros((2001, 500))
    states[-1, -1] = 0.5
    source, target = tj.CircularTraces(None), tj.CircularTraces(9, {"state": tj.Trace(500, "i2")})
    source.extend(state=states[:-1], next_state=states[1:])
    with pytest.raises(tj.SchemaError, match=r"'next_state' holds int16, but got 0\.5"):
        target.extend_from(source)
    with pytest.raises(ValueError, match="themselves"):
        target.extend_from(target)
    with pytest.raises(tj.SchemaError, match="'action' is missing"):
        tj.CircularTraces(9, shifted="action").extend_from(source)
    assert len(target) == 0
