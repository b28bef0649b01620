from typing import NamedTuple

import numpy as np
import pytest
import torch

import trajectories as tj

DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)]
READABLE = [DEVICES[0], DEVICES[2]]


class Extra(NamedTuple):
    hidden: list
    note: str


@pytest.mark.parametrize("device", DEVICES)
def test_a_transition_tuple_keeps_its_form(device):
    info = {"lives": 3, "final": np.array([None]), "name": np.str_("pong")}
    extra = Extra([torch.zeros(2).double(), None], "kept")
    observation = {"pixels": np.zeros((2, 3), "u1"), "speed": np.zeros(2)}
    step = (observation, np.int64(1), 0.5, np.bool_(True), False, info, extra)
    moved = tj.ToDevice(device, dtype="float16")(step)
    tensors = [*moved[0].values(), moved[1], moved[3], moved[6].hidden[0]]
    assert {x.device.type for x in tensors} == {device}
    dtypes = [torch.uint8, torch.float16, torch.int64, torch.bool, torch.float16]
    assert [x.dtype for x in tensors] == dtypes
    assert (moved[2], moved[4], moved[6].note, moved[6].hidden[1]) == (0.5, False, "kept", None)
    assert all(moved[5][key] is info[key] for key in info)


@pytest.mark.parametrize("device", DEVICES)
def test_ragged_traces_still_share_their_offsets(device):
    state = tj.Ragged(np.zeros((3, 2)), [0, 1, 3])
    batch = tj.ToDevice(device)(tj.Batch(state=state, reward=state.with_values(np.ones(3))))
    assert batch.state.offsets is batch.reward.offsets
    assert batch.state.offsets.device.type == device


def test_on_the_cpu_nothing_is_copied_and_only_floats_are_cast():
    batch = tj.Batch(state=np.zeros((2, 3), "f4"), action=np.zeros(2, "i8"))
    for data in (batch, dict(batch)):
        moved = tj.ToDevice("cpu:0", torch.float32)(data)
        assert type(moved) is type(data)
        assert all(moved[name].data_ptr() == batch[name].ctypes.data for name in batch)
    assert tj.ToDevice("cpu", "float64")(batch).state.dtype == torch.float64
    assert type(batch.state) is np.ndarray


@pytest.mark.parametrize("device", READABLE)
def test_awkward_arrays_arrive_and_read_only_ones_are_not_written_through(device):
    x, fixed = np.arange(6).reshape(2, 3), np.frombuffer(b"\1\2", np.uint8)
    for array in (x[::-1], x[:1][::-1], x.T, x.astype(">i4"), x.astype("Q"), x[:0], fixed):
        moved = tj.ToDevice(device)(tj.Batch(state=array)).state
        assert moved.tolist() == array.tolist()
    moved += 1
    assert fixed.tolist() == [1, 2]


@pytest.mark.parametrize("device", READABLE)
def test_inverse_gives_numpy_or_the_original_device(device):
    action = {"move": torch.ones(2, device=device, requires_grad=True), "fire": None}
    back = tj.Compose(tj.Crop(1), tj.ToDevice(device)).inverse(action)
    assert (type(back["move"]), back["move"].tolist(), back["fire"]) == (np.ndarray, [1, 1], None)
    assert tj.ToDevice(device, orig_device="meta").inverse(action)["move"].is_meta


@pytest.mark.parametrize("arguments", [("gpu",), ("cuda:99",), (None,), ("cpu", "int32")])
def test_a_bad_device_or_dtype_is_refused_at_once(arguments):
    with pytest.raises((ValueError, TypeError), match=repr(arguments[-1])):
        tj.ToDevice(*arguments)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_discounts_and_weights_are_never_narrowed(device, dtype):
    x, move = np.full(2, 0.999, "f4"), tj.ToDevice(device, dtype)
    batch = tj.Batch(state={"weight": x}, discount=x, weight=x)
    for moved in (move(batch), move({"critic": [batch]})["critic"][0]):
        assert moved.state["weight"].dtype == dtype
        wide = torch.promote_types(dtype, torch.float32)
        assert moved.discount.dtype == moved.weight.dtype == wide
