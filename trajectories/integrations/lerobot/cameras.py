"""A camera's pictures: which belongs to each row, and decoding them from videos or from cells."""

import collections
import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from ... import SchemaError, Trace
from ...errors import warn
from .._datasets import Pictures, blaming, downloaded, is_colour
from .metadata import Metadata

#: av 15 heeds a video's colour matrix and range only if the target's are said to be others.
_TO_RGB: dict[str, Any] = {"format": "rgb24", "dst_colorspace": "default"}
if int(av.__version__[:2]) >= 17:
    _TO_RGB["threads"] = 1  # waking others for each frame costs more than it saves


class Camera:
    """One feature of videos or of pictures."""

    def __init__(self, name: str, meta: Metadata) -> None:
        feature = meta.features[name]
        info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        info = {key.removeprefix("video."): x for key, x in info.items() if x is not None}
        self._depth = info if info.get("is_depth_map") else None
        self._name, self._meta, self._shape = name, meta, feature["shape"]
        self.is_video = feature["dtype"] == "video"
        self._decoders = Decoders(None if self._depth is None else _millimetres(**self._depth))
        self._videos: dict[Path, Video] = {}
        self._warned: set[int] = set()
        #: For each video, the rows of every episode in it, by its begin and end.
        self._spans: dict[Path, dict[tuple[float, float], int]] = collections.defaultdict(dict)
        for entry in meta.episodes.values() if self.is_video else ():
            path, begin, end = entry.videos[name]
            if entry.length:
                self._spans[path][begin, end] = entry.length

    def pictures(self, index: int, source: str, columns: dict[str, Any]) -> Pictures:
        """Those of an episode, which has these columns in its data file."""
        numbers = np.arange(len(columns["episode_index"]))
        if self.is_video:
            path, begin, end = self._meta.episodes[index].videos[self._name]
            times = columns.get("timestamp", numbers / self._meta.fps)
            with blaming(source := f"episode {index} of {path}"):
                if path not in self._videos:
                    self._videos[path] = Video(path, self._spans[path], self._meta.fps)
                video = self._videos[path]
                numbers, is_short = video.pair(begin, end, times.astype(float))
            if is_short and index not in self._warned:
                self._warned.add(index)
                warn(
                    f"{source}: the video is one frame short, so its last is repeated.", UserWarning
                )
            trace = Trace((3, *video.size), "uint8")
            if self._depth is not None:
                trace = Trace((1, *video.size), "float32")
            read = partial(self._decoders.read, video)
        else:
            read = partial(_stills, columns[self._name], self._depth)
            with blaming(source := f"{self._name!r} in {source}"):
                first = next(read(numbers)).transpose(2, 0, 1)
            trace = Trace(first.shape, first.dtype)
        if trace.shape[1:] not in (self._shape[:2], self._shape[1:]):
            raise SchemaError(
                f"{source}: its pictures have a height and width of {trace.shape[1:]}, but "
                f"info.json gives the shape {self._shape}."
            )
        channels = min(trace.shape[0], math.prod(self._shape) // math.prod(trace.shape[1:]))
        return Pictures(source, trace, is_colour(self._name, channels), read, numbers)


class Video:
    """A file's packets, listed without decoding. Frames are numbered in the order of their times.

    Attributes:
        packets: the `place` and `size` of each in the file, and the number of its `frame`.
        frames: the `packet` of each, and the `start`: the keyframe's from which it is decoded.
    """

    def __init__(self, path: Path, spans: dict[tuple[float, float], int], fps: float) -> None:
        self.path = path.absolute()
        with _opened(self.path) as file:
            stream = file.streams.video[0]
            whole = (x for x in file.demux(stream) if x.size and not x.is_corrupt)
            listed = ((x.pos, x.size, x.pts, x.is_keyframe, x.is_discard) for x in whole)
            places, sizes, stamps, keys, hidden = np.fromiter(listed, (np.int64, 5)).T
            if len(stamps) < max(stream.frames, 1):
                raise SchemaError(f"the video is cut: {len(stamps)} of {stream.frames} frames.")
            self.codec = stream.codec_context.name, stream.codec_context.extradata
            self.size, tick = (stream.height, stream.width), float(stream.time_base)
        order = np.argsort(stamps, kind="stable")
        self.packets = np.rec.fromarrays(
            [places, sizes, np.argsort(order)], [("place", "i8"), ("size", "i4"), ("frame", "i4")]
        ).view(np.ndarray)
        # In an open GOP, a frame that is shown before a keyframe needs the keyframe before that.
        starts = np.maximum.accumulate(np.where(keys[order], order, 0))
        self.frames = np.rec.fromarrays([order, starts], [("packet", "i4"), ("start", "i4")]).view(
            np.ndarray
        )

        self._first = int((hidden[order] & (stamps[order] < 0)).sum())  # cut off by an edit list
        self._times = stamps[order][self._first :] * tick
        ordered = sorted(spans)
        if len(self._times) == sum(spans.values()):  # a copied stream may be stamped from 0.1 s
            self._times -= max(self._times[0] - ordered[0][0], 0)
        periods = np.diff(self._times)
        self._half = min(1 / fps, np.median(periods) if len(periods) else math.inf) / 2
        before = [0.0, *(end for _, end in ordered)]
        after = [*(begin for begin, _ in ordered[1:]), math.inf]
        self._between = dict(zip(ordered, zip(before, after, strict=False), strict=True))

    def pair(self, begin: float, end: float, at: NDArray[Any]) -> tuple[NDArray[np.int64], bool]:
        """The frames of an episode whose rows have the times `at`, and if it lacks its last."""
        half, (before, after) = self._half, self._between[begin, end]
        if begin < before - half or end > after + half:
            raise SchemaError(f"its time, from {begin:g} to {end:g} s, overlaps another episode's.")
        limits = [begin - half, end - half, min(end + half, after - half)]
        low, high, with_end = np.searchsorted(self._times, limits).tolist()
        if len(at) in (high - low, with_end - low):  # some writers give the last frame's own time
            return self._first + low + np.arange(len(at)), False
        times = self._times[low:high] - begin
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, at)
        late = at - times[nearest] if len(times) else at + math.inf
        is_near = abs(late) <= half + 1e-4
        # After a gap, it may as well be the first frame that the episode's times leave out.
        is_short = begin < before + half and nearest[-1] == len(times) - 1 and not is_near[-1]
        is_near[-1] |= is_short and 0 < late[-1] < 3 * half
        if not is_near.all() or (np.diff(nearest) < 0).any():
            raise SchemaError(
                f"the video has {len(times)} frames for {len(at)} rows, and none for the "
                f"timestamp {at[is_near.argmin()]:g}."
            )
        return self._first + low + nearest, bool(is_short)


