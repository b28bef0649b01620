"""The samplers that differ only in which windows they admit, and how those are laid out."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .._util import checks
from .._util.parts import built_in, setting
from .._util.trees import Path, label
from ..errors import NotEnoughData
from ..kernels import episodes, random
from ..kernels.eligible import Rule
from ..traces import address
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.plans import FoldedPlan, OffsetsPlan, RaggedPlan, Request, SequencesPlan
from ..traces.reading.selectors import Starts
from ..traces.storage.store import Store
from .base import Names, Padding, StepSampler, WindowSampler, optional
from .epochs import Keys

Ends = Literal["inside", "pad", "cross"]

_FAR = 2**40  # the most steps that a sequence or an offset spans
_MOST_OFFSETS = 100_000  # of one trace


@built_in
class BatchSampler(StepSampler):
    """Draws single steps: a batch has every trace at the drawn step, and its `key`.

    Args:
        batch_size: how many steps to draw.
        stack: make every leaf of `state` and `next_state` its last `stack` frames, oldest first,
            on a new axis just before the frame's own.
        padding: what comes before an episode's first frame: "repeat" repeats it, "zero" is zeros.
        names: the traces to gather; all by default. In a list, a tuple is a nested path.
        newest: draw only among so many of the newest steps, shared evenly among the streams.
            Windows and stacks may reach outside those.
        seed: of this sampler's own random stream.
    """

    def __init__(
        self,
        *,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, newest, seed)


@built_in
class NStepBatchSampler(StepSampler):
    """Folds the window from each start `t` into one transition.

    With k = min(n, steps from t to the end of its episode):

        reward    = Σ gamma^i · r[t+i] for i < k
        discount  = gamma^k, or 0 if step t+k-1 is terminated
        steps     = k

    Every `next_…` trace and both flags come from step t+k-1, and the rest from t. So the target is
    `batch.reward + batch.discount * value(batch.next_state)`, whatever ended the window. The other
    arguments are those of `BatchSampler`.
    """

    n: int = setting("n", "The most steps that a window has.", checks.integer)
    gamma: float = setting("gamma", "The discount factor.", checks.number, high=1)
    _form = Request(FoldedPlan, ("NStepBatchSampler",))

    def __init__(
        self,
        *,
        n: int,
        gamma: float,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, newest, seed)
        self.n, self.gamma = n, gamma


@built_in
class MultiStepSampler(StepSampler):
    """Draws windows of up to `n` steps, cut at their episode's end.

        rewards of one episode   1 2 3 4
        windows, n = 3           [1, 2, 3]  [2, 3, 4]  [3, 4]  [4]

    Every trace is a `Ragged`, and `steps` holds the windows' lengths. The other arguments are
    those of `BatchSampler`.
    """

    n: int = setting("n", "The most steps that a window has.", checks.integer)
    _form = Request(RaggedPlan)

    def __init__(
        self,
        *,
        n: int,
        batch_size: int,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, newest, seed)
        self.n = n


@built_in
class EpisodesSampler(WindowSampler):
    """Gives episodes, each as one window of a ragged batch, with `steps` and its first `key`.

    Priorities play no part. The other arguments are those of `BatchSampler`.

    Args:
        batch_size: how many to draw, uniformly and with replacement. None gives all, in order.
            Where nearly all episodes were dropped, each batch lists those that are left.
        partial: also admit open episodes, and what is left of half-overwritten ones.
    """

    batch_size: Any = setting("batch_size", "How many episodes a batch has.", optional, least=0)
    partial: bool = setting("partial", "Whether open and half-overwritten episodes are admitted.")
    _form = Request(RaggedPlan, weighted=False)
    _n = 2**62

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        partial: bool = False,
        stack: int | None = None,
        padding: Padding = "repeat",
        names: Names = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, stack, padding, names, None, seed)
        self._partial = checks.flag("partial", partial)

    def eligible(self, traces: CircularTraces) -> Keys:
        """The key of each admitted episode's first step."""
        return check_traces(traces).episode_starts(self._rule.stack, self._partial)

    def select_starts(self, store: Store, starts: Starts) -> int:
        admitted, size = (self._rule.stack, self._partial), self._batch_size
        if size is not None:
            starts.reserve(size)  # which refuses a batch that cannot fit
            totals, keys = store.episode_totals(*admitted), np.empty(size, np.int64)
            arguments = *admitted, totals, self.random_stream, keys
            if episodes.draw_episodes(store.ring.index.handle, *arguments) == size:
                return starts.by_key(store, keys)
        every = store.episode_starts(*admitted)
        if len(every) == 0:
            raise NotEnoughData(self._why_none(store))
        if size is None:
            return starts.by_key(store, every)
        random.fill_below(self.random_stream, len(every), keys)  # nearly all were dropped
        return starts.by_key(store, every[keys])

    def _select_remaining(self, keys: Keys, store: Store, starts: Starts) -> int:
        keys = keys.copy()
        episodes.mark_admitted(store.ring.index.handle, self._rule.stack, self._partial, keys)
        return starts.by_key(store, keys)

    def _why_not(self) -> str:
        return "no admitted episode begins there."

    def _why_none(self, store: Store) -> str:
        if self._partial or store.count() == 0:
            return super()._why_none(store)
        return (
            f"no finished episode is stored whole ({store.count()} steps stored). "
            "Pass partial=True to sample open and half-overwritten ones."
        )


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
    arguments are those of `BatchSampler`.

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

    n: int = setting("n", "The places from the start on.", checks.integer, most=_FAR)
    ends: Ends = setting("ends", "What happens at an episode's end.")
    burn_in: int = setting("burn_in", "The places before the start.")
    once: tuple[Any, ...] = setting("once", "The traces that come from one place only.")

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
        self._ends = checks.choice("ends", ends, "inside", "pad", "cross")
        self._once = checks.paths("once", () if once is None else once)
        self._burn_in = checks.integer("burn_in", burn_in, least=0, most=_FAR)
        super().__init__(batch_size, stack, padding, names, newest, seed)
        self.n = n

    def _derive(self) -> None:
        n, burn_in, cross = self._n, self._burn_in, self._ends == "cross"
        ahead = 1 if self._ends == "pad" else n
        form = Request(SequencesPlan, (n, burn_in, cross, self._once))
        self._use(form, Rule(back=burn_in, ahead=ahead, cross=cross))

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


