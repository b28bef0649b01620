"""Turning an environment's observations into pushes, wherever its episodes begin and end."""

from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from ..._util import checks
from ...errors import SchemaError
from ...traces.circular import CircularTraces, store_of
from ...traces.priorities import parse_priority
from ...traces.schema import FLAGS, Schema, Trace
from ...traces.steps import Lead, Mask, infer
from .spaces import check_declared, snapshot, trace_of
from .stacks import Stacks


class Into(Protocol):
    """Traces, or what has them as `traces` and pushes into them."""

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None: ...

    def end_episode(self, where: Any = None) -> None: ...


_OWN = frozenset(("state", "action", "reward", "next_state", *FLAGS, "where"))


class Recorder:
    """Copies what the environment and the agent hand over, checks it, and pushes it."""

    def __init__(
        self,
        into: Into,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        num_envs: int | None,
        stacked: bool,
    ) -> None:
        traces = into if isinstance(into, CircularTraces) else getattr(into, "traces", None)
        if not isinstance(traces, CircularTraces) or not hasattr(into, "push"):
            raise TypeError(f"into must be traces, a Trajectory or a Ray client, but got {into!r}.")
        if traces.num_envs != num_envs:
            raise SchemaError(
                f"this environment needs traces with num_envs={num_envs}, but they have "
                f"num_envs={traces.num_envs}."
            )
        if len(traces.shifted) > 1:
            raise SchemaError(
                f"Record cannot fill shifted={traces.shifted}: it knows the next value of 'state' "
                "only. Make the others part of a Dict observation, or push the steps yourself."
            )
        self.into, self._traces = into, traces
        self.lead: Lead = () if num_envs is None else (num_envs,)
        state = trace_of(observation_space, ("state",))
        self._stacks = Stacks(state, self.lead) if checks.flag("stacked", stacked) else None
        implied = {
            "state": self._stacks.frame if self._stacks else state,
            "action": trace_of(action_space, ("action",)),
            "reward": Trace(),
        }
        self._implied = Schema(implied, ("state",)).traces
        self._settled = False
        self._adopt(self._implied)
        self._settle()

    def observe(self, observation: Any, lead: Lead | None = None) -> Any:
        """A copy of an observation, which the environment may then overwrite."""
        lead = self.lead if lead is None else lead
        return snapshot(observation, self._observation, ("state",), lead)

    def begin(self, observation: Any, where: Mask) -> None:
        """Note that episodes begin with `observation`."""
        if self._stacks:
            self._stacks.check_start(observation, where, getattr(self.into, "sampler", None))

    def prepare(self, action: Any, extras: dict[str, Any], where: Mask) -> dict[str, Any]:
        """The agent's part of a step. It is checked first, so that a mistake loses no step."""
        if not _OWN.isdisjoint(extras):
            raise SchemaError(f"Record sets {sorted(_OWN & extras.keys())} itself.")
        step = {}
        if (priority := extras.pop("priority", None)) is not None:
            priorities = store_of(self._traces).priorities
            step["priority"] = parse_priority(priorities, priority, self.lead, where)
        if not (self._settled or self._settle()):
            inferred = infer({"state": np.zeros(self.lead), **extras}, ("state",), self.lead)
            self._adopt(inferred.traces | self._implied)
        if extras.keys() != self._extras.keys():
            raise SchemaError(
                f"every step takes the extra traces {list(self._extras)}, but got {list(extras)}."
            )
        step["action"] = snapshot(action, self._action, ("action",), self.lead, where)
        for name, node in self._extras.items():
            step[name] = snapshot(extras[name], node, (name,), self.lead, where)
        return step

    def push(self, state: Any, next_state: Any, where: Mask, step: dict[str, Any]) -> None:
        if stacks := self._stacks:
            stacks.check_step(state, next_state, where)
            state, next_state = stacks.newest(state), stacks.newest(next_state)
        self.into.push(state=state, next_state=next_state, where=where, **step)

    def _settle(self) -> bool:
        """Take on the traces' schema, if it was declared or a push has fixed it."""
        if (schema := self._traces.schema) is not None:
            check_declared(schema, self._implied)
            self._adopt(schema)
            self._settled = True
        return self._settled

    def _adopt(self, schema: dict[str, Any]) -> None:
        state, self._action = schema["state"], schema["action"]
        self._observation = self._stacks.stack_of(state) if self._stacks else state
        self._extras = {name: node for name, node in schema.items() if name not in _OWN}
