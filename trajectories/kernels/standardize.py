"""(x - mean) / sqrt(variance + eps), clipped, for contiguous steps of `elements` numbers each."""

import math
from typing import Any

import numpy as np

from .native.jit import inline, kernel
from .native.objects import data_of
from .native.structs import Contiguous
from .native.vectors import SCRATCH, numbers, scratch


@inline
def _standardize(
    kind: Any, arrays: tuple[int, ...], count: int, elements: int, eps: float, clip: Any
) -> None:
    """A tile has the statistics of several short steps in a row, so that its loop vectorizes."""
    source, target = numbers(data_of(arrays[0]), kind), numbers(data_of(arrays[1]), kind)
    mean, variance = (
        numbers(data_of(arrays[2]), np.float64),
        numbers(data_of(arrays[3]), np.float64),
    )
    means, scales = scratch(kind), scratch(kind)
    period = min(elements * max(SCRATCH // elements, 1), count)
    for low in range(0, period, SCRATCH):
        width = min(SCRATCH, period - low)
        for i in range(min(width, elements)):
            centre, spread = mean[low + i], variance[low + i]
            scale = math.sqrt(spread + eps) if spread > 0 else 1.0
            for place in range(i, width, elements):
                means[place], scales[place] = centre, scale
        for begin in range(low, count, period):
            for i in range(min(width, count - begin)):
                y = (source[begin + i] - means[i]) / scales[i]
                y = clip if y > clip else y  # unlike min and max, these two keep a NaN
                target[begin + i] = -clip if y < -clip else y


@kernel
def in_float32(
    values: Contiguous,
    result: Contiguous,
    mean: Contiguous,
    variance: Contiguous,
    count: int,
    elements: int,
    eps: float,
    clip: float,
) -> None:
    _standardize(
        np.float32, (values, result, mean, variance), count, elements, eps, np.float32(clip)
    )


@kernel
def in_float64(
    values: Contiguous,
    result: Contiguous,
    mean: Contiguous,
    variance: Contiguous,
    count: int,
    elements: int,
    eps: float,
    clip: float,
) -> None:
    _standardize(np.float64, (values, result, mean, variance), count, elements, eps, clip)
