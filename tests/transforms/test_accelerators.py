"""The device stage on a simulated accelerator, and on a real one if there is CUDA."""

import contextlib
import gc
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch.utils.data import DataLoader

import trajectories as tj
from benchmarks import device as benchmark
from trajectories.integrations.torch import TrajectoryDataset
from trajectories.returns import lambda_returns, retrace
from trajectories.transforms.device import _side_stream

from ..helpers import assert_same
from . import test_compose
from .simulated import Accelerator


@pytest.fixture
def simulated():
    with Accelerator().installed() as accelerator:
        yield accelerator
    accelerator.finish()
    assert accelerator.faults == []


@contextlib.contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def no_waits(request):
    """With either kind of CUDA, a context in which the host must not wait for it."""
    if request.param == "real":
        return waits_are_errors
    return request.getfixturevalue("simulated").no_waits


def filled(shape=(3,), dtype="f4"):
    """Episodes of 7 steps, with nothing owed to a controller."""
    states = np.random.default_rng(0).integers(1, 250, (43, *shape)).astype(dtype)
    traces, steps = tj.CircularTraces(99), np.arange(42)
    rewards, ends = steps.astype("f4"), steps % 7 == 6
    traces.extend(state=states[:-1], next_state=states[1:], reward=rewards, terminated=ends)
    return traces


def batches(traces, sampler, *stages, prefetch=0, count=3):
    with tj.Trajectory(traces, sampler, None, tj.Compose(*stages), prefetch=prefetch) as trajectory:
        trajectory.controller.inserted = count
        return list(trajectory)


def drq(device, prefetch=0):
    sampler = tj.NStepBatchSampler(n=3, gamma=0.5, batch_size=8, stack=3, seed=0)
    stages = tj.ToDevice(device), tj.RandomShift(2, seed=0), tj.ScaleImage()
    made = batches(filled((9, 9), "u1"), sampler, *stages, prefetch=prefetch)
    return [x.reward + x.discount * (x.next_state - x.state).square().mean((1, 2, 3)) for x in made]


def ragged_returns(device, prefetch=0):
    sampler, losses = tj.MultiStepSampler(n=5, batch_size=8, seed=0), []
    stages = tj.ToDevice(device), tj.Normalize(clip=2)
    for batch in batches(filled(), sampler, *stages, prefetch=prefetch):
        q, later = batch.state.values.sum(1), batch.next_state.values.sum(1)
        returns = lambda_returns(batch, next_values=later, gamma=0.9, lam=0.8)
        traced = retrace(batch, q=q, next_values=later, ratios=q.abs(), gamma=0.9)
        padded, mask = tj.Batch(batch, returns=returns, traced=traced).padded()
        losses.append((padded.returns + padded.traced - padded.state.sum(2)) * mask)
    return losses


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("pipeline", [drq, ragged_returns])
def test_nothing_waits_from_the_sample_to_the_loss(no_waits, pipeline, prefetch):
    with no_waits():
        losses = pipeline("cuda", prefetch)
    assert all(loss.is_cuda for loss in losses)
    torch.testing.assert_close([loss.cpu() for loss in losses], pipeline("cpu"))


@pytest.mark.parametrize("pipeline", [drq, ragged_returns])
def test_a_batch_takes_one_copy_and_a_later_stage_one_more(simulated, pipeline):
    pipeline("cuda")
    assert len(simulated.copies) == len(simulated.pinned) == 3 * 2


@pytest.mark.parametrize("ragged", [False, True])
def test_a_first_stage_has_the_batch_gathered_straight_into_pinned_memory(simulated, ragged):
    def sampler(size):
        if ragged:
            return tj.MetaSampler(only=tj.MultiStepSampler(n=1, batch_size=size))
        return tj.BatchSampler(batch_size=size)

    traces, nbytes = filled((99, 99), "u1"), 2 * 64 * 99 * 99
    batches(traces, sampler(1), tj.ToDevice("cuda"))
    simulated.pinned.clear()
    tracemalloc.start()  # it sees numpy's memory, and not torch's
    batches(traces, sampler(64), tj.ToDevice("cuda"), count=1)
    pageable = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pageable < nbytes / 10
    assert simulated.pinned == [pytest.approx(nbytes, rel=0.01)]
    tj.BatchSampler(batch_size=1).sample(traces)
    assert len(simulated.pinned) == 1


def test_a_sampler_of_your_own_may_change_what_it_gave(no_waits):
    class Counting:
        kept = None

        def sample(self, traces):
            self.kept = self.kept or tj.BatchSampler(batch_size=1).gather(traces, [0])
            self.kept.reward[0] += 1
            return self.kept

    made = batches(filled(), Counting(), tj.ToDevice("cuda"))
    assert [batch.reward.item() for batch in made] == [1, 2, 3]


