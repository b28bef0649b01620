"""Turning an environment's observations into pushes, wherever its episodes begin and end."""

from functools import partial
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.arrays import put_rows
from ..._util.trees import leaves
from ...errors import SchemaError
from ...traces.circular import CircularTraces, store_of, writer_of
from ...traces.storage.schema import FLAGS, Schema, Trace, check_transitions
from ...traces.stream import Stream, owner_of
from ...traces.writing.inference import infer
from ...traces.writing.priorities import parse_priority
from ...traces.writing.values import Lead, Mask
from ...trajectory import Trajectory
from .spaces import check_declared, copier, filled_from, side_by_side, snapshot, trace_of
from .stacks import Stacks


class Into(Protocol):
    """Traces, what has them as `traces` and pushes into them, or a stream of either."""

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None: ...

    def end_episode(self, where: Any = None) -> None: ...


_OWN = frozenset(("state", "action", "reward", "next_state", *FLAGS, "where"))
_DERIVED = ("observe", "copy_action", "_copy_extras", "bare", "device")


class Recorder:
    """Copies what the environment and the agent hand over, checks it, and pushes it.

    Attributes:
        observe: copies an observation, which the environment may then overwrite.
        copy_action: copies an action.
        bare: whether a step is known to need no more than those two copies and a push.
        device: the traces'. If they have one, the copies are tensors there.
    """

    def __init__(
        self,
        into: Into,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        num_envs: int | None,
        stacked: bool,
    ) -> None:
        owner = owner_of(into)
        traces = owner if isinstance(owner, CircularTraces) else getattr(owner, "traces", None)
        if not isinstance(traces, CircularTraces) or not hasattr(into, "push"):
            raise TypeError(
                "into must be traces, a Trajectory, a stream of either or a Ray client, but got "
                f"{into!r}."
            )
        if owner is not into and num_envs is not None:
            raise SchemaError(
                f"a stream takes one environment, but this is a vector of {num_envs}. Pass traces "
                f"with num_envs={num_envs}."
            )
        if owner is into and traces.num_envs != num_envs:
            raise SchemaError(
                f"this environment needs traces with num_envs={num_envs}, but they have "
                f"num_envs={traces.num_envs}."
                + ("" if num_envs else " To fill one of their streams, pass .stream(index).")
            )
        if len(traces.shifted) > 1:
            raise SchemaError(
                f"Record cannot fill shifted={traces.shifted}: it knows the next value of 'state' "
                "only. Make the others part of a Dict observation, or push the steps yourself."
            )
        self.into, self._traces = into, traces
        self.lead: Lead = () if num_envs is None else (num_envs,)
        declared, stacked = traces.schema or {}, checks.flag("stacked", stacked)
        state = trace_of(observation_space, ("state",), None if stacked else declared.get("state"))
        self._stacks = Stacks(state, self.lead) if stacked else None
        implied = {
            "state": self._stacks.frame if self._stacks else state,
            "action": trace_of(action_space, ("action",), declared.get("action")),
            "reward": Trace(),
        }
        self._implied = Schema(implied, ("state",)).traces
        self._settled = False
        self._use_schema(self._implied)
        self._settle()

    def with_finals(self, shown: Any, finals: Any, where: NDArray[np.bool_]) -> Any:
        """A copy of `shown` that has `finals` in `where`.

        They are batched as an observation is, or a list of one for each stream in `where`.
        """
        if not isinstance(finals, list):
            return filled_from(self.observe(finals, where), shown, ~where)
        result = self.observe(shown)
        if finals:
            lists = side_by_side(finals, self._observation, ("state",))
            batched = snapshot(
                lists, self._observation, ("state",), (len(finals),), None, self.device
            )
            for (_, rows), (_, given) in zip(leaves(result), leaves(batched), strict=True):
                put_rows(rows, np.flatnonzero(where), given)
        return result

    def begin(self, before: Any, observation: Any, where: Mask) -> None:
        """Note that episodes begin with `observation`, after `before` if that is known."""
        if self._stacks:
            into = self.into
            owner = owner_of(into)
            joined = self._stacks.start(before, observation, where, getattr(owner, "sampler", None))
            if not joined.any():
                return
            if not isinstance(owner, CircularTraces | Trajectory):
                raise ValueError(
                    "this environment keeps its stack from one episode to the next, which a Ray "
                    "client cannot record one frame at a time. Leave stacked out."
                )
            check_transitions(self._traces.shifted, "a stack that goes on after a lost life")
            writer = writer_of(self._traces)
            writer = writer.of_stream(into.index) if isinstance(into, Stream) else writer
            writer.join_stacks(joined if self.lead else None)

    def prepare(self, action: Any, extras: dict[str, Any], where: Mask) -> dict[str, Any]:
        """The agent's part of a step. It is checked first, so that a mistake loses no step."""
        if self.bare and not extras:
            return {"action": self.copy_action(action, where)}
        if not _OWN.isdisjoint(extras):
            raise SchemaError(f"Record sets {sorted(_OWN & extras.keys())} itself.")
        step = {}
        if (priority := extras.pop("priority", None)) is not None:
            priorities = store_of(self._traces).priorities
            step["priority"] = parse_priority(priorities, priority, self.lead, where)
        if not (self._settled or self._settle()):
            inferred = infer({"state": np.zeros(self.lead), **extras}, ("state",), self.lead)
            self._use_schema(inferred.traces | self._implied)
        if extras.keys() != self._extras.keys():
            raise SchemaError(
                f"every step takes the extra traces {list(self._extras)}, but got {list(extras)}."
            )
        step["action"] = self.copy_action(action, where)
        for name, copy in self._copy_extras.items():
            step[name] = copy(extras[name], where)
        return step

    def push(
        self, state: Any, next_state: Any, where: Mask, step: dict[str, Any], seen: Mask = None
    ) -> None:
        """Push the streams in `where`. With `seen`, only those have their true `next_state`."""
        if stacks := self._stacks:
            stacks.step(state, next_state, where if seen is None else seen)
            state, next_state = stacks.newest(state), stacks.newest(next_state)
        if not self._settled:
            self._declare_text()
        if self._traces.transitions:
            self.into.push(state=state, next_state=next_state, where=where, **step)
        else:
            self.into.push(state=state, where=where, **step)

    def _declare_text(self) -> None:
        """A first push cannot infer the width of text, but the spaces have it."""
        if any(trace.dtype.kind == "U" for _, trace in leaves(self._implied)):
            store_of(self._traces).declare(self._implied | self._extras)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derive()

    def _settle(self) -> bool:
        """Take on the traces' schema, if it was declared or a push has fixed it."""
        if (schema := self._traces.schema) is not None:
            check_declared(schema, self._implied)
            self._settled = True
            self._use_schema(schema)
        return self._settled

    def _use_schema(self, schema: dict[str, Any]) -> None:
        state, self._action = schema["state"], schema["action"]
        self._observation = self._stacks.stack_of(state) if self._stacks else state
        self._extras = {name: node for name, node in schema.items() if name not in _OWN}
        self._derive()

    def _derive(self) -> None:
        self.device = store_of(self._traces).device
        copy = partial(copier, lead=self.lead, device=self.device)
        self.observe = copy(self._observation, ("state",))
        self.copy_action = copy(self._action, ("action",))
        self._copy_extras = {name: copy(node, (name,)) for name, node in self._extras.items()}
        self.bare = (
            self._settled and self._traces.transitions and not (self._extras or self._stacks)
        )
