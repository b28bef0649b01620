"""How many batches a trajectory yields for the steps that it is given.

Controllers only count and compare. The trajectory does the locking and the waiting.
"""

import inspect
from fractions import Fraction
from typing import Any

from . import checks


class Controller:
    """The ratio rule, over whatever the subclass counts as inserted.

    Attributes:
        inserted: what has been pushed through the trajectory.
        sampled: the batches that iteration has yielded.
    """

    inserted: int
    sampled: int

    def __init__(self, ratio: float | Fraction = 1.0, threshold: int = 1) -> None:
        self.ratio, self.threshold = ratio, threshold
        self.inserted = 0
        self.sampled = 0

    @property
    def ratio(self) -> float | Fraction:
        """Batches for each insertion, taken as an exact fraction: 0.7 is 7/10."""
        return self._ratio

    @ratio.setter
    def ratio(self, value: float | Fraction) -> None:
        if checks.number("ratio", value) == 0:
            raise ValueError("ratio must be above 0, but got 0.")
        exact = Fraction(str(value))
        simple = exact.limit_denominator(10**6)  # so that 1 / 3 is a third
        exact = simple if isinstance(value, float) and float(simple) == value else exact
        self._ratio, self._fraction = value, exact.as_integer_ratio()

    @property
    def threshold(self) -> int:
        """How many insertions come before the first batch."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: int) -> None:
        self._threshold = checks.integer("threshold", value, least=0)

    def _count(self, steps: int, episodes: int) -> None:
        raise NotImplementedError

    def _owed(self) -> int:
        """How many batches are allowed now."""
        beyond = self.inserted - self._threshold
        if beyond < 0:
            return 0
        numerator, denominator = self._fraction
        return beyond * numerator // denominator + 1 - self.sampled

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def __repr__(self) -> str:
        shown = self._arguments() | {"inserted": self.inserted, "sampled": self.sampled}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"


class InsertSampleRatioController(Controller):
    """Allows a batch while `inserted >= threshold` and `sampled <= (inserted - threshold) * ratio`.

    `inserted` counts the steps pushed through the trajectory, of every stream, and `sampled` the
    batches that it has yielded. Steps put straight into the traces earn no batches.
    """

    def _count(self, steps: int, episodes: int) -> None:
        self.inserted += steps


class EpisodeSampleRatioController(Controller):
    """Like `InsertSampleRatioController`, but `inserted` counts episodes that ended or were cut."""

    def _count(self, steps: int, episodes: int) -> None:
        self.inserted += episodes


class AsyncInsertSampleRatioController(InsertSampleRatioController):
    """Holds actor threads and a learner thread to the ratio by making them wait.

    Iteration waits until a batch is allowed, and goes on until the trajectory is closed. A push
    waits while the learner is `slack` or more batches behind, unless nothing is eligible yet. So
    the learner is never ahead, and never behind by more than `slack` and one push's worth.

    Args:
        slack: in batches. It is at least 1, or each side would wait for the other.
        timeout: the seconds after which a wait raises `TimeoutError`. None waits for ever.
    """

    def __init__(
        self,
        ratio: float | Fraction = 1.0,
        threshold: int = 1,
        *,
        slack: int = 16,
        timeout: float | None = None,
    ) -> None:
        super().__init__(ratio, threshold)
        self._slack = checks.integer("slack", slack, least=-(2**62))
        if slack < 1:
            raise ValueError(
                f"slack must be at least 1 batch, but got {slack}: actors and learner would "
                "deadlock, each waiting for the other."
            )
        self._timeout = None if timeout is None else checks.number("timeout", timeout, high=1e9)

    @property
    def slack(self) -> int:
        """How many batches the learner may fall behind before pushes wait."""
        return self._slack

    @property
    def timeout(self) -> float | None:
        """The longest wait, in seconds."""
        return self._timeout
