import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import trajectories as tj
from trajectories.kernels import jit, threads

from .helpers import assert_same, play, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:")


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(6) as executor:
        yield executor
    sys.setswitchinterval(interval)


def test_no_batch_ever_holds_a_torn_step(pool):
    """A step's every value follows from its stream and its time. Episodes have five steps."""
    traces, stop = tj.CircularPrioritizedTraces(4 * 9, num_envs=4), threading.Event()

    def push(stream):
        t = 0
        while not stop.is_set():
            value = np.full(4, 4 * t + stream)
            state = np.repeat(value[:, None], 40, axis=1)
            ends, where = np.full(4, t % 5 == 4), np.arange(4) == stream
            traces.push(
                state=state,
                next_state=state + 4,
                action=-value,
                reward=np.full(4, t % 5 + 1),
                terminated=ends,
                where=where,
            )
            t += 1
        return t

    def sample(seed):
        sampler = tj.NStepBatchSampler(n=2, gamma=1, batch_size=250, stack=3, seed=seed)
        done, seen = 0, set()
        while done < 500_000:
            try:
                batch = sampler.sample(traces)
            except tj.NotEnoughData:
                continue
            value, age = -batch.action, -batch.action // 4 % 5
            for stacks, ahead in ((batch.state, 0 * age), (batch.next_state, batch.steps)):
                back = np.minimum([2, 1, 0], (age + ahead)[:, None])
                assert (stacks == (value[:, None] + 4 * (ahead[:, None] - back))[..., None]).all()
            assert (batch.reward == age + 1 + (batch.steps == 2) * (age + 2)).all()
            assert (batch.terminated == (age + batch.steps == 5)).all()
            assert ((batch.weight > 0) & (batch.weight <= 1)).all()
            traces.update_priorities(batch.key, value % 7)
            done += len(value)
            seen.update(value.tolist())
        return len(seen)

    pushers = [pool.submit(push, stream) for stream in range(4)]
    try:
        seen = list(pool.map(sample, range(2)))
    finally:
        stop.set()
    assert min(seen) > 100, "the ring must turn while it is sampled"
    assert min(pusher.result() for pusher in pushers) > 9
    assert traces.cuts == 0


def frames():
    traces, states = tj.CircularTraces(300), np.repeat(np.arange(301), 1000).reshape(301, 1000)
    traces.extend(state=states[:-1], next_state=states[1:], reward=np.arange(300))
    return traces


def check_large_batch(traces, kind=tj.BatchSampler, **options):
    """Big enough to be shared among threads. Returns the keys."""
    batch = kind(batch_size=201, stack=2, seed=0, **options).sample(traces)
    state, time = (getattr(batch[name], "values", batch[name]) for name in ("state", "reward"))
    assert (state == np.maximum(time[:, None] - [1, 0], 0)[..., None]).all()
    return batch.key.tolist()


def test_large_gathers_are_right_from_several_threads_at_once(pool):
    buffers = [frames() for _ in range(3)]
    list(pool.map(check_large_batch, buffers * 4))
    check_large_batch(buffers[0], tj.MultiStepSampler, n=3)


def test_batches_do_not_depend_on_the_thread_count():
    code = "from tests.test_threads import *; print(check_large_batch(frames()))"
    printed = {python("-c", code, NUMBA_NUM_THREADS=count).stdout for count in "14"}
    assert printed == {f"{check_large_batch(frames())}\n"}


