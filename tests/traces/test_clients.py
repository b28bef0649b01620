"""Groups of streams, and clients. Where no process is needed, a client pushes from this one."""

import contextlib
import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajectories as tj
from tests.helpers import ROOT, assert_same, ctrl_c, interrupted, play, python
from trajectories.integrations.gymnasium import Record

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="Windows has no clients"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

SCHEMA = {"state": tj.Trace((), "int64"), "reward": tj.Trace()}
CARTPOLE = {"state": tj.Trace(4), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
SAMPLER = tj.BatchSampler(batch_size=2)


@pytest.fixture
def start():
    """Starts a process, which does not outlive the test."""
    processes = []

    def start(target, *args, method="fork"):
        processes.append(multiprocessing.get_context(method).Process(target=target, args=args))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def ends_well(process):
    process.join(120)
    return process.exitcode == 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def push_until_closed(client, returned):
    with contextlib.suppress(tj.TrajectoryClosed):
        for state in itertools.count():
            client.push(state=state, reward=0, next_state=state + 1)
            returned.value = state + 1


def counter():
    return multiprocessing.RawValue("q")


def assert_same_steps(traces, expected):
    assert_same(traces[:], expected[:])
    assert_same(traces.episodes(), expected.episodes())


def record(into):
    envs = Record(gym.make_vec("CartPole-v1", 2), into)
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(100, 2)):
        envs.step(actions)
    return into


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_record_fills_a_client_and_a_group_as_it_fills_traces(start, method):
    traces, plain = (tj.CircularTraces(200 * n, CARTPOLE, num_envs=n) for n in (5, 2))
    actor = start(record, traces.client(range(3, 5)), method=method)
    record(traces.stream(range(2)))
    assert ends_well(actor)
    steps, expected = traces[:], record(plain)[:]
    assert expected.terminated.sum() > 4
    assert set(traces.episodes().stream) == {0, 1, 3, 4}
    for name in expected.keys() - {"key"}:
        assert_same(steps[name], np.concatenate([expected[name]] * 2), name)


WRITE = st.tuples(
    st.sampled_from(["push", "push", "extend", "end", "look"]),
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 2, 2, 7]),
)


@pytest.mark.filterwarnings("ignore::trajectories.BoundaryWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 30},
        {"capacity": None, "compressed": [("state", "eye")]},
        {"capacity": 30, "compressed": {("state", "eye"): tj.JPEG()}, "directory": True},
        {"capacity": 30, "device": "cpu"},
    ],
    ids=["plain", "growing", "jpeg", "device"],
)
@settings(max_examples=20)
@given(writes=st.lists(WRITE, min_size=8, max_size=25))
def test_a_client_stores_and_refuses_what_a_group_does(options, tmp_path_factory, writes):
    if "directory" in options:
        options = options | {"directory": tmp_path_factory.mktemp("rows")}
    pair = (tj.Trace(), tj.Trace((), "U3"))
    schema = {"state": {"eye": tj.Trace((8, 8), "uint8"), "pair": pair}, "reward": tj.Trace()}
    ours, theirs = (
        tj.Trajectory(tj.CircularPrioritizedTraces(schema=schema, num_envs=3, **options), SAMPLER)
        for _ in range(2)
    )

    def state(numbers):
        eye = np.broadcast_to(numbers[..., None, None] * 99, (*numbers.shape, 8, 8))
        return {"eye": eye, "pair": (numbers, numbers.astype(str))}

    def write(into, kind, seed, times):
        rng = np.random.default_rng(seed)
        lead = (times, 2) if kind == "extend" else (2,)
        where = rng.random(lead) < 0.7 if rng.random() < 0.5 else None
        if kind == "end":
            return into.end_episode(where)
        now, later, reward, terminated, truncated = rng.random((5, *lead)) < 0.2
        try:
            return getattr(into, kind)(
                state=state(now * 1),
                next_state=state(later * 1),
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                where=where,
                priority=rng.normal(0, 3, lead) if rng.random() < 0.5 else None,
            )
        except tj.SchemaError as error:
            return str(error)

    with ours, pytest.MonkeyPatch.context() as patch:
        patch.setattr("trajectories.traces.actors.inbox._MOST_ROWS", 4)
        client, group = ours.client(range(1, 3)), theirs.stream(range(1, 3))
        for kind, *rest in writes:
            if kind == "look":
                assert ours.controller.inserted == theirs.controller.inserted
            else:
                assert write(client, kind, *rest) == write(group, kind, *rest)
    assert_same_steps(ours.traces, theirs.traces)
    assert_same(ours.traces["priority"], theirs.traces["priority"])
    assert_same(ours.controller.tally, theirs.controller.tally)


