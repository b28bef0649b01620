"""Arrays and tensors give the same results, to the bit."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import trajectories as tj
from trajectories.returns import lambda_returns, retrace

from ..helpers import assert_same

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "u1", "i8"])
@pytest.mark.parametrize("shape", [(), (17,), (512,), (3, 401)])
@pytest.mark.parametrize("clip", [None, 0.7])
def test_normalize_is_its_formula(dtype, shape, clip):
    values, normalize = (9 * RNG.random((70, *shape))).astype(dtype), tj.Normalize(clip=clip)
    normalize.update(values)
    if values.dtype.kind == "f":
        values.flat[:2] = np.nan, -np.inf
    working = "f8" if values.itemsize == 8 else "f4"
    mean, scale = normalize.mean["state"], np.sqrt(normalize.variance["state"] + 1e-8)
    expected = (values.astype(working) - mean.astype(working)) / scale.astype(working)
    expected = expected if clip is None else expected.clip(-clip, clip)
    expected = expected.astype(values.dtype.name if values.dtype.kind == "f" else "f4")
    for part in (np.s_[:], np.s_[::-3], np.s_[:0], 0):
        assert_same(normalize(values[part]), expected[part])
    assert_same(normalize(tj.to_torch(values)), expected)


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(5, 70), st.integers(5, 70), st.integers(1, 3)),
    dtype=st.sampled_from(["?", "u1", "u2", "f8"]),
    amount=st.integers(0, 4),
    strided=st.booleans(),
)
def test_random_windows_of_arrays_and_tensors_are_the_same(size, dtype, amount, strided):
    images = RNG.integers(-99, 99, (6, 2, *size)).astype(dtype)[:: -1 if strided else 1]
    for make in (
        lambda: tj.RandomShift(amount, channels_last=True, seed=1),
        lambda: tj.RandomCrop(size[0] - 1, size[1] - amount, channels_last=True, seed=1),
    ):
        expected, differentiable = make()(images), tj.to_torch(images, "f8").requires_grad_()
        assert_same(make()(tj.to_torch(images)), expected)
        assert_same(make()(differentiable).detach(), expected.astype("f8"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_targets_of_arrays_and_tensors_are_the_same(dtype):
    offsets = np.cumsum([0, *RNG.integers(0, 40, 30)])
    reward, q, later, ratios = RNG.random((4, offsets[-1])).astype(dtype)
    reward = tj.Ragged(reward, offsets)
    batch = tj.Batch(reward=reward, terminated=reward.with_values(RNG.random(len(q)) < 0.05))
    for targets in (
        lambda batch: lambda_returns(batch, next_values=later, gamma=0.99, lam=0.9),
        lambda batch: retrace(batch, q=q, next_values=later, ratios=2 * ratios, gamma=0.99),
    ):
        assert_same(targets(batch), tj.to_numpy(targets(tj.to_torch(batch))))


@pytest.mark.parametrize("spoilt", [[0, 2, 9], [0, 4, 3], [1, 2, 3], [0, 1, 2]])
def test_offsets_that_were_overwritten_are_refused(spoilt):
    images = tj.Ragged(np.zeros((3, 5, 5)), [0, 1, 3])
    reward = images.with_values(np.zeros(3))
    batch = tj.Batch(state=images, reward=reward, terminated=reward)
    images.offsets[:] = spoilt
    for call in (
        images.padded,
        batch.padded,
        lambda: tj.RandomShift(1)(batch),
        lambda: lambda_returns(batch, next_values=reward, gamma=1, lam=1),
    ):
        with pytest.raises(ValueError, match="offsets must rise"):
            call()


def test_each_trace_is_padded_by_its_own_offsets_whatever_it_holds():
    batch = tj.Batch(
        state={"note": tj.Ragged(np.array([None, [1], "x"], object), [0, 1, 3])},
        strided=tj.Ragged(np.arange(8).reshape(4, 2).T[::-1], [0, 0, 2]),
    )
    padded, _ = batch.padded()
    assert padded.state["note"].tolist() == [[None, 0], [[1], "x"]]
    assert padded.strided.tolist() == [[[0] * 4] * 2, [[1, 3, 5, 7], [0, 2, 4, 6]]]


FRAMES = RNG.integers(256, size=(41, 84, 84), dtype=np.uint8)


@pytest.mark.parametrize(
    "naming", [{}, {"out_names": "moved"}, {"names": ["state", ("state", "pixels")]}]
)
@pytest.mark.parametrize(
    "before", [(), (tj.ToDevice("cpu"),), (tj.Cast("u1", names="state", out_names="same"),)]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: tj.BatchSampler(batch_size=80, stack=4, seed=0),
        lambda: tj.MultiStepSampler(n=3, batch_size=2, seed=0),
        lambda: tj.SequenceSampler(n=3, batch_size=2, seed=0),
        lambda: tj.OffsetSampler(
            offsets={"state": [0, 1], "next_state": [0]}, batch_size=2, seed=0
        ),
        lambda: tj.MultiBatchSampler(tj.BatchSampler(batch_size=2, seed=0), 2),
    ],
)
def test_a_trajectory_shifts_as_the_transform_alone_does(naming, before, make):
    def parts():
        return make(), tj.Compose(*before, tj.RandomShift(seed=0, **naming), tj.ScaleImage())

    traces = tj.CircularTraces(50)
    traces.extend(state={"pixels": FRAMES[:-1]}, next_state={"pixels": FRAMES[1:]})
    (sampler, transform), (same_sampler, same_transform) = parts(), parts()
    trajectory = tj.Trajectory(traces, same_sampler, None, same_transform)
    for _ in range(2):
        assert_same(
            tj.to_numpy(trajectory.sample()), tj.to_numpy(transform(sampler.sample(traces)))
        )


def test_a_batch_that_a_sampler_of_your_own_keeps_is_not_shifted_where_it_lies():
    class Constant:
        def sample(self, traces):
            return tj.Batch(state=kept)

    kept = FRAMES.copy()
    tj.Trajectory(tj.CircularTraces(1), Constant(), None, tj.RandomShift(seed=0)).sample()
    assert_same(kept, FRAMES)


def traced(function, images):
    return torch.jit.trace(lambda x: function(x), 0 * images, check_trace=False)(images)


def as_a_tangent(function, images):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(0 * images, images))).tangent


def mapped(function, images):
    return torch.vmap(function)(images[None])[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("run", [traced, as_a_tangent, mapped])
def test_no_kernel_hides_a_shift_from_torch(run):
    images = torch.arange(4 * 81.0).reshape(4, 9, 9)
    assert_same(run(tj.RandomShift(2, seed=0), images), tj.RandomShift(2, seed=0)(images))


def test_large_results_reuse_memory_but_never_while_they_are_held():
    scale = tj.ScaleImage()

    def held(value):
        return torch.from_numpy(scale(np.full((9, 84, 84), value, np.uint8))[1:])

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(held, range(60)))
    assert [(255 * x).round().unique().tolist() for x in results] == [[i] for i in range(60)]
    scale(FRAMES)
    tracemalloc.start()
    scale(FRAMES)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert allocated < scale(FRAMES).nbytes / 10
