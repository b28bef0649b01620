"""A checkpoint holds the moment at which `save` was called, whatever happens meanwhile."""

import contextlib
import gc
import itertools
import os
import pickle
import resource
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import trajectories as tj
from trajectories.checkpoints.container import FileWriter
from trajectories.traces.circular import store_of

from ..helpers import assert_same, ctrl_c, interrupted, play, python
from .common import assert_same_traces, feed, filled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:")


@contextlib.contextmanager
def before_each_piece(action):
    """Saves on threads of their own call `action` before they write anything more."""

    def write(writer, name, array, real=FileWriter.write):
        if threading.current_thread().name == "trajectories-save":
            action(name)
        real(writer, name, array)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileWriter, "write", write)
        yield


@contextlib.contextmanager
def slow_disk():
    """Such saves stand still until the block ends, or the event that it gives is set."""
    go_on = threading.Event()
    with before_each_piece(lambda _: go_on.wait()):
        try:
            yield go_on
        finally:
            go_on.set()


def test_it_returns_before_the_file_is_written_and_the_future_says_when_that_is(tmp_path):
    traces, path = filled(), tmp_path / "replay"
    with slow_disk():
        future = traces.save(path, wait=False)
        feed(traces, 30, start=17)
        assert isinstance(future, Future)
        assert not future.done()
        assert not future.cancel()
        assert not path.exists()
    assert future.result() is None
    assert_same_traces(tj.load(path), filled())
    assert_same_traces(traces, filled(times=47))


def test_a_failure_is_told_once_by_the_future_or_else_by_the_next_save(tmp_path):
    traces, path, notes = filled(), tmp_path / "replay", tmp_path / "notes"
    notes.write_text("keep me")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        traces.save(notes, wait=False).result()
    traces.save(notes, wait=False)
    with pytest.raises(FileExistsError, match="the save before this one"):
        traces.save(path)
    assert not path.exists()
    traces.save(path)
    assert_same_traces(tj.load(path), traces)


AT_EXIT = """
import sys, threading, numpy as np, trajectories as tj
from trajectories.checkpoints.container import FileWriter

def write(*arguments, real=FileWriter.write):
    threading.main_thread().join()
    real(*arguments)

FileWriter.write, states = write, np.ones((300, 50_000), np.uint8)
for path in sys.argv[1:]:
    traces = tj.CircularTraces(300)
    traces.extend(state=states, next_state=states)
    traces.save(path, wait=False)
"""


def test_the_interpreter_waits_at_exit_and_prints_a_failure_that_nobody_saw(tmp_path):
    (tmp_path / "notes").write_text("keep me")
    errors = python("-c", AT_EXIT, tmp_path / "replay", tmp_path / "notes").stderr
    assert errors.count("a save failed") == 1
    assert "notes exists and is not a checkpoint" in errors
    assert tj.load(tmp_path / "replay")["state"].sum() == 300 * 50_000


LATE = """
import atexit, multiprocessing, sys, trajectories as tj

traces = tj.CircularTraces(9)
traces.push(state=1, next_state=2)
child = multiprocessing.get_context("fork").Process(
    target=lambda: traces.save(sys.argv[1], wait=False)
)
child.start()
child.join()
atexit.register(traces.save, sys.argv[2], wait=False)
"""


def test_a_childs_failure_is_printed_too_and_a_save_at_exit_is_written(tmp_path):
    (tmp_path / "notes").write_text("keep me")
    errors = python("-c", LATE, tmp_path / "notes", tmp_path / "replay").stderr
    assert errors.count("a save failed") == 1
    assert tj.load(tmp_path / "replay")["state"].tolist() == [1]


@pytest.mark.parametrize("wait", [True, False])
def test_a_second_save_waits_for_the_first_so_the_newer_stays(wait, tmp_path):
    traces, path = filled(), tmp_path / "replay"
    with ThreadPoolExecutor(1) as other, slow_disk():
        first = traces.save(path, wait=False)
        second = other.submit(feed(traces, 3, start=17).save, path, wait=wait)
        with pytest.raises(TimeoutError):
            second.result(0.1)
    assert first.result(60) is None
    if not wait:
        second.result().result()
    assert_same_traces(tj.load(path), filled(times=20))


def test_a_save_that_a_later_one_has_overtaken_leaves_the_newer_file(tmp_path, monkeypatch):
    traces, path = filled(), tmp_path / "replay"

    def overtaken(turn):
        monkeypatch.undo()
        feed(traces, 3, start=17).save(path)

    monkeypatch.setattr("trajectories.traces.saving.background._Turn.wait", overtaken)
    traces.save(path)
    assert_same_traces(tj.load(path), filled(times=20))


def test_saves_of_two_traces_to_one_path_come_in_order(tmp_path):
    path = tmp_path / "replay"
    with ThreadPoolExecutor(1) as other, slow_disk():
        filled().save(path, wait=False)
        second = other.submit(filled(times=3).save, path)
        with pytest.raises(TimeoutError):
            second.result(0.1)
    second.result()
    assert_same_traces(tj.load(path), filled(times=3))


