"""Each transform against a model of one image, in every form that data can take."""

import copy
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj
from trajectories._util.trees import leaves

FRAME = (5, 6, 3)
KNOWN = np.random.default_rng(0).integers(256, size=(9, *FRAME), dtype=np.uint8)
LAST = {"channels_last": True}


def normalize(**naming):
    transform = tj.Normalize(**naming)
    transform.update(KNOWN)
    return transform


def crop(top, left, height, width):
    return lambda x: np.pad(x, [(9, 9), (9, 9), (0, 0)])[9 + top :, 9 + left :][:height, :width]


def shift(top, left):
    return lambda x: np.pad(x, [(1, 1), (1, 1), (0, 0)], "edge")[top:, left:][:5, :6]


# How to make the transform, and every function of one frame that it may choose for a sample.
CASES = {
    "crop": (lambda **k: tj.Crop(2, 3, 1, 2, **LAST, **k), [crop(1, 2, 2, 3)]),
    "padded": (lambda **k: tj.Crop(7, 4, -1, 4, pad=True, **LAST, **k), [crop(-1, 4, 7, 4)]),
    "outside": (lambda **k: tj.Crop(2, 2, -4, 7, pad=True, **LAST, **k), [crop(-4, 7, 2, 2)]),
    "center": (lambda **k: tj.CenterCrop(2, **LAST, **k), [crop(1, 2, 2, 2)]),
    "random": (
        lambda **k: tj.RandomCrop(4, seed=0, **LAST, **k),
        [crop(top, left, 4, 4) for top in range(2) for left in range(3)],
    ),
    "random-padded": (
        lambda **k: tj.RandomCrop(6, 5, pad=True, seed=0, **LAST, **k),
        [crop(top, left, 6, 5) for top in (-1, 0) for left in (0, 1)],
    ),
    "shift": (
        lambda **k: tj.RandomShift(1, seed=0, **LAST, **k),
        [shift(top, left) for top in range(3) for left in range(3)],
    ),
    "scale": (lambda **k: tj.ScaleImage(**k), [lambda x: (x / 255).astype("f4")]),
    "scale-first": (
        lambda **k: tj.ScaleImage(to_channels_first=True, **k),
        [lambda x: (x.transpose(2, 0, 1) / 255).astype("f4")],
    ),
    "cast": (lambda **k: tj.Cast("int16", **k), [lambda x: x.astype("i2")]),
    "normalize": (normalize, [lambda x: ((x - KNOWN.mean(0)) / KNOWN.std(0)).astype("f4")]),
}


def explains(model, given, got):
    frames = given.reshape(-1, *FRAME)
    expected = np.array([model(frame) for frame in frames])
    expected = expected.reshape(*given.shape[:-3], *expected.shape[1:])
    alike = (expected.shape, expected.dtype) == (got.shape, got.dtype)
    return alike and np.allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    lead=st.lists(st.integers(1, 3), max_size=2),
    ragged=st.booleans(),
    nested=st.booleans(),
)
def test_numpy_and_torch_agree_with_the_model_in_every_form(case, lengths, lead, ragged, nested):
    make, models = CASES[case]
    rng, offsets = np.random.default_rng(1), np.cumsum([0, *lengths])

    def images():
        count = offsets[-1] if ragged else len(lengths)
        values = rng.integers(256, size=(count, *lead, *FRAME), dtype=np.uint8)
        return tj.Ragged(values, offsets) if ragged else values

    def state():
        return {"speed": rng.random(len(lengths)), "eyes": (images(),)} if nested else images()

    def pick(trace):
        return trace["eyes"][0] if nested else trace

    batch = tj.Batch(state=state(), next_state=state(), reward=rng.random(len(lengths)))
    original, results = copy.deepcopy(batch), []
    for data in (batch, tj.to_torch(batch)):
        result = make(names=[("state", "eyes", 0)] if nested else "state")(data)
        assert type(result) is tj.Batch
        assert type(pick(result.state)) is type(pick(data.state))
        assert result.reward is data.reward
        assert not nested or result.state["speed"] is data.state["speed"]
        result = tj.to_numpy(result)
        results.append([pick(result.state), pick(result.next_state)])
        for i in range(len(lengths)):  # one model explains all of a sample's frames and steps
            pairs = [(pick(batch[name])[i], pick(result[name])[i]) for name in list(batch)[:2]]
            assert any(all(explains(model, *pair) for pair in pairs) for model in models)
    for ours, theirs in zip(*results, strict=True):
        ours, theirs = (x.values if ragged else x for x in (ours, theirs))
        assert ours.flags.c_contiguous
        assert theirs.flags.c_contiguous
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    for (_, now), (_, then) in zip(leaves(batch), leaves(original), strict=True):
        assert now.tolist() == then.tolist()


