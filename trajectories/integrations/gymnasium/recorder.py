"""Turning an environment's observations into pushes, wherever its episodes begin and end."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ... import SchemaError, Trace
from ..._util import checks
from ..._util.arrays import indexable, is_tensor, library, like
from ..._util.trees import Path, children, label, leaves, part_at
from ...traces import backstage
from .stacks import Mask, Stacks
from .transformed import check_not_twice

_OWN = frozenset(("state", "action", "reward", "next_state", "terminated", "truncated", "where"))


class Into(Protocol):
    """Traces, a trajectory, streams of either, or a client."""

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None: ...

    def end_episode(self, where: Any = None) -> None: ...


class Recorder:
    """Copies what the environment and the agent hand over, checks it, and pushes it.

    Attributes:
        lead: the axis of environments, if there is one.
        device: the traces'. If they have one, the copies are tensors there.
    """

    def __init__(self, env: Any, into: Into, num_envs: int | None, stacked: bool) -> None:
        target = backstage.target_of(into)
        if target.num_envs != num_envs:
            hint = "" if num_envs else " To fill one of their streams, pass .stream(index)."
            raise SchemaError(
                f"this environment needs traces with num_envs={num_envs}, but these have "
                f"num_envs={target.num_envs}.{hint}"
            )
        if len(target.shifted) > 1:
            raise SchemaError(
                f"Record cannot fill shifted={target.shifted}: it knows the next value of 'state' "
                "only. Make the others part of a Dict observation, or push the steps yourself."
            )
        if target.transform is not None:
            check_not_twice(env, target.transform)
        self.into = into
        self.lead = () if num_envs is None else (num_envs,)
        declared, stacked = target.schema or {}, checks.flag("stacked", stacked)
        if num_envs is None:
            observations, actions = env.observation_space, env.action_space
        else:
            observations, actions = env.single_observation_space, env.single_action_space
        state = _trace_of(observations, ("state",), None if stacked else declared.get("state"))
        self._stacks = Stacks(state, self.lead) if stacked else None
        self._implied = {
            "state": self._stacks.frame if self._stacks else state,
            "action": _trace_of(actions, ("action",), declared.get("action")),
            "reward": Trace(),
        }
        self._follow_target()

    def _follow_target(self) -> None:
        """Take on the traces' schema if they have one by now, and otherwise the spaces'."""
        target = backstage.target_of(self.into)
        schema = target.schema or self._implied
        _check_declared(schema, self._implied)
        self._settled = target.schema is not None
        self._transitions, self.device = bool(target.shifted), target.device
        state, self._action = schema["state"], schema["action"]
        self._observation = self._stacks.stack_of(state) if self._stacks else state
        self._extras = {name: node for name, node in schema.items() if name not in _OWN}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow_target()

    def _copy(self, name: str, value: Any, node: Any, where: Mask) -> Any:
        return backstage.exact_copy(value, node, (name,), self.lead, where, self.device)

    def observe(self, observation: Any, where: Mask = None) -> Any:
        """A copy of an observation, which the environment may then overwrite."""
        return self._copy("state", observation, self._observation, where)

    def with_finals(self, shown: Any, finals: Any, where: NDArray[np.bool_]) -> Any:
        """A copy of `shown` that has `finals` in `where`.

        They are batched as an observation is, or a list of one for each stream in `where`.
        """
        if not isinstance(finals, list):
            return filled_from(self.observe(finals, where), shown, ~where)
        result = self.observe(shown)
        for stream, final in zip(np.flatnonzero(where).tolist(), finals, strict=True):
            copy = backstage.exact_copy(final, self._observation, ("state",), (), None, self.device)
            for path, rows in leaves(result):
                rows[stream] = part_at(copy, path)
        return result

    def begin(self, before: Any, observation: Any, where: Mask) -> None:
        """Note that episodes begin with `observation`, after `before` if that is known."""
        if self._stacks:
            sampler = backstage.target_of(self.into).sampler
            joined = self._stacks.start(before, observation, where, sampler)
            if joined.any():
                backstage.join_stacks(self.into, joined if self.lead else None)

    def prepare(self, action: Any, extras: dict[str, Any], where: Mask) -> dict[str, Any]:
        """The agent's part of a step. It is checked first, so that a mistake loses no step."""
        if not _OWN.isdisjoint(extras):
            raise SchemaError(f"Record sets {sorted(_OWN & extras.keys())} itself.")
        if not self._settled:
            self._follow_target()  # someone else may have fixed the schema meanwhile
        step = {"action": self._copy("action", action, self._action, where)}
        if (priority := extras.pop("priority", None)) is not None:
            step["priority"] = backstage.check_priority(self.into, priority, self.lead, where)
        if not self._settled:
            backstage.declare(self.into, self._implied, extras, self.lead)
            self._follow_target()
        if extras.keys() != self._extras.keys():
            raise SchemaError(
                f"every step takes the extra traces {list(self._extras)}, but got {list(extras)}."
            )
        for name, node in self._extras.items():
            step[name] = self._copy(name, extras[name], node, where)
        return step

    def push(
        self, state: Any, next_state: Any, where: Mask, step: dict[str, Any], seen: Mask = None
    ) -> None:
        """Push the streams in `where`. With `seen`, only those have their true `next_state`."""
        if stacks := self._stacks:
            stacks.step(state, next_state, where if seen is None else seen)
            state, next_state = stacks.newest(state), stacks.newest(next_state)
        if self._transitions:
            step["next_state"] = next_state
        self.into.push(state=state, where=where, **step)


def filled_from(copy: Any, other: Any, where: NDArray[np.bool_]) -> Any:
    """`copy`, which it may change, with the rows of `other` in `where`."""
    if where.any():
        for (_, rows), (_, others) in zip(leaves(copy), leaves(other), strict=True):
            chosen = where.reshape(-1, *[1] * (rows.ndim - 1))
            if is_tensor(rows):
                kept = indexable(rows)
                library(rows).where(like(chosen, rows), indexable(others), kept, out=kept)
            else:
                np.copyto(rows, others, where=chosen)
    return copy


def _trace_of(space: spaces.Space[Any], path: Path, declared: Any) -> Any:
    """The `Trace`, or the dict or tuple of them, that holds a value of `space`.

    For a space of another class than Gymnasium's fixed-size ones, it is what was `declared`.
    """
    parts = children(declared)
    if isinstance(space, spaces.Dict):
        return {key: _trace_of(x, (*path, key), parts.get(key)) for key, x in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_trace_of(x, (*path, i), parts.get(i)) for i, x in enumerate(space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Trace(space.shape or (), space.dtype)
    if isinstance(space, spaces.Text):
        return Trace((), f"U{max(space.max_length, 1)}")
    if declared is not None:
        return declared
    raise SchemaError(
        f"trace {label(path)} cannot hold a {type(space).__name__} space. Record takes Box, "
        "Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple. For any other, without "
        "stacked=True, declare it in the traces' schema, such as Trace((), 'U64') for text."
    )


def _check_declared(declared: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    """Traces that have a schema keep their dtypes, but must have the spaces' shapes."""

    def forms(node: Any) -> dict[Path, Any]:
        return {path: (trace.shape, trace.dtype.kind == "U") for path, trace in leaves(node)}

    for name, node in implied.items():
        if name not in declared:
            raise SchemaError(f"Record pushes {name!r}, but the traces have only {list(declared)}.")
        if name != "reward" and forms(declared[name]) != forms(node):
            raise SchemaError(
                f"trace {name!r} is {declared[name]}, but the environment gives {node}."
            )