def copy_in(trajectory):
    other = tj.CircularTraces(9)
    other.extend(state=[7, 8], action=[7, 8], reward=[7, 8], next_state=[8, 9], truncated=[0, 1])
    return lambda: trajectory.traces.extend_from(other)


CHANGES = {
    "push": lambda x: lambda: x.push(state=5, action=5, reward=5, next_state=6),
    "update": lambda x: lambda: x.traces.update([3, 4], action=[-1, -2], reward=[-1, -2]),
    "drop": lambda x: lambda: x.traces.drop([4]),
    "copy": copy_in,
}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_signal_handler_saves_what_was_there_before_a_change_or_after(change, device, tmp_path):
    def make():
        sampler, traces = tj.BatchSampler(batch_size=1), tj.CircularTraces(4, device=device)
        trajectory = tj.Trajectory(traces, sampler, transform=tj.Normalize())
        for t in range(5):
            trajectory.push(state=t, action=t, reward=t, next_state=t + 1)
        return trajectory

    def contents(x):
        steps = {name: values.tolist() for name, values in x.traces[:].items()}
        return steps, x.controller.inserted, x.transform.count

    def save():  # whose thread is slow enough for the change to come first
        futures.append(trajectory.save(tmp_path / "replay", wait=False))

    before, futures = contents(trajectory := make()), []
    CHANGES[change](trajectory)()
    after = contents(trajectory)
    with before_each_piece(lambda name: name == "streams" and time.sleep(0.005)):
        for at in itertools.count(step=23 if change == "copy" else 5 if device else 1):
            if not interrupted(CHANGES[change](trajectory := make()), at, save):
                break
            futures.pop().result()
            assert contents(tj.load(tmp_path / "replay")) in (before, after), at
            assert contents(trajectory) == after, at
    assert at > 20


