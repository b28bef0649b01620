"""After a Ctrl-C at any moment, everything goes on working, with the counts right."""

import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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


def frames(*numbers):
    return np.array(numbers, np.uint8)[:, None, None] + np.zeros((8, 8), np.uint8)


def extend(traces, first, count):
    """A step's action is the number that fills its state, and the next state has one more."""
    numbers = np.arange(first, first + count)
    traces.extend(state=frames(*numbers), action=numbers, next_state=frames(*numbers + 1))


def listed(traces):
    steps = tj.to_numpy(traces[:])
    return {name: x.tolist() for name, x in steps.items()}


def windows(traces):
    if not len(traces):
        return None
    batch = tj.to_numpy(tj.MultiStepSampler(n=3, batch_size=2, seed=0).sample(traces))
    return {name: x.tolist() for name, x in batch.items()}


def copied(traces):
    (copy := tj.CircularTraces(None)).extend_from(traces)
    return listed(copy)


def copy_in(traces):
    extend(other := tj.CircularTraces(9), 50, 2)
    traces.extend_from(other)


CHANGES = {
    "extend": lambda x: extend(x, 3, 1),
    "extend far": lambda x: extend(x, 100, 90),  # which overwrites every row, or grows the ring
    "update": lambda x: x.update([0, 1], action=[-1, -2]),
    "drop": lambda x: x.drop([1]),
    "clear": lambda x: x.clear(),
    "copy in": copy_in,
}
CALLS = CHANGES | {
    "copy out": copied,
    "sample": windows,
    "sample others": lambda x: len(tj.MultiStepSampler(n=9, batch_size=2, seed=1).sample(x).key),
    "at": lambda x: x.at([0, 1], "action").action.tolist(),
    "at others": lambda x: x.at([2, 0], "action").action.tolist(),
    "look": listed,
    "eligible": lambda x: tj.BatchSampler(batch_size=1).eligible(x).tolist(),
    "episodes": lambda x: x.episodes().steps.tolist(),
    "pickle": lambda x: listed(pickle.loads(pickle.dumps(x))),
}
KINDS = {
    "plain": lambda: tj.CircularTraces(9),
    "growing": lambda: tj.CircularTraces(None),
    "jpeg": lambda: tj.CircularTraces(9, compressed={"state": tj.JPEG(100)}),
    "device": lambda: tj.CircularTraces(9, device="cpu"),
}


@pytest.mark.filterwarnings("ignore::trajectories.BoundaryWarning")
@pytest.mark.parametrize(
    ("kind", "stored", "call", "handled"),
    [
        ("plain", 0, "extend", "extend far"),
        *((kind, 3, "extend", "extend far") for kind in KINDS),
        *(("plain", 3, call, "extend far") for call in CALLS if "extend" not in call),
        *(("device", 3, "extend", x) for x in ("update", "drop", "clear", "look", "pickle")),
        *((kind, 3, "extend far", "sample") for kind in KINDS),
        *(("plain", 3, call, "sample") for call in ("update", "drop", "clear", "copy out")),
        ("plain", 3, "update", "at"),
        ("plain", 3, "sample", "sample others"),
        ("plain", 3, "at", "at others"),
    ],
)
def test_a_signal_handler_comes_before_a_call_or_after_it_or_is_refused(
    kind, stored, call, handled
):
    def make():
        extend(traces := KINDS[kind](), 0, stored)
        return traces, {}

    def outer(traces, results):
        results["outer"] = CALLS[call](traces)

    def handler(traces, results):
        try:
            results["handler"] = CALLS[handled](traces)
        except RuntimeError as error:
            if handled not in CHANGES or "as a signal handler" not in str(error):
                raise

    allowed = []
    for order in (outer, handler), (handler, outer), (outer,):
        traces, results = make()
        for each in order:
            each(traces, results)
        allowed.append((listed(traces), results))
    moments = next(at for at in (2**i for i in range(20)) if not reaches(outer, make(), at))
    for at in range(0, moments, max(moments // 256, 1)):
        thing = make()
        if not reaches(outer, thing, at, partial(handler, *thing)):
            break
        assert (listed(thing[0]), thing[1]) in allowed, at
    assert at > 10


def test_a_stage_that_runs_within_a_push_may_read_the_traces():
    def read(batch):
        seen.append((traces.at([1], "action").action.tolist(), len(windows(traces)["key"])))
        return batch

    extend(traces := tj.CircularTraces(9), 0, 3)
    seen, transform = [], tj.Compose(read, tj.Normalize("action"))
    extend(tj.Trajectory(traces, tj.BatchSampler(batch_size=1), transform=transform), 3, 1)
    assert len(traces) == 4
    assert seen[-1] == ([1], 2)


def reaches(action, arguments, at, handler=lambda: None):
    return interrupted(partial(action, *arguments), at, handler)
