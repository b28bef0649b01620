"""Pictures as JPEG give what raw traces of the same decoded pictures would."""

import gc
import itertools
import pickle
import threading

import numpy as np
import pytest
import simplejpeg

import trajectories as tj

from ..helpers import assert_same, everything, interrupted

SAMPLERS = [
    tj.NStepBatchSampler(n=2, gamma=0.5, stack=3, padding="zero", batch_size=1),
    tj.MultiStepSampler(n=3, batch_size=1),
    tj.SequenceSampler(n=3, burn_in=1, ends="pad", stack=2, batch_size=1),
    tj.OffsetSampler(offsets={("state", "camera"): [-1, 0], "next_state": 1}, batch_size=1),
]
CAMERAS = {("state", "camera"): tj.JPEG(), "depth": tj.JPEG(50)}


def picture(number, shape=(3, 16, 24)):
    return np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)


def decoded(frame, quality=90):
    if frame.ndim == 2:
        code = simplejpeg.encode_jpeg(frame[..., None], quality, "GRAY", "Gray", False)
        return simplejpeg.decode_jpeg(code, "GRAY")[..., 0]
    code = simplejpeg.encode_jpeg(frame.transpose(1, 2, 0).copy(), quality, "RGB", "420", False)
    return simplejpeg.decode_jpeg(code).transpose(2, 0, 1)


def step(t, lossy=lambda frame, quality=90: frame):
    return {
        "state": {"camera": lossy(picture(t)), "joints": np.float32([t] * 16)},
        "depth": lossy(picture(t, (8, 8)), 50),
        "reward": t,
        "next_state": {"camera": lossy(picture(t + 1)), "joints": np.float32([t + 1] * 16)},
        "terminated": t % 5 == 4,
    }


def assert_alike(traces, raw):
    for sampler in SAMPLERS:
        assert_same(everything(sampler, traces), everything(sampler, raw))


@pytest.mark.parametrize("capacity", [None, 24])
@pytest.mark.parametrize("on_disk", [False, True])
def test_pushes_streams_drops_and_resumes_equal_raw_traces(capacity, on_disk, tmp_path):
    directory = tmp_path / "rows" if on_disk else None
    ways = {"state": True} | CAMERAS
    traces = tj.CircularPrioritizedTraces(
        capacity, num_envs=2, compressed=ways, directory=directory
    )
    raw = tj.CircularPrioritizedTraces(capacity, num_envs=2)
    for t, (into, lossy) in itertools.product(range(18), [(0, None), (1, decoded)]):
        both = [step(x, *[lossy] * into) for x in (t, t + 101)]
        pair = tj.concatenate([{k: _lead(x) for k, x in each.items()} for each in both])
        [traces, raw][into].push(**pair, where=[True, t < 16])
        if into and t % 6 == 5:
            traces.save(tmp_path / "replay")
            assert_alike(tj.load(tmp_path / "replay", mmap=True), raw)
            traces = tj.load(tmp_path / "replay", directory=directory)
    assert (traces.cuts, traces.compressed) == (0, ways)
    for each in (traces, raw):
        each.drop(each["key"][3])
    assert_alike(traces, raw)
    assert_alike(pickle.loads(pickle.dumps(traces)), raw)


def _lead(value):
    return {k: x[None] for k, x in value.items()} if type(value) is dict else np.array([value])


@pytest.mark.parametrize("shape", [(9, 7), (1, 9, 7), (9, 7, 1), (3, 9, 7), (9, 7, 3)])
def test_every_layout_keeps_its_pixels_in_place(shape):
    frame = (np.indices(shape).sum(0) * 9).astype(np.uint8)
    traces = tj.CircularTraces(3, compressed={"state": tj.JPEG(100)}, transitions=False)
    traces.add_episode(state=[frame] * 9)  # which laps the ring
    assert np.abs(traces["state"].astype(int) - frame).max() <= 3


def test_a_step_follows_if_the_pushed_frames_are_equal():
    traces = tj.CircularTraces(9, compressed=CAMERAS)
    traces.push(**step(0))
    (copy := tj.CircularTraces(9, compressed=CAMERAS)).extend_from(traces)
    for each in (copy, pickle.loads(pickle.dumps(copy))):
        each.push(**step(1))
        with pytest.warns(tj.BoundaryWarning, match="camera"):
            each.push(**step(2, decoded))
        assert each.episodes().steps.tolist() == [2, 1]


