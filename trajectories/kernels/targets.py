"""The recursion of `trajectories.returns`, for numpy arrays."""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from .native.jit import inline, kernel
from .tables import Ints

Flags = Annotated[NDArray[np.bool_], numba.boolean[::1]]
Singles = Annotated[NDArray[np.float32], numba.float32[:, ::1]]
Doubles = Annotated[NDArray[np.float64], numba.float64[:, ::1]]


@inline
def _solve(rows: Any, offsets: Ints, bootstraps: Flags, gamma: Any, zero: Any) -> None:
    """`rows` are rewards, next values, baselines and weights. Targets replace the rewards.

    It doubles the span as the code for tensors does, so that the two round alike.
    """
    total, next_values, baseline, factor = rows[0], rows[1], rows[2], rows[3]
    for window in range(len(offsets) - 1):
        begin, end = offsets[window], offsets[window + 1]
        for t in range(begin, end):
            if bootstraps[t] and t + 1 < end:
                total[t] += gamma * (next_values[t] - factor[t] * baseline[t])
                factor[t] *= gamma
                continue
            total[t] += gamma * (next_values[t] if bootstraps[t] else zero)
            span = 1  # the steps from `begin` to `t` depend on no later one
            while begin + span <= t:
                for step in range(begin, t + 1 - span):
                    total[np.uint64(step)] += (
                        factor[np.uint64(step)] * total[np.uint64(step + span)]
                    )
                    factor[np.uint64(step)] *= factor[np.uint64(step + span)]
                span *= 2
            begin = t + 1


@kernel
def in_float32(rows: Singles, offsets: Ints, bootstraps: Flags, gamma: float) -> None:
    _solve(rows, offsets, bootstraps, np.float32(gamma), np.float32(0))


@kernel
def in_float64(rows: Doubles, offsets: Ints, bootstraps: Flags, gamma: float) -> None:
    _solve(rows, offsets, bootstraps, gamma, 0.0)
