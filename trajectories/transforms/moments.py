"""Running moments: by kernels on the host, and by torch on an accelerator, where nothing waits."""

import math

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import Array, as_numpy, library, like
from .._util.devices import narrowed
from ..kernels.moments import add_moments, add_steps, pooled, standardize
from .values import cast, is_on_host, widest_float

#: Rows of a step's shape: count, mean, population variance, and for a range least and greatest.
#: They are float64 where the device has that, and are never changed once they are made.
Moments = Array


def moments_of(steps: Array, rows: int) -> Moments:
    """The first `rows` of those of the finite values along axis 0, each element on its own."""
    if is_on_host(steps):
        moments = np.zeros((rows, *steps.shape[1:]))
        values = _copied(steps)
        add_steps(moments.reshape(rows, -1), values.reshape(len(values), -1))
        return moments
    steps = cast(steps.detach(), widest_float(steps))
    finite = steps.isfinite()
    count = finite.sum(0, dtype=steps.dtype)
    least, greatest = steps.where(finite, math.inf).amin(0), steps.where(finite, -math.inf).amax(0)
    gaps = (steps - least).where(finite, 0)  # so a constant has a variance of exactly 0
    drift = gaps.sum(0) / count
    variance = (gaps - drift).where(finite, 0).square().sum(0) / count
    found = [count, least + drift, variance, least, greatest]
    return library(steps).stack(found[:rows]).where(variance.isfinite(), 0)


def merged(one: Moments | None, other: Moments) -> Moments:
    """The moments of both sets, which lie where `other` does. Where that is not finite, `one`."""
    if one is None:
        return other
    if isinstance(other, np.ndarray):
        both = _copied(one)
        add_moments(both.reshape(len(both), -1), other.reshape(len(other), -1))
        return both
    one = like(narrowed(one, other.device), other)
    rows = [*pooled(one, other)]
    if len(other) > len(rows):
        first, second = one.where(one[0] > 0, other), other.where(other[0] > 0, one)
        rows += [first[3].minimum(second[3]), first[4].maximum(second[4])]
    return library(other).stack(rows).where(rows[2].isfinite(), one)


def standardized(values: NDArray[np.float32], moments: NDArray[np.float64], eps: float) -> Array:
    """(values - centre) / scale. numpy's dozen calls for that cost more than drawing a batch."""
    moments, results = moments.reshape(len(moments), -1), np.empty(values.shape, np.float32)
    rows = values.ravel().reshape(-1, moments.shape[1])
    standardize(rows, moments, eps, results.reshape(rows.shape))
    return results


def _copied(array: Array) -> NDArray[np.float64]:
    return as_numpy(array).astype(np.float64, order="C")