def test_a_bad_push_raises_in_the_actor_and_stores_nothing(start):
    def act(one, two):
        good = {"state": [0, 0], "reward": [0, 0], "next_state": [1, 1]}
        with pytest.raises(tj.SchemaError, match=r"'state' takes shape \(2,\), but got shape \(3"):
            two.push(**good | {"state": [0, 0, 0]})
        with pytest.raises(tj.SchemaError, match="priority= needs"):
            two.push(**good, priority=[1, 1])
        with pytest.raises(tj.SchemaError, match="no num_envs"):
            one.push(state=0, reward=0, next_state=1, where=True)
        two.push(**good, truncated=[True, False])
        with pytest.raises(tj.SchemaError, match="reset step"):
            two.push(state=[1, 1], reward=[0, 1], next_state=[0, 2])
        one.extend(state=[5, 6], reward=[0, 0], next_state=[6, 7])

    traces = tj.CircularTraces(30, SCHEMA, num_envs=3)
    assert ends_well(start(act, traces.client(0), traces.client(range(1, 3))))
    assert traces["state"].tolist() == [5, 6, 0, 0]


def test_what_cannot_have_a_client_is_refused_by_name(tmp_path):
    with pytest.raises(tj.SchemaError, match=r"schema.*have none yet"):
        tj.CircularTraces(9).client(0)
    traces = tj.CircularTraces(9, SCHEMA, num_envs=3)
    for make in traces.client, traces.stream:
        with pytest.raises(IndexError, match=r"no stream 3: .* 0 to 2"):
            make(range(2, 4))
        with pytest.raises(ValueError, match="is empty"):
            make(range(0))
    for send in pickle.dumps, copy.copy, ForkingPickler.dumps:
        with pytest.raises(TypeError, match=r"args of a multiprocessing\.Process"):
            send(traces.client(0))
        gc.collect()
    traces.save(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="read-only"):
        tj.load(tmp_path / "saved", mmap=True).client(0)


def push_astray(stream):
    with pytest.raises(RuntimeError, match=r"traces\.client\(1\)"):
        play(stream, [0, 1])


def test_a_stream_in_another_process_refuses_and_names_client(start):
    stream = tj.CircularTraces(9, SCHEMA, num_envs=2).stream(1)
    assert ends_well(start(push_astray, stream))
    push_astray(pickle.loads(ForkingPickler.dumps(stream)))  # as a spawned process gets it


def test_a_stream_has_one_live_user(start, monkeypatch):
    def second(client):
        with pytest.raises(RuntimeError, match=rf"process {first.pid} is using client\(1\)"):
            play(client, [0, 1])

    def hold(client):
        play(client, [0, 1, 2])
        time.sleep(600)

    for module in "client", "inbox":
        monkeypatch.setattr(f"trajectories.traces.actors.{module}.GRACE", 0)
    traces, taken = tj.CircularTraces(30, SCHEMA, num_envs=2), r"stream 1 belongs to client\(1\)"
    client = traces.client(1)
    with pytest.raises(RuntimeError, match=taken):
        traces.client(range(2))
    first = start(hold, client)
    wait_until(lambda: len(traces) == 2)
    assert ends_well(start(second, client))
    with pytest.raises(RuntimeError, match=taken):
        traces.client(1)
    with pytest.raises(RuntimeError, match=taken):
        play(traces.stream(1), [7, 8])
    traces.push(state=[7, 7], reward=[0, 0], next_state=[8, 8], where=[True, False])

    first.kill()
    first.join()
    assert ends_well(start(play, client, [2, 3]))
    play(traces.client(1), [3, 4])
    with pytest.raises(tj.TrajectoryClosed, match="newer client"):
        play(client, [4, 5])
    assert traces["state"].tolist() == [7, 0, 1, 2, 3]
    assert traces.episodes().steps.tolist() == [1, 2, 1, 1]


