"""The files that hold pictures, each of which decodes those that are asked for by number."""

import collections
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from ... import SchemaError, Trace
from ...traces.backstage import stamp_of
from .._datasets import downloaded
from .metadata import read_table

#: av 15 heeds a video's colour matrix and range only if the target's are said to be others.
_TO_RGB: dict[str, Any] = {"format": "rgb24", "dst_colorspace": "default"}
if int(av.__version__[:2]) >= 17:
    _TO_RGB["threads"] = 1  # waking others for each frame costs more than it saves

_PACKET = np.dtype([("place", "i8"), ("size", "i4"), ("frame", "i4")])
_FRAME = np.dtype([("packet", "i4"), ("start", "i4")])  # it is decoded from the packet `start` on


class Decoders:
    """What the videos of one camera share. A decoder serves one `read`, and is kept for the next.

    Args:
        depth: LeRobot's settings, if it is a depth camera.
        threads: of each decoder. With 0, FFmpeg chooses.
    """

    def __init__(self, depth: dict[str, Any] | None, threads: int) -> None:
        self.depth, self.threads = depth, threads
        self.millimetres = None if depth is None else _millimetres(**depth)
        self.idle = collections.deque[tuple[Any, Any, VideoReformatter]]()

    def take(self, codec: tuple[str, bytes | None, Trace]) -> tuple[Any, Any, VideoReformatter]:
        with contextlib.suppress(IndexError):
            if (kept := self.idle.pop())[0] == codec:
                return kept
        decoder: Any = av.CodecContext.create(codec[0], "r")
        decoder.extradata, decoder.options = codec[1], {"err_detect": "explode"}
        decoder.thread_type, decoder.thread_count = "AUTO", self.threads
        return codec, decoder, VideoReformatter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoders, (self.depth, self.threads)


class Clip:
    """One camera's pictures in one file. `trace` is that of each, with channels first."""

    trace: Trace

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._stamp = stamp_of(self.path)

    def check(self) -> None:
        if stamp_of(self.path) != self._stamp:
            raise SchemaError("the file has changed since the dataset was opened. Load it again.")

    def runs(self, numbers: list[int]) -> list[list[int]]:
        """Rising numbers, in the parts that can be decoded apart without doing anything twice."""
        return [[number] for number in numbers]

    def read(self, numbers: Any) -> Iterator[NDArray[Any]]:
        """These pictures, with channels last. The numbers do not fall."""
        raise NotImplementedError


