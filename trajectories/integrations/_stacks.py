"""Observations that an environment has stacked, of which only the newest frame is stored.

A stack has its frames on the axis after the first `axes`, oldest first, as a sampler gives them.
SB3's `VecFrameStack` joins them along their channels: `split` and `join` go between the two.
"""

import math
from typing import Any

import numpy as np

from .. import SchemaError, Trace
from .._util.arrays import differs, library
from .._util.trees import Path, indexed, label, map_leaves, part_at, walk

_OLDER, _NEWER = slice(-1), slice(1, None)


def _frames(stacks: Any, which: int | slice, axes: int) -> Any:
    index = (*[slice(None)] * axes, which)
    return stacks[index] if type(stacks) is np.ndarray else indexed(stacks, index)


def newest(stacks: Any, axes: int = 1) -> Any:
    return _frames(stacks, -1, axes)


def jumps(before: Any, after: Any, axes: int = 1) -> Any:
    """Where a stack is not the one before, moved on by one frame."""
    return differs(_frames(before, _NEWER, axes), _frames(after, _OLDER, axes), axes)


def unlike(stacks: Any, padding: str, axes: int = 1) -> Any:
    """Where a stack is not its newest frame after this padding, "zero" or "repeat"."""
    if padding == "repeat":
        return jumps(stacks, stacks, axes)
    older = _frames(stacks, _OLDER, axes)
    return differs(older, map_leaves(lambda x: library(x).zeros_like(x), older), axes)


def split(joined: Any, frame: Any) -> Any:
    """A view of many observations as stacks of this trace."""
    if type(frame) is dict:
        return {key: split(joined[key], frame[key]) for key in frame}
    if joined.shape[2:] == frame.shape[1:]:
        return joined.reshape(len(joined), -1, *frame.shape)
    return np.moveaxis(joined.reshape(*joined.shape[:-1], -1, frame.shape[-1]), -2, 1)


def join(stacks: Any, whole: Any) -> Any:
    """Many stacks as observations of this trace."""
    if type(whole) is dict:
        return {key: join(stacks[key], whole[key]) for key in whole}
    if stacks.shape[3:] != whole.shape[1:]:
        stacks = np.moveaxis(stacks, 1, -2)
    return stacks.reshape(len(stacks), *whole.shape)


def frame_of(whole: Any, depth: int, steps: Any = None) -> Any:
    """The trace of a frame. Where a shape fits both axes, `steps` show which is the stack's."""

    def frame(path: Path, trace: Trace) -> Trace:
        shape = trace.shape or (1,)
        shapes = [(*shape[:-1], shape[-1] // depth), (shape[0] // depth, *shape[1:])]
        # SB3 stacks on the last axis, but for images with their channels first.
        if len(shape) == 3 and shape[0] < min(shape[1:]) and shape[2] != depth * shape[1]:
            shapes.reverse()
        frames = [Trace(x, trace.dtype) for x in shapes if depth * math.prod(x) == math.prod(shape)]
        if not frames:
            raise SchemaError(
                f"stack={depth} needs so many frames along the first or the last axis of "
                f"trace {label(path)}, but its shape is {trace.shape}. Pass the n_stack in use."
            )
        if steps is not None:
            before, after = part_at(steps, path), part_at(steps["next_state"], path[1:])
            frames.sort(key=lambda x: jumps(split(before, x), split(after, x)).sum())
        return frames[0]

    return walk(frame, whole, ("state",))


def as_frames(steps: dict[str, Any], before: Any, frame: Any, depth: int) -> tuple[Any, Any]:
    """SB3's steps with their newest frames alone, and which of them cut an episode.

    `before` has the `next_state` of the step before each, and whether that was done.
    """
    state, next_state = split(steps["state"], frame), split(steps["next_state"], frame)
    jumped = jumps(state, next_state)
    # `VecNormalize` rounds and clips an episode's last stack.
    if np.count_nonzero(jumped) and (jumped & ~is_done(steps)).any():
        raise SchemaError(
            f"stack={depth} needs each observation of trace 'state' to be the one before, "
            f"moved on by one frame of {frame}, but this one is not. Use VecFrameStack(env, "
            f"{depth}) with the channels_order that gives such frames, or leave stack out."
        )
    last, was_done = before
    begins = differs(last, steps["state"]) | was_done
    if np.count_nonzero(begins) and (unlike(state, "zero") & begins).any():
        raise SchemaError(
            f"stack={depth} needs a stack of trace 'state' to follow the one before, or "
            "to be padded with zeros, but this one has other frames, which could not be "
            "restored. Begin with a reset of a VecFrameStack, or leave stack out."
        )
    frames = steps | {"state": newest(state), "next_state": newest(next_state)}
    return frames, begins & ~was_done


def is_done(steps: dict[str, Any]) -> Any:
    return np.logical_or(steps["terminated"], steps["truncated"])