def test_after_a_hundred_kills_every_write_that_returned_is_stored_and_none_is_torn(start):
    def act(client, life):
        for state in itertools.count(life * 10**6, sizes[life]):
            states = np.arange(state, state + sizes[life] + 1)[:, None].repeat(64, 1)
            if sizes[life] == 1:
                client.push(state=states[0], next_state=states[1])
            else:
                client.extend(state=states[:-1], next_state=states[1:])
            returned[life] += sizes[life]

    rng, returned = np.random.default_rng(0), multiprocessing.RawArray("q", 100)
    sizes = rng.choice([1, 1, 30, 700], 100) + (np.arange(100) % 10 == 9) * np.arange(2100, 2200)
    traces = tj.CircularTraces(None, {"state": tj.Trace(64, "int32")})
    client = traces.client(0)
    for life in range(100):
        actor = start(act, client, life)
        wait_until(lambda: returned[life])  # noqa: B023
        time.sleep(rng.random() * 0.002)
        actor.kill()
        actor.join()
        steps = traces[:]
        assert len(steps.key) - returned[life] in (0, sizes[life])
        expected = life * 10**6 + np.arange(len(steps.key))[:, None]
        assert (steps.state == expected).all()
        assert (steps.next_state == expected + 1).all()
        traces.clear()


def test_the_owner_takes_steps_in_unasked_and_an_actor_waits_while_it_cannot(start):
    traces, returned = tj.CircularTraces(100, SCHEMA), counter()
    actor = start(push_until_closed, traces.client(0), returned)
    wait_until(lambda: returned.value > 10_000)
    with traces.lock:
        newest = traces[-1].state
        wait_until(lambda: returned.value > newest + 2048)
        time.sleep(0.05)
        assert (returned.value, traces[-1].state) == (newest + 2049, newest)
    assert traces[-1].state >= newest + 2048
    del traces
    assert ends_well(actor)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_pushes_are_counted_learnt_and_saved_up_to_the_close(start, tmp_path, prefetch):
    traces, returned = tj.CircularTraces(None, SCHEMA), counter()
    with tj.Trajectory(traces, SAMPLER, None, tj.Normalize(), prefetch=prefetch) as trajectory:
        actor = start(push_until_closed, trajectory.client(0), returned)
        wait_until(lambda: returned.value > 100)
        assert len(list(itertools.islice(trajectory, 100))) == 100
        before = returned.value
        trajectory.save(tmp_path / "saved")
        saved = tj.load(tmp_path / "saved")
        assert saved.controller.inserted == len(saved.traces) >= before
    assert ends_well(actor)
    assert trajectory.controller.inserted == len(traces) == returned.value
    assert trajectory.transform.count == {"state": returned.value}
    assert trajectory.transform.mean["state"] == pytest.approx((returned.value - 1) / 2)
    assert copy.deepcopy(trajectory).controller.inserted == returned.value


def test_iteration_sees_the_episodes_that_a_client_has_just_ended():
    controller = tj.EpisodeSampleRatioController()
    trajectory = tj.Trajectory(tj.CircularTraces(9, SCHEMA), SAMPLER, controller)
    client = play(trajectory.client(0), [0, 1, 2], "terminated")
    assert len(list(trajectory)) == 1
    play(client, [5, 6]).end_episode()
    assert controller.owed() == 1


def test_a_blocking_controller_holds_an_actor_as_it_holds_a_thread(start):
    controller, returned = tj.AsyncInsertSampleRatioController(slack=3, timeout=120), counter()
    with tj.Trajectory(tj.CircularTraces(99, SCHEMA), SAMPLER, controller) as trajectory:
        actor = start(push_until_closed, trajectory.client(0), returned)
        for _ in itertools.islice(trajectory, 50):
            assert returned.value <= controller.sampled + 3
        wait_until(lambda: returned.value == 53)
    assert ends_well(actor)
    assert controller.inserted == returned.value == 53


def test_a_wait_that_times_out_raises_in_the_actor_and_stores_nothing():
    controller = tj.AsyncInsertSampleRatioController(slack=1, timeout=0.05)
    trajectory = tj.Trajectory(tj.CircularTraces(9, SCHEMA), SAMPLER, controller)
    client = trajectory.client(0)
    with pytest.raises(TimeoutError, match=r"waited 0\.05 s for a batch"):
        play(client, [0, 1, 2])
    client.end_episode()
    next(iter(trajectory))
    play(client, [5, 6])
    assert trajectory.traces["state"].tolist() == [0, 5]


