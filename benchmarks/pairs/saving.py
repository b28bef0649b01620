"""Saving many traces in many streams, beside the same steps in one."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import trajectories as tj

from ..ratios import Pair
from ..timing import Run

STEPS_A_STREAM = 4


def in_streams(count: int, streams: int) -> Pair:
    """`count` scalar traces, with so few steps that the disk's speed hides nothing."""
    names = ["state", "next_state", *(f"trace_{i}" for i in range(count - 1))]
    index = np.arange(streams * STEPS_A_STREAM, dtype=np.float32)
    steps = {name: index + i for i, name in enumerate(names)}
    side_by_side = {name: values.reshape(streams, -1).T for name, values in steps.items()}
    return saving(side_by_side, streams), saving(steps, None)


def saving(steps: dict[str, Any], num_envs: int | None) -> Run:
    traces = tj.CircularTraces(steps["state"].size, num_envs=num_envs)
    traces.extend(**steps)
    path = Path(folder().name) / f"{num_envs}.safetensors"
    traces.save(path)
    loaded = tj.load(path)
    for name, values in steps.items():
        assert np.array_equal(loaded[name], values.T.ravel()), f"wrong {name}"
    return lambda: traces.save(path)


@functools.cache
def folder() -> tempfile.TemporaryDirectory[str]:
    """It is removed at exit."""
    return tempfile.TemporaryDirectory()
