"""Running statistics, of steps that were learnt on the host and of those learnt on a device."""

import math
from typing import Any

import numpy as np

from .._util.arrays import as_numpy, library, on_device
from ..kernels.moments import MOMENTS


class RunningMoments:
    """The count, mean, variance and range of each element of a step, which kernels update.

    Attributes:
        resident: the same of other steps, as one tensor on their device, or None. `total` has both.
    """

    def __init__(self, shape: tuple[int, ...], ranged: bool) -> None:
        self.shape, self.numbers = shape, np.zeros(MOMENTS * math.prod(shape) + 1)
        self._all = self.numbers[:-1].reshape(MOMENTS, *shape)
        every = [self._all[i, ...] for i in range(MOMENTS)]
        self.count, self.mean, self.variance, self.least, self.greatest = every
        self.ranged, self.runs = ranged, every if ranged else every[:3]
        self.resident: Any = None

    @property
    def taught(self) -> bool:
        return self.numbers.item(-1) != 0 or self.resident is not None

    def total(self) -> "RunningMoments":
        """All that was learnt, on the host. That waits for a device."""
        if self.resident is None:
            return self
        both = RunningMoments(self.shape, self.ranged)
        vars(both)["_all"][...], both.numbers[-1] = as_numpy(self.total_there()), 1
        return both

    def total_there(self) -> Any:
        """All that was learnt, as `resident` is."""
        resident = self.resident
        if self.numbers.item(-1) == 0:
            return resident
        earlier = self._all.astype(f"f{resident.itemsize}")
        return merged(on_device(earlier, resident.device), resident)


def moments_of(steps: Any) -> Any:
    """Those of a tensor's finite values along axis 0, as `kernels/moments.py` has them."""
    torch = library(steps)
    steps = steps.detach().to(torch.float32 if steps.is_mps else torch.float64)
    finite = steps.abs() < math.inf
    count = finite.sum(0).to(steps.dtype)
    least, greatest = steps.where(finite, math.inf).amin(0), steps.where(finite, -math.inf).amax(0)
    gaps = (steps - least).where(finite, 0)  # so what has not varied has a variance of exactly 0
    drift = gaps.sum(0) / count
    variance = (gaps - drift).where(finite, 0).square().sum(0) / count
    return torch.stack([count, least + drift, variance, least, greatest]).where(
        variance.isfinite(), 0
    )


def merged(one: Any, other: Any) -> Any:
    """The moments of two sets of steps, by Chan's formula. Where that is not finite, the first."""
    if one is None:
        return other
    torch, one = library(other), one.to(other.device)
    total, gap = one[0] + other[0], other[1] - one[1]
    share = other[0] / total
    variance = (1 - share) * (one[2] + share * gap * gap) + share * other[2]
    ends = torch.minimum(one[3], other[3]), torch.maximum(one[4], other[4])
    both = torch.stack([total, one[1] + share * gap, variance, *ends])
    return both.where(variance.isfinite() & (other[0] > 0), one).where(one[0] > 0, other)
