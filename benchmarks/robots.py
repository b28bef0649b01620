"""Robot datasets beside LeRobot's own loader: `make bench-robots PUSHT=FOLDER`.

It reads /proc, so it needs Linux. The first run has LeRobot record real footage, which takes about
a minute more, and is kept under results/.
"""

import argparse
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import simplejpeg
from av.video.reformatter import VideoReformatter

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

from . import tables
from .memory import in_new_process, resident
from .timing import RESULTS, environment, repeated

SIZE, QUALITY, MOST_EPISODES = 32, 90, 12
OFFSETS = {
    "ACT": {"action": list(range(100))},
    "Diffusion Policy": {"state": [-1, 0], "action": list(range(-1, 15))},
}
Line = list[str]


def peer(python: Path, *call: Any) -> Any:
    """Call a function of robots_peer.py. torchcodec finds FFmpeg in that environment's `lib`."""
    settings = {"HF_HUB_OFFLINE": "1", "LD_LIBRARY_PATH": str(python.absolute().parents[1] / "lib")}
    script = Path(__file__).with_name("robots_peer.py")
    command = [python, "-P", script, json.dumps(call, default=str)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def limit(figure: str, value: float, unit: str = "×", **bound: float) -> Line:
    return [figure, f"{value:.3g}{unit}", tables.verdict(value, unit=unit, **bound)]


def decode(root: Path, frames: int, pixels: str | None = "rgb24") -> None:
    """The first so many frames of each camera, on FFmpeg's own threads."""

    def each(camera: Path) -> Iterator[Any]:
        for path in sorted(camera.rglob("*.mp4")):
            with av.open(path) as file:
                file.streams.video[0].thread_type = "AUTO"
                yield from file.decode(video=0)

    reformatter = VideoReformatter()
    for camera in (root / "videos").iterdir():
        for frame in itertools.islice(each(camera), frames):
            if pixels:
                reformatter.reformat(frame, format=pixels).to_ndarray()


def footprint(root: Path, episodes: list[int], jpeg: int | None) -> int:
    """The most memory that loading takes at any moment, once the kernels are there."""
    load_dataset(root, episodes=episodes[:1], cameras=[])
    warm = tj.CircularTraces(9, compressed={"state": tj.JPEG()}, transitions=False)
    warm.extend(state=np.zeros((4, 3, 8, 8), "u1"))
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    load_dataset(root, episodes=episodes, jpeg=jpeg)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(peak[1]) - before


def compare(traces: Any, sampler: Any, answers: Any) -> float:
    """Hold every frame to LeRobot's answer. It gives the pictures' mean difference."""
    differences, answers = [], dict(answers)
    for rows in np.array_split(np.arange(len(traces)), len(traces) // SIZE):
        batch = sampler.gather(traces, traces["key"][rows])
        ours = {f"observation.{name}": value for name, value in batch.state.items()}
        if "state" in batch.valid:
            ours |= {f"{name}_is_pad": ~batch.valid["state"] for name in ours}
        ours |= {
            "action": batch.action,
            "action_is_pad": ~batch.valid["action"],
            "task": batch.task,
        }
        for name, value in ours.items():
            if value.dtype == np.uint8:
                differences.append(abs(value.astype("i2") - answers[name][rows]).mean())
            else:
                np.testing.assert_array_equal(value, answers[name][rows], name)
    assert len(answers["action"]) == len(traces)
    return float(np.mean(differences))


def decibels(raw: Any, coded: Any) -> float:
    """The peak signal-to-noise ratio over every tenth frame."""
    one, other = (traces[::10].state for traces in (raw, coded))
    errors = [
        np.square(x.astype("f4") - other[name]).mean() for name, x in one.items() if x.ndim > 2
    ]
    return 10 * np.log10(255**2 / np.mean(errors))


def measure(policy: str, root: Path, python: Path) -> tuple[list[Line], list[Line], Any]:
    """The lines of both tables, and LeRobot's versions."""
    episodes = np.unique(load_dataset(root, cameras=[])["episode_index"])[:MOST_EPISODES].tolist()
    jpegs, offsets = {"JPEG": QUALITY, "raw": None}, OFFSETS[policy]
    loads = {
        x: functools.partial(load_dataset, root, episodes=episodes, jpeg=jpegs[x]) for x in jpegs
    }
    traces = {kind: load() for kind, load in loads.items()}
    sampler, frames = tj.OffsetSampler(offsets=offsets, batch_size=SIZE, seed=0), len(traces["raw"])

    named = {"action": offsets["action"]}
    if "state" in offsets:
        named |= {f"observation.{x}": offsets["state"] for x in traces["raw"].schema["state"]}
    with tempfile.TemporaryDirectory() as folder:
        theirs = peer(python, "measure", root, episodes, named, answers := f"{folder}/answers.npz")
        with np.load(answers) as file:
            difference = compare(traces["raw"], sampler, file)
    workers, rate = max(theirs["rates"].items(), key=lambda pair: pair[1])

    to_tensors = tj.ToDevice("cpu")
    batches = repeated(
        {x: tj.Trajectory(traces[x], sampler, transform=to_tensors).sample for x in traces},
        seconds=0.05,
    )
    loads |= {"RGB": functools.partial(decode, root, frames)}
    loads |= {"YUV": functools.partial(decode, root, frames, None)}
    turns = [{name: timeit.timeit(x, number=1) for name, x in loads.items()} for _ in range(3)]
    seconds = {name: min(turn[name] for turn in turns) for name in loads}

    title = f"{policy}, {frames:,} steps"
    rows = [[title, f"LeRobot, {workers} workers", f"{rate:,.0f}", *[tables.ABSENT] * 5]]
    limits = [limit(f"{policy}: pictures differ from LeRobot's by", difference, " levels", most=1)]
    for kind, least in ("JPEG", 7), ("raw", 20):
        ours, peak = (
            1e6 * SIZE / batches.time(kind),
            in_new_process(footprint, root, episodes, jpegs[kind]),
        )
        level = seconds[kind] / (1 / rate - 1 / ours)
        rows.append([title, f"{kind} traces", f"{ours:,.0f}", tables.times(ours / rate)])
        rows[-1] += [
            f"{seconds[kind]:.2f}",
            f"{traces[kind].nbytes / 1e6:.0f}",
            f"{peak / 1e6:.0f}",
        ]
        rows[-1] += [f"{level:,.0f}"]
        limits.append(limit(f"{policy}: batches from {kind} traces", ours / rate, least=least))
        loading = f"{policy}: loading {kind} traces, against one decode"
        limits.append(limit(f"{loading} to RGB", seconds[kind] / seconds["RGB"], most=1.5))
        limits.append(limit(f"{loading} that leaves YUV", seconds[kind] / seconds["YUV"]))
    if policy == "ACT":
        ratio = traces["raw"].nbytes / traces["JPEG"].nbytes
        limits.append(limit(f"raw memory, against quality {QUALITY}", ratio, least=12))
        quality = decibels(traces["raw"], traces["JPEG"])
        limits.append(limit(f"quality {QUALITY}", quality, " dB", least=40))
    return rows, limits, theirs["versions"]


def pushes(root: Path) -> Iterator[Line]:
    """Each push has a new frame of both cameras."""
    footage = load_dataset(root, episodes=[0])["state"]
    cameras = {name: x[..., :224, :224] for name, x in footage.items() if x.ndim > 2}
    last = [
        {name: x[t].transpose(1, 2, 0).copy() for name, x in cameras.items()} for t in range(200)
    ]
    first = [{name: x[t].copy() for name, x in cameras.items()} for t in range(200)]

    def pushing(states: list[Any]) -> Any:
        traces = tj.CircularTraces(1000, compressed={"state": tj.JPEG(QUALITY)})
        pairs, action = itertools.pairwise(itertools.cycle(states)), np.zeros(14, "f4")

        def push() -> None:
            state, later = next(pairs)
            traces.push(state=state, action=action, reward=0.0, next_state=later)

        return push

    def encode(states: Iterator[Any] = itertools.cycle(last)) -> None:  # noqa: B008
        for frame in next(states).values():
            simplejpeg.encode_jpeg(frame, QUALITY, colorsubsampling="420", fastdct=False)

    times = repeated({"last": pushing(last), "first": pushing(first), "alone": encode}, seconds=0.1)
    for side in ("last", "first"):
        figure = f"a push of two 224×224 cameras, channels {side}, against encoding them"
        yield limit(figure, times.ratio(side, "alone"), most=1.3)


def cloning(root: Path) -> Iterator[Line]:
    for seed in range(3):
        command = [sys.executable, "-m", "trajectories.examples.cloning", root, "--seed", str(seed)]
        command += ["--plot", RESULTS / f"cloning-{seed}.png"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        policy, still = map(float, re.findall(r": (\S+)\n", printed))
        figure = f"cloning, seed {seed}: an error of {policy:.1f}, against repeating the position"
        yield limit(figure, policy / still, most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "python", type=Path, help="an interpreter with LeRobot, sk-video and FFmpeg"
    )
    parser.add_argument("pusht", type=Path, help="Push-T as a LeRobot folder of version 3.0")
    args = parser.parse_args()

    if not (footage := RESULTS / "robot_footage").exists():
        shutil.rmtree(unfinished := footage.with_suffix(".part"), ignore_errors=True)
        peer(args.python, "write", unfinished)
        unfinished.rename(footage)
    rows, limits = [], []
    for policy, root in zip(OFFSETS, (footage, args.pusht), strict=True):
        *lines, versions = measure(policy, root, args.python)
        rows, limits = rows + lines[0], limits + lines[1]
    columns = ["batches of 32", "from", "samples a second", "lead", "seconds to load"]
    columns += ["MB of traces", "MB at the peak", "level after so many samples"]
    print(tables.markdown(columns, rows), end="\n\n", flush=True)
    print("Actions, states, masks and tasks equal LeRobot's on every frame.", end="\n\n")
    limits += [*pushes(footage), *cloning(args.pusht)]
    print(tables.markdown(["figure", "value", "limit"], limits), end="\n\n")
    print(environment("av", "simplejpeg") | versions)


if __name__ == "__main__":
    main()
