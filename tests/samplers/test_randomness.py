import copy
import pickle
import random

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_frequencies, play

SAMPLERS = [
    lambda **options: tj.BatchSampler(**options),
    lambda **options: tj.NStepBatchSampler(n=3, gamma=0.9, **options),
    lambda **options: tj.MultiStepSampler(n=3, **options),
    lambda **options: tj.EpisodesSampler(**options),
    lambda **options: tj.EpisodesSampler(partial=True, **options),
]


def unequal_streams():
    """Wrapped with short episodes, wrapped with one long one, empty, one step, half full."""
    traces = tj.CircularTraces(100, num_envs=5)
    for t in range(50):
        state = np.full(5, t)
        traces.push(
            state=state,
            reward=state + 1,
            next_state=state + 1,
            terminated=[t % 7 in (0, 1, 3), False, False, False, t == 4],
            where=[True, True, False, t < 1, t < 10],
        )
    return traces


@pytest.mark.parametrize("make", SAMPLERS)
@pytest.mark.parametrize("stack", [None, 4])
@pytest.mark.parametrize("batch_size", [5, 5000])
def test_every_eligible_start_is_drawn_equally_often(make, stack, batch_size):
    traces, sampler = unequal_streams(), make(batch_size=batch_size, stack=stack, seed=0)
    batches = 40 if batch_size > 5 else 2000
    drawn = np.stack([sampler.sample(traces).key.copy() for _ in range(batches)])
    shares = dict.fromkeys(sampler.eligible(traces).tolist(), 1)
    assert_frequencies(drawn.ravel(), shares)
    if batch_size == 5:  # redrawing must not favour any place in the batch
        assert_frequencies(drawn[:, -1], shares)


@pytest.mark.parametrize("make", SAMPLERS)
def test_the_seed_alone_decides_the_batches(make):
    def keys(seed):
        traces, sampler = unequal_streams(), make(batch_size=20, seed=seed)
        return [sampler.sample(traces).key.tolist() for _ in range(2)]

    python_state, numpy_state = random.getstate(), str(np.random.get_state())  # noqa: NPY002
    assert keys(1) == keys(1) != keys(2)
    assert keys(None) != keys(None)
    assert keys(1)[0] != keys(1)[1]
    assert (python_state, numpy_state) == (random.getstate(), str(np.random.get_state()))  # noqa: NPY002


def test_one_sampler_serves_several_traces():
    sampler = tj.BatchSampler(batch_size=3)
    ones, twos = play(tj.CircularTraces(4), [1, 0]), play(tj.CircularTraces(4), [2.0, 0])
    for _ in range(2):
        assert sampler.sample(ones).state.tolist() == [1, 1, 1]
        assert sampler.sample(twos).state.tolist() == [2, 2, 2]


def test_a_copied_sampler_has_a_stream_of_its_own_even_from_read_only_bytes():
    traces, sampler, buffers = unequal_streams(), tj.BatchSampler(batch_size=20), []
    data = pickle.dumps(sampler, 5, buffer_callback=buffers.append)
    frozen = [bytes(buffer) for buffer in buffers]
    copies = [
        pickle.loads(data, buffers=frozen),
        copy.copy(sampler),
        pickle.loads(data, buffers=frozen),
    ]
    assert len({each.sample(traces).key.tobytes() for each in [*copies, sampler]}) == 1
