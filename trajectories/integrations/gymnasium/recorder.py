"""Turning an environment's observations into pushes, wherever its episodes begin and end."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ... import OffsetSampler, SchemaError, Trace
from ..._util import checks
from ..._util.arrays import put_rows, take_rows
from ..._util.parts import Part, members_of
from ..._util.trees import Path, label, leaves, map_leaves, part_at, walk
from ...traces import backstage
from ...traces.backstage import Mask
from .._stacks import jumps, newest, unlike
from .transformed import check_not_twice, parts_of

_OWN = frozenset(("state", "action", "reward", "next_state", "terminated", "truncated", "where"))
_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_RESTACK = "Stack frames last of all wrappers, or leave stacked out to store whole observations."


class Recorder:
    """Copies what the environment and the agent hand over, checks it, and pushes it.

    Attributes:
        lead: the axis of environments, if there is one.
        device: the traces'. If they have one, the copies are tensors there.
        observe: copies an observation, which the environment may then overwrite.
    """

    def __init__(self, env: Any, into: Any, num_envs: int | None, stacked: bool) -> None:
        traces = backstage.traces_of(into)
        if not (hasattr(into, "push") and hasattr(traces, "schema")):
            raise TypeError(
                f"into must be traces, a Trajectory, a stream or a client, but got {into!r}."
            )
        if (streams := getattr(into, "num_envs", traces.num_envs)) != num_envs:
            hint = "" if num_envs else " To fill one of their streams, pass .stream(index)."
            raise SchemaError(
                f"this environment needs traces with num_envs={num_envs}, but these have "
                f"num_envs={streams}.{hint}"
            )
        if len(getattr(traces, "shifted", ())) > 1:
            raise SchemaError(
                f"Record cannot fill shifted={traces.shifted}: it knows the next value of 'state' "
                "only. Make the others part of a Dict observation, or push the steps yourself."
            )
        if (transform := getattr(backstage.owner_of(into), "transform", None)) is not None:
            check_not_twice(env, transform)
        self.into, self.lead = into, () if num_envs is None else (num_envs,)
        if num_envs is None:
            observations, actions = env.observation_space, env.action_space
        else:
            observations, actions = env.single_observation_space, env.single_action_space
        self._depth = _depth_of(observations) if checks.flag("stacked", stacked) else 0
        self._implied = traces.schema or {
            "state": _trace_of(observations, "state", skip=int(stacked)),
            "action": _trace_of(actions, "action"),
            "reward": Trace(),
        }
        self._follow_schema()

    def _follow_schema(self) -> None:
        """Take on the traces' schema if they have one by now, and otherwise the spaces'."""
        traces = backstage.traces_of(self.into)
        schema = traces.schema or self._implied
        for name in ("state", "action", "reward"):
            if name not in schema:
                raise SchemaError(f"Record pushes {name!r}, but the traces have {list(schema)}.")
        self._settled, self.device = traces.schema is not None, getattr(traces, "device", None)
        self._transitions = bool(getattr(traces, "shifted", True))
        observation = schema["state"]
        if depth := self._depth:
            observation = map_leaves(lambda x: Trace((depth, *x.shape), x.dtype), observation)
        copier = partial(backstage.copier, lead=self.lead, device=self.device)
        self.observe = copier(observation, ("state",))
        self._observe_one = copier(observation, ("state",), lead=())
        self._copy_action = copier(schema["action"], ("action",))
        self._copy_extras = {x: copier(schema[x], (x,)) for x in schema if x not in _OWN}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("into", "lead", "_depth", "_implied")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_stacks" in state:  # as up to version 0.3
            self._depth = state["_stacks"].depth if state["_stacks"] else 0
        self._follow_schema()

    def prepare(self, action: Any, extras: dict[str, Any], where: Mask) -> dict[str, Any]:
        """The agent's part of a step. It is checked first, so that a mistake loses no step."""
        if not _OWN.isdisjoint(extras):
            raise SchemaError(f"Record sets {sorted(_OWN & extras.keys())} itself.")
        if not self._settled:
            self._follow_schema()  # someone else may have fixed it meanwhile
        step = {"action": self._copy_action(action, where)}
        if (priority := extras.pop("priority", None)) is not None:
            step["priority"] = backstage.check_priority(self.into, priority, self.lead, where)
        if not self._settled:
            backstage.declare(self.into, self._implied, extras, self.lead)
            self._follow_schema()
        if extras.keys() != self._copy_extras.keys():
            raise SchemaError(
                f"every step takes the extra traces {list(self._copy_extras)}, but got "
                f"{list(extras)}."
            )
        for name, copy in self._copy_extras.items():
            step[name] = copy(extras[name], where)
        return step

    def push(
        self, state: Any, next_state: Any, where: Mask, step: dict[str, Any], seen: Mask = None
    ) -> None:
        """Push the streams in `where`. With `seen`, only those have their true `next_state`."""
        if self._depth:
            axes = len(self.lead)
            if _among(jumps(state, next_state, axes), where if seen is None else seen).any():
                raise ValueError(
                    "stacked=True needs each observation to be the one before, moved on by one "
                    f"frame along its first axis, but this one is not. {_RESTACK}"
                )
            state, next_state = newest(state, axes), newest(next_state, axes)
        if self._transitions:
            step["next_state"] = next_state
        self.into.push(state=state, where=where, **step)

    def begin(self, before: Any, stack: Any, where: Mask) -> None:
        """An episode's first stack must be padded as a sampler does, or go on from the one before.

        An environment that ends an episode at a lost life may keep its stack: abcd | bcde cdef.
        Such an episode is joined to the one before, and a sampler's stacks reach back into that.
        """
        if not self._depth:
            return
        axes = len(self.lead)
        misfits = {x: _among(unlike(stack, x, axes), where) for x in ("repeat", "zero")}
        follows = False if before is None else ~jumps(before, stack, axes)
        joined = misfits["repeat"] & misfits["zero"] & follows
        paddings = [name for name, streams in misfits.items() if not (streams & ~joined).any()]
        if not paddings:
            raise ValueError(
                "stacked=True needs an episode's first frame to be padded with itself or with "
                "zeros, or to follow the last stack, but this stack has other frames, which no "
                f"sampler could restore. {_RESTACK}"
            )
        outermost = getattr(backstage.owner_of(self.into), "sampler", None)
        for sampler in filter(_stacks_states, members_of(outermost)):
            backstage.check_stacks(sampler.stack, sampler.padding, self._depth, paddings)
        backstage.expect_stacks(self.into, self._depth, paddings)
        if joined.any():
            backstage.join_stacks(self.into, joined if self.lead else None)

    def with_finals(self, shown: Any, finals: Any, where: NDArray[np.bool_]) -> Any:
        """A copy of `shown` that has `finals` in `where`.

        They are batched as an observation is, or a list of one for each stream in `where`.
        """
        if not isinstance(finals, list):
            return filled_from(self.observe(finals, where), shown, ~where)
        result, streams = self.observe(shown), np.flatnonzero(where).tolist()
        for stream, final in zip(streams, map(self._observe_one, finals), strict=True):
            for path, rows in leaves(result):
                rows[stream] = part_at(final, path)
        return result


