"""The settings of prioritized draws, and the checks on priorities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from ..errors import SchemaError
from ..kernels.tree import MOST_MASS
from ..ragged import Ragged
from .steps import PRIORITY, Lead, Mask, convert, convert_keys, numbers


class Priorities:
    """As `CircularPrioritizedTraces` takes them. Once there is a ring, it has the `largest`."""

    def __init__(self, alpha: float, beta: float, eps: float, largest: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, high=100)
        self.eps = checks.number("eps", eps, high=1)
        self.beta = checks.number("beta", beta)
        self.limit = MOST_MASS ** (1 / max(self.alpha, 1.0)) - self.eps
        self.largest = checks.number("largest", largest, 1, self.limit)

    def check(self, priorities: NDArray[np.float64]) -> None:
        good = np.abs(priorities) < self.limit
        if not good.all():
            raise SchemaError(
                f"a priority must be finite and below {self.limit:.0e} in size, but got "
                f"{priorities[~good][0]}. Nothing was changed."
            )


def parse_priority(
    settings: Priorities | None, priority: Any, lead: Lead, where: Mask
) -> NDArray[np.float64]:
    """A checked copy of a push's `priority=`."""
    if settings is None:
        raise SchemaError(
            "priority= needs CircularPrioritizedTraces, but these have no priorities."
        )
    values = convert(priority, PRIORITY, ("priority",), lead).copy()
    settings.check(values if where is None else values[where])
    return values


def convert_update(keys: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Flat copies of the arguments of `update_priorities`, of one length."""
    keys = convert_keys(keys)
    if type(priorities) is Ragged:
        raise SchemaError("expected one priority a key, but got a Ragged. Reduce each window.")
    values = numbers(priorities, ("priority",))
    if values.size != len(keys) or values.shape[1:] not in ((), (1,)):
        raise SchemaError(
            f"expected {len(keys)} priorities, one a key, but got shape {values.shape}."
        )
    return keys, values.astype(np.float64).ravel()
