"""A camera's pictures: which belongs to each row, and finding those that a batch needs."""

import bisect
import collections
import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import SchemaError
from ...errors import warn
from ...traces import backstage
from .._datasets import Pictures, blaming, fill, is_colour
from .clips import Clip, Decoders, Stills, Video
from .metadata import Metadata

_ROOM = 1 << 32  # of each clip, among the numbers
_JOB_BYTES = 200_000  # of small pictures, which are not worth opening a file for each

#: The number of rows of each episode in a video, by its begin and its end in seconds.
Intervals = dict[tuple[float, float], int]


class Camera:
    """One feature of videos or of pictures. Without `decode`, they stay in their files."""

    def __init__(self, name: str, meta: Metadata, decode: bool) -> None:
        feature = meta.features[name]
        info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        info = {key.removeprefix("video."): x for key, x in info.items() if x is not None}
        # A batch has a thread for each of its frames, and so its decoders need none.
        self._decoders = Decoders(info if info.get("is_depth_map") else None, 0 if decode else 1)
        self._footage = None if decode else Footage(name)
        self._name, self._meta, self._shape = name, meta, feature["shape"]
        self._stills: dict[Path, Stills] = {}
        self._timelines: dict[Path, _Timeline] = {}
        self._warned: set[int] = set()
        self._spans: dict[Path, Intervals] = collections.defaultdict(dict)
        for entry in meta.episodes.values():
            if entry.length and name in entry.videos:
                path, begin, end = entry.videos[name]
                self._spans[path][begin, end] = entry.length

    def pictures(self, index: int, data: Path, rows: NDArray[Any], times: Any) -> Pictures:
        """Those of an episode, which has these rows of a data file, with these timestamps."""
        clip: Clip
        if self._spans:
            path, begin, end = self._meta.episodes[index].videos[self._name]
            with blaming(source := f"episode {index} of {path}"):
                if path not in self._timelines:
                    video = Video(path, self._decoders)
                    self._timelines[path] = _Timeline(video, self._spans[path], self._meta.fps)
                clip = self._timelines[path].video
                numbers, is_short = self._timelines[path].pair(begin, end, times.astype(float))
            if is_short and index not in self._warned:
                self._warned.add(index)
                warn(f"{source}: it is one frame short, so its last is repeated.", UserWarning)
        else:
            with blaming(source := f"{self._name!r} in episode {index} of {data}"):
                if data not in self._stills:
                    if self._footage is None:  # only one file's pictures are in memory at a time
                        self._stills.clear()
                    self._stills[data] = Stills(data, self._name, self._decoders.depth, rows[0])
            clip, numbers = self._stills[data], rows
        channels, *sides = clip.trace.shape
        if tuple(sides) not in (self._shape[:2], self._shape[1:]):
            raise SchemaError(
                f"{source}: its pictures have a height and width of {sides}, but info.json gives "
                f"the shape {list(self._shape)}."
            )
        colour = is_colour(self._name, min(channels, math.prod(self._shape) // math.prod(sides)))
        if self._footage is not None:
            numbers = self._footage.add(index, clip, numbers, colour)
        return Pictures(source, clip.trace, colour, clip.read, numbers, self._footage)


class _Timeline:
    """The times of a video's frames, beside those that the metadata gives its episodes."""

    def __init__(self, video: Video, spans: Intervals, fps: float) -> None:
        self.video, ordered = video, sorted(spans)
        self._first, self._times = video.list_packets()
        if len(self._times) == sum(spans.values()):  # a copied stream may be stamped from 0.1 s
            self._times -= max(self._times[0] - ordered[0][0], 0)
        periods = np.diff(self._times)
        self._half = min(1 / fps, np.median(periods) if len(periods) else math.inf) / 2
        before = [0.0, *(end for _, end in ordered[:-1])]
        after = [*(begin for begin, _ in ordered[1:]), math.inf]
        self._between = dict(zip(ordered, zip(before, after, strict=True), strict=True))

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


class Footage(backstage.External):
    """A picture's number is that in its clip, and `_ROOM` for each clip up to that one."""

    def __init__(self, name: str) -> None:
        self._name, self._is_colour = name, True
        self._clips: list[Clip] = []
        self._bases: dict[Clip, int] = {}
        self._episodes: list[tuple[int, int]] = []  # each one's first number and index, in order

    def add(self, index: int, clip: Clip, numbers: Any, is_colour: bool) -> NDArray[np.int64]:
        """The numbers of an episode's pictures, given those in its clip."""
        if clip not in self._bases:
            self._clips.append(clip)
            self._bases[clip] = _ROOM * len(self._clips)
        numbers, self._is_colour = numbers + self._bases[clip], is_colour
        episode = int(numbers[0]), index
        place = bisect.bisect_left(self._episodes, episode)
        if self._episodes[place : place + 1] != [episode]:
            self._episodes.insert(place, episode)
        return numbers

    def fetch(self, numbers: list[int], places: list[NDArray[Any]]) -> None:
        jobs, done = [], 0
        for count, group in itertools.groupby(numbers, lambda number: number // _ROOM):
            clip = self._clips[count - 1]
            runs = clip.runs([number % _ROOM for number in group])
            step = 1 + _JOB_BYTES // clip.trace.nbytes
            for low in range(0, len(runs), step):
                part = [number for run in runs[low : low + step] for number in run]
                jobs.append(partial(self._decode, clip, part, places[done : done + len(part)]))
                done += len(part)
        backstage.share_each(lambda job: job(), jobs)

    def _decode(self, clip: Clip, numbers: list[int], places: list[NDArray[Any]]) -> None:
        frames = clip.read(numbers)
        for number, place in zip(numbers, places, strict=True):
            try:
                fill(place, next(frames), clip.trace, self._is_colour)
            except Exception:
                with blaming(self._source(clip, number)):
                    raise

    def _source(self, clip: Clip, number: int) -> str:
        after = bisect.bisect_left(self._episodes, (self._bases[clip] + number + 1,))
        _, index = self._episodes[after - 1]
        return f"episode {index} of {clip.path}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for clip in self._clips:
            with blaming(self._source(clip, _ROOM - 1)):
                clip.check()

    def __repr__(self) -> str:
        return f"the files of {self._name!r}"