def filled_from(copy: Any, other: Any, where: NDArray[np.bool_]) -> Any:
    """`copy`, which it changes, with the rows of `other` in `where`."""
    if len(streams := np.flatnonzero(where)):
        for path, rows in leaves(copy):
            put_rows(rows, streams, take_rows(part_at(other, path), streams))
    return copy


def _among(flags: Any, where: Mask) -> Any:
    return flags if where is None else flags & where


def _depth_of(space: spaces.Space[Any]) -> int:
    shapes = {label(path): x.shape for path, x in leaves(_trace_of(space, "state"), ("state",))}
    depths = {shape[:1] for shape in shapes.values()}
    if len(depths) != 1 or depths == {()}:
        raise SchemaError(
            "stacked=True needs the same number of frames on the first axis of every part of "
            f"the observation, but their shapes are {shapes}."
        )
    return depths.pop()[0]


def _stacks_states(sampler: Any) -> bool:
    """Whether its `stack` decides what states it gives. An `OffsetSampler` names its own frames."""
    if isinstance(sampler, OffsetSampler) or not isinstance(sampler, Part):
        return False
    names = {x if isinstance(x, str) else x[0] for x in getattr(sampler, "names", ()) or ["state"]}
    return hasattr(sampler, "stack") and not names.isdisjoint({"state", "next_state"})


def _trace_of(space: spaces.Space[Any], name: str, skip: int = 0) -> Any:
    """The `Trace`, or the dict or tuple of them, that holds `space` but for `skip` leading axes."""

    def trace(path: Path, part: Any) -> Any:
        if isinstance(part, _ARRAYS):
            return Trace((part.shape or ())[skip:], part.dtype)
        if isinstance(part, spaces.Text):
            return Trace((), f"U{max(part.max_length, 1)}")
        raise SchemaError(
            f"trace {label(path)} cannot hold a {type(part).__name__} space. Record takes Box, "
            "Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple. For any other, without "
            "stacked=True, declare it in the traces' schema, such as Trace((), 'U64') for text."
        )

    return walk(trace, parts_of(space), (name,))