@built_in
class OffsetSampler(StepSampler):
    """Reads the traces in `offsets` as `[batch_size, len, …]`, and the others at the start.

        episode a b c d     offsets={"state": [-1, 0], "action": range(3)}
        state    Aa   ab   bc   cd
        action   abc  bcd  cdD  dDD       capitals are not valid

    `batch.valid` has the structure of `offsets`, and is False outside the stored episode. Where an
    episode's beginning was overwritten, no start reaches before what is left of it. The other
    arguments are those of `BatchSampler`.

    Args:
        offsets: maps a name or a nested path to integers, in any order. One alone adds no axis.
        margin: the stored steps of its episode that a start needs before it, and after it.
        padding: what a place outside the episode holds: "repeat" its nearest step, "zero" zeros.
        names: the traces to gather beside those in `offsets`; by default all but the `next_` twins.
    """

    margin: tuple[int, int] = setting("margin", "As given.")

    def __init__(
        self,
        *,
        offsets: Mapping[Any, Any],
        batch_size: int,
        margin: tuple[int, int] = (0, 0),
        padding: Padding = "repeat",
        names: Names = None,
        newest: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(margin, tuple | list) or len(margin) != 2:
            raise TypeError(f"margin must be a pair (before, after), but got {margin!r}.")
        self._margin = tuple(checks.integer("each margin", x, 0, _FAR) for x in margin)
        self._offsets = _checked_offsets(offsets)
        super().__init__(batch_size, None, padding, names, newest, seed)

    @property
    def offsets(self) -> dict[Any, Any]:
        """As given, by name or path."""
        return {path if path[1:] else path[0]: offsets for path, offsets in self._offsets}

    def _derive(self) -> None:
        before, after = self._margin
        back = max(0, *(-int(np.min(x)) for _, x in self._offsets))
        ahead = after + 1 if before or after else 0
        self._use(Request(OffsetsPlan, self._offsets), Rule(back=back, before=before, ahead=ahead))

    def part_arguments(self) -> dict[str, Any]:
        return super().part_arguments() | {"offsets": self._offsets}

    def _why_not(self) -> str:
        return "it is no stored step, lacks its margin, or an offset reaches an overwritten step."

    def _why_no_start(self, store: Store) -> str:
        steps = f"newest {self.newest}" if self.newest else f"{store.count()} stored"
        return (
            f"none of the {steps} steps has margin={self._margin} in its episode, with no offset "
            "that reaches an overwritten step."
        )


def _checked_offsets(offsets: Any) -> tuple[tuple[Path, Any], ...]:
    """Pairs of a path and an integer or a tuple of them. A checkpoint has a list of such pairs."""
    pairs = list(offsets.items()) if isinstance(offsets, Mapping) else offsets
    if not (
        isinstance(pairs, list)
        and pairs
        and all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs)
    ):
        raise TypeError(
            f"offsets must map one or more trace names to integers, but got {offsets!r}."
        )
    found: dict[Path, Any] = {}
    for name, given in pairs:
        [named] = checks.paths("each name in offsets", [name])
        path = (named,) if isinstance(named, str) else named
        if isinstance(given, Mapping) and given:
            more = dict(_checked_offsets({(*path, key): x for key, x in given.items()}))
        else:
            more = {path: _distances(path, given)}
        for one, other in itertools.product(more, found):
            if one[: len(other)] == other[: len(one)]:
                raise ValueError(f"offsets has both {label(other)} and {label(one)}. Keep one.")
        found |= more
    return tuple(found.items())


def _distances(path: Path, given: Any) -> int | tuple[int, ...]:
    name = f"each offset of trace {label(path)}"
    if not np.iterable(given):
        return checks.integer(name, given, -_FAR, _FAR)
    listed = list(itertools.islice(given, _MOST_OFFSETS + 1))
    if not listed:
        raise ValueError(f"the offsets of trace {label(path)} are empty. Give at least one.")
    if len(listed) > _MOST_OFFSETS:
        raise ValueError(
            f"trace {label(path)} has more than {_MOST_OFFSETS:,} offsets. Give fewer, or read "
            "whole episodes with EpisodesSampler."
        )
    return tuple(checks.integer(name, x, -_FAR, _FAR) for x in listed)
