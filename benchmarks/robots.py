"""Robot datasets beside LeRobot's own loader: `make bench-robots PUSHT=FOLDER`.

It reads /proc, so it needs Linux. The first run has LeRobot record real footage, which takes a few
minutes more, and is kept under results/.
"""

import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from av.video.reformatter import VideoReformatter

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

from . import tables
from .memory import in_new_process, resident
from .timing import RESULTS, chosen, command_line, environment, repeated

SIZE, QUALITY, MOST_EPISODES = 32, 90, 12
ACT = {"action": list(range(100))}
DIFFUSION_POLICY = {"state": [-1, 0], "action": list(range(-1, 15))}
WAYS = {"videos": {"decode": False}, "JPEG": {"jpeg": QUALITY}, "raw": {}}
Line = list[str]


class Dataset(NamedTuple):
    footage: tuple[int, ...] | None  # cameras, height, width, episodes and steps; or else Push-T
    offsets: dict[str, list[int]]
    lead: float  # the least, from the videos


DATASETS = {
    "2 × 240×320": Dataset((2, 240, 320, 6, 250), ACT, 2),
    "4 × 480×640": Dataset((4, 480, 640, 2, 125), ACT, 1.3),
    "Push-T": Dataset(None, DIFFUSION_POLICY, 4),
}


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


def recorded(python: Path, footage: Any) -> Path:
    if not (root := RESULTS / "_".join(map(str, ("robots", *footage)))).exists():
        shutil.rmtree(unfinished := root.with_suffix(".part"), ignore_errors=True)
        peer(python, "write", unfinished, *footage)
        unfinished.rename(root)
    return root


def decode(root: Path, frames: int) -> None:
    """The first so many frames of each camera, on FFmpeg's own threads."""

    def each(camera: Path) -> Iterator[Any]:
        for path in sorted(camera.rglob("*.mp4")):
            with av.open(path) as file:
                file.streams.video[0].thread_type = "AUTO"
                yield from file.decode(video=0)

    reformatter = VideoReformatter()
    for camera in (root / "videos").iterdir():
        for frame in itertools.islice(each(camera), frames):
            reformatter.reformat(frame, format="rgb24").to_ndarray()


def opening(root: Path, small: Path, cameras: Any) -> tuple[float, int, int, int]:
    """The seconds and the memory that it takes, then the episodes and the steps that it gives."""
    load_dataset(small, decode=False)
    before, began = resident(), time.perf_counter()
    traces = load_dataset(root, cameras=cameras, decode=False)
    seconds = time.perf_counter() - began
    return seconds, resident() - before, len(traces.episodes().key), len(traces)


def compare(batch: Any, answers: Any) -> None:
    ours = {f"observation.{name}": value for name, value in batch.state.items()}
    if "state" in batch.valid:
        ours |= {f"{name}_is_pad": ~batch.valid["state"] for name in ours}
    ours |= {"action": batch.action, "action_is_pad": ~batch.valid["action"], "task": batch.task}
    for name, value in ours.items():
        np.testing.assert_array_equal(value, answers[name], name)


