"""How many batches a trajectory yields for the steps that it is given.

Controllers only count and compare. The trajectory does the locking and the waiting.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._util import checks
from ._util.parts import FollowsClients, KnownAttributes, built_in, setting, show
from .kernels.write import EPISODES, STEPS


class Controller(KnownAttributes, FollowsClients):
    """The ratio rule, over whatever the subclass counts as inserted."""

    threshold: int = setting("threshold", "Insertions before any batch.", checks.integer, least=0)
    sampled: int  # the batches that iteration has yielded
    tally: NDArray[np.int64]  # the steps and ended episodes. The kernel that stores them adds to it
    _counts = STEPS

    def __init__(self, ratio: float | Fraction = 1.0, threshold: int = 1) -> None:
        self.tally = np.zeros(2, np.int64)
        self.sampled, self.threshold = 0, threshold
        self._set_rule(Fraction(0), Fraction(0))
        self.ratio = ratio

    @property
    def inserted(self) -> int:
        """What has been pushed through the trajectory."""
        self._catch_up()
        return self.tally.item(self._counts)

    @inserted.setter
    def inserted(self, value: int) -> None:
        self.tally[self._counts] = value

    @property
    def ratio(self) -> float | Fraction:
        """Batches for each insertion, taken as an exact fraction: 0.7 is 7/10.

        It can be set at any time, and then applies to the insertions to come.
        """
        return self._ratio

    @ratio.setter
    def ratio(self, value: float | Fraction) -> None:
        if checks.number("ratio", value) == 0:
            raise ValueError("ratio must be above 0, but got 0.")
        exact = Fraction(str(value))
        simple = exact.limit_denominator(10**6)  # so that 1 / 3 is a third
        if isinstance(value, float) and float(simple) == value:
            exact = simple
        before, carried = self._get_rule()
        carried += max(self.inserted - self.threshold, 0) * (before - exact)
        self._set_rule(exact, carried.limit_denominator(2**64))  # or a schedule would grow it
        self._ratio = value

    def _set_rule(self, ratio: Fraction, carried: Fraction) -> None:
        """`carried` is what earlier ratios have earned beyond what this one would have."""
        scale = ratio.denominator * carried.denominator
        self._rule = int(ratio * scale), int(carried * scale), scale  # integers are quicker

    def _get_rule(self) -> tuple[Fraction, Fraction]:
        ratio, carried, scale = self._rule
        return Fraction(ratio, scale), Fraction(carried, scale)

    def owed(self) -> int:
        """How many batches are allowed now."""
        beyond = self.inserted - self.threshold
        if beyond < 0:
            return 0
        ratio, carried, scale = self._rule
        return (beyond * ratio + carried) // scale + 1 - self.sampled

    def part_state(self) -> dict[str, Any]:
        counts = {"inserted": self.inserted, "sampled": self.sampled}
        _, carried = self._get_rule()
        return counts | {"carried": carried.as_integer_ratio()} if carried else counts

    def load_part_state(self, record: dict[str, Any]) -> None:
        self.inserted = checks.integer("inserted", record["inserted"], least=0)
        self.sampled = checks.integer("sampled", record["sampled"], least=0)
        numerator, denominator = record.get("carried", (0, 1))
        self._set_rule(self._get_rule()[0], Fraction(numerator, denominator))

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("tally", "_store")}
        return state | {"inserted": self.inserted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, tally=np.zeros(2, np.int64))
        self.inserted = vars(self).pop("inserted")
        if "_fraction" in state:  # as released pickles have it
            self._set_rule(Fraction(*vars(self).pop("_fraction")), Fraction(0))

    def __repr__(self) -> str:
        return show(self, self.part_arguments() | self.part_state())


@built_in
class InsertSampleRatioController(Controller):
    """Allows a batch while `inserted >= threshold` and `sampled <= (inserted - threshold) * ratio`.

    `inserted` counts the steps pushed through the trajectory, of every stream, and `sampled` the
    batches that it has yielded. Steps put straight into the traces earn no batches.
    """


@built_in
class EpisodeSampleRatioController(Controller):
    """Like `InsertSampleRatioController`, but `inserted` counts episodes that ended or were cut."""

    _counts = EPISODES


@built_in
class AsyncInsertSampleRatioController(InsertSampleRatioController):
    """Holds actor threads and a learner thread to the ratio by making them wait.

    Iteration waits until a batch is allowed, and goes on until the trajectory is closed. A push
    waits while the learner is `slack` or more batches behind, unless nothing is eligible yet. So
    the learner is never ahead, and never behind by more than `slack` and one push's worth.

    Args:
        slack: in batches. It is at least 1, or each side would wait for the other.
        timeout: the seconds after which a wait raises `TimeoutError`. None waits for ever.
    """

    slack: int = setting("slack", "How many batches the learner may fall behind.")
    timeout: float | None = setting("timeout", "The longest wait, in seconds.")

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
