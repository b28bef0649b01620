"""What shares a random shift or crop, and batches with an axis of offsets."""

import pickle

import numpy as np
import pytest
import torch

import trajectories as tj

from ..helpers import assert_same
from .simulated import Accelerator
from .test_compose import through_json

#: Every frame is the same, and its middle pixel tells how it was moved.
FRAME = np.arange(121, dtype=np.uint8).reshape(11, 11)
RANDOM = [lambda **k: tj.RandomShift(4, seed=0, **k), lambda **k: tj.RandomCrop(5, seed=0, **k)]
PER = ["sample", "array", "step"]


def frames(*lead):
    return np.tile(FRAME, (*lead, 1, 1))


def moves(images):
    images = tj.to_numpy(images)
    return images[..., images.shape[-2] // 2, images.shape[-1] // 2]


def varying(images):
    """The leading axes along which the draws differ."""
    found = moves(images)
    return [axis for axis in range(found.ndim) if np.diff(found, axis=axis).any()]


def traces():
    result = tj.CircularTraces(20)
    result.extend(state=frames(12), next_state=frames(12), reward=np.arange(12.0))
    return result


def recorded(batch):
    """As tensors that torch itself must move."""
    return tj.Compose(tj.ToDevice("cpu"), Differentiable())(batch)


class Differentiable(tj.Transform):
    def apply(self, array):
        return array.float().requires_grad_()


@pytest.mark.parametrize("make", RANDOM)
@pytest.mark.parametrize("per", PER)
@pytest.mark.parametrize(
    ("sampler", "has_steps"),
    [
        (lambda **k: tj.BatchSampler(**k), False),
        (lambda **k: tj.NStepBatchSampler(n=3, gamma=0.5, **k), False),
        (lambda **k: tj.SequenceSampler(n=3, **k), True),
    ],
)
def test_per_says_what_has_a_draw_of_its_own_and_a_stack_shares_one(make, per, sampler, has_steps):
    def new():
        return sampler(batch_size=16, stack=3, seed=0)

    batch = make(per=per)(plain := new().sample(traces()))
    expected = [0, 1] if has_steps and per == "step" else [0]
    assert varying(batch.state) == varying(batch.next_state) == expected
    assert np.array_equal(batch.state, batch.next_state) == (per == "sample")
    assert_same(tj.Trajectory(traces(), new(), None, make(per=per)).sample(), batch)
    for form in (tj.to_torch, recorded):
        assert np.array_equal(tj.to_numpy(make(per=per)(form(plain)).next_state), batch.next_state)


@pytest.mark.parametrize("make", RANDOM)
@pytest.mark.parametrize("per", PER)
@pytest.mark.parametrize("form", [tj.to_numpy, recorded])
@pytest.mark.parametrize("padded", [False, True])
def test_the_steps_of_ragged_windows_share_a_draw_unless_per_step(make, per, form, padded):
    batch = form(tj.MultiStepSampler(n=3, batch_size=1, stack=3).gather(traces(), range(8)))
    batch = make(per=per)(batch.padded()[0]) if padded else make(per=per)(batch).padded()[0]
    assert varying(batch.state) == ([0, 1] if per == "step" else [0])
    assert np.array_equal(moves(batch.state), moves(batch.next_state)) == (per == "sample")


def test_a_stack_that_comes_once_is_not_taken_for_a_sequence_of_its_length():
    sampler = tj.SequenceSampler(n=3, batch_size=16, stack=3, once="next_state", seed=0)
    batch = tj.RandomShift(per="step", seed=0)(sampler.sample(traces()))
    assert (varying(batch.state), varying(batch.next_state)) == ([0, 1], [0])


def with_offsets(size=16):
    """Two steps of `wrist`, one of `top` and the start's `side`, each with two channels."""
    state = {"wrist": frames(size, 2, 2), "top": frames(size, 2), "side": frames(size, 2)}
    masks = {"wrist": np.ones((size, 2), bool), "top": np.ones(size, bool)}
    action = np.arange(size * 5 * 2.0).reshape(size, 5, 2)
    valid = {"state": masks, "action": np.ones((size, 5), bool)}
    return tj.Batch(state=state, action=action, key=np.arange(size), valid=valid)


@pytest.mark.parametrize("make", RANDOM)
@pytest.mark.parametrize("per", PER)
@pytest.mark.parametrize("form", [tj.to_numpy, tj.to_torch])
def test_an_axis_of_offsets_is_one_of_steps(make, per, form):
    state = make(per=per)(form(with_offsets())).state
    assert varying(state["wrist"]) == ([0, 1] if per == "step" else [0])
    assert varying(state["top"]) == varying(state["side"]) == [0]
    for camera in (moves(state["side"]), moves(state["wrist"])[:, 0]):
        assert np.array_equal(camera, moves(state["top"])) == (per == "sample")


@pytest.mark.parametrize("out", ["small", ("state", "small")])
@pytest.mark.parametrize("whole", [False, True])
def test_a_result_beside_the_original_keeps_its_offsets(out, whole):
    mask = np.ones((16, 2), bool)
    valid = {"state": mask if whole else {"wrist": mask}}
    batch = tj.Batch(state={"wrist": frames(16, 2)}, valid=valid)
    crop = tj.Crop(9, names=[("state", "wrist")], out_names=[out])
    result = tj.RandomShift(per="step", names=[out], seed=0)(crop(batch))
    assert varying(result.small if out == "small" else result.state["small"]) == [0, 1]
    assert list(batch.valid) == ["state"]


def test_vectors_at_offsets_are_not_taken_for_images():
    with pytest.raises(ValueError, match=r"\(batch, offsets, ..., height, width\).*'action'"):
        tj.RandomShift(1, names="action")(with_offsets())


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("per", PER)
@pytest.mark.parametrize("first", [[], [tj.to_torch]])
def test_every_transform_takes_offsets_and_an_empty_batch(size, per, first):
    normalize = tj.Normalize("action", mode="range", restore=True)
    normalize.update(np.array([[0.0, 1], [28, 29]]))
    random = [make(per=per) for make in RANDOM]
    stages = [*random, tj.Crop(5), tj.CenterCrop(5), tj.ScaleImage(), normalize, tj.Cast("float32")]
    transform = tj.Compose(*first, *stages, tj.ToDevice("cpu"))
    batch = transform(plain := with_offsets(size))
    assert batch.state["wrist"].shape == (size, 2, 2, 5, 5)
    assert batch.valid["state"]["top"].dtype == torch.bool
    assert batch.action.flatten().tolist()[::29] == [-1, 1][:size]
    np.testing.assert_allclose(transform.inverse(batch.action), plain.action, atol=1e-5)


@pytest.mark.parametrize("make", RANDOM)
def test_per_is_saved(make, tmp_path):
    sampler = tj.SequenceSampler(n=3, batch_size=4, seed=0)
    trajectory = tj.Trajectory(traces(), sampler, None, transform := make(per="step"))
    trajectory.sample()
    trajectory.save(tmp_path / "replay")
    copies = [through_json(transform), pickle.loads(pickle.dumps(transform))]
    batch = sampler.sample(traces())
    expected = transform(batch)
    for each in (*copies, tj.load(tmp_path / "replay").transform):
        assert_same(each(batch), expected)
    with pytest.raises(ValueError, match=r"per must be.*'frame'"):
        make(per="frame")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [0, 16])
def test_a_trajectory_delivers_chunks_from_the_offset_sampler(device, size):
    stored, state = tj.CircularTraces(20), {"wrist": frames(12, 2), "top": frames(12, 2)}
    stored.extend(state=state, next_state=state, action=100 + 10 * np.arange(12.0))
    offsets = {("state", "wrist"): [-1, 0], "action": range(4)}
    sampler = tj.OffsetSampler(offsets=offsets, batch_size=size, seed=0)
    with Accelerator().installed():
        normalize = tj.Normalize("action", mode="range", restore=True)
        transform = tj.Compose(tj.ToDevice(device), tj.RandomShift(per="step", seed=0), normalize)
        batch = tj.Trajectory(stored, sampler, None, transform).sample()
        batch, actions = tj.to_numpy(batch), transform.inverse(batch.action)
    assert batch.valid["state"]["wrist"].shape == (size, 2)
    assert varying(batch.state["wrist"]) == [0, 1][:size]
    assert varying(batch.state["top"]) == [0][:size]
    np.testing.assert_allclose(actions, sampler.gather(stored, batch.key).action)
