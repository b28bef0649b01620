"""What is allocated, kept and refused. These count bytes, and time nothing."""

import gc
import re
import tracemalloc
import weakref

import numpy as np
import pytest

import trajectories as tj
from trajectories.traces.storage import memory

from .helpers import play


@pytest.fixture
def traced():
    """A function that gives the bytes allocated since the test began: now, and at the peak."""
    traces = play(tj.CircularTraces(9), range(3))
    tj.BatchSampler(batch_size=1, stack=2).sample(traces)  # numba's own memory is not to count
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_batches_of_many_sizes_leave_one_budget_of_memory_held(traced):
    traces, frames = tj.CircularTraces(9), np.zeros((9, 84, 84), np.uint8)
    traces.extend(state=frames, next_state=frames)
    sampler = tj.BatchSampler(batch_size=512, stack=4)
    for sampler.batch_size in range(512, 1025, 32):
        _held = [sampler.sample(traces) for _ in range(2)]
    del sampler, _held
    assert traced()[0] < 400e6
    del traces
    assert traced()[0] < 20e6


@pytest.mark.parametrize(
    "transform",
    [
        tj.ToDevice("cpu"),
        tj.ToDevice("cpu", "float16"),
        tj.Cast("float32"),
        tj.to_torch,
        tj.to_numpy,
    ],
)
def test_a_dropped_batch_is_freed_without_the_cycle_collector(transform):
    traces = tj.CircularTraces(9)
    traces.push(state={"x": np.zeros(2)}, next_state={"x": np.ones(2)})
    gc.disable()
    try:
        batch = tj.MultiStepSampler(n=2, batch_size=2).sample(traces)
        watched = [weakref.ref(x) for x in (batch.state["x"].values, batch.state["x"].offsets)]
        watched.append(weakref.ref(transform(batch).state["x"].offsets))
        del batch
        assert [ref() for ref in watched] == [None] * 3
    finally:
        gc.enable()


def test_learning_from_an_extend_takes_little_memory(traced):
    frames, normalize = np.ones((8001, 84, 84), np.uint8), tj.Normalize()
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), None, normalize)
    trajectory.extend(state=frames[:2], next_state=frames[:2])
    tracemalloc.reset_peak()
    before = traced()[0]
    trajectory.extend(state=frames[:-1], next_state=frames[1:])
    assert traced()[1] - before < frames.nbytes / 2
    assert normalize.count == {"state": 8002}


def test_a_ragged_batch_is_refused_without_walking_its_episodes():
    traces, states = tj.CircularTraces(10**6), np.arange(10**6 + 1)
    traces.extend(state=states[:-1], next_state=states[1:])
    with pytest.raises(MemoryError, match="this batch needs"):  # a walk would take 10**12 steps
        tj.EpisodesSampler(batch_size=10**6, partial=True).sample(traces)


@pytest.mark.parametrize("n", [None, 40])
def test_the_check_on_a_batch_counts_its_scratch_space(n, traced, monkeypatch):
    traces = play(tj.CircularTraces(999), np.arange(999, dtype=np.int16))
    options = {"names": "terminated", "batch_size": 2 * 10**6 // (n or 1)}
    sampler = tj.MultiStepSampler(n=n, **options) if n else tj.BatchSampler(**options)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available", lambda: 20 * 10**6)
        with pytest.raises(MemoryError, match="this batch needs") as caught:
            sampler.sample(traces)
    counted = int(re.search(r"needs ([\d,]+)", str(caught.value))[1].replace(",", ""))
    type(sampler)(**options | {"batch_size": 1} | ({"n": n} if n else {})).sample(traces)
    tracemalloc.reset_peak()
    before = traced()[0]
    sampler.sample(traces)
    assert traced()[1] - before < 1.25 * counted


def test_extending_one_stream_does_not_grow_all_others_as_much():
    traces, states = tj.CircularTraces(None, num_envs=10_000), np.arange(1_000_001)
    traces.stream(7).extend(state=states[:-1], next_state=states[1:])
    assert len(traces) == 1_000_000
    assert traces.nbytes < 2 << 30


def test_the_check_on_compressed_memory_counts_the_whole_extend(monkeypatch):
    frames = np.zeros((10_001, 84, 84), np.uint8)
    traces = tj.CircularTraces(20_000, {"state": tj.Trace((84, 84), "uint8")}, compressed="state")
    monkeypatch.setattr(memory, "available", lambda: 100 << 20)
    with pytest.raises(MemoryError, match="extend in smaller pieces"):
        traces.extend(state=frames[:-1], next_state=frames[1:])
    assert len(traces) == 0


def test_one_streams_extend_takes_little_disk(tmp_path):
    traces = tj.CircularTraces(None, num_envs=64, directory=tmp_path)
    frames = np.zeros((1001, 84, 84), np.uint8)
    for stream in range(12):
        traces.stream(stream).extend(state=frames[:-1], next_state=frames[1:])
        disk = sum(file.stat().st_size for file in tmp_path.iterdir())
        assert disk < 3.3 * (stream + 1) * frames.nbytes


@pytest.mark.parametrize("options", [{"capacity": None}, {"capacity": 9, "compressed": "state"}])
def test_a_first_push_that_fails_for_memory_fixes_no_schema(options, monkeypatch):
    traces, frames = tj.CircularTraces(**options), np.zeros((3000, 84, 84), np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available", lambda: 10**7)
        with pytest.raises(MemoryError):
            traces.extend(state=frames, next_state=frames)
    assert traces.schema is None
    assert len(play(traces, [1, 2])) == 1


def test_a_mapped_jpeg_checkpoint_takes_a_few_private_bytes_a_picture(tmp_path):
    def held(count):
        traces = tj.CircularTraces(None, compressed={"camera": tj.JPEG()}, transitions=False)
        traces.extend(camera=np.zeros((count, 8, 8), np.uint8))
        traces.save(tmp_path / str(count))
        tracemalloc.start()
        try:
            mapped = tj.load(tmp_path / str(count), mmap=True)
            gc.collect()
            return tracemalloc.get_traced_memory()[0] / len(mapped)
        finally:
            tracemalloc.stop()

    held(9)  # numba's own memory is not to count
    assert 16 <= held(8000) < 24  # four of them are the index's