def test_a_last_step_that_is_pushed_again_after_a_timeout_leaves_the_autoreset_refused():
    controller = tj.AsyncInsertSampleRatioController(slack=1, timeout=0.05)
    trajectory = tj.Trajectory(tj.CircularTraces(9, SCHEMA, num_envs=1), SAMPLER, controller)
    client, last = trajectory.client(range(1)), {"state": [1], "reward": [1], "next_state": [2]}
    client.push(state=[0], reward=[1], next_state=[1])
    with pytest.raises(TimeoutError):
        client.push(**last, truncated=[True])
    next(iter(trajectory))
    client.push(**last, truncated=[True])
    with pytest.raises(tj.SchemaError, match="autoreset"):
        client.push(state=[2], reward=[0], next_state=[7])


def test_a_client_that_is_refused_closes_no_other(start, monkeypatch):
    monkeypatch.setattr("trajectories.traces.actors.inbox.GRACE", 0)
    traces = tj.CircularTraces(30, SCHEMA, num_envs=2)
    used, _waiting = traces.client(0), traces.client(1)
    assert ends_well(start(play, used, [0, 1]))
    with pytest.raises(RuntimeError, match="stream 1 belongs"):
        traces.client(range(2))
    assert ends_well(start(play, used, [5, 6]))
    assert traces["state"].tolist() == [0, 5]


def test_a_controller_that_goes_to_other_traces_lets_go_of_those_that_had_clients(tmp_path):
    trajectory = tj.Trajectory(tj.CircularTraces(9, SCHEMA, directory=tmp_path), SAMPLER)
    play(trajectory.client(0), [0, 1, 2])
    assert (controller := trajectory.controller).inserted == 2
    del trajectory
    wait_until(lambda: gc.collect() >= 0 and not any(tmp_path.iterdir()))
    assert controller.inserted == 2


