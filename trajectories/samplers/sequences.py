"""Dense sequences of one length, for recurrent agents and world models."""

from typing import Any, Literal

import numpy as np

from .._util import checks
from .._util.parts import built_in
from ..traces import address
from ..traces.reading.plans import Request, SequencesPlan
from ..traces.storage.store import Store
from .base import Names, Padding, StepSampler

Ends = Literal["inside", "pad", "cross"]


@built_in
class SequenceSampler(StepSampler):
    """Gives every trace as a dense array `[batch_size, burn_in + n, …]`.

    The drawn step, the start, is at index `burn_in`. Places that hold no step are zeros.

        episodes   a b c | x y      n = 3, burn_in = 1, "." holds no step
        inside     .abc
        pad        .abc  abc.  bc..  .xy.  xy..
        cross      .abc  abcx  bcxy

    For each place, `valid` says whether it holds a step, `first` whether that begins its episode,
    and `step_key` is its key or -1. `steps` counts the valid places from the start on. The other
    arguments are those of `BatchSampler`. A trace of yours with the name `valid`, `first` or
    `step_key` is refused: leave it out with `names`.

    Args:
        n: the places from the start on.
        ends: "inside" draws only starts with `n` steps left in their episode (TD-MPC2, action
            chunks). "pad" draws any, and fills up with zeros (R2D2). "cross" goes on into the
            stream's next episode (Dreamer).
        burn_in: the places before the start: earlier steps of its episode, or with "cross" of
            its stream. A start is not drawn if one of them was overwritten.
        once: traces that come as `[batch_size, …]`, from the first valid place, such as a stored
            recurrent state, or a `next_…` trace from the last. With `names`, those must have them.
    """

    _form = Request(SequencesPlan)

    def __init__(
        self,
        *,
        n: int,
        batch_size: int,
        ends: Ends = "inside",
        burn_in: int = 0,
        once: Names = (),
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, seed)
        if not isinstance(ends, str) or ends not in ("inside", "pad", "cross"):
            raise ValueError(f"ends must be 'inside', 'pad' or 'cross', but got {ends!r}.")
        self._ends, self._once = ends, checks.paths("once", () if once is None else once)
        self._burn_in = checks.integer("burn_in", burn_in, least=0, most=2**40)
        self.n, self.newest = n, newest

    @property
    def n(self) -> int:
        """The places from the start on. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        n, cross = checks.integer("n", value, most=2**40), self._ends == "cross"
        request = self._request._replace(shape=(n, self._burn_in, cross, self._once))
        rule = self._rule._replace(
            back=self._burn_in, ahead=1 if self._ends == "pad" else n, cross=cross
        )
        self._n, self._request, self._rule = n, request, rule

    @property
    def ends(self) -> Ends:
        """What happens at an episode's end."""
        return self._ends

    @property
    def burn_in(self) -> int:
        """The places before the start."""
        return self._burn_in

    @property
    def once(self) -> tuple[Any, ...]:
        """The traces that come from one place only."""
        return self._once

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.n = self._n

    def _why_not(self) -> str:
        return (
            f"it lacks {self._n} stored steps from it on, or its stack or burn-in was overwritten."
        )

    def _why_none(self, store: Store) -> str:
        return super()._why_none(store) if store.count() else self._why_no_start(store)

    def _why_no_start(self, store: Store) -> str:
        where, crosses = address.locate(store, store.episode_starts()), self._ends == "cross"
        runs = np.bincount(where.stream, where.after + 1) if crosses else where.after + 1
        longest = int(runs.max(initial=0))
        lost = " whose burn-in and stacks are still stored" if self._burn_in or self.stack else ""
        cure = " Lower n, or pass ends='pad'." if longest < self._n and self._ends != "pad" else ""
        if self.newest and not cure:
            cure = f" Starts must be among the newest={self.newest} steps: raise that."
        if store.size and store.size < self._rule.stack + self._burn_in + self._n:
            cure = f" Each stream has only {store.size} rows: raise the capacity."
        return (
            f"there is no start of a sequence of n={self._n} steps{lost}: the longest stored run "
            f"of one {'stream' if crosses else 'episode'} has {longest} steps." + cure
        )
