import copy
import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trajectories as tj

IMAGES = np.random.default_rng(0).integers(256, size=(6, 9, 9, 3), dtype=np.uint8)


def pipeline():
    transform = tj.Compose(
        tj.Crop(8, 9, top=-1, pad=True, channels_last=True),
        tj.RandomShift(2, channels_last=True),
        tj.ToDevice("auto", dtype=torch.float32, orig_device="cpu"),
        tj.ScaleImage(to_channels_first=True),
        tj.RandomCrop(6, seed=3),
        tj.CenterCrop(4, names=["state"], out_names=[("views", "small")]),
        tj.Normalize(clip=2.0),
        tj.Cast(np.float16, names="state"),
    )
    transform.update({"state": IMAGES})
    transform({"state": IMAGES})
    return transform


def through_json(transform):
    config, state = json.loads(json.dumps([transform.get_config(), transform.state_dict()]))
    assert config == transform.get_config()
    rebuilt = tj.Transform.from_config(config)
    rebuilt.load_state_dict(state)
    return rebuilt


@pytest.mark.parametrize(
    "clone", [through_json, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_exactly_as_the_original_would(clone):
    original = pipeline()
    twin = clone(original)
    assert repr(twin) == repr(original)
    for _ in range(2):
        assert torch.equal(twin({"state": IMAGES})["state"], original({"state": IMAGES})["state"])
        twin.update({"state": IMAGES // 2})
        original.update({"state": IMAGES // 2})
    assert twin[6].count == {"state": 18}


JSON = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 2, 10**400, 0.5, float("nan"), "", "state", "Crop", "cuda:9"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "a"]), inner)
    ),
    max_leaves=3,
)


def damage(data, node):
    """Replace one value, anywhere in `node`."""
    if isinstance(node, dict | list) and node and data.draw(st.integers(0, 9)):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        node[key] = damage(data, node[key])
        return node
    return data.draw(JSON)


@given(st.data())
def test_damaged_json_is_refused_cleanly_or_accepted(data):
    transform = pipeline()
    before = transform.state_dict()
    try:
        tj.Transform.from_config(damage(data, transform.get_config()))
    except (ValueError, TypeError) as error:
        assert str(error)  # noqa: PT017
    try:
        transform.load_state_dict(damage(data, pipeline().state_dict()))
    except (ValueError, TypeError):
        assert transform.state_dict() == before
    json.dumps(transform.state_dict(), allow_nan=False)


def test_only_known_classes_are_rebuilt():
    for name in ("os.system", "Transform", "Double", "TransformModule"):
        with pytest.raises(ValueError, match="must be one of"):
            tj.Transform.from_config({"type": name})
    config = {"type": "Compose", "transforms": []}
    for _ in range(2000):
        config = {"type": "Compose", "transforms": [config]}
    with pytest.raises(ValueError, match="too large"):
        tj.Transform.from_config(config)


class Double(tj.Transform):
    def apply(self, array):
        return array * 2


class Noise(Double):
    random = True


class Whole(tj.Transform):
    def __call__(self, batch):
        return tj.Batch(batch, state=batch.state + 100)


def add_one(batch):
    return tj.Batch(batch, state=batch.state + 1, next_state=batch.next_state + 1)


def clip_reward(batch):
    return tj.Batch(batch, reward=batch.reward.clip(-1, 1))


def test_own_functions_and_classes_serve_batches_and_observations():
    transform = tj.Compose(add_one, Double(), Noise(), Double(names="reward"), Whole())
    batch = transform(tj.Batch(state=np.ones(1), next_state=np.zeros(1), reward=np.ones(1)))
    assert (batch.state, batch.next_state, batch.reward) == (108, 4, 2)
    assert transform.observation(np.ones(1)) == 104


def test_a_function_that_needs_more_than_an_observation_is_named():
    with pytest.raises(tj.SchemaError, match=r"clip_reward was given a live observation.*'reward'"):
        tj.Compose(clip_reward).observation(np.ones(1))


@pytest.mark.parametrize(
    ("stage", "name", "state"), [(add_one, "add_one", None), (Double(), "Double", {})]
)
def test_own_stages_have_a_state_but_no_config(stage, name, state):
    transform = tj.Compose(tj.Crop(1), stage)
    with pytest.raises(TypeError, match=name):
        transform.get_config()
    assert transform.state_dict() == {"transforms": [{}, state]}
    transform.load_state_dict(transform.state_dict())


def test_a_compose_reads_as_a_list():
    transform = tj.Compose(tj.Crop(2, top=1))
    transform.append(tj.Compose(add_one, tj.ToDevice("cpu")))
    assert (len(transform), transform[1], len(transform[1:])) == (3, add_one, 2)
    assert (
        repr(transform)
        == "Compose(Crop(height=2, width=2, top=1), add_one, ToDevice(device='cpu'))"
    )


def test_a_module_passes_gradients_and_is_random_only_in_training():
    def build():
        return torch.nn.Sequential(tj.RandomShift(1).as_module(), torch.nn.Flatten())

    net, other, x = build(), build(), torch.rand(64, 4, 4, requires_grad=True)
    other.load_state_dict(net.state_dict())
    shifted = net(x)
    assert torch.equal(shifted, other(x))
    assert not torch.equal(shifted, x.flatten(1))
    shifted.sum().backward()
    assert x.grad.sum() == x.numel()
    assert torch.equal(net.eval()(x), x.flatten(1))


def test_threads_share_one_random_stream_without_loss():
    alone, shared = tj.RandomCrop(3, seed=0), tj.RandomCrop(3, seed=0)
    expected = sorted(alone(IMAGES[..., 0]).tobytes() for _ in range(200))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(x.tobytes() for x in pool.map(shared, [IMAGES[..., 0]] * 200)) == expected


def test_numpy_transforms_do_not_import_torch():
    program = (
        "import sys, numpy, trajectories as tj\n"
        "transform = tj.Compose(tj.RandomShift(1), tj.Normalize(), tj.Cast('float16'))\n"
        "transform.update(numpy.ones((2, 3, 3)))\n"
        "transform(numpy.ones((2, 3, 3)))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_conversions_keep_form_and_values():
    x = torch.ones(2, requires_grad=True)
    assert tj.to_torch(x) is x
    assert tj.to_torch([x, x]).requires_grad
    assert tj.to_torch([0.5]).dtype == torch.float32
    assert tj.to_torch(0.1, "float64").item() == 0.1
    ragged = tj.to_torch(tj.Ragged([1, 2], [0, 2]), torch.float16, "meta")
    assert (ragged.values.dtype, ragged.offsets.dtype) == (torch.float16, torch.int64)
    back = tj.to_numpy({"x": (x.bfloat16(), None)})["x"]
    assert (type(back[0]), back[0].tolist(), back[1]) == (np.ndarray, [1, 1], None)
    integers = [tj.to_int(value) for value in (x.sum(), np.array([[3]]), 4)]
    assert [(type(i), i) for i in integers] == [(int, 2), (int, 3), (int, 4)]
    tj.check_same_shape(x, np.zeros(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tj.check_same_shape(torch.zeros(4), torch.zeros(4, 1)), "(4,) and (4, 1)"),
        (lambda: tj.to_int(torch.zeros(2)), "shape (2,)"),
        (lambda: tj.to_int(0.5), "0.5"),
        (lambda: tj.to_int("3"), "'3'"),
        (lambda: tj.to_torch("3"), "'3'"),
    ],
)
def test_conversions_refuse_what_they_would_mangle(call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call()


def test_an_own_augmentation_of_whole_batches_is_skipped_unless_in_training():
    class Augment(Whole):
        random = True

    batch = tj.Batch(state=np.ones(1))
    assert Augment()(batch).state == 101
    assert Augment().observation(batch.state) == Augment().as_module().eval()(batch).state == 1


def test_a_functions_own_errors_are_not_taken_for_a_missing_trace():
    with pytest.raises(KeyError):
        tj.Compose(lambda batch: {}["this batch has no"]).observation(1)
    with pytest.raises(tj.SchemaError, match="live observation"):
        tj.Compose(lambda batch: tj.Batch(batch)["reward"]).observation(1)


def test_a_module_is_refused_where_it_would_neither_learn_nor_be_saved():
    module, sampler = tj.Normalize().as_module(), tj.BatchSampler(batch_size=1)
    with pytest.raises(TypeError, match=r"as_module.*Pass Normalize\(\)"):
        tj.Compose(module)
    with pytest.raises(TypeError, match="as_module"):
        tj.Trajectory(tj.CircularTraces(2), sampler, transform=module)


def test_the_json_of_checkpoints_keeps_its_form():
    transform = tj.Compose(tj.RandomShift(2, seed=0), tj.Normalize("reward"))
    transform[1].update(np.array([1.0, 3.0]))
    shift = {"type": "RandomShift", "max_shift": 2, "channels_last": False, "seed": 0}
    normalize = {"type": "Normalize", "eps": 1e-8, "clip": None, "frozen": False}
    assert transform.get_config()["transforms"] == [
        shift | {"per": "sample", "names": None, "out_names": None},
        normalize | {"mode": "standard", "restore": None, "names": ["reward"], "out_names": None},
    ]
    words = np.random.PCG64(0).state["state"]
    moments = {"path": ["reward"], "count": 2, "shape": [], "mean": [2], "variance": [1]}
    assert transform.state_dict()["transforms"] == [
        {"state": str(words["state"]), "inc": str(words["inc"])},
        {"moments": [moments]},
    ]


@pytest.mark.parametrize("index", [*range(8), slice(2)])
def test_every_transform_has_apply(index):
    stages, array = pipeline(), IMAGES if index != 6 else np.ones((2, 3, 6, 6))
    array = IMAGES[..., 0] if index in (4, 5) else array
    stage = stages[index]
    expected = copy.deepcopy(stage)(array)
    expected = expected["views"]["small"] if index == 5 else expected
    assert np.array_equal(tj.to_numpy(stage.apply(array)), tj.to_numpy(expected))


@pytest.mark.parametrize("index", [*range(8), slice(2)])
def test_a_setting_that_nothing_would_read_is_refused(index):
    with pytest.raises(AttributeError, match="no attribute 'max_shift'"):
        pipeline()[index].max_shift = 2


def test_a_compose_names_the_owner_of_frozen_and_your_own_class_is_free():
    with pytest.raises(AttributeError, match="belongs to Normalize"):
        tj.Compose(tj.Normalize()).frozen = True
    (own := Double()).factor = 3
    assert own.factor == 3


def test_a_function_may_rename_batches_and_live_observations_alike():
    def as_lerobot(batch):
        named = {f"observation.{name}": value for name, value in batch.state.items()}
        if "action" in batch:
            named |= {"action": batch.action, "action_is_pad": ~batch.valid["action"]}
        return named

    traces, pictures = tj.CircularTraces(9), IMAGES.transpose(0, 3, 1, 2)
    states = {"state": np.arange(6.0), "images.top": pictures}
    traces.extend(state=states, next_state=states, action=np.arange(6), truncated=[True] * 6)
    scale = tj.ScaleImage(names=[("state", "images.top")])
    transform = tj.Compose(tj.ToDevice("cpu"), scale, as_lerobot)
    sampler = tj.OffsetSampler(offsets={"action": range(2)}, batch_size=1)
    named = tj.Trajectory(traces, sampler, transform=transform).sample()
    step = tj.to_int(named["observation.state"])
    live = transform.observation({"state": states["state"][step], "images.top": pictures[step]})
    assert list(live) == ["observation.state", "observation.images.top"]
    assert torch.equal(live["observation.images.top"], named["observation.images.top"][0])
