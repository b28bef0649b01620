"""What earlier releases saved still opens, whole. These files are never written again."""

import json
import pickle
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same
from . import releases, second_release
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


@pytest.mark.parametrize("mmap", [False, True])
def test_format_3(mmap):
    """Frame t is 16 t all over. The episode of frames 4 to 7 was dropped, and the last is open."""
    run = tj.load(HERE / "format_3.safetensors", mmap=mmap)
    traces, frames = run.traces, np.indices((15, 8, 8))[0].astype(np.uint8) * 16
    assert traces.compressed == {("state", "camera"): tj.JPEG(95), ("state", "screen"): True}
    steps = [2, 8, 9, 11, 12]
    assert_same(traces["state"], {"camera": frames[steps], "screen": frames[steps]})
    assert traces["task"].tolist() == ["task 0", "task 8", "task 8", "open", "open"]
    assert (traces.max_priority, traces.locate(5).stored) == (0.5, False)
    batch = run.sampler.gather(traces, run.sampler.eligible(traces))
    assert batch.reward.tolist() == [[8, 9], [9, 9], [11, 12], [12, 12]]
    if not mmap:
        state, after = (dict.fromkeys(["camera", "screen"], frames[t]) for t in (13, 14))
        traces.push(state=state, next_state=after, reward=13, task="open")
        assert traces.episodes().steps[-1] == 3
    plain = tj.load(HERE / "format_3_plain.safetensors", mmap=mmap)
    assert (plain.transitions, plain["action"].tolist()) == (False, [1, 2, 3])


@pytest.mark.parametrize("mmap", [False, True])
def test_format_4(mmap):
    """As in format 3, with text in the state too. An epoch has given its first two steps."""
    run = tj.load(HERE / "format_4.safetensors", mmap=mmap)
    traces, frames = run.traces, np.indices((15, 8, 8))[0].astype(np.uint8) * 16

    def seen(t):
        words = np.array([f"ключ {i}" for i in range(15)], "U8")
        return {"camera": frames[t], "screen": frames[t], "words": words[t]}

    steps = np.array([2, 8, 9, 11, 12])
    assert_same((traces["state"], traces["next_state"]), (seen(steps), seen(steps + 1)))
    assert traces["task"].tolist() == ["task 0", "task 8", "task 8", "open", "open"]
    assert traces["priority"].tolist() == pytest.approx(steps + 1)
    assert (run.controller.inserted, run.transform.mean) == (10, {"reward": pytest.approx(5.8)})
    assert [batch.key.tolist() for batch in run.epoch(shuffle=False)] == [[9, 11], [12]]
    if not mmap:
        traces.push(state=seen(13), next_state=seen(14), reward=13, task="new")
        assert (traces.episodes().steps[-1], traces["task"][-1]) == (3, "new")


PICKLES = {x: zipfile.Path(HERE / x / "pickles.zip") for x in ("released_1", "released_2")}


@pytest.fixture(autouse=True)
def _n_step_sums_as_released(monkeypatch):
    """Those releases took the mean once from a sum. test_scales.py has the right values."""
    monkeypatch.setattr("trajectories.transforms.normalize._is_n_step_sum", lambda origin: False)


def assert_goes_on_as_it_did(thing, release, name):
    expected = pickle.loads((PICKLES[release] / f"{name}.follows").read_bytes())
    assert_same(releases.plain(second_release.use(thing, name)), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:")
@pytest.mark.parametrize(
    ("release", "name"),
    [(x, file.name) for x in PICKLES for file in PICKLES[x].iterdir() if "." not in file.name],
)
def test_a_released_pickle_goes_on_with_the_same_batches(release, name):
    assert_goes_on_as_it_did(pickle.loads((PICKLES[release] / name).read_bytes()), release, name)


@pytest.mark.parametrize(
    ("release", "name"),
    sorted((x.parent.name, x.stem) for x in HERE.glob("released_*/*.safetensors")),
)
def test_a_released_checkpoint_goes_on_with_the_same_batches(release, name):
    thing = tj.load(HERE / release / f"{name}.safetensors", **second_release.own_parts(name))
    assert_goes_on_as_it_did(thing, release, name)


@pytest.mark.parametrize(
    ("release", "maker"), [("released_1", releases), ("released_2", second_release)]
)
def test_the_same_seeds_and_pushes_give_the_released_batches(release, maker):
    for name, thing in maker.savable().items():
        assert_goes_on_as_it_did(thing, release, name)


@pytest.mark.parametrize("store", second_release.STORES)
def test_every_sampler_and_random_transform_draws_as_released(store):
    expected = json.loads((HERE / "released_2" / "digests.json").read_text())
    assert second_release.digests(store) == expected[store]