def test_a_copy_that_fails_does_not_make_the_next_save_wait(tmp_path, monkeypatch):
    traces, source = filled(), filled()
    monkeypatch.setattr("trajectories.traces.writing.writer.write", lambda *_: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        traces.extend_from(source)
    with ThreadPoolExecutor(1) as other, slow_disk():
        future = other.submit(traces.save, tmp_path / "replay", wait=False).result(10)
        assert not future.done()
    future.result()


def test_a_save_that_failed_does_not_keep_deleted_traces(tmp_path):
    (notes := tmp_path / "notes").write_text("keep me")
    traces = play(tj.CircularTraces(9, directory=tmp_path / "rows"), range(3))
    assert isinstance(traces.save(notes, wait=False).exception(), FileExistsError)
    for thread in threading.enumerate():
        if thread.name == "trajectories-save":
            thread.join(10)
    del traces
    gc.collect()
    assert not any((tmp_path / "rows").iterdir())


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    filled(times=3).save(path := tmp_path / "replay")
    traces, limits = filled(None, 200), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            traces.save(path, wait=False).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["replay"]
    assert_same_traces(tj.load(path), filled(times=3))


def in_a_child(action):
    """How a forked process ends that calls `action`."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(120)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("tensor", ["streams", "masses", "checksums"])
def test_a_kill_leaves_the_old_checkpoint(tensor, tmp_path):
    def die(name):
        if name == tensor:
            os.kill(os.getpid(), signal.SIGKILL)

    filled(times=3).save(path := tmp_path / "replay")
    with before_each_piece(die):
        assert in_a_child(lambda: filled().save(path, wait=False).result()) == -signal.SIGKILL
    assert_same_traces(tj.load(path), filled(times=3))


def test_a_child_that_is_forked_meanwhile_pushes_and_saves_on_its_own(tmp_path):
    traces = filled()
    with slow_disk():
        future = traces.save(tmp_path / "parent", wait=False)
        assert in_a_child(lambda: feed(traces, 30, start=17).save(tmp_path / "child")) == 0
    future.result()
    assert_same_traces(tj.load(tmp_path / "parent"), filled())
    assert_same_traces(tj.load(tmp_path / "child"), filled(times=47))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_a_ctrl_c_at_any_moment_the_next_save_still_comes_last(tmp_path):
    for at in itertools.count():
        traces, path = play(tj.CircularTraces(3), range(4)), tmp_path / str(at)
        before = set(threading.enumerate())
        with before_each_piece(lambda name: name == "streams" and time.sleep(0.05)):
            finished = not interrupted(lambda: traces.save(path, wait=False), at)  # noqa: B023
            play(traces, range(3, 7))
            traces.save(path)
        for thread in set(threading.enumerate()) - before:
            if thread.is_alive():
                thread.join()
        assert tj.load(path)["state"].tolist() == [3, 4, 5], at
        assert not store_of(traces).snapshots, at  # which would go on copying rows
        if finished:
            break
    assert at > 20


def test_a_ctrl_c_while_it_waits_for_an_earlier_save_leaves_that_one_waited_for(tmp_path):
    traces, path = filled(), tmp_path / "replay"
    with slow_disk() as go_on:
        first = traces.save(path, wait=False)
        feed(traces, 3, start=17)
        ctrl_c = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            ctrl_c.start()
            traces.save(path)
        signal.signal(signal.SIGINT, handler)
        threading.Timer(0.1, go_on.set).start()
        traces.save(path)
    first.result()
    assert_same_traces(tj.load(path), filled(times=20))


def test_a_trajectorys_counts_sampler_and_statistics_are_of_the_same_moment(tmp_path):
    sampler, traces = tj.BatchSampler(batch_size=4, seed=0), tj.CircularPrioritizedTraces(9)
    trajectory = play(tj.Trajectory(traces, sampler, None, tj.Normalize()), range(6))
    next(iter(trajectory))
    then = pickle.loads(pickle.dumps(trajectory))
    with slow_disk():
        future = trajectory.save(tmp_path / "replay", wait=False)
        for batch in play(trajectory, range(5, 30)):
            trajectory.update_priorities(batch.key, batch.reward)
    future.result()
    saved = tj.load(tmp_path / "replay")
    assert (saved.controller.inserted, saved.controller.sampled) == (5, 1)
    assert (saved.transform.count, saved.transform.mean) == ({"state": 5}, {"state": 2})
    assert_same(list(saved), list(then))


TEXT = tj.Trace((), "U9")
SCHEMA = {
    "state": {"screen": tj.Trace(32, "int64"), "camera": tj.Trace((8, 8), "uint8"), "words": TEXT},
    "latent": tj.Trace(4096, "int64"),
    "task": TEXT,
}


def steps_from(begin, count):
    """For two streams, in episodes of 10 steps. Each has 32 kB, and every kind of column."""
    numbers = 2 * np.arange(begin, begin + count + 1)[:, None] + [0, 1]
    screens = np.zeros((count + 1, 2, 32), np.int64)
    screens[..., 0] = numbers
    cameras = (numbers[..., None, None] + np.arange(64).reshape(8, 8)).astype(np.uint8)
    states = {"screen": screens, "camera": cameras, "words": numbers.astype("U9")}
    return {
        "state": {name: x[:-1] for name, x in states.items()},
        "next_state": {name: x[1:] for name, x in states.items()},
        "latent": np.repeat(numbers[:-1, :, None], 4096, axis=2),
        "task": (numbers[:-1] // 20).astype("U9"),
        "truncated": numbers[:-1] // 2 % 10 == 9,
        "priority": numbers[:-1] + 1.0,
        "where": np.ones((count, 2), bool),
    }


def contents(traces):
    return traces[:], traces["priority"], traces.episodes(), traces.max_priority, traces.cuts


@pytest.mark.parametrize(
    ("capacity", "on_disk", "change"),
    [
        (700, False, "push"),
        (700, True, "push"),
        (700, False, "update"),
        (700, False, "drop"),
        (700, True, "clear"),
        (700, False, "extend_from"),
        (None, False, "update"),
        (None, True, "clear"),
    ],
)
def test_it_is_exact_while_another_thread_laps_a_ring_of_several_pieces(
    capacity, on_disk, change, tmp_path
):
    def make(**options):
        compressed = {("state", "screen"): True, ("state", "camera"): tj.JPEG()}
        return tj.CircularPrioritizedTraces(
            schema=SCHEMA, num_envs=2, compressed=compressed, **options
        )

    traces = make(capacity=capacity, directory=tmp_path / "rows" if on_disk else None)
    traces.extend(**steps_from(0, 400))
    expected, rounds, rng = contents(traces), threading.Semaphore(0), np.random.default_rng(0)

    def go_on(number):
        steps, keys = steps_from(400 + 40 * number, 40), rng.choice(traces["key"], 9)
        traces.update_priorities(keys, np.zeros(9))
        if change == "update":
            traces.update(keys, latent=np.full((9, 4096), -1), task=[f"no {number}"] * 9)
        elif change == "drop":
            traces.drop(keys[:3])
        elif change == "clear" and number % 5 == 0:
            traces.clear()
        if change == "extend_from":
            (other := make(capacity=99)).extend(**steps)
            traces.extend_from(other)
        else:
            traces.extend(**steps)

    def actor():
        try:
            for number in range(12):  # more than a lap
                go_on(number)
                rounds.release()
        finally:
            rounds.release(999)

    def let_the_actor_get_on(name):
        for _ in range(3 * (name in ("streams", "episodes"))):
            rounds.acquire()

    with before_each_piece(let_the_actor_get_on), ThreadPoolExecutor(1) as other:
        future = traces.save(tmp_path / "replay", wait=False)
        other.submit(actor).result()
        future.result()
    assert (tmp_path / "replay").stat().st_size > 20e6
    assert_same(contents(tj.load(tmp_path / "replay")), expected)
