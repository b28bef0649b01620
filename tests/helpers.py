import contextlib
import itertools
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import trajectories as tj

ROOT = Path(__file__).parent.parent


def play(into, states, end=None, rewards=None):
    """Push one episode through `states`. A step's reward is its state, unless given."""
    states = list(states)
    for t, state in enumerate(states[:-1]):
        flags = {end: True} if end and t == len(states) - 2 else {}
        reward = state if rewards is None else rewards[t]
        into.push(state=state, reward=reward, next_state=states[t + 1], **flags)
    return into


def everything(sampler, traces):
    return sampler.gather(traces, sampler.eligible(traces))


def assert_same(actual, expected, path="batch"):
    """The same structure, shapes, dtypes and values."""
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected), path
        for name in expected:
            assert_same(actual[name], expected[name], f"{path}.{name}")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), path
        for i, child in enumerate(expected):
            assert_same(actual[i], child, f"{path}[{i}]")
    elif isinstance(expected, tj.Ragged):
        assert_same((actual.values, actual.offsets), (expected.values, expected.offsets), path)
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        nans = actual.dtype.kind == "f"
        assert np.array_equal(actual, expected, equal_nan=nans), f"{path}: {actual} != {expected}"


def assert_frequencies(drawn, shares):
    """Each value is drawn within five standard deviations of its share, and no other ever."""
    counts, total = Counter(np.asarray(drawn).tolist()), sum(shares.values())
    assert set(counts) <= {value for value, share in shares.items() if share}
    for value, share in shares.items():
        expected = len(drawn) * share / total
        deviation = (expected * (1 - share / total)) ** 0.5
        assert abs(counts[value] - expected) <= 5 * deviation + 1e-6, (
            value,
            counts[value],
            expected,
        )


def python(*arguments, cwd=ROOT, check=True, **environment):
    """Run this interpreter in a new process."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def ctrl_c():
    raise KeyboardInterrupt


def interrupted(action, at, handler=ctrl_c):
    """Run `action`, with a signal at the `at`-th call or return. Says whether it got that far."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        # Python looks for a signal when a function begins and when a call has returned.
        if (
            event in ("call", "c_return")
            and frame.f_code.co_filename != __file__
            and next(events) == at
        ):
            handler()

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            action()
        finally:
            sys.setprofile(None)
    return next(events) > at
