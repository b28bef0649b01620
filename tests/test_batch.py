import copy
import pickle

import numpy as np
import pytest
import torch

import trajectories as tj

from .helpers import assert_same, everything, play


def windows():
    traces = play(tj.CircularTraces(9), [1.0, 2.0, 3.0, 4.0])
    return everything(tj.MultiStepSampler(n=2, batch_size=1), traces)


@pytest.fixture(params=["numpy", "torch"])
def batch(request):
    return windows() if request.param == "numpy" else tj.ToDevice("cpu")(windows())


@pytest.mark.parametrize(
    "hold",
    [
        lambda batch: batch.state,
        lambda batch: batch.state[1:][::2],
        lambda batch: batch.state.view(np.uint8),
        lambda batch: torch.from_numpy(batch.state)[1:],
        lambda batch: torch.from_dlpack(batch.state),
        lambda batch: memoryview(batch.state),
        lambda batch: tj.ToDevice("cpu")(batch).state.detach(),
    ],
)
def test_whatever_is_held_of_a_batch_never_changes(hold):
    traces, sampler = play(tj.CircularTraces(99), range(99)), tj.BatchSampler(batch_size=16)
    held = [(part := hold(sampler.sample(traces)), part.tolist()) for _ in range(40)]
    play(traces, range(98, 300))
    for _ in range(40):
        sampler.sample(traces)
    assert [part.tolist() for part, _ in held] == [values for _, values in held]


def test_tampering_with_one_batch_does_not_reach_the_next():
    traces, sampler = play(tj.CircularTraces(9), [1, 2]), tj.BatchSampler(batch_size=4)
    state = sampler.sample(traces).state
    state[:] = -1
    state.flags.writeable = False
    del state
    state = sampler.sample(traces).state
    assert (state.tolist(), state.flags.writeable, state.flags.c_contiguous) == (
        [1] * 4,
        True,
        True,
    )


def test_a_batch_is_a_read_only_mapping_with_attributes(batch):
    assert batch.reward is batch["reward"] is dict(batch)["reward"]
    assert ("reward" in batch, "items" in batch, batch.get("obs")) == (True, False, None)
    with pytest.raises(AttributeError, match=r"no 'obs'.*'state'"):
        _ = batch.obs
    with pytest.raises(KeyError, match=r"no 'obs'.*'state'"):
        batch["obs"]
    with pytest.raises(AttributeError, match="read-only"):
        batch.reward = 0
    assert tj.Batch(batch, reward=0).reward == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_batch_pickles_with_its_offsets_shared(batch, clone):
    cloned = clone(batch)
    assert_same(cloned, batch)
    assert cloned.state.offsets is cloned.reward.offsets


def test_ragged_is_a_sequence_of_views(batch):
    ragged = batch.reward
    assert (len(ragged), ragged.lengths.tolist()) == (3, [2, 2, 1])
    assert [window.tolist() for window in ragged] == ragged.tolist() == [[1, 2], [2, 3], [3]]
    assert [window.tolist() for window in ragged[::-2]] == [[3], [1, 2]]
    ragged[-2][0] = 9
    assert ragged.values.tolist() == [1, 2, 9, 3, 3]
    with pytest.raises(IndexError):
        ragged[3]


def test_padding_fills_the_end_and_masks_it(batch):
    padded, mask = batch.padded()
    assert padded.reward.tolist() == [[1, 2], [2, 3], [3, 0]]
    assert mask.tolist() == [[True, True], [True, True], [True, False]]
    assert padded.steps.tolist() == [2, 2, 1]
    assert batch.reward.padded(3, fill=-1)[0].tolist() == [[1, 2, -1], [2, 3, -1], [3, -1, -1]]
    with pytest.raises(ValueError, match="longest window has 2"):
        batch.reward.padded(1)
    with pytest.raises(ValueError, match="fill is -1"):
        batch.terminated.padded(fill=-1)
    extreme, _ = batch.padded(fill=-np.inf)
    assert (extreme.reward[2, 1], extreme.terminated.any()) == (-np.inf, False)
    with pytest.raises(TypeError, match="no ragged"):
        padded.padded()


def test_the_jagged_tensors_of_one_batch_combine(batch):
    product = batch.state.nested() * batch.next_state.nested()
    assert [window.tolist() for window in product.unbind()] == [[2, 6], [6, 12], [12]]


@pytest.mark.parametrize(
    "total",
    [
        lambda ragged: ragged.padded()[0].sum(),
        lambda ragged: ragged.nested().values().sum(),
        lambda ragged: sum(window.sum() for window in ragged),
    ],
)
def test_gradients_flow_through_other_values(batch, total):
    scale = torch.tensor(2.0, requires_grad=True)
    total(batch.state.with_values(scale * torch.as_tensor(batch.state.values))).backward()
    assert scale.grad == 1 + 2 + 2 + 3 + 3


def test_values_and_offsets_must_agree():
    with pytest.raises(ValueError, match=r"5 steps on axis 0.*\(3,\)"):
        windows().state.with_values(np.zeros(3))
    for offsets in ([0, 2], [1, 3], [0, 2, 1, 3], [0.0, 3.0], []):
        with pytest.raises(ValueError, match="offsets"):
            tj.Ragged([1, 2, 3], offsets)