ARRAYS = hnp.arrays(
    st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8"]),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0),
)


@settings(max_examples=25)
@given(st.lists(ARRAYS, min_size=1, max_size=4))
def test_loose_arrays_cross_in_one_copy_aligned_and_intact(simulated, arrays):
    simulated.copies.clear()
    with simulated.no_waits():
        tensors = tj.ToDevice("cuda")(arrays)
    assert len(simulated.copies) == 1
    for array, tensor in zip(arrays, tensors, strict=True):
        assert (tensor.shape, tensor.numpy().dtype) == (array.shape, array.dtype)
        assert tensor.numpy().tobytes() == array.tobytes()
        assert (tensor.is_cuda, tensor.is_contiguous(), tensor.data_ptr() % 64) == (True, True, 0)


@pytest.mark.parametrize("form", [np.zeros, torch.zeros])
@pytest.mark.parametrize("size", [4, 1 << 18])
def test_what_was_sent_may_be_changed_at_once(no_waits, form, size):
    to_device, values, sent = tj.ToDevice("cuda"), form(size), []
    with no_waits():
        for _ in range(3):
            sent.append(to_device({"all": values, "some": values[::2]}))
            values += 1
    assert [x[name].max().item() for x in sent for name in x] == [0, 0, 1, 1, 2, 2]


def test_gradients_come_back_to_a_tensor_on_the_host(no_waits):
    weight = torch.ones(2, requires_grad=True)
    (3 * tj.ToDevice("cuda")(weight.expand(2, 2))).sum().backward()
    assert weight.grad.tolist() == [6, 6]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_ragged_depth_images_are_cropped_shifted_and_padded(no_waits, dtype):
    def run(*device):
        sampler = tj.MultiStepSampler(n=4, batch_size=5, seed=0)
        stages = tj.RandomCrop(7, seed=0), tj.RandomShift(2, seed=0)
        [batch] = batches(filled((9, 9), dtype), sampler, *device, *stages, count=1)
        return batch.padded(fill=255)

    with no_waits():
        padded = run(tj.ToDevice("cuda"))
    assert_same([tj.to_numpy(padded), tj.to_numpy(run(tj.ToDevice("cpu")))], [run(), run()])


def test_windows_on_the_host_follow_their_values_without_a_wait(no_waits):
    batch = tj.MultiStepSampler(n=3, batch_size=4, seed=0).sample(filled())
    with no_waits():
        values = tj.ToDevice("cuda")(batch.reward.values)
        results = [
            batch.reward.with_values(values).padded()[0],
            tj.Ragged(values, batch.reward.offsets).padded()[0],
            lambda_returns(batch, next_values=values, gamma=0, lam=1).padded()[0],
        ]
    assert_same(tj.to_numpy(tuple(results)), [batch.reward.padded()[0]] * 3)


def test_offsets_that_were_changed_on_the_device_are_read_again(no_waits):
    ragged = tj.ToDevice("cuda")(tj.Ragged([1, 2, 3, 4], [0, 2, 4]))
    ragged.offsets[1] = 1
    assert ragged.padded()[0].tolist() == [[1, 0, 0], [2, 3, 4]]


def test_a_bad_ratio_on_the_device_spoils_the_targets_that_use_it(no_waits):
    batch = tj.ToDevice("cuda")(tj.MultiStepSampler(n=2, batch_size=1).gather(filled(), [0, 1]))
    ones = torch.ones(4, device="cuda")
    targets = retrace(batch, q=ones, next_values=ones, ratios=[1, -1, 1, 1], gamma=1)
    assert targets.values.isnan().tolist() == [True, False, False, False]


def test_one_trace_can_be_changed_in_place_under_autograd_and_the_compiler():
    with Accelerator().installed():
        [batch] = batches(filled(), tj.BatchSampler(batch_size=4), tj.ToDevice("cuda"), count=1)
    change_in_place(batch, "aot_eager")


@pytest.mark.cuda
def test_that_holds_on_a_gpu():
    [batch] = batches(filled(), tj.BatchSampler(batch_size=4), tj.ToDevice("cuda"), count=1)
    change_in_place(batch, "inductor")


def change_in_place(batch, backend):
    def step(batch):
        batch.reward.clamp_(-2, -1)
        return batch.reward * batch.terminated + batch.key

    weight = torch.ones_like(batch.state, requires_grad=True)
    loss = (weight * batch.state).sum()
    result = torch.compile(step, backend=backend, fullgraph=True)(batch)
    loss.backward()
    assert batch.reward.tolist() == [-1] * 4
    assert torch.equal(result.long(), batch.key - batch.terminated.long())
    assert torch.equal(weight.grad, batch.state)


