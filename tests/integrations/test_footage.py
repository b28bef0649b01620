"""With `decode=False`, pictures stay in their files, and batches are those of decoded traces."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

from ..helpers import assert_same, python
from . import robots
from .robots import LENGTHS, VIDEO, counted, edit_rows, garble, picture, write_lerobot

ALL = list(range(sum(LENGTHS)))
CHUNKS = {"state": [-3, -1, 0], "action": range(4)}


def both(root, **options):
    return load_dataset(root, decode=False, **options), load_dataset(root, **options)


def top(batch):
    return counted(batch.state["images.top"])


@pytest.mark.parametrize("codec", robots.CODECS)
def test_any_choice_of_frames_equals_the_decoded_ones(tmp_path, codec, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 30, (*robots.SHAPE, 3), "u1")
    moving = lambda frame, camera: picture(frame, camera) + np.roll(noise, frame, 1)  # noqa: E731
    monkeypatch.setattr(robots, "picture", moving)
    lazy, decoded = both(write_lerobot(tmp_path, codec=codec))
    keys, rng = decoded["key"], np.random.default_rng(0)
    for chosen in [keys, *keys[:, None], *(rng.choice(keys, size) for size in range(2, 12))]:
        assert_same(lazy.at(chosen), decoded.at(chosen))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tj.BatchSampler(batch_size=9, stack=3, seed=0),
        lambda: tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=9, seed=0),
        lambda: tj.MultiStepSampler(n=3, batch_size=9, seed=0),
        lambda: tj.SequenceSampler(n=4, batch_size=9, seed=0),
        lambda: tj.OffsetSampler(offsets=CHUNKS, batch_size=9, seed=0),
        lambda: tj.EpisodesSampler(),
    ],
)
def test_every_sampler_gives_the_batches_of_decoded_traces(written, make):
    lazy, decoded = both(written, transitions=True)
    assert_same(make().sample(lazy), make().sample(decoded))


@pytest.mark.parametrize(("version", "kind"), [("v2.1", "video"), ("v3.0", "image")])
def test_the_other_arguments_mean_the_same(tmp_path, version, kind):
    options = {"episodes": [1, 3], "cameras": ["images.top"], "size": (8, 8), "transitions": True}
    lazy, decoded = both(write_lerobot(tmp_path, version, kind), **options)
    assert lazy.schema == decoded.schema
    assert_same(lazy[:], decoded[:])
    assert_same(pickle.loads(pickle.dumps(lazy))[:], decoded[:])
    assert_same(lazy.at([-1, 0]), decoded.at([-1, 0]))


def test_a_batch_decodes_only_the_packets_that_it_needs_each_once(tmp_path, decoded):
    traces = load_dataset(write_lerobot(tmp_path, codec="av1"), cameras="images.top", decode=False)
    assert not decoded
    for frames, packets in ([4], 1), ([5], 2), ([5, 4, 5, 16], 3), (ALL, len(ALL)):
        decoded.clear()  # every second frame is a keyframe
        assert top(traces.at(traces["key"][frames])) == frames
        assert len(decoded) == packets


@pytest.mark.parametrize(
    ("before", "decodes"),
    [
        ([], False),
        ([tj.ToDevice("cpu"), tj.ScaleImage(names=[("state", "images.top")])], False),
        ([tj.Cast("float64", names=[("state", "images.top"), "action"])], True),
        ([lambda batch: batch], True),
    ],
)
def test_normalize_learns_without_the_pictures_unless_a_stage_before_it_may_need_them(
    written, decoded, before, decodes
):
    traces = load_dataset(written, decode=False, transitions=True)
    normalize = tj.Normalize([("state", "state")])
    tj.Compose(*before, normalize).update(traces)
    assert bool(decoded) == decodes
    (mean,) = normalize.mean.values()
    assert mean[0] == pytest.approx(np.delete(ALL, [14, 19, 26]).mean())


def test_a_batch_is_decoded_outside_the_lock(written, monkeypatch):
    traces, real, was_free = load_dataset(written, decode=False), av.Packet, []

    def packet(size):
        (other := threading.Thread(target=len, args=[traces])).start()
        other.join(20)
        was_free.append(not other.is_alive())
        return real(size)

    monkeypatch.setattr(av, "Packet", packet)
    tj.OffsetSampler(offsets=CHUNKS, batch_size=1).sample(traces)
    assert set(was_free) == {True}


def test_threads_may_draw_at_once(written):
    traces = load_dataset(written, decode=False)
    frames = np.random.default_rng(0).choice(ALL, (40, 5))
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(traces.at, traces["key"][frames])
    assert list(map(top, batches)) == frames.tolist()


def test_updates_and_drops_work_and_go_into_a_pickle(written):
    pair = both(written)
    for traces in pair:
        traces.update(traces["key"][:2], reward=[7, 8])
        assert traces.drop(traces["key"][[7]]) == 9
    assert_same(pair[0][:], pair[1][:])
    assert_same(pickle.loads(pickle.dumps(pair[0]))[:], pair[1][:])


@pytest.mark.parametrize("transitions", [False, True])
def test_extend_from_decodes_into_traces_that_can_be_saved(written, tmp_path, transitions):
    lazy, decoded = both(written, transitions=transitions)
    copy = tj.CircularTraces(99, transitions=transitions)
    copy.extend_from(lazy)
    copy.save(tmp_path / "copy")
    assert_same(tj.load(tmp_path / "copy")[:], decoded[:])


@pytest.mark.parametrize("transitions", [False, True])
def test_prioritized_traces_can_leave_the_pictures_there_too(written, decoded, transitions):
    lazy = load_dataset(written, decode=False, transitions=transitions)
    copy = tj.CircularPrioritizedTraces(
        99, eps=0, compressed=lazy.compressed, transitions=transitions
    )
    copy.extend_from(lazy, episodes=lazy.episodes().key[1:])
    assert (len(decoded), copy.cuts) == (0, 0)
    copy.update_priorities(copy["key"], copy["action"][:, 0] == 16.5)
    assert (
        top(tj.OffsetSampler(offsets={"action": [0]}, batch_size=3, names="state").sample(copy))
        == [16] * 3
    )


def test_they_take_no_pushes_and_cannot_be_saved(written, tmp_path):
    lazy, decoded = both(written)
    step = {name: decoded[0][name] for name in decoded.schema}
    for write in (
        lambda: lazy.push(**step),
        lambda: lazy.client(0),
        lambda: lazy.extend_from(decoded),
        lambda: lazy.save(tmp_path / "file"),
        lambda: tj.Trajectory(lazy, tj.EpisodesSampler()).save(tmp_path / "file", wait=False),
    ):
        with pytest.raises(RuntimeError, match=r"images\.top.*extend_from"):
            write()
    assert_same(lazy[:], decoded[:])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["into", "jpeg", "directory"])
def test_what_would_store_the_pictures_is_refused(written, name):
    value = {"into": tj.CircularTraces(99), "jpeg": 90, "directory": "rows"}[name]
    with pytest.raises(ValueError, match=f"decode=False .*{name}="):
        load_dataset(written, decode=False, **{name: value})


def replace(path):
    robots.write_video(path, [picture(frame) for frame in range(7)])


def overwrite(path):
    """It keeps its size."""
    garble(path)
    os.utime(path, (1, 1))


def cut(path):
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize("change", [os.unlink, cut])
def test_a_missing_or_cut_video_is_named_when_the_dataset_opens(root, change):
    change(root / VIDEO)
    with pytest.raises((tj.SchemaError, OSError), match=r"episode 3 of .*001.mp4: .*(missing|cut)"):
        load_dataset(root, decode=False)


@pytest.mark.parametrize("change", [os.unlink, cut, replace, overwrite])
def test_a_video_that_has_changed_is_refused_by_a_pickle_and_by_a_batch(root, change):
    traces = load_dataset(root, decode=False)
    data, keys = pickle.dumps(traces), traces["key"]
    assert top(traces.at(keys)) == ALL
    change(root / VIDEO)
    for use in lambda: pickle.loads(data), lambda: traces.at(keys[[20]]):
        with pytest.raises((tj.SchemaError, OSError), match=r"episode 3 of .*(missing|changed)"):
            use()
    assert top(traces.at(keys[:20])) == ALL[:20]


@pytest.mark.parametrize("codec", robots.CODECS)
def test_damage_is_an_error_of_the_batches_that_meet_it_and_never_another_picture(tmp_path, codec):
    root = write_lerobot(tmp_path, codec=codec)
    sound = load_dataset(root)
    garble(root / VIDEO, 3)
    traces, refused = load_dataset(root, decode=False), []
    for key in [*sound["key"][::-1], *sound["key"]]:
        try:
            assert_same(traces.at([key]), sound.at([key]))
        except tj.SchemaError as error:
            refused.append(str(error))
    assert 0 < len(refused) <= 2 * 6
    assert all(f"episode 3 of {root / VIDEO}: the video is damaged" in text for text in refused)


def test_a_damaged_picture_in_a_table_is_an_error_of_its_batch(tmp_path):
    root, cell = write_lerobot(tmp_path, kind="image"), {"bytes": b"\x89PNG", "path": None}
    edit_rows(root / robots.DATA, lambda rows: rows[-1].update({"observation.images.top": cell}))
    traces = load_dataset(root, decode=False)
    with pytest.raises(tj.SchemaError, match=r"episode 3 of .*file-001.parquet"):
        traces[-1]
    assert top(traces[:-1]) == ALL[:-1]


def test_forked_and_spawned_workers_decode_after_their_parent_has(written, tmp_path):
    (tmp_path / "workers.py").write_text("""
import multiprocessing, sys
from trajectories.integrations.lerobot import load_dataset

def work(traces, results):
    results.put(int(traces[:].state["images.top"].sum()))

if __name__ == "__main__":
    traces = load_dataset(sys.argv[1], decode=False)
    due = int(traces[:].state["images.top"].sum())
    for method in sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())):
        context = multiprocessing.get_context(method)
        results = context.Queue()
        context.Process(target=work, args=(traces, results)).start()
        print(results.get(timeout=200) == due)
""")
    assert set(python(tmp_path / "workers.py", written).stdout.split()) == {"True"}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts files through /proc")
def test_no_file_stays_open(tmp_path):
    traces = load_dataset(write_lerobot(tmp_path, "v2.1"), decode=False)
    assert top(traces[:]) == ALL
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    assert not [x for x in map(os.path.realpath, links) if x.startswith(str(tmp_path))]
