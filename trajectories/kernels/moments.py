"""Running moments, which have the rows of `transforms.moments` and a column for each element.

The first two functions are plain Python too, so that tensors go by the same formulas.
"""

import math
from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from .jit import entry, kernel

Given = Annotated[NDArray[np.float64], numba.types.Array(numba.float64, 2, "C", readonly=True)]
Moments = Annotated[NDArray[np.float64], numba.float64[:, ::1]]
Samples = Annotated[NDArray[np.float32], numba.types.Array(numba.float32, 2, "C", readonly=True)]
Results = Annotated[NDArray[np.float32], numba.float32[:, ::1]]


def pooled(one: Any, other: Any) -> tuple[Any, Any, Any]:
    """The count, mean and variance of two sets, by Chan's formula."""
    count, gap = one[0] + other[0], other[1] - one[1]
    share = other[0] / count
    variance = one[0] / count * (one[2] + share * gap * gap) + share * other[2]
    return count, one[1] + share * gap, variance


def centre_and_scale(moments: Any, eps: float) -> tuple[Any, Any]:
    """What to subtract, and then to divide by. What has not varied has a scale of 1."""
    centre, spread = moments[1], moments[2]
    if len(moments) > 3:
        half = (moments[4] - moments[3]) / 2
        centre, spread, eps = moments[3] + half, half * half, 0.0
    return centre, ((spread + eps) * (spread > 0) + (spread == 0)) ** 0.5


_pooled, _centre_and_scale = kernel(pooled), kernel(centre_and_scale)


@kernel
def _add(moments: Moments, i: int, more: Any, least: float, greatest: float) -> None:
    """Pool element `i` with `more`, unless the result is not finite."""
    count, mean, variance = _pooled((moments[0, i], moments[1, i], moments[2, i]), more)
    if more[0] > 0 and math.isfinite(variance):
        if len(moments) > 3:
            moments[3, i] = min(moments[3, i], least) if moments[0, i] else least
            moments[4, i] = max(moments[4, i], greatest) if moments[0, i] else greatest
        moments[0, i], moments[1, i], moments[2, i] = count, mean, variance


@entry
def add_steps(moments: Moments, steps: Given) -> None:
    for step in range(len(steps)):
        for i in range(moments.shape[1]):
            value = steps[step, i]
            _add(moments, i, (1.0, value, 0.0), value, value)


@entry
def add_moments(moments: Moments, other: Given) -> None:
    for i in range(moments.shape[1]):
        _add(moments, i, (other[0, i], other[1, i], other[2, i]), other[-2, i], other[-1, i])


@entry
def standardize(values: Samples, moments: Given, eps: float, results: Results) -> None:
    centre, scale = np.empty(values.shape[1], np.float32), np.empty(values.shape[1], np.float32)
    for i in range(values.shape[1]):
        centre[i], scale[i] = _centre_and_scale(moments[:, i], eps)
    for row in range(len(values)):
        for i in range(values.shape[1]):
            results[row, i] = (values[row, i] - centre[i]) / scale[i]
