import itertools
import os
import random
import resource
import signal
import time

import numpy as np
import pytest

import trajectories as tj

from ..helpers import everything, interrupted, play
from .common import assert_same_traces, feed, filled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:")


def constant(value):
    traces, states = tj.CircularTraces(500), np.full((500, 4000), value, np.uint8)
    traces.extend(state=states, next_state=states)
    return traces


def test_a_killed_save_leaves_the_old_or_the_new_checkpoint(tmp_path):
    path, versions, rng, found = (
        tmp_path / "replay",
        [constant(1), constant(2)],
        random.Random(0),
        set(),
    )
    began = time.perf_counter()
    versions[0].save(path)
    duration = time.perf_counter() - began
    for kills in itertools.count():
        if kills >= 50 and found == {1, 2}:
            break
        assert kills < 500, "no save ever finished"
        if (child := os.fork()) == 0:
            try:
                for traces in itertools.cycle(versions[::-1]):
                    traces.save(path)
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0, 0.02 + 3 * min(duration, 0.05)))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        states = tj.load(path)["state"]
        assert (states.shape, states.min()) == ((500, 4000), states.max())
        found.add(states.max())


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_full_disk_leaves_the_old_checkpoint_and_no_litter(unnamed_files, tmp_path, monkeypatch):
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    filled().save(tmp_path / "replay")
    large, limits = constant(1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(tmp_path / "replay")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["replay"]
    assert_same_traces(tj.load(tmp_path / "replay"), filled())


def test_a_save_never_replaces_what_is_no_checkpoint(tmp_path):
    (tmp_path / "notes").write_text("keep me")
    (tmp_path / "link").symlink_to(tmp_path / "notes")
    for path in (tmp_path, tmp_path / "notes", tmp_path / "link"):
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            filled().save(path)
    assert (tmp_path / "link").read_text() == "keep me"


@pytest.mark.parametrize("capacity", [3, None])
@pytest.mark.parametrize("times", [1, 90])
def test_ctrl_c_at_any_moment_of_a_push_stores_all_or_nothing(capacity, times):
    def add(traces):
        if times == 1:
            return play(traces, [4, 5])
        states = np.arange(4, 4 + times)
        traces.extend(state=states, reward=states, next_state=states + 1)
        return traces

    def fresh():
        return play(tj.CircularPrioritizedTraces(capacity), range(5))

    outcomes = [fresh()["state"].tolist(), add(fresh())["state"].tolist()]
    for at in itertools.count():
        traces = fresh()
        if not interrupted(lambda: add(traces), at):  # noqa: B023
            break
        stored = traces["state"].tolist()
        assert stored in outcomes
        play(traces, [stored[-1] + 1, stored[-1] + 2])
        batch = everything(tj.BatchSampler(batch_size=1), traces)
        assert (batch.next_state == batch.state + 1).all()
    assert at > 5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_during_a_save_leaves_the_buffer_and_a_checkpoint_whole(tmp_path):
    traces, path = filled(), tmp_path / "replay"
    filled(times=3).save(path)
    for at in itertools.count(step=7):
        if not interrupted(lambda: traces.save(path), at):
            break
        assert len(tj.load(path)) in (len(filled(times=3)), len(traces))
    assert at > 50
    assert_same_traces(feed(traces, 2, 17), filled(times=19))


def test_a_new_checkpoint_keeps_the_old_ones_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    filled().save("~/replay")
    (tmp_path / "replay").chmod(0o600)
    tj.load("~/replay").save("~/replay")
    assert (tmp_path / "replay").stat().st_mode & 0o777 == 0o600