@pytest.mark.parametrize("case", CASES)
def test_an_observation_is_treated_as_state_is_and_never_at_random(case):
    make, models = CASES[case]
    middle = {"random": 1, "random-padded": 0, "shift": 4}.get(case, 0)
    transform = make(names="state")
    before = transform.state_dict()
    for x in (KNOWN[0], KNOWN):
        assert explains(models[middle], x, transform.observation(x))
    assert transform.state_dict() == before


@pytest.mark.parametrize("case", ["random", "random-padded", "shift"])
def test_every_offset_is_equally_likely(case):
    make, models = CASES[case]
    results = make()(np.broadcast_to(KNOWN[0], (9000, *FRAME)))
    counts = [(results == model(KNOWN[0])).all((1, 2, 3)).sum() for model in models]
    assert sum(counts) == 9000
    np.testing.assert_allclose(counts, 9000 / len(models), rtol=0.1)


@pytest.mark.parametrize("case", CASES)
def test_transforms_run_on_a_device_that_the_host_cannot_read(case):
    batch = tj.Batch(state=tj.Ragged(KNOWN, [0, 4, 9]), next_state=KNOWN[:2])
    expected = CASES[case][0](names="state")(batch)
    result = CASES[case][0](names="state")(tj.ToDevice("meta")(batch))
    assert result.state.values.is_meta
    assert result.state.values.shape == expected.state.values.shape


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_an_empty_batch_stays_empty(case, convert):
    make, models = CASES[case]
    result = make(names="state")(tj.Batch(state=convert(KNOWN[:0])))
    assert result.state.shape == (0, *models[0](KNOWN[0]).shape)


@pytest.mark.parametrize("case", ["random", "shift"])
@pytest.mark.parametrize("earlier", [(), [tj.ToDevice("cpu")]])
@pytest.mark.parametrize("once", [(), "next_state"])
def test_all_steps_of_a_sequence_share_one_window(case, earlier, once):
    (make, models), traces = CASES[case], tj.CircularTraces(9)
    traces.extend(state=KNOWN[:-1], next_state=KNOWN[1:])
    sampler = tj.SequenceSampler(n=3, burn_in=1, ends="pad", batch_size=40, once=once, seed=0)
    batch = tj.to_numpy(tj.Trajectory(traces, sampler, None, tj.Compose(*earlier, make())).sample())
    plain, chosen = sampler.gather(traces, batch.key), set()
    for i in range(40):
        pairs = [(plain[name][i], batch[name][i]) for name in ("state", "next_state")]
        [model] = [x for x in models if all(explains(x, *pair) for pair in pairs)]
        chosen.add(model)
    assert len(chosen) > 4


class Step(NamedTuple):
    state: np.ndarray
    reward: float


def test_dicts_tuples_and_bare_arrays_keep_their_form():
    x, crop = np.arange(9).reshape(3, 3), tj.Crop(1, top=1)
    assert crop(x) == [[3]]
    assert crop({"state": x, "note": "kept"}) == {"state": [[3]], "note": "kept"}
    assert crop((x, x + 1)) == ([[3]], [[4]])
    assert crop(Step(x, 1.0)).state == [[3]]
    assert tj.Crop(1, names=[(1, "a")])((None, {"a": x})) == (None, {"a": [[0]]})


def test_each_batch_of_a_combined_sampler_is_transformed():
    batch = tj.Batch(state=np.zeros((2, 3, 3)))
    result = tj.Compose(tj.Crop(1), tj.ToDevice("cpu"))({"actor": batch, "critic": [batch, batch]})
    assert result["actor"].state.shape == result["critic"][1].state.shape == torch.Size((2, 1, 1))


def test_out_names_write_beside_the_original_and_its_twin():
    x = np.arange(9).reshape(1, 3, 3)
    crop = tj.Crop(1, out_names="small")
    result = crop(tj.Batch(state=x, next_state=x + 1))
    assert result.state is x
    assert (result.small.item(), result.next_small.item()) == (0, 1)
    assert list(crop.observation(x)) == ["state", "small"]
    nested = tj.Crop(1, names=[("state", "a")], out_names=[("state", "b")])
    assert list(nested({"next_state": {"a": x}})["next_state"]) == ["a", "b"]


def test_naming_both_twins_changes_each_once():
    x = np.arange(9).reshape(3, 3)
    result = tj.Crop(2, top=1, names=["next_state", "state"])({"state": x, "next_state": x})
    assert result["state"].tolist() == result["next_state"].tolist() == [[3, 4], [6, 7]]


