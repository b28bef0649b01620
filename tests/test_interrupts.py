"""After a Ctrl-C at any moment, everything goes on working, with the counts right."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import trajectories as tj

from .helpers import interrupted, play

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def at_every_moment(make, act, check, stride=1):
    act(make())  # so that nothing is left to compile
    for at in itertools.count(step=stride):
        thing = make()
        finished = not interrupted(lambda: act(thing), at)  # noqa: B023
        with ThreadPoolExecutor(1) as other:  # a lock that was left held stops another thread
            other.submit(check, thing).result(60)
        if finished:
            assert at > 3
            return


@pytest.mark.parametrize(
    "transform", [lambda: None, tj.Normalize, lambda: tj.Compose(lambda x: x, tj.Normalize())]
)
@pytest.mark.parametrize("method", ["push", "extend"])
@pytest.mark.parametrize("before", [0, 3])
def test_a_step_is_stored_counted_and_learnt_or_none_of_these(transform, method, before):
    def make():
        sampler = tj.BatchSampler(batch_size=1)
        return play(
            tj.Trajectory(tj.CircularTraces(None), sampler, None, transform()), range(before + 1)
        )

    def act(trajectory):
        value = before if method == "push" else np.array([before])
        getattr(trajectory, method)(state=value, reward=value, next_state=value + 1)

    def check(trajectory):
        stored = len(trajectory.traces)
        assert stored in (before, before + 1)
        play(trajectory, [stored, stored + 1])
        assert trajectory.controller.inserted == len(trajectory.traces) == stored + 1
        if trajectory.transform is not None:
            normalize = tj.Compose(trajectory.transform)[-1]
            assert (normalize.count, normalize.mean) == (
                {"state": stored + 1},
                {"state": stored / 2},
            )

    at_every_moment(make, act, check, stride=1 if before else 7)


def test_an_episode_is_ended_and_counted_or_neither():
    def make():
        controller = tj.EpisodeSampleRatioController()
        return play(tj.Trajectory(tj.CircularTraces(9), tj.EpisodesSampler(), controller), [1, 2])

    def check(trajectory):
        assert trajectory.controller.inserted == len(trajectory.sampler.eligible(trajectory.traces))

    at_every_moment(make, lambda trajectory: trajectory.end_episode(), check)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loop_counts_the_batches_that_it_yielded_and_gives_the_rest_later(prefetch, tmp_path):
    def make():
        sampler = tj.BatchSampler(batch_size=1)
        return play(tj.Trajectory(traces, sampler, prefetch=prefetch), range(4)), []

    def act(thing):
        thing[1].extend(thing[0])

    def check(thing):
        with thing[0] as trajectory:
            assert trajectory.controller.sampled == len(thing[1])
            trajectory.save(tmp_path / "replay")
            assert len(thing[1] + list(trajectory)) == 3

    traces = tj.CircularTraces(9)
    with pytest.warns(tj.BoundaryWarning):
        at_every_moment(make, act, check)


def test_a_gather_among_threads_leaves_none_of_them_writing():
    traces, states = tj.CircularTraces(99), np.repeat(np.arange(100), 4000).reshape(100, -1)
    traces.extend(state=states[:-1], next_state=states[1:])

    def check(sampler):
        batch = sampler.sample(traces)
        assert (batch.state == batch.key[:, None]).all()

    at_every_moment(lambda: tj.BatchSampler(batch_size=99), lambda x: x.sample(traces), check)


@pytest.mark.parametrize("side", ["learner", "actor"])
def test_the_other_side_of_a_blocking_controller_goes_on_and_ends(side):
    def push(trajectory, times):
        for _ in range(times):
            trajectory.push(state=0, next_state=0)

    def other_side(trajectory):
        try:
            push(trajectory, 10**9) if side == "learner" else list(trajectory)
        except tj.TrajectoryClosed:
            return

    def make():
        while made:  # the first is never checked
            made.pop().close()
        controller = tj.AsyncInsertSampleRatioController(slack=1, timeout=30)
        trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1), controller)
        thread = threading.Thread(target=other_side, args=[trajectory], daemon=True)
        thread.start()
        made.append(trajectory)
        return trajectory, thread

    def act(thing):
        list(itertools.islice(thing[0], 2)) if side == "learner" else push(thing[0], 2)

    def check(thing):
        with thing[0]:
            act(thing)
        thing[1].join(30)
        assert not thing[1].is_alive()

    made = []
    at_every_moment(make, act, check)


def test_a_ctrl_c_within_a_mode_of_torch_is_not_swallowed():
    class Interrupting(torch.overrides.TorchFunctionMode):
        armed = True

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt
            return function(*args, **kwargs or {})

    traces, states = tj.CircularTraces(9), list(torch.arange(10.0).reshape(5, 2))
    for t in range(3):
        traces.push(state=states[t], next_state=states[t + 1])
    with pytest.raises(KeyboardInterrupt), Interrupting():
        traces.push(state=states[3], next_state=states[4])
    assert len(traces) == 3


@pytest.mark.parametrize("before", [0, 3])
def test_a_ctrl_c_in_a_first_push_or_a_compressed_clear_comes_out_as_itself(before):
    frames = np.arange(5)[:, None] * np.ones(64, int)

    def make():
        traces = tj.CircularTraces(9, compressed="state")
        traces.extend(state=frames[:before], next_state=frames[1 : before + 1])
        return traces

    def act(traces):
        traces.clear() if before else traces.push(state=frames[0], next_state=frames[1])

    def check(traces):
        traces.end_episode()
        traces.push(state=frames[3], next_state=frames[4])
        assert (traces["next_state"] == traces["state"] + 1).all()

    at_every_moment(make, act, check, stride=1 if before else 7)


def test_a_signal_handler_that_pushes_loses_no_update():
    def push():
        traces.push(state=3, action=3, next_state=4)

    def update():
        traces.update([0, 1], action=[-1, -2])

    for at in itertools.count():
        traces = tj.CircularTraces(9)
        traces.extend(state=[0, 1, 2], action=[0, 1, 2], next_state=[1, 2, 3])
        traces.update([0], action=[0])  # so that nothing is left to compile
        if not interrupted(update, at, push):
            break
        assert traces["action"].tolist() == [-1, -2, 2, 3], at
    assert at > 20
