"""Our steps as SB3 lays them out: in rows of a ring, with the stacks of `VecFrameStack`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import is_image_space

from ... import BatchSampler, CircularTraces, SchemaError, Trace
from ..._util.stacking import Stacking, axis_between
from ..._util.trees import Path, label, part_at, walk
from ...traces import backstage

Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]


class VecStacks(Stacking):
    """Frames joined along their channels, padded with zeros. Arrays have many such on axis 0."""

    def __init__(self, observation: Any, frame: Any, depth: int) -> None:
        super().__init__(observation, frame, depth, lead=1)
        self._observation = observation

    def join(self, stacks: Any) -> Any:
        """Observations, from a sampler's stacks."""
        if type(stacks) is dict:
            return {key: _join(array, self._observation[key]) for key, array in stacks.items()}
        return _join(stacks, self._observation)

    def check_steps(self, before: Any, after: Any, done: Flags) -> None:
        """Each step must add one frame. `VecNormalize` rounds and clips an episode's last stack."""
        if np.count_nonzero(self.jumps(before, after) & ~done):
            raise SchemaError(
                f"stack={self.depth} needs each observation of trace 'state' to be the one before, "
                f"moved on by one frame of {self.frame}, but this one is not. Use "
                f"VecFrameStack(env, {self.depth}) with the channels_order that gives such frames, "
                "or leave stack out."
            )

    def shown_by(self, before: Any, after: Any) -> Any:
        """`frame`, but along the other axis where more of these steps fit that."""

        def frame_of(path: Path, stack: Trace) -> Trace:
            steps = part_at(before, path), part_at(after, path)
            others = filter(None, (_frame_along(axis, stack, self.depth) for axis in (0, -1)))
            choices: list[Trace] = [part_at(self.frame, path), *others]
            return min(choices, key=lambda x: VecStacks(stack, x, self.depth).jumps(*steps).sum())

        return walk(frame_of, self._observation)

    def check_firsts(self, stacks: Any, begins: Flags) -> None:
        """The stacks that begin an episode must have no older frames, which are not stored."""
        if np.count_nonzero(begins) and (self.unlike(stacks, "zero") & begins).any():
            raise SchemaError(
                f"stack={self.depth} needs a stack of trace 'state' to follow the one before, or "
                "to be padded with zeros, but this one has other frames, which could not be "
                "restored. Begin with a reset of a VecFrameStack, or leave stack out."
            )


def _join(stacks: Any, whole: Trace) -> Any:
    if axis := axis_between(whole.shape, stacks.shape[2:]):
        stacks = np.moveaxis(stacks, 1, axis + 1)
    return stacks.reshape(len(stacks), *whole.shape)


def _stacked_first(space: Any, shape: tuple[int, ...], depth: int) -> bool:
    """SB3 stacks on the last axis, but for images with their channels first."""
    if shape[-1] % depth or shape[0] % depth or len(shape) != 3:
        return bool(shape[-1] % depth)
    if is_image_space(space):  # a stack of small square ones can have more channels than rows
        return shape[0] == min(shape) and not shape[0] == shape[1] < shape[2]
    # Other planes go there with channels_order="first", unless the last axis gives square frames.
    return shape[0] < min(shape[1:]) and shape[2] != depth * shape[1]


def observation_of(buffer: Any) -> Any:
    """The trace, or the dict of them, of a whole observation in any of SB3's buffers."""
    shape, space = buffer.obs_shape, buffer.observation_space
    if isinstance(shape, dict):
        return {key: Trace(shape[key], space[key].dtype) for key in shape}
    return Trace(shape, space.dtype)