@pytest.mark.parametrize("earlier", [(), [tj.to_torch], [tj.Cast("float16")]])
def test_a_prefetched_batch_is_handed_to_the_learners_stream_in_any_form(simulated, earlier):
    def wrap(batch):
        return SimpleNamespace(doubled=2 * batch.reward, key=batch.key)

    stages = *earlier, tj.ToDevice("cuda"), wrap
    for batch in batches(filled(), tj.BatchSampler(batch_size=4), *stages, prefetch=2):
        assert (batch.doubled - batch.key).is_cuda
    assert (simulated.faults, simulated.waits) == ([], [])
    assert torch.cuda.current_stream(batch.key.device) not in simulated.copies


@pytest.mark.cuda
def test_a_real_capture_survives_a_prefetch_that_allocates():
    capturing, graph, calls = threading.Event(), torch.cuda.CUDAGraph(), []

    def late(batch):
        calls.append(capturing.wait(30) if calls else None)
        return tj.Batch(batch, new=np.zeros(len(calls) << 22, "u1"))  # no cached block fits

    transform, sampler = tj.Compose(late, tj.ToDevice("cuda")), tj.BatchSampler(batch_size=4)
    with tj.Trajectory(filled(), sampler, None, transform, prefetch=2) as trajectory:
        trajectory.controller.inserted = 3
        reward = next(iter(trajectory)).reward
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            capturing.set()
            doubled = 2 * reward
            threading.Event().wait(0.5)
        graph.replay()
        assert (doubled.tolist(), len(list(trajectory))) == ((2 * reward).tolist(), 2)


def test_an_empty_batch_crosses(no_waits):
    batch = tj.Batch(state=np.zeros((0, 3, 9, 9), "u1"), valid={"state": np.zeros((0, 3), bool)})
    stages = tj.Compose(tj.ToDevice("cuda"), tj.RandomShift(per="step"), tj.ScaleImage())
    with no_waits():
        moved = stages(batch)
    assert (moved.state.shape, moved.valid["state"].is_cuda) == ((0, 3, 9, 9), True)


def test_prefetching_to_the_second_gpu_leaves_the_first_alone(simulated):
    batches(filled(), tj.BatchSampler(batch_size=4), tj.ToDevice("cuda:1"), prefetch=2)
    assert simulated.contexts == {torch.device("cuda:1")}


def test_prefetching_to_mps_uses_it_from_the_learners_thread_only(simulated):
    ahead = set()
    stages = lambda x: ahead.add(threading.current_thread()) or x, tj.ToDevice("mps")
    made = batches(filled(dtype="f8"), tj.BatchSampler(batch_size=4), *stages, prefetch=2)
    assert (made[0].state.is_mps, made[0].state.dtype) == (True, torch.float32)
    assert simulated.threads == {threading.current_thread()} != ahead


def test_the_other_tests_pipeline_runs_where_auto_means_mps(simulated, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert test_compose.pipeline()({"state": test_compose.IMAGES})["state"].is_mps


def test_normalize_makes_no_float64_of_wide_integers_on_mps(simulated):
    stages = tj.ToDevice("mps"), tj.Normalize()
    [batch] = batches(filled(dtype="i8"), tj.BatchSampler(batch_size=4), *stages, count=1)
    assert (batch.state.is_mps, batch.state.dtype) == (True, torch.float32)


def test_float64_becomes_float32_on_every_way_to_mps(simulated):
    wide = np.array([0.5, 1.5])
    ragged = tj.Ragged(wide, [0, 2])
    windows = tj.Batch(reward=ragged, terminated=ragged.with_values(np.zeros(2, bool)))
    results = [
        tj.ToDevice("mps").observation(wide),
        tj.ToDevice("mps")(torch.from_numpy(wide)),
        tj.ToDevice("cpu", orig_device="mps").inverse(wide),
        tj.to_torch(wide, device="mps"),
        lambda_returns(windows, next_values=torch.ones(2, device="mps"), gamma=0, lam=1).values,
    ]
    for result in results:
        assert (result.is_mps, result.dtype, result.tolist()) == (True, torch.float32, [0.5, 1.5])
    for call in (lambda: tj.ToDevice("mps", "float64"), lambda: tj.to_torch(wide, "f8", "mps")):
        with pytest.raises(ValueError, match=r"has no torch\.float64"):
            call()


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_n_step_rewards_are_normalized_there_as_on_the_host(simulated, device):
    def rewards(*stages):
        sampler = tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=32, seed=0)
        return batches(filled(), sampler, *stages, tj.Normalize("reward"), count=1)[0].reward

    there = rewards(tj.ToDevice(device))
    assert device == "mps" or simulated.waits == []
    np.testing.assert_allclose(tj.to_numpy(there), rewards(), atol=1e-5)