class Video(Clip):
    """Its packets are listed without decoding. Frames are numbered in the order of their times."""

    def __init__(self, path: Path, decoders: Decoders) -> None:
        super().__init__(path)
        self._decoders = decoders

    def list_packets(self) -> tuple[int, NDArray[np.float64]]:
        """It gives the number of the first frame that is shown, and the times from that one on."""
        with _opened(self.path) as file:
            stream = file.streams.video[0]
            whole = (x for x in file.demux(stream) if x.size and not x.is_corrupt)
            listed = ((x.pos, x.size, x.pts, x.is_keyframe, x.is_discard) for x in whole)
            places, sizes, stamps, are_keys, are_hidden = np.fromiter(listed, (np.int64, 5)).T
            if len(stamps) < max(stream.frames, 1):
                raise SchemaError(f"the video is cut: {len(stamps)} of {stream.frames} frames.")
            channels, dtype = (3, "uint8") if self._decoders.depth is None else (1, "float32")
            self.trace = Trace((channels, stream.height, stream.width), dtype)
            self._codec = stream.codec_context.name, stream.codec_context.extradata, self.trace
            tick = float(stream.time_base)
        order = np.argsort(stamps, kind="stable")
        self._packets, self._frames = np.empty(len(order), _PACKET), np.empty(len(order), _FRAME)
        self._packets["place"], self._packets["size"] = places, sizes
        self._packets["frame"], self._frames["packet"] = np.argsort(order), order
        # In an open GOP, a frame that is shown before a keyframe needs the keyframe before that.
        self._frames["start"] = np.maximum.accumulate(np.where(are_keys[order], order, 0))
        first = np.count_nonzero(are_hidden & (stamps < 0))  # an edit list cuts these off
        return int(first), stamps[order][first:] * tick

    def runs(self, numbers: list[int]) -> list[list[int]]:
        runs, reached = list[list[int]](), -1
        for number in numbers:
            packet, start = self._frames.item(number)
            # FFmpeg's own threads work ahead only while the packets go on.
            if not runs or start > reached + (self._decoders.threads != 1):
                runs.append([])
            runs[-1].append(number)
            reached = max(reached, packet)
        return runs

    def read(self, numbers: Any) -> Iterator[NDArray[Any]]:
        self.check()
        kept, left = self._decoders.take(self._codec), len(numbers)
        _, decoder, reformatter = kept
        with open(self.path, "rb", buffering=0) as file:
            for run in self.runs(list(numbers)):
                frames, frame = self._decode(file, run, decoder), None
                for number in run:
                    with contextlib.suppress(av.FFmpegError, StopIteration):
                        while frame is None or frame.pts < number:
                            frame = next(frames)
                    if frame is None or frame.pts != number or frame.is_corrupt:
                        raise SchemaError(f"the video is damaged at frame {number}.")
                    picture = self._picture(frame, reformatter)
                    if not (left := left - 1):  # now, since nobody asks for more than the last
                        self._decoders.idle.append(kept)
                    yield picture

    def _picture(self, frame: Any, reformatter: VideoReformatter) -> NDArray[Any]:
        if (millimetres := self._decoders.millimetres) is not None:
            return millimetres[frame.to_ndarray(format="gray12le")[..., None]]
        rgb = reformatter.reformat(frame, src_color_range=frame.color_range, **_TO_RGB)
        plane: Any = rgb.planes[0]  # `to_ndarray` takes longer than converting a small frame
        return np.ndarray((rgb.height, rgb.width, 3), np.uint8, plane, 0, (plane.line_size, 3, 1))

    def _decode(self, file: Any, run: list[int], decoder: Any) -> Iterator[Any]:
        """The frames up to the last of a run, each with its number as `pts`."""
        end = 1 + max(self._frames.item(number)[0] for number in run)
        packets = self._packets[self._frames.item(run[0])[1] : end].tolist()
        decoder.flush_buffers()
        for place, size, number in packets:
            if number >= packets[0][2]:  # any other needs an earlier keyframe, and is not wanted
                packet: Any = av.Packet(size)
                packet.pts = number
                file.seek(place)
                if file.readinto(packet) < size:
                    return
                yield from decoder.decode(packet)
        yield from decoder.decode(None)  # which gives those that it has held back


class Stills(Clip):
    """A column of encoded pictures in a parquet file. They stay in memory, but not in a pickle."""

    def __init__(self, path: Path, name: str, depth: dict[str, Any] | None, first: int) -> None:
        super().__init__(path)
        self._name, self._depth, self._cells = name, depth, None
        picture = next(self.read([first])).transpose(2, 0, 1)
        self.trace = Trace(picture.shape, picture.dtype)

    def read(self, numbers: Any) -> Iterator[NDArray[Any]]:
        if (cells := self._cells) is None:
            self.check()
            cells = self._cells = read_table(self.path, self._name.__eq__)[self._name]
        for number in numbers:
            data = io.BytesIO(cells[number]["bytes"].as_py())
            image: Any = Image.open(data, formats=["PNG", "JPEG", "TIFF", "WEBP"])
            if self._depth is None and image.mode not in ("I;16", "I", "F"):
                yield np.atleast_3d(image if image.mode in ("L", "RGB") else image.convert("RGB"))
            else:
                in_metres = (self._depth or {}).get("depth_unit") == "m"
                yield np.atleast_3d(image).astype("f4") * (1000 if in_metres else 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cells": None}


def _opened(path: Path) -> Any:
    """As mp4 alone, since other formats, such as playlists, make FFmpeg open what they name."""
    only_list = {"fflags": "+noparse+nofillin", "skip_frame": "all"}
    with contextlib.suppress(av.InvalidDataError, EOFError):
        file = av.open(downloaded(path), format="mp4", options=only_list)
        if file.streams.video and file.streams.video[0].codec_context:
            return file
        file.close()
    raise SchemaError("the video is cut, or it is no mp4 file.")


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