def stacks_of(buffer: Any) -> VecStacks | None:
    """Its frames are those that it stores, once it has traces."""
    if not (depth := buffer.stack):
        return None

    def likeliest(path: Path, trace: Trace) -> Trace:
        space = buffer.observation_space[path[1]] if path[1:] else buffer.observation_space
        axis = 0 if _stacked_first(space, trace.shape or (1,), depth) else -1
        if (frame := _frame_along(axis, trace, depth)) is None:
            raise SchemaError(
                f"stack={depth} needs so many frames along the first or the last axis of "
                f"trace {label(path)}, but its shape is {trace.shape}. Pass the n_stack in use."
            )
        return frame

    observation, traces = observation_of(buffer), getattr(buffer, "traces", None)
    frame = walk(likeliest, observation, ("state",)) if traces is None else traces.schema["state"]
    return VecStacks(observation, frame, depth)


def _frame_along(axis: int, stack: Trace, depth: int) -> Trace | None:
    shape = list(stack.shape or (1,))
    shape[axis], rest = divmod(shape[axis], depth)
    return None if rest else Trace(tuple(shape), stack.dtype)


class Slots:
    """The key of the step in each of SB3's `[rows, n_envs]` places.

    Args:
        traces: the steps. Each stream's newest is in the row before `pos`.
        rows, pos: as in SB3.
        stack: the frames that a step needs.
    """

    def __init__(self, traces: CircularTraces, rows: int, pos: int, stack: int) -> None:
        self._traces, self._stack = traces, stack
        self._keys = np.full((rows, traces.num_envs or 1), -1)
        for stream, keys in enumerate(keys_by_stream(traces, stack)):
            newest = keys[-rows:]
            self._keys[np.arange(pos - len(newest), pos), stream] = newest

    def note(self, row: int) -> None:
        """Every stream's newest step has gone into `row`."""
        self._keys[row] = backstage.newest_keys(self._traces)

    def keys(self, rows: Ints, envs: Ints, pos: int) -> Ints:
        """The steps in these places. For one that has gone, a newer step stands in."""
        size, count = self._keys.shape
        oldest = backstage.oldest_keys(self._traces, self._stack)
        first = np.minimum(oldest, backstage.newest_keys(self._traces))
        ages, keys = (pos - 1 - rows) % size, self._keys[rows, envs]
        for _ in range(size.bit_length() + count):
            gone: Any = (keys < 0) | (keys < first[envs])
            if not gone.any():
                break
            envs = np.where(gone & (ages == 0), (envs + 1) % count, envs)  # a stream with no step
            ages = np.where(gone, ages // 2, ages)
            keys = self._keys[pos - 1 - ages, envs]
        return keys


def keys_by_stream(traces: CircularTraces, stack: int | None) -> list[Ints]:
    """For each stream, the keys of the steps that have their stacks, oldest first."""
    keys = BatchSampler(batch_size=1, stack=stack).eligible(traces)
    counts = np.bincount(traces.locate(keys).stream, minlength=traces.num_envs or 1)
    return np.split(keys, counts.cumsum()[:-1])


def steps_at(buffer: Any, keys: Ints, names: list[str] | None = None) -> dict[str, Any]:
    """The steps of our buffer at `keys`, with observations as the model sees them."""
    sampler = BatchSampler(batch_size=1, stack=buffer.stack, padding="zero", names=names)
    steps = {name: x for name, x in sampler.gather(buffer.traces, keys).items() if name != "key"}
    if stacks := stacks_of(buffer):
        steps |= {name: stacks.join(steps[name]) for name in steps.keys() & {"state", "next_state"}}
    return steps


def frozen(array: Any) -> Any:
    array.flags.writeable = False
    return array


class _Dones(np.ndarray[Any, Any]):
    traces: CircularTraces

    def __setitem__(self, row: Any, value: Any) -> None:
        if value is True and "traces" in vars(self):
            self.traces.end_episode()
        else:
            super().__setitem__(row, value)


def as_dones(array: Any, traces: CircularTraces) -> Any:
    """With `optimize_memory_usage`, SB3 sets `dones[newest] = True` before it resets."""
    dones = array.view(_Dones)
    dones.traces = traces
    return dones
