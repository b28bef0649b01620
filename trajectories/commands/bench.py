"""`python -m trajectories bench` times our samplers, plain numpy and buffers of the user's."""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import trajectories as tj

from .._util.trees import leaves, map_leaves
from ..traces.storage import memory
from . import harness
from .harness import StepArrays, Work

ALPHA, BETA = 0.6, 0.4


class Uniform:
    kind: Any = tj.CircularTraces

    def __init__(self, work: Work, **options: Any) -> None:
        # An episode takes one row more than it has steps.
        ends = np.mean(work.steps["terminated"] | work.steps["truncated"])
        capacity = math.ceil(work.rows * (1 + ends)) * (work.num_envs or 1)
        self.traces = self.kind(capacity, num_envs=work.num_envs, **work.options, **options)
        self.sampler = self.make_sampler(work, batch_size=work.batch_size, stack=work.stack, seed=0)
        self.to_device = tj.ToDevice(work.device) if work.device else None

    def make_sampler(self, work: Work, **options: Any) -> Any:
        return tj.BatchSampler(**options)

    @property
    def nbytes(self) -> int:
        return self.traces.nbytes

    def extend(self, steps: StepArrays) -> None:
        self.traces.extend(**steps)

    def push(self, step: StepArrays) -> None:
        self.traces.push(**step)

    def sample(self) -> Any:
        batch = self.sampler.sample(self.traces)
        return self.to_device(batch) if self.to_device else batch


class NStep(Uniform):
    def make_sampler(self, work: Work, **options: Any) -> Any:
        return tj.NStepBatchSampler(n=work.n, gamma=work.gamma, **options)


class Sequences(Uniform):
    def make_sampler(self, work: Work, **options: Any) -> Any:
        return tj.SequenceSampler(n=work.n, **options)


class Prioritized(Uniform):
    kind = tj.CircularPrioritizedTraces

    def __init__(self, work: Work) -> None:
        super().__init__(work, alpha=ALPHA, beta=BETA)
        self.errors = np.linspace(0.1, 1.1, work.batch_size, dtype=np.float32)

    def sample(self) -> Any:
        batch = super().sample()
        self.traces.update_priorities(batch.key, self.errors)
        return batch


def arrays(steps: StepArrays) -> list[Any]:
    return [array for _, array in leaves(steps)]


class Plain:
    """Arrays of `[row, environment]`, with no checks and no care for the write head."""

    def __init__(self, work: Work) -> None:
        self.work, self.streams, self.row = work, work.num_envs or 1, 0
        self.size, self.rng = work.rows * self.streams, np.random.default_rng(0)
        self.rings = [np.zeros((work.rows, *x.shape[1:]), x.dtype) for x in arrays(work.steps)]
        self.device = tj.ToDevice(work.device).device if work.device else None
        self.nbytes = sum(ring.nbytes for ring in self.rings)
        axes = 2 if work.num_envs else 1
        flat = (ring.reshape(self.size, *ring.shape[axes:]) for ring in self.rings)
        self.columns = map_leaves(lambda _: next(flat), work.steps)

    def prepare(self, steps: StepArrays) -> list[Any]:
        return [arrays(step) for step in harness.one_by_one(steps)]

    def extend(self, steps: StepArrays) -> None:
        rows = (self.row + np.arange(len(steps["terminated"]))) % self.work.rows
        for ring, values in zip(self.rings, arrays(steps), strict=True):
            ring[rows] = values
        self.row = (int(rows[-1]) + 1) % self.work.rows

    def push(self, step: list[Any]) -> None:
        for ring, value in zip(self.rings, step):  # noqa: B905 (it checks nothing)
            ring[self.row] = value
        self.row = (self.row + 1) % len(ring)

    def ended(self, index: Any) -> Any:
        return self.columns["terminated"].take(index) | self.columns["truncated"].take(index)

    def take(self, name: str, index: Any) -> Any:
        if self.work.stack and name in ("state", "next_state"):
            index = index[..., None] + self.streams * np.arange(1 - self.work.stack, 1)
            begins = np.where(self.ended(index - self.streams), index, index[..., :1])
            index = np.maximum(index, begins.max(-1, keepdims=True))
        column = self.columns[name]
        if isinstance(column, np.ndarray):
            return column.take(index, axis=0)
        return map_leaves(lambda x: x.take(index, axis=0), column)

    def gather(self, index: Any) -> StepArrays:
        return {name: self.take(name, index) for name in self.columns}

    def draw(self) -> StepArrays:
        return self.gather(self.rng.integers(self.size, size=self.work.batch_size))

    def sample(self) -> Any:
        batch = self.draw()
        return tj.to_torch(batch, device=self.device) if self.device else batch


