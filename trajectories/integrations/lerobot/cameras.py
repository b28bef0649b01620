"""A camera's frames, from videos or from pictures in parquet files."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from ...errors import SchemaError, warn
from ...traces.datasets import Pictures, downloaded
from ...traces.storage.schema import Trace

_WORTH_SEEKING = 2  # seconds
#: From version 17 on, av would wake threads for each frame, which costs more than it saves.
_TO_RGB: Any = {"format": "rgb24"} | ({"threads": 1} if int(av.__version__[:2]) >= 17 else {})


def _depth_settings(feature: dict[str, Any]) -> dict[str, Any] | None:
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    info = {name.removeprefix("video."): x for name, x in info.items() if x is not None}
    return info if info.get("is_depth_map") else None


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


class Videos:
    """One camera's files. It keeps its place in the last one, so that none is decoded twice."""

    def __init__(self, feature: dict[str, Any], fps: float) -> None:
        depth = _depth_settings(feature)
        self._depths = None if depth is None else _millimetres(**depth)
        self._fps, self._survey = fps, functools.lru_cache(1)(self._surveyed)
        self._reformatter = VideoReformatter()
        self._file: Any = None
        self._path: Path | None = None
        self._frame: Any = None

    def _surveyed(self, path: Path) -> tuple[NDArray[np.int64], NDArray[Any], Trace]:
        """Each frame's stamp and time, from its packet alone."""
        with _opened(path) as file:
            stream = file.streams.video[0]
            stamps = np.sort([x.pts for x in file.demux(stream) if x.size and not x.is_corrupt])
            if len(stamps) < stream.frames:
                raise SchemaError(f"the video is cut: {len(stamps)} of {stream.frames} frames.")
            kind = (3, "uint8") if self._depths is None else (1, "float32")
            trace = Trace((stream.height, stream.width, kind[0]), kind[1])
            return stamps, stamps * float(stream.time_base), trace

    def pictures(self, source: str, path: Path, begin: float, end: float, at: Any) -> Pictures:
        """Of the frames from `begin` to `end`, the nearest to each of the times `at` after that."""
        stamps, times, trace = self._survey(path)
        low, high = np.searchsorted(times, np.subtract([begin, end], 0.5 / self._fps))
        stamps, times = stamps[low:high], times[low:high] - begin
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, at)
        late = (at - times[nearest] if len(times) else at + np.inf) * self._fps
        if not (near := abs(late) < 1.5).all():
            raise SchemaError(
                f"the video has {len(times)} frames for {len(at)} rows, and none near the "
                f"timestamp {at[~near][0]:g}."
            )
        if late[-1] > 0.5 and nearest[-1] == len(times) - 1:
            warn(f"{source}: the video is one frame short, so its last is repeated.", UserWarning)
        wanted = stamps[nearest]
        return Pictures(source, trace, lambda i, j: (self._read(path, int(x)) for x in wanted[i:j]))

    def _read(self, path: Path, stamp: int) -> NDArray[Any]:
        if path != self._path:
            self.close()
            self._file, self._path, self._frame = _opened(path), path, None
            self._stream = stream = self._file.streams.video[0]
            stream.thread_type, stream.codec_context.options = "AUTO", {"err_detect": "explode"}
            self._tick = float(stream.time_base)
        if not self._frame or not 0 <= (stamp - self._frame.pts) * self._tick <= _WORTH_SEEKING:
            self._file.seek(stamp, stream=self._stream)
            self._frames, self._frame = self._file.decode(self._stream), None
        while not self._frame or self._frame.pts != stamp:
            self._frame = None
            with contextlib.suppress(av.FFmpegError):
                self._frame = next(self._frames, None)
            if not self._frame or self._frame.pts > stamp or self._frame.is_corrupt:
                raise SchemaError(f"the video is damaged at {stamp * self._tick:g} s.")
        if self._depths is not None:
            return self._depths[self._frame.to_ndarray(format="gray12le")[..., None]]
        return self._reformatter.reformat(self._frame, **_TO_RGB).to_ndarray()

    def close(self) -> None:
        if self._file:
            self._file.close()


def _opened(path: Path) -> Any:
    """As mp4 alone, since other formats, such as playlists, make FFmpeg open what they name."""
    with contextlib.suppress(av.InvalidDataError, EOFError):
        file = av.open(downloaded(path.absolute()), format="mp4")
        if file.streams.video and file.streams.video[0].codec_context:
            return file
        file.close()
    raise SchemaError("the video is cut, or it is no mp4 file.")


class Stills:
    """One camera's column of encoded pictures, read from front to back."""

    def __init__(self, name: str, feature: dict[str, Any]) -> None:
        self._name, self._depth = name, _depth_settings(feature)
        self._trace: Trace | None = None
        self._place: tuple[Path | None, int] = (None, 0)

    def pictures(self, source: str, path: Path, rows: NDArray[Any]) -> Pictures:
        if self._trace is None:
            first = self._read(path, rows[0])
            self._trace = Trace(first.shape, first.dtype)
        return Pictures(source, self._trace, lambda i, j: (self._read(path, x) for x in rows[i:j]))

    def _read(self, path: Path, row: int) -> NDArray[Any]:
        if path != self._place[0] or row < self._place[1]:
            self._cells, self._place = self._column(path), (path, -1)
        for _ in range(row - self._place[1]):
            self._cell = next(self._cells)
        self._place = path, row
        data = io.BytesIO(self._cell["bytes"].as_py())
        image: Any = Image.open(data, formats=["PNG", "JPEG", "TIFF", "WEBP"])
        if self._depth is None and image.mode not in ("I;16", "I", "F"):
            return np.atleast_3d(image if image.mode in ("L", "RGB") else image.convert("RGB"))
        in_metres = (self._depth or {}).get("depth_unit") == "m"
        return np.atleast_3d(image).astype("f4") * (1000 if in_metres else 1)

    def _column(self, path: Path) -> Iterator[Any]:
        with pq.ParquetFile(path, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(32, columns=[self._name]):
                yield from batch[self._name]
