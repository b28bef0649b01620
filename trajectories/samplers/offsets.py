"""Each trace at its own distances from the start, for action chunks and short histories."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util import checks
from .._util.parts import built_in, show
from .._util.trees import Path, label
from ..traces.reading.plans import OffsetsPlan, Request
from ..traces.storage.store import Store
from .base import Names, Padding, StepSampler

_FARTHEST = 2**40
_MOST = 100_000  # offsets of one trace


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

    _form = Request(OffsetsPlan)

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
        super().__init__(batch_size, None, padding, names, seed)
        if not isinstance(margin, tuple | list) or len(margin) != 2:
            raise TypeError(f"margin must be a pair (before, after), but got {margin!r}.")
        before, after = (checks.integer("each margin", x, 0, _FARTHEST) for x in margin)
        self._offsets, self._margin, self.newest = _checked(offsets), (before, after), newest
        self._derive()

    @property
    def offsets(self) -> dict[Any, Any]:
        """As given, by name or path."""
        return {path if path[1:] else path[0]: offsets for path, offsets in self._offsets}

    @property
    def margin(self) -> tuple[int, int]:
        """As given."""
        return self._margin

    def part_arguments(self) -> dict[str, Any]:
        return super().part_arguments() | {"offsets": self._offsets}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._derive()

    def _derive(self) -> None:
        before, after = self._margin
        least = min(int(np.min(x)) for _, x in self._offsets)
        ahead = after + 1 if before or after else 0
        self._rule = self._rule._replace(back=max(-least, 0), before=before, ahead=ahead)
        self._request = self._request._replace(shape=self._offsets)

    def _why_not(self) -> str:
        return "it is no stored step, lacks its margin, or an offset reaches an overwritten step."

    def _why_no_start(self, store: Store) -> str:
        steps = f"newest {self.newest}" if self.newest else f"{store.count()} stored"
        return (
            f"none of the {steps} steps has margin={self._margin} in its episode, with no offset "
            "that reaches an overwritten step."
        )

    def __repr__(self) -> str:
        arguments = self.part_arguments() | {"offsets": self.offsets}
        return show(self, {name: x for name, x in arguments.items() if x is not None})


def _checked(offsets: Any) -> tuple[tuple[Path, Any], ...]:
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
            more = dict(_checked({(*path, key): x for key, x in given.items()}))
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
        return checks.integer(name, given, -_FARTHEST, _FARTHEST)
    listed = list(itertools.islice(given, _MOST + 1))
    if not listed:
        raise ValueError(f"the offsets of trace {label(path)} are empty. Give at least one.")
    if len(listed) > _MOST:
        raise ValueError(
            f"trace {label(path)} has more than {_MOST:,} offsets. Give fewer, or read whole "
            "episodes with EpisodesSampler."
        )
    return tuple(checks.integer(name, x, -_FARTHEST, _FARTHEST) for x in listed)
