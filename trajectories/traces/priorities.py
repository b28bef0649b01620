"""The settings of prioritized draws, and the checks on priorities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from ..errors import SchemaError
from ..kernels.tree import MOST_MASS
from ..ragged import Ragged
from .steps import PRIORITY, Lead, Mask, convert, integers, numbers


class Priorities:
    """As `CircularPrioritizedTraces` takes them. Once there is a ring, it has the `largest`."""

    def __init__(self, alpha: float, beta: float, eps: float, largest: float = 1.0) -> None:
        self.alpha = checks.number("alpha", alpha, high=100)
        self.eps = checks.number("eps", eps, high=1)
        self.beta = checks.number("beta", beta)
        self.limit = MOST_MASS ** (1 / max(self.alpha, 1.0)) - self.eps
        self.largest = checks.number("largest", largest, 1, self.limit)

    def of_masses(self, masses: NDArray[np.float64]) -> NDArray[np.float64]:
        """|p|, as nearly as each mass tells it. With alpha 0 it tells only 0 from the rest."""
        return np.maximum(masses ** (1 / self.alpha) - self.eps, 0) if self.alpha else masses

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
    flat, shape = integers("keys", keys)
    if type(priorities) is Ragged:
        raise SchemaError("expected one priority a key, but got a Ragged. Reduce each window.")
    values = numbers(priorities, ("priority",))
    if values.shape != shape and _squeezed(values.shape) != _squeezed(shape):
        raise SchemaError(
            f"expected {len(flat)} priorities, one a key in shape {shape}, but got shape "
            f"{values.shape}."
        )
    return flat, values.astype(np.float64, order="C").ravel()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the last axes of length 1, as a network's output has."""
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape
