"""Tiny robot datasets, whose every value says which frame of the dataset it belongs to."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LENGTHS, FPS, SHAPE = (6, 9, 5, 7), 10, (32, 48)
FRAMES = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
TASKS = ("Pick up the cube.", "Put it in the café's bin, " + "gently, " * 9)
VIDEO = "videos/observation.images.top/chunk-000/file-001.mp4"  # episode 3 alone
DATA = "data/chunk-000/file-001.parquet"  # episodes 2 and 3
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
#: For version 3.0, the file of each episode.
FILES = {"data": (0, 0, 1, 1), "top": (0, 0, 0, 1), "wrist": (0, 1, 1, 1)}


def picture(frame, camera="top"):
    """Red counts the frames, and green tells the camera."""
    return np.full((*SHAPE, 3), (20 + 8 * frame, 60 if camera == "top" else 180, 100), np.uint8)


def counted(pictures):
    """The frames that these show."""
    return np.rint((pictures[:, 0].mean((1, 2)) - 20) / 8).astype(int).tolist()


def write_video(path, frames, codec="libx264", pixels="yuv420p", stamps=None, tune=(), **options):
    """With B-frames, whose packets are not in the order of time. `stamps` count in frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as file:
        settings = {"crf": "5", "g": "4", "bf": "2", "x265-params": "lossless=1:log-level=none"}
        stream = file.add_stream(codec, FPS, options=settings | dict(tune))
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        for stamp, array in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array, "rgb24" if array.ndim == 3 else pixels)
            frame.pts = stamp
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def encoded(array, kind="PNG"):
    Image.fromarray(array).save(file := io.BytesIO(), kind)
    return {"bytes": file.getvalue(), "path": None}


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)


CODECS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "1", "preset": "12"}),
    "long h264": ("libx264", {"g": "250", "bf": "3", "sc_threshold": "0", "b_strategy": "0"}),
    "open h264": ("libx264", {"g": "4", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
    "open hevc": ("libx265", {"x265-params": "lossless=1:log-level=none:keyint=4:b-adapt=0"}),
}


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_rows(path, change):
    rows = pq.read_table(path).to_pylist()
    change(rows)
    write_table(path, rows)


def edit_features(root, **changes):
    """Give each feature a dtype and its value for a frame, or remove it with None."""

    def describe(info):
        for name, change in changes.items():
            info["features"].pop(name, None)
            if change:
                info["features"][name] = {
                    "dtype": change[0],
                    "shape": np.shape(change[1](0)) or [1],
                }

    def fill(rows):
        for row in rows:
            frame = int(row["action"][0])
            row.update({name: change and change[1](frame) for name, change in changes.items()})

    edit_info(root, describe)
    for path in root.glob("data/*/*.parquet"):
        edit_rows(path, fill)


def garble(path, number=-2):
    """Its packets are all there, but one makes no sense."""
    with av.open(path) as file:
        packet = [packet for packet in file.demux() if packet.size][number]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)


def write_lerobot(root, version="v3.0", kind="video", lost=(), codec=None):
    """Episode 0 is terminated. The videos lack the frames in `lost`."""
    old, cameras = version != "v3.0", {x: f"observation.images.{x}" for x in ("top", "wrist")}
    files = dict.fromkeys(FILES, range(4)) if old else FILES
    place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    place = "chunk-{episode_chunk:03d}/episode_{episode_index:06d}" if old else place

    def named(file):
        fields = {"episode_chunk": file // 3, "episode_index": file}
        return place.format(chunk_index=0, file_index=file, **fields)

    tables, videos, episodes = {}, {}, []
    for episode, frames in enumerate(FRAMES):
        entry = {"episode_index": episode, "length": len(frames), "tasks": TASKS}
        entry |= {"dataset_from_index": int(frames[0]), "dataset_to_index": int(frames[-1]) + 1}
        entry |= {"data/chunk_index": 0, "data/file_index": files["data"][episode]}
        for t, frame in enumerate(frames.tolist()):
            row = {"observation.state": [frame, -frame], "action": [frame + 0.5, 0.5 - frame]}
            row |= {"next.reward": frame / 4, "grip": [[frame, 1], [2, 3]], "task_index": frame % 2}
            row |= {"next.done": frame in (5, 14), "next.truncated": frame == 14}
            row |= {"timestamp": t / FPS + 0.03 * (frame % 3 - 1) * bool(t), "frame_index": t}
            row |= {"episode_index": episode, "index": frame}
            if kind == "image":
                row |= {key: encoded(picture(frame, x)) for x, key in cameras.items()}
            tables.setdefault(files["data"][episode], []).append(row)
        for camera, key in cameras.items() if kind == "video" else ():
            video = videos.setdefault((key, files[camera][episode]), [])
            entry[f"videos/{key}/from_timestamp"] = len(video) / FPS
            video += [picture(frame, camera) for frame in frames if frame not in lost]
            entry[f"videos/{key}/to_timestamp"] = len(video) / FPS
            entry[f"videos/{key}/chunk_index"] = 0
            entry[f"videos/{key}/file_index"] = files[camera][episode]
        episodes.append(
            {x: entry[x] for x in ("episode_index", "length", "tasks")} if old else entry
        )
    for file, rows in tables.items():
        write_table(root / f"data/{named(file)}.parquet", rows)
    for (key, file), frames in videos.items():
        name, tune = CODECS[codec] if codec else ("libx264", {})
        write_video(root / f"videos/{key}/{named(file)}.mp4", frames, name, tune=tune)

    features = {key: (kind, [*SHAPE, 3]) for key in cameras.values()}
    features |= dict.fromkeys(["observation.state", "action"], ("float32", [2]))
    features |= dict.fromkeys(["next.reward", "timestamp"], ("float32", [1]))
    features |= dict.fromkeys(["next.done", "next.truncated"], ("bool", [1]))
    features |= dict.fromkeys(["frame_index", "episode_index", "index"], ("int64", [1]))
    features |= {"task_index": ("int64", [1]), "grip": ("int32", [2, 2])}
    info = {"codebase_version": version, "fps": FPS, "total_episodes": 4, "chunks_size": 3}
    info |= {"total_frames": sum(LENGTHS), "total_tasks": len(TASKS)}
    info |= {
        "data_path": f"data/{place}.parquet",
        "video_path": f"videos/{{video_key}}/{place}.mp4",
    }
    info["features"] = {name: {"dtype": x, "shape": shape} for name, (x, shape) in features.items()}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    if old:
        for name, rows in {"tasks": tasks, "episodes": episodes}.items():
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            (root / f"meta/{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    else:
        write_table(root / "meta/tasks.parquet", tasks[::-1])
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", episodes)
    return root


def write_robomimic(path, next_obs=True):
    """The demos are numbered 0, 1, 2 and 10. The first is terminated."""
    with h5py.File(path, "w") as file:
        for number, frames in zip((0, 1, 2, 10), FRAMES, strict=True):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"] = len(frames)
            demo["actions"], demo["rewards"] = frames[:, None] + [0.5, 0], frames / 4
            demo["dones"] = np.isin(frames, (5,)).astype(int)
            for group, seen in [("obs", frames), ("next_obs", frames + 1)][: 1 + next_obs]:
                demo[f"{group}/joints"] = seen[:, None] * [1.0, -1.0]
                demo[f"{group}/top"] = [picture(frame) for frame in seen]
                demo[f"{group}/depth"] = np.float32(
                    seen[:, None, None, None] * np.ones((*SHAPE, 1))
                )
        file["mask/train"] = np.array(["demo_10", "demo_0", "demo_2"], "S")
    return path


def write_zarr(path):
    """As Diffusion Policy's Push-T, whose pictures are floats from 0 to 255."""
    import zarr

    root, frames = zarr.open_group(path, mode="w", zarr_format=2), np.concatenate(FRAMES)
    root["data/img"] = np.float32([picture(frame) for frame in frames])
    root["data/state"] = root["data/action"] = np.float32(frames[:, None] * [1, -1])
    root["meta/episode_ends"] = np.cumsum(LENGTHS)
