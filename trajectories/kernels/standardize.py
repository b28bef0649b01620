"""(x - mean) / sqrt(variance + eps), clipped, for contiguous steps of `elements` numbers each."""

import math
from typing import Any

import numpy as np

from .arguments import SCRATCH_BYTES, data, scratch
from .jit import inline, kernel
from .raw import load, store
from .structs import Object

_TILE = SCRATCH_BYTES // 8


@inline
def _standardize(
    kind: Any,
    size: int,
    arrays: tuple[int, int, int, int],
    count: int,
    elements: int,
    eps: float,
    clip: Any,
) -> None:
    """A tile has the statistics of several short steps in a row, so that its loop vectorizes."""
    source, target, mean, variance = arrays
    means, scales = scratch(), scratch()
    period = elements * max(_TILE // elements, 1)
    for low in range(0, period, _TILE):
        width = min(_TILE, period - low)
        for i in range(min(width, elements)):
            centre = kind(load(mean + 8 * (low + i), np.float64))
            spread = load(variance + 8 * (low + i), np.float64)
            scale = kind(math.sqrt(spread + eps) if spread > 0 else 1.0)
            for place in range(i, width, elements):
                store(means + size * place, centre)
                store(scales + size * place, scale)
        for begin in range(low, count, period):
            for i in range(min(width, count - begin)):
                x = load(source + size * (begin + i), kind)
                y = (x - load(means + size * i, kind)) / load(scales + size * i, kind)
                y = clip if y > clip else y  # unlike min and max, these two keep a NaN
                store(target + size * (begin + i), -clip if y < -clip else y)


@kernel
def in_float32(
    values: Object,
    result: Object,
    mean: Object,
    variance: Object,
    count: int,
    elements: int,
    eps: float,
    clip: float,
) -> None:
    arrays = data(values), data(result), data(mean), data(variance)
    _standardize(np.float32, 4, arrays, count, elements, eps, np.float32(clip))


@kernel
def in_float64(
    values: Object,
    result: Object,
    mean: Object,
    variance: Object,
    count: int,
    elements: int,
    eps: float,
    clip: float,
) -> None:
    arrays = data(values), data(result), data(mean), data(variance)
    _standardize(np.float64, 8, arrays, count, elements, eps, clip)
