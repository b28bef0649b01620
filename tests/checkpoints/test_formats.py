"""What earlier releases saved still opens, whole. These files are never written again."""

import pickle
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same
from . import releases
from .common import assert_same_traces, feed, filled

HERE = Path(__file__).parent


@pytest.mark.parametrize("mmap", [False, True])
def test_format_1(mmap):
    with tj.load(HERE / "format_1.safetensors", mmap=mmap) as run:
        assert_same_traces(run.traces, filled(times=43))
        assert run.traces["reward"][:3].tolist() == [34, 35, 36]
        assert repr(run.sampler) == (
            "MetaSampler(one=BatchSampler(batch_size=2), "
            "many=MultiBatchSampler(NStepBatchSampler(n=3, gamma=0.9, batch_size=3, stack=2, "
            "padding='zero'), count=2), "
            "ragged=MultiStepSampler(n=4, batch_size=2, names=('state', 'reward')), "
            "episodes=EpisodesSampler(batch_size=2, partial=True))"
        )
        controller = run.controller
        assert (controller.ratio, controller.threshold, controller.slack) == (Fraction(2, 3), 4, 99)
        assert (controller.inserted, controller.sampled) == (58, 1)
        assert [type(stage).__name__ for stage in run.transform] == [
            *("Crop", "CenterCrop", "RandomCrop", "RandomShift"),
            *("Cast", "Normalize", "ToDevice", "ScaleImage"),
        ]
        assert run.transform[5].count == {"reward": 58}
        assert next(iter(run))["many"][1].state["pixels"].shape == (3, 2, 5, 5)


def test_format_1_in_a_pickle_can_be_pushed_on():
    traces = pickle.loads((HERE / "format_1.pickle").read_bytes())
    assert_same_traces(feed(traces, 5, start=43), filled(times=48))


@pytest.mark.parametrize("mmap", [False, True])
def test_format_2(mmap):
    """Frame t is zeros but for byte t. A life was lost at frame 8, and the stack was kept."""
    run = tj.load(HERE / "format_2.safetensors", mmap=mmap)
    assert run.traces.compressed == ("state",)
    batch = run.sampler.gather(run.traces, run.sampler.eligible(run.traces))
    steps = [4, 5, 6, 7, 9, 10]
    assert_same(batch.state, np.eye(1024, dtype=np.uint8)[[[t - 1, t] for t in steps]])
    assert batch.task.tolist() == [f"ключ {t}" for t in steps]
    assert batch.terminated.nonzero()[0].tolist() == [3]
    assert run.traces["priority"].tolist() == [3, *steps]
    assert run.transform.mean["state"].tolist() == pytest.approx(
        [0.1] * 8 + [0, 0.1, 0.1] + [0] * 1013
    )


RELEASED = HERE / "released_1"
PICKLES = zipfile.Path(RELEASED / "pickles.zip")


def assert_goes_on_as_it_did(thing, name):
    expected = pickle.loads((PICKLES / f"{name}.follows").read_bytes())
    assert_same(releases.plain(releases.use(thing)), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:")
@pytest.mark.parametrize("name", [x.name for x in PICKLES.iterdir() if "." not in x.name])
def test_a_released_pickle_goes_on_with_the_same_batches(name):
    assert_goes_on_as_it_did(pickle.loads((PICKLES / name).read_bytes()), name)


@pytest.mark.parametrize("name", sorted(x.stem for x in RELEASED.glob("*.safetensors")))
def test_a_released_checkpoint_goes_on_with_the_same_batches(name):
    own = releases.own_parts() if name == "own_code" else {}
    assert_goes_on_as_it_did(tj.load(RELEASED / f"{name}.safetensors", **own), name)


def test_the_same_seeds_and_pushes_give_the_released_batches():
    for name, thing in releases.savable().items():
        assert_goes_on_as_it_did(thing, name)