#: Each kind of work, by the name of the class that does it in a file for `--against`.
OURS = {"Uniform": Uniform, "NStep": NStep, "Prioritized": Prioritized, "Sequences": Sequences}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but got {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"must be a shape such as 17 or 84x84, but got {text!r}")
    return tuple(map(int, text.split("x")))


def add_flags(parser: argparse.ArgumentParser) -> None:
    dtypes = "bool uint8 uint16 int8 int16 int32 int64 float16 float32 float64"
    add = parser.add_argument
    add("--state", type=shape, help="a shape such as 84x84; by default, 17")
    add("--action", type=shape, help="by default, 6")
    add("--dtype", choices=dtypes.split(), help="of a state; by default, float32")
    add("--capacity", type=positive, help="in steps; by default, 100000")
    add("--num-envs", type=positive, help="a push has a step of each")
    add("--batch-size", type=positive, help="by default, 256")
    add("--n", type=positive, help="steps in a window or a sequence; by default, 3")
    add("--stack", type=positive, help="frames in a sampled state")
    add("--device", help="batches end as tensors there, such as cpu or cuda")
    add("--against", type=Path, action="append", metavar="FILE.py", help="a buffer of your own")


def saved_steps(traces: Any, count: int) -> StepArrays:
    """The oldest steps as one stream, with a flag at the end of every episode."""
    steps = {name: values for name, values in traces[:count].items() if name != "key"}
    lasts = np.cumsum(traces.episodes().steps) - 1
    steps["truncated"] = np.isin(np.arange(len(steps["terminated"])), lasts) & ~steps["terminated"]
    return steps


