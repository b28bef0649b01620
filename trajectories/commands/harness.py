"""Timing buffers fairly: the same steps for each, in turns, on a machine whose speed drifts.

A contender is a class with `__init__(work)`, `push(step)` and `sample()`. It may also have
`extend(steps)`, to be filled sooner, `prepare(steps)`, which gives the arguments of its pushes in
its own form before the clock starts, and `nbytes`.
"""

import gc
import importlib.util
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .._util.trees import leaves, map_leaves

EPISODE = 200  # steps
#: Buffers are filled with at most so many different steps and bytes, over and over.
MOST_STEPS, MOST_BYTES = 10_000, 2**26

#: The arguments of a push, with time on axis 0 and any environments on axis 1.
StepArrays = dict[str, Any]
#: Makes so many calls, and returns the seconds that each took.
Timer = Callable[[int], float]


@dataclass(frozen=True)
class Work:
    """What a contender is built for. `n` is the length of an n-step window or of a sequence."""

    steps: StepArrays
    capacity: int
    batch_size: int
    n: int = 1
    num_envs: int | None = None
    stack: int | None = None
    device: str | None = None
    gamma: float = 0.99
    #: Keywords for our own traces, such as `compressed`.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The steps that a buffer holds of each environment."""
        return self.capacity // (self.num_envs or 1)


def random_steps(
    state: tuple[int, ...], action: tuple[int, ...], dtype: Any, capacity: int, num_envs: int | None
) -> StepArrays:
    """Whole episodes that terminate. An action begins with its step's number, to trace it by."""
    streams = num_envs or 1
    length = min(EPISODE, capacity // streams)
    fitting = MOST_BYTES // (math.prod(state) * np.dtype(dtype).itemsize)
    episodes = max(min(capacity, MOST_STEPS, fitting) // (length * streams), 1)
    shape = (episodes * length, num_envs) if num_envs else (episodes * length,)
    rng = np.random.default_rng(0)
    states = rng.integers(128, size=shape + state, dtype=np.uint8).astype(dtype)
    actions = rng.random(shape + action, np.float32)
    actions.reshape(math.prod(shape), -1)[:, 0] = np.arange(math.prod(shape))
    next_states, terminated = np.roll(states, -1, axis=0), np.zeros(shape, bool)
    terminated[length - 1 :: length] = True
    next_states[terminated] = 0
    return {
        "state": states,
        "action": actions,
        "reward": rng.random(shape, np.float32),
        "next_state": next_states,
        "terminated": terminated,
        "truncated": np.zeros(shape, bool),
    }


def first(steps: StepArrays, count: int) -> StepArrays:
    """The first steps, of which the last ends its episode."""
    head = map_leaves(lambda x: x[:count], steps)
    head["truncated"] = head["truncated"].copy()
    head["truncated"][-1] = ~head["terminated"][-1]
    return head


def one_by_one(steps: StepArrays) -> list[StepArrays]:
    """As an environment gives them: arrays, and Python's own floats and bools."""

    def step(t: int) -> StepArrays:
        return map_leaves(lambda x: x[t] if x.ndim > 1 else x[t].item(), steps)

    return [step(t) for t in range(len(leaves(steps)[0][1]))]


def pushing(buffer: Any, steps: StepArrays) -> Callable[[], Any]:
    """A function that pushes the next of these steps, round and round."""
    source = itertools.cycle(getattr(buffer, "prepare", one_by_one)(steps))
    return lambda: buffer.push(next(source))


def filled(contender: Any, work: Work) -> Any:
    buffer, length = contender(work), len(work.steps["terminated"])
    laps = math.ceil(work.rows / length)
    if hasattr(buffer, "extend"):
        for _ in range(laps):
            buffer.extend(work.steps)
    else:
        push = pushing(buffer, work.steps)
        for _ in range(laps * length):
            push()
    return buffer


def read_contenders(path: Path) -> dict[str, Any]:
    """The names that a file defines. As a script can, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"against_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise ValueError(f"--against takes a Python file, but {path} is none.")
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def timer(function: Callable[[], Any]) -> Timer:
    def seconds_a_call(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            _batch = function()  # held until the next has come, as in a training loop
        return (time.perf_counter() - began) / calls

    return seconds_a_call


def in_turns(timers: Mapping[str, Timer], rounds: int, seconds: float) -> dict[str, float]:
    """The median microseconds a call of each, over rounds in which each runs for `seconds`."""
    calls = {}
    for name, seconds_a_call in timers.items():
        quickest = min(seconds_a_call(1) for _ in range(2))  # any one call may compile
        if quickest < seconds:
            quickest = min(seconds_a_call(3) for _ in range(2))
        calls[name] = math.ceil(seconds / quickest)
    gc.collect()
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, seconds_a_call in timers.items():
            if calls[name] > 1:
                seconds_a_call(calls[name] // 10 + 1)  # the one before has emptied the caches
            times[name].append(seconds_a_call(calls[name]))
    return {name: 1e6 * statistics.median(seen) for name, seen in times.items()}
