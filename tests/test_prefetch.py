import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trajectories as tj


def build(prefetch=2, transform=None, sampler=None, controller=None):
    sampler = sampler or tj.BatchSampler(batch_size=4, seed=0)
    return tj.Trajectory(tj.CircularTraces(500), sampler, controller, transform, prefetch=prefetch)


def steps(begin, end):
    return {"state": np.arange(begin, end), "next_state": np.arange(begin, end) + 1}


def thread_of(batch):
    return threading.current_thread()


def test_with_no_push_between_them_the_batches_are_those_of_a_plain_trajectory():
    results = []
    for prefetch in (0, 3):
        with build(prefetch, tj.ToDevice("cpu")) as trajectory:
            trajectory.extend(**steps(0, 40))
            results.append([batch.state.tolist() for batch in list(trajectory)])
    assert len(results[0]) == 40
    assert results[0] == results[1]


def test_only_yielded_batches_are_counted():
    with build(controller=tj.InsertSampleRatioController(0.5, 3)) as trajectory:
        counts = []
        for i in range(7):
            trajectory.extend(**steps(i, i + 1))
            counts.append(len(list(trajectory)))
        assert (counts, trajectory.controller.sampled) == ([0, 0, 1, 0, 1, 0, 1], 3)


def test_it_works_exactly_so_far_ahead_while_the_learner_is_busy():
    made = threading.Semaphore(0)
    with build(3, lambda batch: made.release()) as trajectory:
        trajectory.extend(**steps(0, 9))
        next(iter(trajectory))
        assert all(made.acquire(timeout=30) for _ in range(4))
    assert not made.acquire(blocking=False)


def test_an_error_reaches_the_caller_once_and_costs_no_credit():
    divisor = [0]
    with build(transform=lambda batch: 1 / divisor[0]) as trajectory:
        trajectory.extend(**steps(0, 3))
        with pytest.raises(ZeroDivisionError):
            list(trajectory)
        divisor[0] = 1
        assert list(trajectory) == [1, 1, 1]


def test_having_found_nothing_earlier_does_not_hide_data_now():
    with build(sampler=tj.EpisodesSampler()) as trajectory:
        trajectory.extend(**steps(0, 3))
        assert list(trajectory) == []
        trajectory.end_episode()
        assert len(list(trajectory)) == 3


def test_batches_from_before_a_clear_or_a_replacement_are_dropped():
    with build() as trajectory:
        trajectory.extend(**steps(0, 9))
        next(iter(trajectory))
        trajectory.traces.clear()
        trajectory.extend(**steps(100, 101))
        assert next(iter(trajectory)).state.tolist() == [100] * 4
        trajectory.sampler = tj.BatchSampler(batch_size=1)
        assert next(iter(trajectory)).state.tolist() == [100]
        trajectory.transform = lambda batch: "new"
        assert next(iter(trajectory)) == "new"


def test_closing_ends_the_thread_and_later_batches_are_made_by_the_caller():
    with build(transform=thread_of) as trajectory:
        trajectory.extend(**steps(0, 2))
        thread = next(iter(trajectory))
        assert thread is not threading.current_thread()
    assert not thread.is_alive()
    trajectory.close()
    assert list(trajectory) == [threading.current_thread()]


def test_a_forgotten_trajectory_takes_its_thread_along():
    trajectory = build(transform=thread_of)
    trajectory.extend(**steps(0, 2))
    thread = next(iter(trajectory))
    del trajectory
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_several_learners_share_the_batches_of_a_blocking_controller():
    controller = tj.AsyncInsertSampleRatioController(slack=1, timeout=30)
    with ThreadPoolExecutor(3) as pool, build(controller=controller) as trajectory:
        learners = [pool.submit(list, trajectory) for _ in range(3)]
        for i in range(200):
            trajectory.extend(**steps(i, i + 1))
    batches = [batch for learner in learners for batch in learner.result()]
    assert len(batches) == controller.sampled >= 199
    assert all((batch.next_state == batch.state + 1).all() for batch in batches)


PROGRAM = """
import atexit, os, trajectories as tj
trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), prefetch=2)
trajectory.extend(state=[0, 1, 2, 3, 4], next_state=[1, 2, 3, 4, 5])
next(iter(trajectory))
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(len(list(trajectory)))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 4
atexit.register(lambda: print(len(list(trajectory))))
"""


def test_an_open_trajectory_survives_a_fork_and_lets_the_program_exit():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=100)
    assert (done.returncode, done.stdout.strip()) == (0, b"4"), done.stderr