def make_work(
    path: Path | None = None,
    *,
    others: int = 0,
    state: tuple[int, ...] = (17,),
    action: tuple[int, ...] = (6,),
    dtype: str = "float32",
    capacity: int = 100_000,
    batch_size: int = 256,
    n: int = 3,
    num_envs: int | None = None,
    stack: int | None = None,
    device: str | None = None,
) -> Work:
    """It refuses work that would not fit in memory, with so many `others` beside our two."""
    streams, frames = num_envs or 1, stack or 1
    if capacity < streams * (n + frames):
        raise ValueError(
            f"--capacity must be at least {streams * (n + frames):,}, to hold a window and a stack "
            f"of each environment, but got {capacity:,}."
        )
    if path:
        traces = tj.load(path, traces_only=True, mmap=True)
        if len(traces) < streams:
            raise ValueError(f"{path} has {len(traces)} steps, but {streams} or more are needed.")
        step_bytes = sum(x.nbytes for x in arrays(saved_steps(traces, 1)))
    else:
        step_bytes = 2 * math.prod(state) * np.dtype(dtype).itemsize + 4 * math.prod(action) + 6
    # We store a state once and plain numpy twice. Another buffer may store two whole stacks.
    stored = capacity * (1.5 + others * frames) + 2 * min(capacity, harness.EPISODE * streams)
    needed = (step_bytes + 16) * (stored + 3 * batch_size * n * frames)
    if (free := memory.available()) is not None and needed > free:
        raise MemoryError(
            f"these buffers and their batches need about {needed / 1e9:,.1f} GB, but "
            f"{free / 1e9:,.1f} GB are free. Pass a smaller --capacity or --batch-size."
        )
    if path:
        most = min(len(traces), capacity, harness.MOST_STEPS, harness.MOST_BYTES // step_bytes)
        rows = min(max(most // streams, n), len(traces) // streams)
        steps = saved_steps(traces, rows * streams)
        if num_envs:
            steps = map_leaves(lambda x: np.stack(np.split(x, num_envs), axis=1), steps)
        steps = harness.first(steps, rows)
        options = {name: getattr(traces, name) for name in ("shifted", "transitions", "compressed")}
    else:
        steps, options = harness.random_steps(state, action, dtype, capacity, num_envs), {}
    return Work(steps, capacity, batch_size, n, num_envs, stack, device, options=options)


def sampling(buffer: Any, device: str | None) -> Callable[[], Any]:
    """A function that gives a batch, and waits until the device has it."""
    if device is None or (where := tj.ToDevice(device).device).type == "cpu":
        return buffer.sample
    import torch

    def sample() -> Any:
        batch = buffer.sample()
        torch.accelerator.synchronize(where)
        return batch

    return sample


def measure(kind: str, contenders: dict[str, Any], work: Work) -> list[dict[str, Any]]:
    buffers, batches, pushes = {}, {}, {}
    for name, classes in contenders.items():
        if kind not in classes:
            continue
        try:
            buffer = harness.filled(classes[kind], work)
            buffer.sample()
        except (NotImplementedError, tj.NotEnoughData) as error:
            print(f"{name} is left out of {kind}: {error}", file=sys.stderr)
            continue
        except ValueError as error:  # the command line would hide where it came from
            raise RuntimeError(f"{name} failed in {kind}.") from error
        buffers[name], batches[name] = buffer, harness.timer(sampling(buffer, work.device))
        pushes[name] = harness.timer(harness.pushing(buffer, harness.first(work.steps, 200)))
    batch_times, push_times = (harness.in_turns(x, 15, 0.02) for x in (batches, pushes))
    return [
        {
            "work": kind,
            "buffer": name,
            "push_us": push_times[name],
            "batch_us": batch_times[name],
            "samples_a_second": 1e6 * work.batch_size / batch_times[name],
            "bytes_a_step": buffer.nbytes / work.capacity if hasattr(buffer, "nbytes") else None,
        }
        for name, buffer in buffers.items()
    ]


def run(path: Path | None, as_json: bool, against: list[Path] | None, **flags: Any) -> None:
    given = {name: value for name, value in flags.items() if value is not None}
    if path and given.keys() & {"state", "action", "dtype"}:
        raise ValueError(
            "a checkpoint has its own shapes: leave out --state, --action and --dtype."
        )
    contenders: dict[str, Any] = {"trajectories": OURS, "plain numpy": {"Uniform": Plain}}
    for file in against or []:
        contenders[str(file)] = harness.read_contenders(file)
        if not contenders[str(file)].keys() & OURS.keys():
            raise ValueError(f"{file} must define one of the classes {', '.join(OURS)}.")
    work = make_work(path, others=len(contenders) - 2, **given)
    print(f"Timing batches of {work.batch_size:,} from {work.capacity:,} steps.", file=sys.stderr)
    kinds = list(OURS)
    if not work.steps.keys() >= {"state", "action", "reward", "next_state"}:
        kinds.remove("NStep")
    rows = [row for kind in kinds for row in measure(kind, contenders, work)]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print("| work | buffer | µs a push | µs a batch | samples a second | bytes a step |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for kind, name, push, batch, rate, size in map(dict.values, rows):
        nbytes = "-" if size is None else f"{size:,.0f}"
        print(f"| {kind} | {name} | {push:,.1f} | {batch:,.1f} | {rate:,.0f} | {nbytes} |")
