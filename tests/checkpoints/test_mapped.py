"""Rows in a file: under `directory=`, or in a checkpoint loaded with `mmap=True`.

What Windows and macOS do differently is imitated here, so that every system tests all of it.
"""

import copy
import errno
import gc
import os
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import trajectories as tj

from ..helpers import assert_same, everything
from .common import assert_same_traces, filled


def to_a_worker(thing):
    """As `multiprocessing` hands it to a spawned process."""
    return pickle.loads(ForkingPickler.dumps(thing))


@pytest.fixture
def path(tmp_path):
    filled().save(tmp_path / "replay")
    return tmp_path / "replay"


@pytest.mark.parametrize("compressed", [(), "state"])
def test_a_worker_is_sent_no_rows_but_any_other_pickle_has_them(compressed, tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(101, 100, 100), dtype=np.uint8)
    traces = tj.CircularTraces(200, compressed=compressed)
    traces.extend(state=frames[:-1], next_state=frames[1:])
    monkeypatch.chdir(tmp_path)
    tj.Trajectory(traces, tj.BatchSampler(batch_size=4, seed=0)).save("replay")
    mapped = tj.load("replay", mmap=True)
    monkeypatch.chdir(tmp_path.parent)

    if os.name != "nt":
        mapped.save(tmp_path / "replay")
    for trajectory in (mapped, to_a_worker(mapped)):
        assert len(ForkingPickler.dumps(trajectory)) < frames[0].nbytes
    assert_same(to_a_worker(mapped).sample(), mapped.sample())
    assert_same(to_a_worker(traces)["state"], frames[:-1])

    kept, copied = pickle.dumps(mapped), copy.deepcopy(mapped)
    del mapped, trajectory
    (tmp_path / "replay").unlink()
    for trajectory in (pickle.loads(kept), to_a_worker(copied)):
        assert_same(trajectory.traces["state"], frames[:-1])


def test_a_worker_sees_what_has_changed_since_loading(path):
    mapped, sampler = tj.load(path, mmap=True), tj.BatchSampler(batch_size=64, seed=0)
    keys = sampler.eligible(mapped)
    mapped.update_priorities(keys, keys + 10)
    mapped.beta, vars(mapped)["note"] = 0.9, "as a subclass may have"
    mapped.end_episode()
    theirs = to_a_worker(mapped)
    assert_same_traces(theirs, mapped)
    assert_same(copy.copy(sampler).sample(theirs), sampler.sample(mapped))
    assert theirs.note == mapped.note
    mapped.clear()
    assert len(to_a_worker(mapped)) == 0


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nothing write over a mapped file")
def test_a_changed_file_is_noticed_on_either_side(path):
    mapped = tj.load(path, mmap=True)
    sent = ForkingPickler.dumps(mapped)
    filled(times=18).save(path.with_name("other"))
    shutil.copy(path.with_name("other"), path)
    for handing_over in (lambda: pickle.loads(sent), lambda: ForkingPickler.dumps(mapped)):
        with pytest.raises(tj.CheckpointError, match=r"replay: it has changed since it was loaded"):
            handing_over()


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses, as the next test has it")
def test_saving_over_a_mapped_checkpoint_leaves_its_traces_whole(path):
    mapped, sampler = tj.load(path, mmap=True), tj.BatchSampler(batch_size=1)
    mapped.update_priorities(sampler.eligible(mapped)[:2], [7, 8])
    expected = everything(sampler, mapped)
    mapped.save(path)
    for traces in (mapped, to_a_worker(mapped), tj.load(path)):
        assert_same(everything(sampler, traces), expected)
    filled(times=2).save(path)
    assert_same(everything(sampler, mapped), expected)


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses, as the next test has it")
def test_a_worker_still_maps_a_checkpoint_that_was_saved_again_with_its_episodes_ended(path):
    mapped, before = tj.load(path, mmap=True), path.read_bytes()
    mapped.end_episode()
    mapped.save(path)
    assert path.read_bytes() != before
    assert_same_traces(to_a_worker(mapped), mapped)


def refuse(*arguments):
    raise PermissionError(errno.EACCES, "Access is denied")


def test_where_a_mapped_checkpoint_cannot_be_replaced_the_error_says_so(path, monkeypatch):
    mapped = tj.load(path, mmap=True)
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PermissionError, match=r"mmap=True is\. Save under another name"):
        mapped.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_traces(tj.load(path), mapped)


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="it stands in for O_TEMPORARY")
def test_where_a_mapped_file_cannot_be_removed_the_system_removes_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "O_TEMPORARY", 0, raising=False)
        patch.setattr(os, "unlink", refuse)
        assert_same_traces(filled(None, 300, directory=tmp_path), filled(None, 300))
        gc.collect()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="Windows does not count a file's blocks")
@pytest.mark.parametrize("lacking", ["nothing", "the system", "the file system"])
def test_the_rows_are_reserved_whatever_lacks_the_call_for_it(lacking, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if lacking == "the system":
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    elif lacking == "the file system":
        monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    traces = tj.CircularTraces(1000, {"state": tj.Trace(5000, "uint8")}, directory=tmp_path)
    (file,) = tmp_path.iterdir()
    assert file.stat().st_blocks * 512 >= file.stat().st_size == traces.nbytes


def test_a_disk_that_fills_while_reserving_raises_and_leaves_no_file(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match="No space"):
        filled(directory=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nothing write over a mapped file")
@pytest.mark.parametrize("other", ["of the same size", "shorter"])
@pytest.mark.parametrize("user", [lambda x: x, to_a_worker])
def test_once_the_file_is_copied_over_every_call_refuses(other, user, path):
    mapped, sampler = user(tj.load(path, mmap=True)), tj.BatchSampler(batch_size=1)
    keys, epoch = sampler.sample(mapped).key, iter(sampler.epoch(mapped))
    changed = filled(times=17 if other == "of the same size" else 1)
    changed.update(changed["key"], reward=np.zeros(len(changed)))
    changed.save(source := path.with_name("other"))
    assert (source.stat().st_size == path.stat().st_size) == (other == "of the same size")
    shutil.copy(source, path)
    for call in [
        lambda: sampler.sample(mapped),
        lambda: sampler.gather(mapped, keys),
        lambda: next(epoch),
        lambda: tj.EpisodesSampler(partial=True).sample(mapped),
        lambda: mapped["reward"],
        lambda: mapped.at(keys),
        lambda: tj.CircularTraces(99).extend_from(mapped),
        lambda: mapped.save(source),
        lambda: pickle.dumps(mapped),
        mapped.episodes,
    ]:
        with pytest.raises(tj.CheckpointError, match="written over"):
            call()


def test_a_file_that_is_only_touched_can_still_be_sampled(path):
    mapped = tj.load(path, mmap=True)
    os.utime(path, (1, 1))
    assert_same_traces(mapped, filled())
    assert_same_traces(to_a_worker(mapped), filled())
