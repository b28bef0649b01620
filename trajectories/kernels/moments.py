"""Running means and variances, each element on its own.

Moments are three runs of float64, one after the other: counts, means and population variances.
A last number counts the lessons that they have been taught.
"""

import math

import numpy as np

from .jit import inline, kernel, kernel_with_gil
from .raw import int64, itemsize, load, read_number, store
from .tables import Floats, Ints
from .write import STEPS


@inline
def _merge(moments: int, elements: int, steps: float, mean: float, variance: float) -> None:
    """Chan's formula, for the element whose count is at `moments`, if the result is finite."""
    means, variances = moments + 8 * elements, moments + 16 * elements
    total = load(moments, np.float64) + steps
    share, gap = steps / total, mean - load(means, np.float64)
    merged = (1 - share) * (load(variances, np.float64) + share * gap * gap) + share * variance
    if math.isfinite(merged):
        store(moments, total)
        store(means, load(means, np.float64) + share * gap)
        store(variances, merged)


@kernel
def accumulate(moments: Floats, values: int, dtype: int, steps: int) -> None:
    """Take in so many `steps` from the address `values`."""
    elements, size, begin = len(moments) // 3, itemsize(dtype), int64(moments.ctypes.data)
    for step in range(steps):
        for i in range(elements):
            value = read_number(values + size * (step * elements + i), dtype)
            _merge(begin + 8 * i, elements, 1.0, value, 0.0)


@kernel_with_gil
def merge(pairs: Ints, tally: Ints, before: int) -> None:
    """Add moments to moments, unless `tally` still has the steps that it had `before`.

    For each pair there are three numbers: its elements, the target's address and the source's.
    """
    for pair in range(0, len(pairs) if tally[STEPS] != before else 0, 3):
        elements, target, source = pairs[pair], pairs[pair + 1], pairs[pair + 2]
        store(target + 24 * elements, load(target + 24 * elements, np.float64) + 1)
        for offset in range(0, 8 * elements, 8):
            steps = load(source + offset, np.float64)
            mean = load(source + offset + 8 * elements, np.float64)
            variance = load(source + offset + 16 * elements, np.float64)
            _merge(target + offset, elements, steps, mean, variance)
