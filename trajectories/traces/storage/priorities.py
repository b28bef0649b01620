"""The settings of prioritized draws."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ...errors import SchemaError
from ...kernels.tree import MOST_MASS


class Priorities:
    """As `CircularPrioritizedTraces` takes them. The index has the largest priority so far."""

    def __init__(self, alpha: float, beta: float, eps: float) -> None:
        self.alpha = checks.number("alpha", alpha, high=100)
        self.eps = checks.number("eps", eps, high=1)
        self.beta = checks.number("beta", beta)
        self.limit = MOST_MASS ** (1 / max(self.alpha, 1.0)) - self.eps

    def settings(self) -> tuple[float, ...]:
        """Those of a new index."""
        return self.alpha, self.eps, 1.0, self.limit

    def of_masses(self, masses: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn each into |p|, as nearly as it tells that. With alpha 0 it tells only what is 0."""
        if self.alpha:
            masses **= 1 / self.alpha
            masses -= self.eps
        return masses.clip(0, None, out=masses)

    def check(self, priorities: NDArray[np.float64]) -> None:
        good = np.abs(priorities) < self.limit
        if not good.all():
            raise SchemaError(
                f"a priority must be finite and below {self.limit:.0e} in size, but got "
                f"{priorities[~good][0]}. Nothing was changed."
            )


def check_priorities(settings: Priorities | None, values: NDArray[np.float64], where: Any) -> None:
    """Those of a push. Outside `where` they may be junk."""
    if settings is None:
        raise SchemaError(
            "priority= needs CircularPrioritizedTraces, but these have no priorities."
        )
    settings.check(values if where is None else values[where])
