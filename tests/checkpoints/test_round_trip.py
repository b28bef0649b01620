import copy
import errno
import gc
import os
import pickle
import stat

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same, play
from .common import assert_same_traces, feed, filled


def through_a_file(traces, folder, **options):
    folder.mkdir(exist_ok=True)
    traces.save(folder / "replay")
    return tj.load(folder / "replay", **options)


CLONES = {
    "file": through_a_file,
    "directory": lambda traces, folder: through_a_file(traces, folder, directory=folder / "rows"),
    "pickle": lambda traces, _: pickle.loads(pickle.dumps(traces)),
    "deepcopy": lambda traces, _: copy.deepcopy(traces),
}


def draw(traces):
    return tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=200, stack=2, seed=0).sample(traces)


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
@pytest.mark.parametrize("capacity", [24, 1000, None])
@pytest.mark.parametrize("times", [0, 3, 43])
def test_a_copy_goes_on_exactly_as_the_original(clone, capacity, times, tmp_path):
    original = filled(capacity, times)
    original.beta = 0.9
    cloned = clone(original, tmp_path)
    for traces in (original, cloned):
        feed(traces, 2, start=times)
    assert_same(draw(cloned), draw(original))
    assert_same_traces(feed(cloned, 150, times + 2), feed(original, 150, times + 2))


@pytest.mark.parametrize("capacity", [24, 1000, None])
def test_a_mapped_checkpoint_is_sampled_in_place(capacity, tmp_path):
    original = filled(capacity, 43)
    mapped = through_a_file(original, tmp_path, mmap=True)
    if os.name != "nt":  # where nothing can take the place of a mapped file
        filled(times=1).save(tmp_path / "replay")  # which replaces the file, not its bytes
    for traces in (original, mapped):
        traces.update_priorities(draw(traces).key[:3], [9, 8, 7])
    assert_same(draw(mapped), draw(original))
    assert_same_traces(through_a_file(mapped, tmp_path / "other"), original)
    with pytest.raises(RuntimeError, match="read-only"):
        feed(mapped, 1, start=43)


@pytest.mark.parametrize("mmap", [False, True])
def test_empty_streams_and_cleared_traces_round_trip(mmap, tmp_path):
    traces = tj.CircularTraces(9, num_envs=3)
    traces.push(state=[1, 2, 3], next_state=[2, 3, 4], where=[False, True, False])
    loaded = through_a_file(traces, tmp_path, mmap=mmap)
    assert tj.BatchSampler(batch_size=3, stack=2).sample(loaded).state.tolist() == [[2, 2]] * 3
    traces.clear()
    with pytest.raises(tj.NotEnoughData):
        tj.BatchSampler(batch_size=1).sample(through_a_file(traces, tmp_path / "other", mmap=mmap))


def test_large_leaves_and_long_streams_cross_the_chunks(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3001, 64, 64), dtype=np.uint8)
    traces = tj.CircularTraces(2500)
    traces.extend(state=frames[:-1], next_state=frames[1:], reward=np.arange(3000))
    for mmap in (False, True):
        assert_same_traces(through_a_file(traces, tmp_path, mmap=mmap), traces)


def test_only_stored_rows_are_written_and_safetensors_reads_them(tmp_path):
    play(tj.CircularTraces(10**6), [5, 6, 7]).save(tmp_path / "replay")
    assert (tmp_path / "replay").stat().st_size < 2000
    theirs = pytest.importorskip("safetensors.numpy")  # it has no free-threaded build
    assert theirs.load_file(tmp_path / "replay")['["state"]'].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    "name", ["marks", "checksums", "__x", "\udc80", "\0", '"]', "/etc", "dict"]
)
def test_a_name_is_only_ever_text(name, tmp_path):
    traces = tj.CircularTraces(4)
    traces.push(state={name: 1}, next_state={name: 2}, **{name.strip("_"): 3})
    assert_same_traces(through_a_file(traces, tmp_path), traces)
    assert [path.name for path in tmp_path.iterdir()] == ["replay"]


def test_progress_is_shown_only_on_request(tmp_path, capsys):
    through_a_file(filled(), tmp_path)
    assert capsys.readouterr().err == ""
    filled().save(tmp_path / "replay", progress=True)
    tj.load(tmp_path / "replay", progress=True)
    shown = capsys.readouterr().err
    assert "saving: 100%" in shown
    assert "loading: 100%" in shown


@pytest.mark.parametrize("capacity", [24, None])
def test_rows_in_a_directory_behave_alike_and_leave_nothing_behind(capacity, tmp_path):
    traces = filled(capacity, 300, directory=tmp_path)
    assert_same_traces(traces, filled(capacity, 300))
    assert len(list(tmp_path.iterdir())) == 1
    del traces
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_rows_that_cannot_fit_on_the_disk_are_refused(tmp_path):
    with pytest.raises(MemoryError, match="bytes of disk"):
        tj.CircularTraces(10**9, {"state": tj.Trace(10**7)}, directory=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_save_succeeds_where_a_directory_cannot_be_synced(tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    play(tj.CircularTraces(9), [1, 2, 3]).save(tmp_path / "replay")
    assert tj.load(tmp_path / "replay")["state"].tolist() == [1, 2]