def test_a_function_before_the_crossing_is_known_to_a_normalize_after_it(simulated):
    stages = lambda x: tj.Batch(x, state=2 * x.state), tj.ToDevice("cuda"), tj.Normalize()
    with pytest.raises(ValueError, match="replaces trace 'state'"):
        batches(filled(), tj.BatchSampler(batch_size=4, stack=2), *stages, prefetch=2)


def test_the_benchmark_reports_on_cuda(simulated, monkeypatch, capsys):
    times = iter([1e-6, 2e-6, 7e-6, 4e-6, 6e-6])  # pinned, then twice ours and the plain way
    monkeypatch.setattr(benchmark, "seconds", lambda call, *_: [call(), next(times)][1])
    traces, sampler = benchmark.filled((3,), "f4"), tj.BatchSampler(batch_size=4)
    benchmark.transfer("vectors", traces, sampler, torch.device("cuda:0"), 1)
    assert capsys.readouterr().out.splitlines() == [
        "vectors: ToDevice 2.0 µs, per trace 7.0 µs (3.5×), 50% of pinned bandwidth",
        "vectors, with the sampling: ToDevice 4.0 µs, per trace 6.0 µs (1.5×), 25% of pinned "
        "bandwidth",
    ]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_memory_is_given_back_without_the_cycle_collector(simulated, prefetch):
    gc.disable()
    try:
        losses = drq("cuda", prefetch) + ragged_returns("cuda", prefetch)
        simulated.finish()
        assert sum(simulated.live.values()) == sum(loss.nbytes for loss in losses)
    finally:
        gc.enable()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="needs torch 2.12")
def test_a_loader_pins_each_array_of_a_ragged_batch_once(simulated):
    trajectory = tj.Trajectory(filled(), tj.MultiStepSampler(n=3, batch_size=32, seed=0))
    [batch] = DataLoader(TrajectoryDataset(trajectory, 1), batch_size=None, pin_memory=True)
    assert len(simulated.pinned) == len(batch) + 1
    assert batch.state.offsets is batch.reward.offsets
    assert all(x.is_pinned() for x in (batch.state.values, batch.state.offsets, batch.key))
    with simulated.no_waits():
        moved = tj.ToDevice("cuda")(batch)
    assert len(simulated.pinned) == len(batch) + 1
    expected = trajectory.sampler.gather(trajectory.traces, batch.key)
    assert_same(tj.to_numpy((moved, expected.state.pin_memory())), (expected, expected.state))


def occupy_the_stream():
    torch.cuda._sleep(200_000_000)  # clock cycles


@pytest.mark.cuda
@pytest.mark.parametrize("size", [16, 1 << 20])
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
@pytest.mark.parametrize("slow", ["the copies", "the learner"])
def test_prefetched_batches_are_right_whichever_stream_is_behind(slow):
    """Slow copies need the learner to wait, and a slow learner needs its memory left alone."""
    to_device = tj.ToDevice("cuda")

    def before(batch):
        if slow == "the copies":
            with torch.cuda.stream(_side_stream(to_device.device)):
                occupy_the_stream()
        return batch

    def learn(batch):
        if slow == "the learner":
            occupy_the_stream()
        return batch.state.sum()

    sampler, reference = (tj.BatchSampler(batch_size=64, seed=0) for _ in range(2))
    sums = batches(traces := filled(), sampler, before, to_device, learn, prefetch=2, count=20)
    assert [x.item() for x in sums] == [reference.sample(traces).state.sum() for _ in range(20)]


@pytest.mark.cuda
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_gpu_gets_its_memory_back(prefetch):
    before = torch.cuda.memory_allocated()
    for pipeline in (drq, ragged_returns):
        pipeline("cuda", prefetch)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.cuda
def test_pinned_memory_does_not_grow_with_the_batches():
    sampler, traces = tj.BatchSampler(batch_size=64), filled((99, 99), "u1")
    trajectory, held = tj.Trajectory(traces, sampler, None, tj.ToDevice("cuda")), []
    for _ in range(50):
        trajectory.sample()
        torch.cuda.synchronize()
        held.append(torch.cuda.host_memory_stats()["num_host_alloc"])
    assert held[-1] == held[5]


def test_joined_ragged_batches_are_padded_without_a_wait(no_waits):
    traces = filled((2,), "f4")
    on_host = [tj.MultiStepSampler(n=n, batch_size=4, seed=0).sample(traces) for n in (2, 3)]
    with no_waits():
        padded, _ = tj.concatenate(map(tj.ToDevice("cuda"), on_host)).padded()
    assert_same(padded.state.cpu(), tj.concatenate(on_host).padded()[0].state)