def test_each_frame_is_encoded_once_and_decoded_once_a_batch_outside_the_lock(monkeypatch):
    calls, free = [], []

    def is_free():
        if taken := copy.lock.acquire(False):
            copy.lock.release()
        free.append(taken)

    def counted(function):
        def call(*arguments, **keywords):
            calls.append(function.__name__)
            (thread := threading.Thread(target=is_free)).start()
            thread.join()
            return function(*arguments, **keywords)

        monkeypatch.setattr(simplejpeg, function.__name__, call)

    counted(simplejpeg.encode_jpeg), counted(simplejpeg.decode_jpeg)
    traces, copy = (tj.CircularTraces(9, compressed={"state": tj.JPEG()}) for _ in range(2))
    traces.add_episode(state=[picture(t) for t in range(4)])
    copy.extend_from(pickle.loads(pickle.dumps(traces)))
    assert calls == ["encode_jpeg"] * 4
    calls.clear(), free.clear()
    sampler = tj.MetaSampler(only=tj.BatchSampler(batch_size=99, stack=4, seed=0))
    tj.Trajectory(copy, sampler).sample()
    assert (calls, free) == (["decode_jpeg"] * 4, [True] * 4)


def test_another_quality_is_encoded_again():
    traces, other = (tj.CircularTraces(9, compressed={"state": tj.JPEG(q)}) for q in (90, 30))
    traces.add_episode(state=[picture(0), picture(1)])
    other.extend_from(traces)
    assert_same(other["next_state"][0], decoded(decoded(picture(1)), 30))


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: code[: len(code) // 2],
        lambda code: b"",
        lambda code: bytes(len(code)),
        lambda code, real=simplejpeg.encode_jpeg: real(picture(0, (64, 64, 3))),
        lambda code, real=simplejpeg.encode_jpeg: real(picture(0, (24, 16, 3))),
    ],
)
def test_a_damaged_frame_is_an_error(damage, monkeypatch):
    real = simplejpeg.encode_jpeg
    monkeypatch.setattr(simplejpeg, "encode_jpeg", lambda *x, **y: damage(real(*x, **y)))
    traces = tj.CircularTraces(9, compressed=CAMERAS)
    traces.push(**step(0))
    with pytest.raises(ValueError, match=r"trace 'state'\['camera'\] is damaged"):
        traces["state"]


@pytest.mark.parametrize("trace", [tj.Trace((8, 8)), tj.Trace((4, 8, 8), "u1"), tj.Trace(64, "u1")])
def test_what_is_no_picture_is_refused(trace):
    with pytest.raises(tj.SchemaError, match=r"'state'.*JPEG takes uint8"):
        tj.CircularTraces(9, {"state": trace}, compressed={"state": tj.JPEG()})


def test_normalize_learns_from_the_pushed_frames():
    normalize, traces = tj.Normalize("depth"), tj.CircularTraces(9, compressed=CAMERAS)
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), None, normalize)
    for t in range(3):
        trajectory.push(**step(t))
    assert np.allclose(normalize.mean["depth"], np.mean([step(t)["depth"] for t in range(3)], 0))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_leaves_a_step_with_its_frames_or_no_step():
    first, second, wanted = step(0), step(1), decoded(picture(2))
    for at in itertools.count(step=5):
        traces = tj.CircularTraces(9, compressed=CAMERAS)
        traces.push(**first)
        if not interrupted(lambda: traces.push(**second), at):  # noqa: B023
            break
        if len(traces) == 1:
            traces.push(**second)
        assert_same(traces["next_state"]["camera"][1], wanted)
        assert traces.cuts == 0
    assert at > 50


@pytest.mark.parametrize("way", [True, tj.JPEG()])
def test_the_files_of_a_directory_go_as_the_ring_comes_round(way, tmp_path):
    traces = tj.CircularTraces(20, compressed={"state": way}, directory=tmp_path)
    for t in range(600):
        traces.push(state=picture(t, (64, 64)), next_state=picture(t + 1, (64, 64)))
    assert 0 < traces.nbytes < sum(file.stat().st_size for file in tmp_path.iterdir()) < 800_000
    del traces
    gc.collect()
    assert not list(tmp_path.iterdir())