def in_a_fork(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def test_a_forked_child_samples_while_its_parent_keeps_the_traces_busy(pool):
    traces, stop = frames(), threading.Event()
    check_large_batch(traces)

    def keep_busy():
        sampler = tj.BatchSampler(batch_size=500)
        while not stop.is_set():
            sampler.sample(traces)

    busy = pool.submit(keep_busy)
    try:
        assert [in_a_fork(check_large_batch, traces) for _ in range(5)] == [0] * 5
    finally:
        stop.set()
    busy.result()


def test_a_forked_child_is_kept_from_its_parents_mapped_rows(tmp_path):
    traces = play(tj.CircularTraces(9, directory=tmp_path), [1, 2])

    def push():
        with pytest.raises(RuntimeError, match="forked"):
            play(traces, [2, 3])

    assert in_a_fork(push) == 0
    assert_same(traces["state"], np.array([1]))


def test_a_forked_child_may_close_a_prefetching_trajectory_of_mapped_rows(tmp_path):
    traces = tj.CircularTraces(9, directory=tmp_path)
    with play(tj.Trajectory(traces, tj.BatchSampler(batch_size=1), prefetch=2), [1, 2]) as parent:
        assert len(list(parent)) == 1
        assert in_a_fork(parent.close) == 0


def test_a_child_that_is_forked_while_a_kernel_is_compiled_can_compile_its_own(pool):
    def compile_slowly():
        with jit.BUILDING, global_compiler_lock:
            begun.set()
            time.sleep(0.3)

    begun = threading.Event()
    busy = pool.submit(compile_slowly)
    begun.wait()
    assert in_a_fork(global_compiler_lock(int)) == 0
    busy.result()


def blocking(sampler=None, num_envs=None, **settings):
    controller = tj.AsyncInsertSampleRatioController(**{"timeout": 60} | settings)
    sampler = sampler or tj.BatchSampler(batch_size=2)
    return tj.Trajectory(tj.CircularTraces(99, num_envs=num_envs), sampler, controller)


def test_a_blocking_controller_holds_actors_and_learner_within_the_band(pool):
    trajectory = blocking(num_envs=3, ratio=0.5, threshold=10, slack=4)
    controller = trajectory.controller

    def act(stream):
        with pytest.raises(tj.TrajectoryClosed):  # noqa: PT012
            while True:
                trajectory.push(state=[0] * 3, next_state=[0] * 3, where=np.arange(3) == stream)

    actors = [pool.submit(act, stream) for stream in range(3)]
    with trajectory:
        for count, _ in enumerate(trajectory, 1):
            assert 0 <= (controller.inserted - 10) // 2 + 1 - count <= 4
            if count == 1000:
                trajectory.close()
    assert controller.sampled == 1000
    assert [actor.result(60) for actor in actors] == [None] * 3


def test_actors_go_on_while_the_learner_has_nothing_to_draw(pool):
    with blocking(tj.EpisodesSampler(), slack=1) as trajectory:
        actor = pool.submit(play, trajectory, range(30), "terminated")
        assert next(iter(trajectory)).steps.tolist() == [29]
        actor.result(60)


def test_closing_releases_a_waiting_learner(pool):
    with blocking() as trajectory:
        learner = pool.submit(list, trajectory)
        play(trajectory, range(20))  # more than the slack, so the learner is running
    assert 3 <= len(learner.result(60)) <= 19


def test_waits_time_out_and_lose_nothing():
    trajectory = blocking(slack=2, timeout=0.01)
    with pytest.raises(TimeoutError, match="for a push"):
        next(iter(trajectory))
    with pytest.raises(TimeoutError, match="for a batch"):
        play(trajectory, range(9))
    assert (len(trajectory.traces), trajectory.controller.inserted) == (2, 2)


def test_settings_that_would_deadlock_are_refused():
    with pytest.raises(ValueError, match="deadlock"):
        blocking(slack=0)


def test_a_fork_waits_out_a_sampler_that_reads_two_buffers(pool):
    buffers, stop = [play(tj.CircularTraces(9), [1, 2]) for _ in range(2)], threading.Event()

    class Other:
        def sample(self, traces):
            stop.wait(0.005)
            return len(buffers[traces is buffers[0]])

    def keep_busy(traces):
        while not stop.wait(0.001):
            tj.MetaSampler(other=Other()).sample(traces)

    for traces in buffers:  # in one of the two, the fork takes the locks in the opposite order
        stop.clear()
        busy = pool.submit(keep_busy, traces)
        try:
            assert [in_a_fork(len, traces) for _ in range(3)] == [0] * 3
        finally:
            stop.set()
        busy.result()


def test_a_signal_handler_may_close_a_prefetching_trajectory_during_a_push():
    entered = threading.Event()

    class Closing:  # converted under the traces' lock, where a handler could run too
        def __array__(self, dtype=None, copy=None):
            entered.set()
            trajectory.close()
            return np.array(3)

    def slow(batch):
        entered.wait(0.2)
        return batch

    sampler = tj.BatchSampler(batch_size=1)
    trajectory = play(tj.Trajectory(tj.CircularTraces(9), sampler, None, slow, prefetch=3), [1, 2])
    next(iter(trajectory))
    trajectory.push(state=2, reward=0, next_state=Closing())
    assert len(list(trajectory)) == 1


def test_no_push_comes_between_the_calls_of_a_users_own_sampler(pool):
    class Oldest:
        steps = tj.BatchSampler(batch_size=1)

        def sample(self, traces):
            keys = self.steps.eligible(traces)[:1]
            stop.wait(0.001)
            return self.steps.gather(traces, keys)

    def push():
        while not stop.is_set():
            play(trajectory, [0, 0])

    trajectory, stop = (
        play(tj.Trajectory(tj.CircularTraces(3), Oldest()), [0, 0]),
        threading.Event(),
    )
    pusher = pool.submit(push)
    try:
        keys = {trajectory.sample().key.item() for _ in range(50) if not stop.wait(0.001)}
        with trajectory.traces.lock, trajectory.traces.lock:
            Oldest().sample(trajectory.traces)
    finally:
        stop.set()
    pusher.result()
    assert len(keys) > 5


def test_a_thread_that_holds_the_lock_never_waits_for_another():
    with (
        blocking() as trajectory,
        trajectory.traces.lock,
        pytest.raises(RuntimeError, match="lock"),
    ):
        play(trajectory, [1, 2])
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), prefetch=2)
    with trajectory, trajectory.traces.lock:
        assert len(list(play(trajectory, [1, 2]))) == 1


def test_a_subclass_may_have_a_lock_of_its_own():
    traces = type("Mine", (tj.CircularTraces,), {})(9)
    traces.lock = threading.Lock()
    with traces.lock:
        assert play(traces, [1, 2])["state"].tolist() == [1]


def test_shared_work_is_done_exactly_once():
    """With the GIL any way to hand out pieces passes, so this also runs on free-threaded Python."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    for _ in range(20 if has_gil else 2000):
        done = []
        threads.share(lambda low, high: done.append(low), 999, 999 * threads.WORTHWHILE)  # noqa: B023
        assert sorted(done) == list(range(999))
