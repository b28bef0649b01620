"""Single tasks beside another way to do them, or beside their floor: `python -m benchmarks.tasks`.

Each function gives our way and the other one. Files go to a temporary folder, so TMPDIR picks the
disk.
"""

import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import trajectories as tj
from trajectories._util.trees import map_leaves
from trajectories.commands import bench, harness
from trajectories.commands.harness import EPISODE

from . import footage, peers, tables, timing
from .timing import OURS, Run

SIZE, MILLION = 256, 1_000_000
OFFSETS = {"state": [-1, 0], "action": range(16)}


def filled(kind: Any = bench.Uniform, **settings: Any) -> Any:
    return harness.filled(kind, bench.make_work(**settings)).traces


def goal_reward(achieved: Any, desired: Any, _steps: Any) -> Any:
    """Sparse, as in the Fetch tasks."""
    return -(np.linalg.norm(achieved - desired, axis=-1) > 5).astype(np.float32)


def hindsight(_folder: Path) -> tuple[Run, Run]:
    """Step t achieves a goal that begins with t + 1, and desires one that is never achieved."""
    steps = map_leaves(lambda x: np.concatenate([x] * 100), bench.make_work().steps)
    achieved, desired = np.zeros((MILLION + 1, 3), np.float32), np.full((MILLION, 3), -9, "f4")
    achieved[:, 0] = np.arange(MILLION + 1)
    for name, goals in (("state", achieved[:-1]), ("next_state", achieved[1:])):
        steps[name] = {"observation": steps[name], "achieved_goal": goals, "desired_goal": desired}
    traces = tj.CircularTraces(MILLION + MILLION // EPISODE)
    traces.extend(**steps)
    sampler = tj.HindsightSampler(
        batch_size=SIZE, reward=goal_reward, share=0.8, terminated="stored", seed=0
    )
    ours = tj.Trajectory(traces, sampler, transform=tj.ToDevice("cpu"))
    theirs = peers.classes("Stable-Baselines3")["hindsight"](steps, goal_reward)

    for state in (ours.sample().state, theirs.sample(SIZE).observations):
        step, goal = (state[name][:, 0].numpy() for name in ("achieved_goal", "desired_goal"))
        new = goal > 0
        assert abs(new.mean() - 0.8) < 0.1, f"{new.mean():.0%} have a new goal"
        assert (goal[new] > step[new]).all(), "a goal is from the past"
        assert ((goal[new] - 1) // EPISODE == step[new] // EPISODE).all(), "another episode's goal"
    return ours.sample, lambda: theirs.sample(SIZE)


class Chunks(torch.utils.data.Dataset[dict[str, Any]]):
    """Slices arrays in memory, and pads at an episode's ends by repeating."""

    def __init__(self, traces: tj.CircularTraces) -> None:
        self.columns = {name: traces[name] for name in OFFSETS}

    def __len__(self) -> int:
        return len(self.columns["state"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        first, sample = index - index % EPISODE, {}
        for name, column in self.columns.items():
            low, high = index + OFFSETS[name][0], index + OFFSETS[name][-1] + 1
            if first <= low and high <= first + EPISODE:
                sample[name] = column[low:high]
            else:
                sample[name] = column[np.arange(low, high).clip(first, first + EPISODE - 1)]
        return sample


def chunks(_folder: Path) -> tuple[Run, Run]:
    traces = filled(capacity=MILLION)
    sampler = tj.OffsetSampler(offsets=OFFSETS, names=(), batch_size=SIZE, seed=0)
    ours, dataset = tj.Trajectory(traces, sampler, transform=tj.ToDevice("cpu")), Chunks(traces)
    batch = ours.sample()
    for i, index in enumerate(np.searchsorted(traces["key"], batch.key.numpy())):
        for name, expected in dataset[index].items():
            assert np.array_equal(batch[name][i].numpy(), expected), f"wrong {name}"
    loader = torch.utils.data.DataLoader(dataset, SIZE, shuffle=True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return ours.sample, lambda: next(batches)


def jpeg_push(_folder: Path) -> tuple[Run, Run]:
    import simplejpeg

    small = footage.scene(noise=2)["state"][:100].transpose(0, 2, 3, 1)
    frames = np.ascontiguousarray(np.tile(small, (1, 3, 3, 1))[:, :224, :224])
    states = [{"top": x, "wrist": y} for x, y in zip(frames, frames[::-1], strict=True)]
    traces = tj.CircularTraces(1000, compressed={"state": tj.JPEG(90)})
    pairs, action = itertools.pairwise(itertools.cycle(states)), np.zeros(14, np.float32)
    alone = itertools.cycle(states)

    def push() -> None:
        state, next_state = next(pairs)
        traces.push(state=state, action=action, reward=0.0, next_state=next_state)

    def encode() -> None:
        for frame in next(alone).values():
            simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420", fastdct=False)

    return push, encode


def priorities(_folder: Path) -> tuple[Run, Run]:
    traces = filled(bench.Prioritized, capacity=MILLION)
    return lambda: traces["priority"], lambda: traces["key"]


def copying(folder: Path) -> tuple[Run, Run]:
    traces = filled(capacity=32 * 4096, num_envs=4096)

    def copy() -> None:
        tj.CircularTraces(traces.capacity, num_envs=4096).extend_from(traces)

    def save_and_load() -> None:
        traces.save(folder / "traces")
        tj.load(folder / "traces")

    return copy, save_and_load


def saving(folder: Path) -> tuple[Run, Run]:
    traces = filled(capacity=2 * MILLION)
    array = np.ones(traces.nbytes, np.uint8)

    def numpy_save() -> None:
        with (folder / "array.npy").open("wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())

    return lambda: traces.save(folder / "traces"), numpy_save


def loading(folder: Path) -> tuple[Run, Run]:
    for save in saving(folder):
        save()
    return lambda: tj.load(folder / "traces"), lambda: np.load(folder / "array.npy")


#: What it is set beside, and the function that gives both, by title.
TASKS = {
    "a hindsight batch of 256, as tensors": ("Stable-Baselines3's `HerReplayBuffer`", hindsight),
    "256 chunks of 2 states and 16 actions": ("a `DataLoader` over slices of arrays", chunks),
    "a push of two 224×224 cameras as JPEG": ("encoding them", jpeg_push),
    '`traces["priority"]` of a million steps': ('`traces["key"]`', priorities),
    "`extend_from` of 4,096 streams of 32 steps": ("a save and a load", copying),
    "saving 2 million steps": ("`numpy.save` and a sync of as many bytes", saving),
    "loading them from the page cache": ("`numpy.load`, which checks nothing", loading),
}


def main() -> None:
    args = timing.command_line(__doc__).parse_args()
    print(tables.header(["task", "µs", "beside", "µs", "ours as a multiple"]))
    for title in timing.chosen(TASKS, args.text):
        other, make = TASKS[title]
        with tempfile.TemporaryDirectory() as folder:
            runs = dict(zip((OURS, other), make(Path(folder)), strict=True))
            timings = timing.repeated(runs, args.runs, rounds=2, seconds=0.05)
        ours, theirs = (tables.microseconds(timings.time(name)) for name in runs)
        ratio = tables.times(timings.ratio(OURS, other))
        print(tables.line([title, ours, other, theirs, ratio]), flush=True)


if __name__ == "__main__":
    main()
