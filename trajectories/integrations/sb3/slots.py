"""SB3's way to hold steps: in arrays, by a row of its ring and an environment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import BatchSampler, CircularTraces
from ...traces import backstage
from .stacks import stacks_of

Ints = NDArray[np.int64]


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