def test_the_answer_to_a_write_that_was_interrupted_is_not_taken_for_the_next(monkeypatch):
    controller = tj.AsyncInsertSampleRatioController(slack=1, timeout=0.05)
    trajectory = tj.Trajectory(tj.CircularTraces(9, SCHEMA), SAMPLER, controller)
    client = play(trajectory.client(0), [0, 1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(type(client), "_wait", lambda *_: ctrl_c())
        play(client, [1, 2])
    client.end_episode()
    assert not trajectory.traces.episodes().open.any()
    assert trajectory.traces["state"].tolist() == [0]


def test_normalize_has_learnt_every_push_that_returned_when_it_is_read_or_frozen():
    normalize, traces = tj.Normalize(), tj.CircularTraces(99, SCHEMA)
    with tj.Trajectory(traces, SAMPLER, transform=normalize) as trajectory:
        client = play(trajectory.client(0), range(4))
        assert normalize.count == {"state": 3}
        play(client, range(3, 6))
        normalize.frozen = True
        assert pickle.loads(pickle.dumps(normalize)).mean == {"state": 2}


def test_episodes_go_to_streams_without_a_client_and_a_copy_into_one_stores_nothing(monkeypatch):
    monkeypatch.setattr("trajectories.traces.address.PIECE_BYTES", 1)
    traces, other = (tj.CircularTraces(99, SCHEMA, num_envs=2) for _ in range(2))
    _client = play(traces.client(1), [0, 1])
    for into in traces, traces, other, other:
        into.add_episode(state=[5, 6, 7], reward=[0, 0])
    with pytest.raises(RuntimeError, match=r"belongs to client\(1\)"):
        traces.extend_from(other)
    assert traces.episodes().stream.tolist() == [0, 0, 1]


def record_stacks(into):
    stacks = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4, padding_type="zero")
    env = Record(stacks, into, stacked=True)
    env.reset(seed=0)
    env.step(0)


def test_other_stacks_than_an_actor_was_shown_are_refused_in_the_learner(start):
    traces = tj.CircularTraces(99, CARTPOLE)
    assert ends_well(start(record_stacks, traces.client(0)))
    for wrong in {"stack": 4}, {"stack": 2, "padding": "zero"}:
        with pytest.raises(ValueError, match="Pass stack=4, padding='zero'"):
            tj.BatchSampler(batch_size=1, **wrong).sample(traces)
    batch = tj.BatchSampler(batch_size=1, stack=4, padding="zero").sample(traces)
    assert batch.state[0].any(1).tolist() == [False, False, False, True]


def test_steps_that_the_owner_cannot_store_raise_on_both_sides_and_are_kept():
    def stage(batch):
        if full.is_set():
            raise MemoryError("no room")
        return batch

    full, traces = threading.Event(), tj.CircularTraces(9, SCHEMA)
    trajectory = tj.Trajectory(traces, SAMPLER, None, tj.Compose(stage, tj.Normalize()))
    client = trajectory.client(0)
    with traces.lock:
        full.set()
        play(client, [0, 1, 2])
    with pytest.raises(MemoryError, match="no room"):
        len(traces)
    assert len(traces) == 0  # so it can still save
    with pytest.raises(MemoryError, match=r"owner could not store.*no room"):
        play(client, [2, 3])
    full.clear()
    assert traces["state"].tolist() == [0, 1]
    play(client, [2, 3])
    assert len(traces) == 3


def test_a_cut_is_reported_in_the_owner():
    traces = tj.CircularTraces(9, SCHEMA)
    client = traces.client(0)
    with traces.lock:
        play(play(client, [0, 1]), [5, 6])
    with pytest.raises(tj.BoundaryWarning, match="was cut"):
        len(traces)
    play(client, [6, 7])
    assert traces["state"].tolist() == [0, 5, 6]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_while_the_owner_takes_steps_in_neither_loses_nor_repeats_one():
    trajectory = tj.Trajectory(tj.CircularTraces(None, SCHEMA), SAMPLER, None, tj.Normalize())
    client, misses = trajectory.client(0), 0
    for at in itertools.count():
        play(client, [at, at + 1])
        misses = 0 if interrupted(trajectory.traces.__len__, at) else misses + 1
        assert len(trajectory.traces) == trajectory.controller.inserted == at + 1
        if misses == 3:  # one may be because the thread was first
            break
    assert at > 100
    assert trajectory.transform.count == {"state": at + 1}


OWNER = """
import itertools, multiprocessing, os, sys, time
import trajectories as tj

def act(client):
    try:
        for state in itertools.count():
            client.push(state=state, next_state=state + 1)
    except tj.TrajectoryClosed:
        os.write(1, b"closed\\n")

if __name__ == "__main__":
    traces = tj.CircularTraces(100, {"state": tj.Trace((), "int64")}, num_envs=2)
    controller = tj.AsyncInsertSampleRatioController()
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), controller)
    for client in traces.client(0), trajectory.client(1):
        multiprocessing.get_context(sys.argv[1]).Process(target=act, args=[client]).start()
    while len(set(traces.episodes().stream)) < 2:
        time.sleep(0.01)
    print("running", flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize(("method", "killed"), [("fork", True), ("spawn", True), ("fork", False)])
def test_the_actors_end_with_their_owner_and_nothing_is_left(tmp_path, method, killed):
    (script := tmp_path / "owner.py").write_text(OWNER)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, script, method]
    with subprocess.Popen(command, env=environment, text=True, **pipes) as owner:
        assert owner.stdout.readline() == "running\n"
        if sys.platform == "linux":  # so Docker's small /dev/shm is no limit either
            with open(f"/proc/{owner.pid}/maps") as maps:
                assert "/dev/shm" not in maps.read()
        if killed:
            owner.send_signal(signal.SIGKILL)
        assert owner.communicate("\n", 120) == ("closed\nclosed\n", "")
    assert list(tmp_path.iterdir()) == [script]


def test_an_actor_needs_no_kernel():
    code = """
import os, trajectories as tj
from trajectories.kernels import jit
traces = tj.CircularTraces(9, {"state": tj.Trace()}, num_envs=2)
client = traces.client(range(2))
if not os.fork():
    jit._compile = None
    client.push(state=[0, 0], next_state=[1, 1], terminated=[True, False])
    client.extend(state=[[0, 1]], next_state=[[1, 2]])
    client.end_episode()
    os._exit(0)
print(os.wait()[1], len(traces))
"""
    assert python("-c", code).stdout == "0 4\n"
