"""A camera's pictures for traces that leave them in their files, and decode what a batch needs."""

import bisect
import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...traces import backstage
from .._datasets import blaming, fill
from .clips import Clip

_ROOM = 1 << 32  # of each clip, among the numbers
_JOB_BYTES = 200_000  # of small pictures, which are not worth opening a file for each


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
        backstage.share(jobs)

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