def test_an_unnamed_cast_narrows_float64_only():
    data = {"a": np.zeros(1), "b": (torch.zeros(1).double(), np.zeros(1, "i8"), np.zeros(1, "f2"))}
    dtypes = [str(leaf.dtype) for _, leaf in leaves(tj.Cast(torch.float32)(data))]
    assert dtypes == ["float32", "torch.float32", "int64", "float16"]


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-1, "uint8"), (300, "uint8"), (0.5, "int64"), (np.nan, "int32"), (2, "bool")],
)
def test_a_cast_refuses_to_mangle_a_value(convert, value, dtype):
    cast = tj.Cast(dtype, names="action")
    assert cast(convert([0.0, 1.0])).tolist() == [0, 1]
    with pytest.raises(ValueError, match=f"turn {value} in trace 'action'"):
        cast(convert([1, value]))


def test_images_are_the_last_two_axes_by_default():
    x = np.arange(2 * 3 * 5 * 6).reshape(2, 3, 5, 6)
    assert np.array_equal(tj.Crop(2, top=3, left=1)(x), x[..., 3:5, 1:3])


def test_a_depth_image_beside_a_colour_one_of_its_size_is_an_image():
    state = tj.Crop(2)({"state": {"rgb": np.zeros((2, 3, 9, 9)), "depth": np.zeros((2, 9, 9))}})
    assert state["state"]["depth"].shape == (2, 2, 2)


def test_an_observation_may_hold_the_last_reward_though_a_transform_names_that_trace():
    assert tj.Cast("int8", names="reward").observation({"reward": 0.5}) == {"reward": 0.5}


VECTORS = tj.Batch(state={"speed": np.zeros((8, 4), "f4")}, reward=np.zeros(8))
COLOUR, GREY = tj.Batch(state=KNOWN), tj.Batch(state=np.zeros((2, 4, 8, 8), "u1"))
STACKS = tj.Batch(state={"pixels": GREY.state, "speed": np.zeros((2, 4, 7), "f4")})
HINT = r"names=\[\('state', 'pixels'\)\]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tj.Crop(1, names="stat")(VECTORS), "no trace 'stat'.* 'state', 'reward'"),
        (lambda: tj.Crop(1, names=[("state", "x")]).observation(VECTORS.state), "has 'speed'"),
        (lambda: tj.RandomShift()(VECTORS), r"'state'\['speed'\] is float32 of shape \(8, 4\)"),
        (lambda: tj.Crop(1)({"state": "text"}), "takes arrays.*'text'"),
        (lambda: tj.ScaleImage()(np.zeros((2, 2))), "uint8 images.*float64"),
        (lambda: tj.Crop(2, left=3)(np.zeros((3, 4))), r"\(2, 2\) at \(0, 3\).*\(3, 4\)"),
        (lambda: tj.CenterCrop(5)(np.zeros((4, 9))), r"\(5, 5\).*\(4, 9\)"),
        (lambda: tj.RandomCrop(5)(np.zeros((9, 4))), r"\(5, 5\).*\(9, 4\)"),
        (lambda: tj.Crop(1, out_names=["a", "b"]), "one name for each"),
        (lambda: tj.Crop(1, out_names="items"), "must not hide"),
        (lambda: tj.Crop(1, out_names="discount"), "must not hide.*key, steps, discount, weight"),
        (lambda: tj.Cast("int32"), "must be a float.*names="),
        (lambda: tj.RandomShift(1)(COLOUR), "channels last.*channels_last=True"),
        (lambda: tj.Crop(4, pad=True).observation(KNOWN[0]), "channels_last=True"),
        (lambda: tj.RandomCrop(4)(COLOUR), "Pass channels_last=True"),
        (lambda: tj.Crop(2, **LAST)(GREY), "channels_last=False"),
        (lambda: tj.ScaleImage(to_channels_first=True)(GREY), "to_channels_first=False"),
        (lambda: tj.RandomShift()(STACKS), r"\(4, 7\) images of trace 'state'\['speed'\]"),
        (lambda: tj.RandomShift(1)(STACKS), r"'speed'.*stacked vectors.*names="),
        (lambda: tj.ScaleImage(names="pixels")(STACKS), HINT),
        (lambda: tj.ScaleImage(names="pixels").observation(STACKS.state), HINT),
        (lambda: tj.Transform().apply(KNOWN), r"transform\(batch\)"),
        (lambda: tj.Crop(1, names=[]), "names must be"),
        (lambda: tj.Cast("bfloat16")(np.zeros(1)), "after ToDevice"),
        (lambda: tj.Cast("object"), "dtype must be one of"),
        (lambda: tj.Compose(tj.Crop), "function of a batch"),
    ],
)
def test_bad_input_says_what_came(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