def _opened(path: Path) -> Any:
    """As mp4 alone, since other formats, such as playlists, make FFmpeg open what they name."""
    only_list = {"fflags": "+noparse+nofillin", "skip_frame": "all"}
    with contextlib.suppress(av.InvalidDataError, EOFError):
        file = av.open(downloaded(path), format="mp4", options=only_list)
        if file.streams.video and file.streams.video[0].codec_context:
            return file
        file.close()
    raise SchemaError("the video is cut, or it is no mp4 file.")


class Decoders:
    """One camera's. Each serves one `read` at a time, and is kept for the next."""

    def __init__(self, depths: NDArray[Any] | None) -> None:
        self._depths, self._idle = depths, collections.deque[Any]()

    def read(self, video: Video, numbers: NDArray[np.int64]) -> Iterator[NDArray[Any]]:
        """These frames, whose numbers do not fall. No packet is decoded twice, or without need."""
        kind = video.codec, video.size
        try:
            its_kind, decoder, reformatter = self._idle.pop()
        except IndexError:
            its_kind = None
        if its_kind != kind:
            decoder, reformatter = av.CodecContext.create(video.codec[0], "r"), VideoReformatter()
            decoder.extradata, decoder.options = video.codec[1], {"err_detect": "explode"}
            decoder.thread_type = "AUTO"
        with contextlib.closing(_decode(video, numbers, decoder)) as frames:
            for count, frame in enumerate(frames, 1):
                if self._depths is not None:
                    picture = self._depths[frame.to_ndarray(format="gray12le")[..., None]]
                else:
                    rgb = reformatter.reformat(frame, src_color_range=frame.color_range, **_TO_RGB)
                    picture = rgb.to_ndarray()
                if count == len(numbers):
                    self._idle.append((kind, decoder, reformatter))
                yield picture


def _decode(video: Video, numbers: NDArray[np.int64], decoder: Any) -> Any:
    wanted = video.frames[numbers]
    reached = np.maximum.accumulate(wanted["packet"])
    jumps = np.flatnonzero(wanted["start"][1:] > reached[:-1] + 1) + 1
    with open(video.path, "rb", buffering=0) as file:
        for low, high in itertools.pairwise([0, *jumps.tolist(), len(numbers)]):
            packets = video.packets[wanted["start"][low] : reached[high - 1] + 1].tolist()
            frames, frame = _run(file, packets, decoder), None
            for number in numbers[low:high].tolist():
                with contextlib.suppress(av.FFmpegError, StopIteration):
                    while frame is None or frame.pts < number:
                        frame = next(frames)
                if frame is None or frame.pts != number or frame.is_corrupt:
                    raise SchemaError(f"the video is damaged at frame {number}.")
                yield frame


def _run(file: Any, packets: list[tuple[int, int, int]], decoder: Any) -> Iterator[Any]:
    """The frames of packets that begin with a keyframe's, each with its number as `pts`."""
    decoder.flush_buffers()
    for place, size, number in packets:
        if number >= packets[0][2]:
            packet = av.Packet(size)
            packet.pts = number
            file.seek(place)
            if file.readinto(packet) < size:
                return
            yield from decoder.decode(packet)
    yield from decoder.decode(None)  # which gives those that it has held back


def _millimetres(
    depth_min: float = 0.01,
    depth_max: float = 10,
    shift: float = 3.5,
    use_log: bool = True,
    **_: Any,
) -> NDArray[Any]:
    """What each of a depth video's 12-bit codes stands for."""
    spaced: Any = np.geomspace if use_log else np.linspace
    return np.rint(1000 * (spaced(depth_min + shift, depth_max + shift, 4096) - shift)).astype("f4")


def _stills(cells: Any, depth: dict[str, Any] | None, numbers: Any) -> Iterator[NDArray[Any]]:
    for number in numbers:
        data = io.BytesIO(cells[number]["bytes"].as_py())
        image: Any = Image.open(data, formats=["PNG", "JPEG", "TIFF", "WEBP"])
        if depth is None and image.mode not in ("I;16", "I", "F"):
            yield np.atleast_3d(image if image.mode in ("L", "RGB") else image.convert("RGB"))
        else:
            in_metres = (depth or {}).get("depth_unit") == "m"
            yield np.atleast_3d(image).astype("f4") * (1000 if in_metres else 1)
