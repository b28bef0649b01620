"""The stacks of `VecFrameStack`, which joins frames along their channels and pads with zeros."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import differs
from ..._util.trees import label, map_leaves, walk
from ...errors import SchemaError
from ...traces.storage.schema import Trace

Flags = NDArray[np.bool_]


class Frames:
    """Takes observations apart, and joins them again. Every array has many of them on axis 0.

    Args:
        observation: the trace of one, or a dict of such.
        depth: the frames that each has.

    Attributes:
        frame: the trace of one frame.
        newest: gives the newest frame of each observation.
    """

    def __init__(self, observation: Any, depth: int) -> None:
        self.depth = depth
        self.frame = walk(self._frame_of, observation, ("state",))
        self._axes = map_leaves(self._axis_of, observation)
        self.newest = self._cutter(observation, depth - 1, depth)
        self._older = self._cutter(observation, 0, depth - 1)
        self._newer = self._cutter(observation, 1, depth)

    def _axis_of(self, trace: Trace) -> int:
        shape = trace.shape
        channels_first = len(shape) == 3 and shape[0] == min(shape)
        return 0 if channels_first or not shape or shape[-1] % self.depth else len(shape) - 1

    def _frame_of(self, path: Any, trace: Trace) -> Trace:
        shape, axis = list(trace.shape or (1,)), self._axis_of(trace)
        if shape[axis] % self.depth:
            raise SchemaError(
                f"stack={self.depth} needs so many frames along the first or the last axis of "
                f"trace {label(path)}, but its shape is {trace.shape}. Pass the n_stack in use."
            )
        shape[axis] //= self.depth
        return Trace(tuple(shape), trace.dtype)

    def _cutter(self, node: Any, low: int, high: int) -> Callable[[Any], Any]:
        """A function from observations to their frames `low` to `high`."""
        if isinstance(node, dict):
            parts = {key: self._cutter(child, low, high) for key, child in node.items()}
            return lambda stacks: {key: cut(stacks[key]) for key, cut in parts.items()}
        axis = self._axis_of(node)
        channels = node.shape[axis] // self.depth
        return itemgetter((*[slice(None)] * (axis + 1), slice(low * channels, high * channels)))

    def join(self, frames: Any) -> Any:
        """Observations, from a sampler's stacks."""

        def merge(array: Any, axis: int) -> Any:
            shape = list(array.shape[2:])
            shape[axis] *= self.depth
            return (np.moveaxis(array, 1, axis + 1) if axis else array).reshape(len(array), *shape)

        if type(frames) is dict:
            return {key: merge(array, self._axes[key]) for key, array in frames.items()}
        return merge(frames, self._axes)

    def check_steps(self, before: Any, after: Any, done: Flags) -> None:
        """Each step must add one frame. `VecNormalize` rounds and clips an episode's last stack."""
        if np.count_nonzero(differs(self._newer(before), self._older(after)) > done):
            raise SchemaError(
                f"stack={self.depth} needs each observation of trace 'state' to be the one before, "
                f"moved on by one frame of {self.frame}, but this one is not. Use "
                f"VecFrameStack(env, {self.depth}) with its default channels_order, or leave stack "
                "out."
            )

    def unpadded(self, stacks: Any, after_done: Flags) -> Flags:
        """Which stacks have older frames. An episode's first may have none."""
        older = self._older(stacks)
        found = differs(older, map_leaves(np.zeros_like, older))
        if (found & after_done).any():
            raise SchemaError(
                f"stack={self.depth} needs an episode's first stack of trace 'state' to be padded "
                "with zeros, but this one has other frames, which could not be restored. Stack "
                "frames with VecFrameStack, or leave stack out."
            )
        return found


def observation_of(buffer: Any) -> Any:
    """The trace, or the dict of them, of a whole observation in any of SB3's buffers."""
    shape, space = buffer.obs_shape, buffer.observation_space
    if isinstance(shape, dict):
        return {key: Trace(shape[key], space[key].dtype) for key in shape}
    return Trace(shape, space.dtype)


def frames_of(buffer: Any) -> Frames | None:
    return Frames(observation_of(buffer), buffer.stack) if buffer.stack else None
