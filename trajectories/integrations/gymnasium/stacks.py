"""Storing stacked observations one frame at a time, and checking that nothing is lost by it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import OffsetSampler, SchemaError, Trace
from ..._util.parts import Part, members_of
from ..._util.stacking import Stacking
from ..._util.trees import label, leaves, map_leaves

Mask = NDArray[np.bool_] | None


class Stacks(Stacking):
    """Observations whose every leaf has frames on its first axis, oldest first.

    An environment that ends an episode at a lost life may keep its stack: abcd | bcde cdef. Such an
    episode is joined to the one before, and a sampler's stacks reach back into that.
    """

    def __init__(self, observation: Any, lead: tuple[int, ...]) -> None:
        shapes = {label(path): trace.shape for path, trace in leaves(observation, ("state",))}
        depths = {shape[:1] for shape in shapes.values()}
        if len(depths) != 1 or depths == {()}:
            raise SchemaError(
                "stacked=True needs the same number of frames on the first axis of every part of "
                f"the observation, but their shapes are {shapes}."
            )
        frame = map_leaves(lambda trace: Trace(trace.shape[1:], trace.dtype), observation)
        super().__init__(observation, frame, depths.pop()[0], len(lead))
        self._lead = lead

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles have no more than `frame`, `depth` and `_lead`."""
        vars(self).update(state)
        super().__init__(self.stack_of(self.frame), self.frame, self.depth, len(self._lead))

    def stack_of(self, frame: Any) -> Any:
        """The trace of a stack of `frame`."""
        return map_leaves(lambda trace: Trace((self.depth, *trace.shape), trace.dtype), frame)

    def step(self, before: Any, after: Any, where: Mask) -> None:
        """A step must drop the oldest frame and add one."""
        if _any(self.jumps(before, after), where):
            raise ValueError(
                "stacked=True needs each observation to be the one before, moved on by one frame "
                "along its first axis, but this one is not. Stack frames last of all wrappers, or "
                "leave stacked out to store whole observations."
            )

    def start(self, before: Any, stack: Any, where: Mask, sampler: Any) -> Any:
        """A first stack must go on from the one `before`, or be padded as a sampler can, and does.

        Returns the streams where it goes on.
        """
        unlike = {padding: self.unlike(stack, padding) for padding in ("repeat", "zero")}
        joined = unlike["repeat"] & unlike["zero"] & (True if where is None else where)
        joined = joined & (False if before is None else ~self.jumps(before, stack))
        fits = [name for name, x in unlike.items() if not _any(x & ~joined, where)]
        if not fits:
            raise ValueError(
                "stacked=True needs an episode's first frame to be padded with itself or with "
                "zeros, or to follow the last stack, but this stack has other frames, which no "
                "sampler could restore. Stack frames last of all wrappers, or leave stacked out to "
                "store whole observations."
            )
        for each in filter(_stacks_states, members_of(sampler)):
            if each.stack != self.depth or each.padding not in fits:
                raise ValueError(
                    f"the sampler has stack={each.stack} and padding={each.padding!r}, so its "
                    "states would differ from the stacks that this environment shows. Pass "
                    f"stack={self.depth}, padding={fits[0]!r}, or names= without the states."
                )
        return joined


def _stacks_states(sampler: Any) -> bool:
    """Whether its `stack` decides what states it gives. An `OffsetSampler` names its own frames."""
    if isinstance(sampler, OffsetSampler):
        return False
    if not (isinstance(sampler, Part) and hasattr(sampler, "stack")):
        return False
    names = getattr(sampler, "names", None) or ["state"]
    return any((x if isinstance(x, str) else x[0]) in ("state", "next_state") for x in names)


def _any(flags: Any, where: Mask) -> bool:
    return bool((flags if where is None else flags & where).any())
