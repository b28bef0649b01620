"""Observations that an environment has stacked: their newest frames, and what the others hold."""

from operator import itemgetter
from typing import Any

from .arrays import differs, library
from .trees import Path, children, leaves, map_leaves, rebuild, walk


class Stacking:
    """Takes stacks apart, and checks that a sampler could restore them from their newest frames.

    Args:
        observation: the trace of one stack, or a dict or tuple of such.
        frame: likewise for one frame. It is shorter along one axis, or lacks the first.
        depth: the frames in a stack, which has the oldest first.
        lead: how many axes, such as of environments, come before a stack's own.
    """

    def __init__(self, observation: Any, frame: Any, depth: int, lead: int) -> None:
        self.frame, self.depth, self._lead_axes = frame, depth, lead
        shapes = {path: trace.shape for path, trace in leaves(frame)}

        def cutters(low: int, high: int, squeeze: bool = False) -> Any:
            def cutter(path: Path, stack: Any) -> Any:
                axis = axis_between(stack.shape, shapes[path])
                width = stack.shape[axis] // depth
                drops = squeeze and len(shapes[path]) < len(stack.shape)
                which = low if drops else slice(low * width, high * width)
                return itemgetter((*[slice(None)] * (lead + axis), which))

            return walk(cutter, observation)

        self._older, self._newer = cutters(0, depth - 1), cutters(1, depth)
        self._newest = cutters(depth - 1, depth, squeeze=True)

    def newest(self, stacks: Any) -> Any:
        return _cut(self._newest, stacks)

    def jumps(self, before: Any, after: Any) -> Any:
        """Where a stack is not the one before, moved on by one frame."""
        return differs(_cut(self._newer, before), _cut(self._older, after), self._lead_axes)

    def unlike(self, stacks: Any, padding: str) -> Any:
        """Where a stack is not its newest frame after this padding, "zero" or "repeat"."""
        older = _cut(self._older, stacks)
        fill = _cut(self._newer, stacks)
        if padding == "zero":
            fill = map_leaves(lambda x: library(x).zeros_like(x), older)
        return differs(older, fill, self._lead_axes)


def axis_between(stack: tuple[int, ...], frame: tuple[int, ...]) -> int:
    """The axis along which frames of this shape make a stack of that."""
    return len(stack) - 1 if stack[:-1] == frame[:-1] and len(stack) == len(frame) else 0


def _cut(cutters: Any, stacks: Any) -> Any:
    if type(cutters) is itemgetter:
        return cutters(stacks)
    return rebuild(cutters, {key: _cut(x, stacks[key]) for key, x in children(cutters).items()})
