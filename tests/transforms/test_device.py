import contextlib
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trajectories as tj
from trajectories.transforms import staging, streams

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


class Copy:
    """A copy that happens as late as a device might do it: when it is waited for."""

    def __init__(self, host):
        self.host, self.block, self.done = host, torch.zeros_like(host), False

    def query(self):
        return self.done

    def synchronize(self):
        if not self.done:
            self.block.copy_(self.host)
            self.done = True


class SlowLink(staging.Link):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.copies, self.allocations = [], 0

    def allocate(self, nbytes):
        self.allocations += 1
        return super().allocate(nbytes)

    def copy(self, host):
        self.copies.append(Copy(host))
        return self.copies[-1].block, self.copies[-1]

    def finish(self):
        for copy in self.copies:
            copy.synchronize()


ARRAYS = hnp.arrays(
    st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8"]),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0),
)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(ARRAYS, min_size=1, max_size=4), st.booleans()), max_size=12))
def test_small_arrays_cross_in_one_copy_aligned_and_intact(sends):
    link, sent = SlowLink(), []
    stager = staging.Stager(link)
    for arrays, finish in sends:
        sent += zip(arrays, stager.send(arrays), strict=True)
        if finish:
            link.finish()
    link.finish()
    assert len(link.copies) == len(sends)
    for array, tensor in sent:
        assert (tensor.shape, tensor.numpy().dtype) == (array.shape, array.dtype)
        assert tensor.numpy().tobytes() == array.tobytes()
        assert tensor.is_contiguous()
        assert tensor.storage_offset() * tensor.itemsize % staging.ALIGNMENT == 0


def test_a_buffer_is_reused_but_never_while_its_copy_is_in_flight():
    link = SlowLink()
    stager = staging.Stager(link)
    tensors = [stager.send([np.full(4, i)])[0] for i in range(50)]
    link.finish()
    assert [x.tolist() for x in tensors] == [[i] * 4 for i in range(50)]
    assert link.allocations == staging.MOST_BUFFERS


def test_frames_cross_alone_as_bytes_through_the_same_buffers():
    link = SlowLink()
    stager = staging.Stager(link)
    for i in range(3):
        frames = np.full((32, 4, 84, 84), i, np.uint8)
        sent = stager.send([frames, np.arange(32), frames + 1, np.ones(32)])
        link.finish()
        assert [x.unique().tolist() for x in sent] == [[i], list(range(32)), [i + 1], [1]]
        assert sent[0].dtype == torch.uint8
    assert (len(link.copies), link.allocations) == (9, 3)


def test_changing_one_trace_in_place_does_not_spoil_the_gradients_of_another():
    link = staging.Link(torch.device("cpu"))
    state, reward = staging.Stager(link).send([np.full(2, 3, "f4"), np.ones(2, "f4")])
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * state).sum()
    reward.clamp_(0, 0.5)
    loss.backward()
    assert weight.grad.tolist() == [3, 3]


def test_a_batch_is_made_on_the_side_stream_and_claimed_by_the_learners(monkeypatch):
    log, here = [], threading.local()

    class Stream:
        def record_event(self):
            log.append(("record", self))
            return log[-1]

        def wait_event(self, event):
            log.append(("wait", self, event))

    class Device:  # CUDA by name, and the CPU in fact
        type = "cuda"

        def __eq__(self, other):
            return other == torch.device("cpu")

    @contextlib.contextmanager
    def on(stream):
        here.stream = stream
        yield
        del here.stream

    def note_stream(batch):
        log.append(("make", getattr(here, "stream", learner)))
        return batch

    learner, side, claimed = Stream(), Stream(), {}
    monkeypatch.setattr(tj.ToDevice, "device", Device())
    monkeypatch.setattr(streams, "_side_stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: getattr(here, "stream", learner)
    )
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, to: claimed.update({id(x): to}))
    sampler = tj.MultiStepSampler(n=2, batch_size=2, names="state")
    transform = tj.Compose(tj.ToDevice("cpu"), note_stream)
    with tj.Trajectory(tj.CircularTraces(9), sampler, None, transform, prefetch=1) as trajectory:
        trajectory.push(state=1, next_state=2)
        [batch] = trajectory
    assert log[:2] == [("make", side), ("record", side)]
    assert [x[1:] for x in log if x[0] == "wait" and x[2] is log[1]] == [(learner, log[1])]
    tensors = batch.state.values, batch.state.offsets, batch.key, batch.steps
    assert claimed == dict.fromkeys(map(id, tensors), learner)


def occupy_the_stream():
    torch.cuda._sleep(200_000_000)  # clock cycles


@pytest.mark.cuda
@pytest.mark.parametrize("size", [16, staging.LARGE])
def test_copies_queued_behind_a_busy_gpu_keep_their_own_values(size):
    to_device, array, tensors = tj.ToDevice("cuda"), np.zeros(size, np.uint8), []
    for i in range(60):
        if i % 20 == 0:
            occupy_the_stream()
        array[:] = i
        tensors.append(to_device(array))
    assert [x.unique().tolist() for x in tensors] == [[i] for i in range(60)]


@pytest.mark.cuda
@pytest.mark.parametrize("orig_device", [None, "cpu"])
def test_a_copy_to_the_host_is_complete_when_it_returns(orig_device):
    to_device, action = tj.ToDevice("cuda", None, orig_device), torch.zeros(99, device="cuda")
    for i in range(1, 4):
        occupy_the_stream()
        assert to_device.inverse(action + i).tolist() == [i] * 99


@pytest.mark.cuda
def test_prefetched_batches_outlive_the_learners_queued_kernels():
    sampler, reference = (tj.BatchSampler(batch_size=64, seed=0) for _ in range(2))
    traces, sums = tj.CircularTraces(50), []
    with tj.Trajectory(traces, sampler, transform=tj.ToDevice("cuda"), prefetch=2) as trajectory:
        trajectory.extend(state=np.arange(20), next_state=np.arange(1, 21))
        for batch in trajectory:
            occupy_the_stream()
            sums.append(batch.state.sum())
    assert [x.item() for x in sums] == [reference.sample(traces).state.sum() for _ in range(20)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_discounts_and_weights_are_never_narrowed(device, dtype):
    x, move = np.full(2, 0.999, "f4"), tj.ToDevice(device, dtype)
    batch = tj.Batch(state={"weight": x}, discount=x, weight=x)
    for moved in (move(batch), move({"critic": [batch]})["critic"][0]):
        assert moved.state["weight"].dtype == dtype
        wide = torch.promote_types(dtype, torch.float32)
        assert moved.discount.dtype == moved.weight.dtype == wide