def decibels(raw: Any, coded: Any) -> float:
    """The peak signal-to-noise ratio over a sample of the frames."""
    one, other = (traces[:: len(raw) // 20].state for traces in (raw, coded))
    errors = [
        np.square(x.astype("f4") - other[name]).mean() for name, x in one.items() if x.ndim > 2
    ]
    return 10 * np.log10(255**2 / np.mean(errors))


def measure(title: str, root: Path, python: Path, runs: int) -> tuple[list[Line], list[Line], Any]:
    """The lines of both tables, and LeRobot's versions."""
    offsets = DATASETS[title].offsets
    episodes = np.unique(load_dataset(root, cameras=[])["episode_index"])[:MOST_EPISODES].tolist()
    loads = {x: functools.partial(load_dataset, root, episodes=episodes, **WAYS[x]) for x in WAYS}
    traces = {way: load() for way, load in loads.items()}
    sampler, steps = tj.OffsetSampler(offsets=offsets, batch_size=SIZE, seed=0), len(traces["raw"])

    named = {"action": offsets["action"]}
    if "state" in offsets:
        named |= {f"observation.{x}": offsets["state"] for x in traces["raw"].schema["state"]}
    checked = np.linspace(0, steps - 1, SIZE).astype(int).tolist()
    with tempfile.TemporaryDirectory() as folder:
        answers = f"{folder}/answers.npz"
        theirs = peer(python, "measure", root, episodes, named, checked, answers)
        with np.load(answers) as file:
            for way in "videos", "raw":
                compare(sampler.gather(traces[way], traces[way]["key"][checked]), file)
    workers, rate = max(theirs["rates"].items(), key=lambda pair: pair[1])

    to_tensors = tj.ToDevice("cpu")
    draws = {x: tj.Trajectory(traces[x], sampler, transform=to_tensors).sample for x in traces}
    batches = repeated(draws, runs, rounds=3, seconds=0.1)
    loads["plain"] = functools.partial(decode, root, steps)
    turns = [{name: timeit.timeit(x, number=1) for name, x in loads.items()} for _ in range(runs)]
    seconds = {name: min(turn[name] for turn in turns) for name in loads}

    rows = [[f"{title}, {steps:,} steps", f"LeRobot, {workers} workers", f"{rate:,.0f}"]]
    rows[0] += [tables.ABSENT] * 3
    leads, limits = {way: 1e6 * SIZE / batches.time(way) / rate for way in WAYS}, []
    for way, lead in leads.items():
        rows.append(["", way, f"{lead * rate:,.0f}", tables.times(lead), f"{seconds[way]:.3g}"])
        rows[-1].append(f"{traces[way].nbytes / 1e6:,.1f}")
        most = 0.05 if way == "videos" else 1.5
        share = seconds[way] / seconds["plain"]
        limits.append(limit(f"{title}: loading {way}, against one decode", share, most=most))
    limits.append(
        limit(f"{title}: batches from videos", leads["videos"], least=DATASETS[title].lead)
    )
    quality = decibels(traces["raw"], traces["JPEG"])
    limits.append(limit(f"{title}: JPEG at quality {QUALITY}", quality, " dB"))
    return rows, limits, theirs["versions"]


def repeat(root: Path, times: int, to: Path) -> None:
    """A dataset of so many times the episodes, whose videos are links. `root` has few files."""
    info = json.loads((root / "meta/info.json").read_text())
    rows, episodes = pq.read_table(root / "data"), pq.read_table(root / "meta/episodes")
    episodes = episodes.select([x for x in episodes.column_names if not x.startswith("stats/")])
    videos, listed = sorted(root.glob("videos/*/chunk-000/*.mp4")), []

    def moved(table: Any, copy: int, steps: dict[str, int]) -> Any:
        columns = {x: table[x].to_numpy() + copy * step for x, step in steps.items()}
        return pa.table({x: columns.get(x, table[x]) for x in table.column_names})

    for folder in "data/chunk-000", "meta/episodes/chunk-000":
        (to / folder).mkdir(parents=True)
    for copy in range(times):
        steps = {"episode_index": len(episodes)}
        path = to / info["data_path"].format(chunk_index=0, file_index=copy)
        pq.write_table(moved(rows, copy, steps | {"index": len(rows)}), path)
        steps |= {"dataset_from_index": len(rows), "dataset_to_index": len(rows)}
        steps |= {x: 1 for x in episodes.column_names if re.match("videos/.*/chunk|data/file", x)}
        listed.append(moved(episodes, copy, steps))
        for video in videos:
            link = to / "videos" / video.parts[-3] / f"chunk-{copy:03d}" / video.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(video.absolute())
    pq.write_table(pa.concat_tables(listed), to / "meta/episodes/chunk-000/file-000.parquet")
    shutil.copyfile(root / "meta/tasks.parquet", to / "meta/tasks.parquet")
    info |= {"total_episodes": times * len(episodes), "total_frames": times * len(rows)}
    (to / "meta/info.json").write_text(json.dumps(info))


def growth(root: Path) -> Iterator[Line]:
    """Opening about 1,000 episodes, and ten times as many."""
    times, costs = 1 + 1000 // len(load_dataset(root, decode=False).episodes().key), []
    for count in times, 10 * times:
        with tempfile.TemporaryDirectory() as folder:
            repeat(root, count, Path(folder))
            seconds, nbytes, episodes, steps = in_new_process(opening, folder, root, None)
            bare_seconds, bare_bytes, *_ = in_new_process(opening, folder, root, [])
        costs.append((seconds, nbytes))
        yield limit(f"{episodes:,} episodes: opening", seconds, " s")
        yield limit(f"{episodes:,} episodes: loading without the camera", bare_seconds, " s")
        each = (nbytes - bare_bytes) / steps
        yield limit(f"{episodes:,} episodes: memory for each picture", each, " bytes", most=64)
    for name, small, large in zip(("time", "memory"), *costs, strict=True):
        yield limit(f"ten times the episodes: {name}", large / small, most=11)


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
        yield limit(figure, times.ratio(side, "alone"), most=1.5)


def cloning(root: Path) -> Iterator[Line]:
    for seed in range(3):
        command = [sys.executable, "-m", "trajectories.examples.cloning", root, "--seed", str(seed)]
        command += ["--plot", RESULTS / f"cloning-{seed}.png"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        policy, still = map(float, re.findall(r": (\S+)\n", printed))
        figure = f"cloning, seed {seed}: an error of {policy:.1f}, against repeating the position"
        yield limit(figure, policy / still, most=1)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--python", type=Path, required=True, help="with LeRobot, sk-video, FFmpeg")
    parser.add_argument("--pusht", type=Path, required=True, help="Push-T, of version 3.0")
    args = parser.parse_args()

    rows, limits, versions = [], [], {}
    for title in chosen([*DATASETS, "growth", "encoding", "cloning"], args.text):
        if title in DATASETS:
            footage = DATASETS[title].footage
            root = recorded(args.python, footage) if footage else args.pusht
            *lines, versions = measure(title, root, args.python, args.runs)
            rows, limits = rows + lines[0], limits + lines[1]
        elif title == "encoding":
            limits += pushes(recorded(args.python, DATASETS["2 × 240×320"].footage))
        else:
            limits += growth(args.pusht) if title == "growth" else cloning(args.pusht)
    if rows:
        columns = ["batches of 32", "from", "samples a second", "lead", "seconds to load", "MB"]
        print(tables.markdown(columns, rows), end="\n\n")
        print("A batch of each, from videos and from raw traces, equals LeRobot's.", end="\n\n")
    print(tables.markdown(["figure", "value", "limit"], limits), end="\n\n")
    print(environment("av", "simplejpeg") | versions)


if __name__ == "__main__":
    main()
