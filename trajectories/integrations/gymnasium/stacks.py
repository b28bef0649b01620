"""Storing stacked observations one frame at a time, and checking that nothing is lost by it."""

from typing import Any

import numpy as np

from ..._util.parts import members_of
from ..._util.trees import label, leaves, map_leaves
from ...errors import SchemaError, warn
from ...samplers.base import WindowSampler
from ...traces.schema import Trace
from ...traces.steps import Lead, Mask
from .spaces import differs


class Stacks:
    """Observations whose every leaf has frames on its first axis, oldest first.

    An environment that ends an episode at a lost life may not reset its stack. The frames from
    before are then stale. They become padding, as a sampler will give them:

        environment   abcd | bcde  cdef  defg  efgh
        `cleaned`     abcd | eeee  eeef  eefg  efgh

    Attributes:
        depth: the frames in a stack.
        frame: the trace of one frame.
    """

    _paddings: tuple[str, ...] = (
        "repeat",
        "zero",
    )  # those that every padded first stack has fitted
    _padded_once = False
    _stale: Any = None  # for each stream, how many of its oldest frames are; None if none has any

    def __init__(self, observation: Any, lead: Lead) -> None:
        shapes = {label(path): trace.shape for path, trace in leaves(observation, ("state",))}
        depths = {shape[:1] for shape in shapes.values()}
        if len(depths) != 1 or depths == {()}:
            raise SchemaError(
                "stacked=True needs the same number of frames on the first axis of every part of "
                f"the observation, but their shapes are {shapes}."
            )
        [(self.depth,)] = depths
        self.frame = map_leaves(lambda trace: Trace(trace.shape[1:], trace.dtype), observation)
        self._lead = lead
        self._warned = False

    def stack_of(self, frame: Any) -> Any:
        """The trace of a stack of `frame`."""
        return map_leaves(lambda trace: Trace((self.depth, *trace.shape), trace.dtype), frame)

    def newest(self, stack: Any) -> Any:
        return self._frames(stack, -1)

    def cleaned(self, stack: Any) -> Any:
        """`stack` with padding for its stale frames: a copy, or itself if it has none."""
        if self._stale is None:
            return stack

        def clean(array: Any) -> Any:
            array = array.copy()
            rows = array if self._lead else array[None]
            for stream in np.flatnonzero(self._stale):
                frames, count = rows[stream], self._stale.flat[stream]
                frames[:count] = frames[count] if self._paddings[0] == "repeat" else 0
            return array

        return map_leaves(clean, stack)

    def step(self, before: Any, after: Any, where: Mask) -> None:
        """A step must drop the oldest frame and add one."""
        if self._stale is not None:
            self._set_stale(np.maximum(self._stale - 1, 0), where)
        kept = self._frames(before, slice(1, None))
        moved = self._frames(self.cleaned(after), slice(-1))
        if _any(differs(kept, moved, self._lead), where):
            raise ValueError(
                "stacked=True needs each observation to be the one before, moved on by one frame "
                "along its first axis, but this one is not. Stack frames last of all wrappers, or "
                "leave stacked out to store whole observations."
            )

    def start(self, stack: Any, where: Mask, sampler: Any) -> None:
        """The very first stacks must be padded in a way that a sampler can, and does."""
        older = self._frames(stack, slice(-1))
        fills = {
            "repeat": self._frames(stack, slice(-1, None)),
            "zero": map_leaves(np.zeros_like, older),
        }
        unlike = {name: differs(older, fills[name], self._lead) for name in self._paddings}
        stale = np.logical_and.reduce(list(unlike.values())) & self._padded_once
        fits = tuple(name for name, x in unlike.items() if not _any(x & ~stale, where))
        if not fits:
            raise ValueError(
                "stacked=True needs an episode's first frame to be padded with itself or with "
                "zeros, but this stack has other frames, which no sampler could restore. Stack "
                "frames last of all wrappers, or leave stacked out to store whole observations."
            )
        self._paddings, self._padded_once = fits, True
        self._set_stale(stale * (self.depth - 1), where)
        for each in [] if self._warned else filter(_gives_states, members_of(sampler)):
            if each.stack != self.depth or each.padding not in fits:
                self._warned = True
                warn(
                    f"the sampler has stack={each.stack} and padding={each.padding!r}, so its "
                    "states will differ from the stacks that this environment shows. Pass "
                    f"stack={self.depth}, padding={fits[0]!r}."
                )
                break

    def _set_stale(self, counts: Any, where: Mask) -> None:
        before = 0 if self._stale is None else self._stale
        counts = np.where(True if where is None else where, counts, before)
        self._stale = counts if counts.any() else None

    def _frames(self, stack: Any, which: int | slice) -> Any:
        index = (slice(None),) * len(self._lead) + (which,)
        return map_leaves(lambda array: array[index], stack)


def _gives_states(sampler: Any) -> bool:
    if not isinstance(sampler, WindowSampler):
        return False
    return not {"state", "next_state"}.isdisjoint(sampler.names or ["state"])


def _any(flags: Any, where: Mask) -> bool:
    return bool((flags if where is None else flags & where).any())
