import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj

from ..checkpoints.common import put_together, take_apart
from ..helpers import assert_same, everything, interrupted, python

WIDTH = 84 * 84


def screens(count, changes, width=WIDTH, seed=0):
    """Frames of which each differs from the one before in so many random bytes."""
    rng, frames = np.random.default_rng(seed), np.zeros((count + 1, width), np.uint8)
    for t in range(count + 1):
        frames[t] = frames[t - 1]
        frames[t, rng.integers(width, size=changes)] = rng.integers(256, size=changes)
    return frames


def show(traces, frames, one_by_one=False):
    if not one_by_one:
        return traces.extend(state=frames[:-1], next_state=frames[1:]) or traces
    for t in range(len(frames) - 1):
        traces.push(state=frames[t], next_state=frames[t + 1])
    return traces


@settings(max_examples=40)
@given(
    width=st.sampled_from([32, 33, 63, 64, 71, 2041, 2048, 9001]),
    scenes=st.lists(
        st.tuples(st.integers(1, 90), st.sampled_from([0, 1, 3, 40, 9999]), st.booleans()),
        min_size=1,
        max_size=4,
    ),
    capacity=st.sampled_from([1, 7, 100, None]),
)
def test_whatever_the_frames_and_their_width_every_bit_comes_back(width, scenes, capacity):
    raw, packed = (tj.CircularTraces(capacity, compressed=names) for names in ((), "state"))
    for seed, (count, changes, one_by_one) in enumerate(scenes):
        for traces in (raw, packed):
            show(traces, screens(count, changes, width, seed), one_by_one).end_episode()
        packed = pickle.loads(pickle.dumps(packed)) if seed % 2 else packed
    for sampler in (tj.BatchSampler(batch_size=1), tj.MultiStepSampler(n=2, batch_size=1, stack=3)):
        assert_same(everything(sampler, packed), everything(sampler, raw))


def test_memory_follows_the_content_through_laps_of_the_ring():
    traces, still = tj.CircularTraces(2000, compressed="state"), screens(3000, 0)
    noise = np.random.default_rng(0).integers(256, size=(3001, WIDTH), dtype=np.uint8)
    held = []
    for frames, one_by_one in [
        (still, True),
        (noise, True),
        (still, True),
        (noise, False),
        (still, True),
    ]:
        show(traces, frames, one_by_one).end_episode()
        held.append(traces.nbytes / (2000 * WIDTH))
        assert (traces[0].state == frames[1000]).all()
    assert max(held[0], held[2], held[4]) < 0.04
    assert 1 < held[1] < 1.03


def test_a_push_that_gets_no_memory_changes_nothing(monkeypatch):
    def refuse(shape, *arguments, real=np.empty):
        if np.prod(shape) > 4 * WIDTH:
            raise MemoryError("no page")
        return real(shape, *arguments)

    frames = screens(40, 5000)
    traces = show(tj.CircularTraces(99, compressed="state"), frames[:3])
    with monkeypatch.context() as patch:
        patch.setattr(np, "empty", refuse)
        with pytest.raises(MemoryError, match="no page"):
            show(traces, frames[2:])
    assert_same(traces["state"], frames[:2])
    assert_same(show(traces, frames[2:])["next_state"], frames[1:])


def test_a_ctrl_c_while_a_page_is_added_loses_nothing():
    frames = screens(30, 200, width=256)
    for at in range(0, 10**6, 3):
        traces = show(tj.CircularTraces(4, compressed="state"), frames[:9], True)
        if not interrupted(lambda: show(traces, frames[8:21]), at):  # noqa: B023
            break
        stored = 20 if (traces[-1].state == frames[19]).all() else 8
        traces = pickle.loads(pickle.dumps(traces)) if at % 2 else traces
        assert_same(show(traces, frames[stored:], True)["state"], frames[-5:-1])
    assert at > 30


def test_threads_sample_large_batches_while_pages_come_and_go():
    frames = np.repeat(np.arange(3001, dtype=np.int32)[:, None], 2000, axis=1)
    frames[::2, 9:] = 0
    traces = show(tj.CircularTraces(50, compressed="state"), frames[:9])
    pusher = threading.Thread(target=show, args=[traces, frames[8:], True])
    pusher.start()
    for _ in range(20):
        batch = tj.BatchSampler(batch_size=200).sample(traces)
        assert_same((batch.state, batch.next_state), (frames[batch.key], frames[batch.key + 1]))
    pusher.join()


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="to True or to a JPEG"):
        tj.CircularTraces(9, compressed={"state": "jpeg"})
    traces = tj.CircularTraces(9, compressed=["picture"])
    with pytest.raises(tj.SchemaError, match="no trace 'picture'"):
        traces.push(state=0, next_state=1)
    traces.push(state=0, next_state=1, picture=np.zeros(99))
    with pytest.raises(tj.SchemaError, match="'picture' cannot be updated: it is compressed"):
        traces.update([0], picture=np.ones((1, 99)))


def test_a_checkpoint_holds_the_compressed_bytes_and_info_gives_the_ratio(tmp_path):
    traces = show(tj.CircularTraces(500, compressed="state"), screens(700, 2))
    traces.save(tmp_path / "first")
    tj.load(tmp_path / "first", mmap=True).save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert (tmp_path / "first").stat().st_size < 500 * WIDTH / 30
    assert tj.load(tmp_path / "first").nbytes < 500 * WIDTH / 30
    printed = python("-m", "trajectories", "info", tmp_path / "first").stdout
    assert 30 < float(printed.partition("compression")[2].split()[0]) < 64


@pytest.mark.parametrize("name", ['["state"]', 'sizes["state"]', 'bytes["state"]'])
def test_damaged_bytes_with_good_checksums_never_steer_a_kernel(name, tmp_path):
    """Only the bytes of a frame itself, or a gap that stays within it, can be changed unnoticed."""
    traces, frames = tj.CircularTraces(8, num_envs=2, compressed="state"), screens(6, 1, width=40)
    for stream in range(2):
        show(traces.stream(stream), frames[stream:])
    traces.save(tmp_path / "sound")
    header, tensors = take_apart((tmp_path / "sound").read_bytes())
    loaded = []
    for index in range(len(tensors[name])):
        data = bytearray(tensors[name])
        data[index] ^= 0x80
        (tmp_path / str(index)).write_bytes(put_together(header, tensors | {name: bytes(data)}))
        try:
            damaged = tj.load(tmp_path / str(index), mmap=index % 2 == 1)
        except tj.CheckpointError:
            continue
        loaded.append(index)
        assert (damaged["next_state"] != traces["next_state"]).sum(1).max() <= 1
    deltas = (len(tensors['bytes["state"]']) - 2 * 40) // 13  # of a count, a gap and a word each
    assert len(loaded) == (2 * 40 + 8 * deltas if name.startswith("bytes") else 0)
