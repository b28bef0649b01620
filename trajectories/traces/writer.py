"""The one way in: every step that is stored passes through a `Writer`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.trees import Path, label, walk
from ..errors import warn
from ..kernels import objects
from ..kernels.jit import entry
from ..kernels.tables import CLOSED, DTYPES, OPEN
from ..kernels.write import CUT, DECLINED, EPISODES, SAW_RESET, Destination, write
from .priorities import parse_priority
from .schema import FLAGS, Schema, Trace, twin
from .steps import PRIORITY, WHERE, Lead, Steps, parse, parse_where
from .store import Store

_KNOWN = np.array([id(each) for each in objects.KNOWN], np.int64)


class Writer:
    """Writes into a store's streams, and counts what it wrote.

    Args:
        store: where the steps go.
        num_envs: how many streams it writes, on axis 0 of a push. None is one, with no such axis.
        first: the first of them.
        tally: the steps and ended episodes so far, which the kernel that stores them adds to.
    """

    def __init__(
        self,
        store: Store,
        num_envs: int | None,
        first: int = 0,
        tally: NDArray[np.int64] | None = None,
    ) -> None:
        self.store = store
        self.lead: Lead = () if num_envs is None else (num_envs,)
        self._streams = slice(first, first + (num_envs or 1))
        self.tally = np.zeros(2, np.int64) if tally is None else tally
        self._to = Destination(first=first, tally=self.tally)
        self._intakes: list[objects.Intake | None] = [None, None]  # of a push, and of an extend
        self._kernel: Any = None
        self._singles: dict[int, Writer] = {}

    def of_stream(self, index: int) -> "Writer":
        """The writer of one of these streams alone, with the same tally."""
        if index not in self._singles:
            self._singles[index] = Writer(self.store, None, self._streams.start + index, self.tally)
        return self._singles[index]

    def add(self, step: dict[str, Any], where: Any, priority: Any, many: bool) -> None:
        """A push, or with `many` an extend. The kernel takes the usual ones without any parsing."""
        store = self.store
        with store.lock:
            outcome, intake = DECLINED, self._intakes[many]
            if intake is not None:
                outcome = self._kernel(store.ring, intake, self._to, step, where, priority, False)
            if outcome == DECLINED:
                self.write(self.parse(step, where, priority, many))
            elif outcome:
                self._warn(outcome, where)

    def parse(self, step: dict[str, Any], where: Any, priority: Any, many: bool) -> Steps:
        """Check and convert the arguments of `add`. Nothing changes."""
        steps = parse(step, where, many, self.lead, self.store.schema, self.store.shifted)
        if priority is None or steps.schema is None:
            return steps
        checked = parse_priority(self.store.priorities, priority, steps.lead, steps.where)
        return steps._replace(priority=checked)

    def write(self, steps: Steps) -> None:
        """Store parsed steps, all or nothing. The caller holds the lock."""
        store, many = self.store, len(steps.lead) > len(self.lead)
        if steps.schema is None:
            return
        if store.schema is None:
            store.allocate(steps.schema)
        elif store.schema is not steps.schema:  # another thread's first push came in between
            steps = self.parse(steps.values, steps.where, steps.priority, many)
        store.check_writable()
        if self._intakes[many] is None:
            self._kernel = entry(write)
            if (key := (self.lead, many)) not in store.intakes:
                store.intakes[key] = _intake(store.schema, *key, bool(store.priorities))
            self._intakes[many] = store.intakes[key]
        arguments = self._intakes[many], self._to, steps.values, steps.where, steps.priority, True
        outcome = self._kernel(store.ring, *arguments)
        if outcome == DECLINED and store.ring.grows:
            store.grow(steps.lead[0] if many else 1)
            outcome = self._kernel(store.ring, *arguments)
        assert outcome != DECLINED, "the kernel takes whatever has been parsed"
        if outcome:
            self._warn(outcome, steps.where)

    def open_episodes(self, where: Any = None) -> NDArray[np.bool_]:
        """For each stream, whether `where` selects it and its episode is open."""
        chosen = True if where is None else parse_where(where, self.lead, self.lead)
        if self.store.ring is None:
            return np.zeros(self.lead or 1, bool)
        return (self.store.ring.streams["status"][self._streams] == OPEN) & chosen

    def end_episode(self, where: Any) -> None:
        with self.store.lock:
            ending = self.open_episodes(where)
            if count := np.count_nonzero(ending):
                # Python looks for a Ctrl-C at calls, and there is none between these two.
                self.store.ring.streams["status"][self._streams][ending] = CLOSED
                self.tally[EPISODES] += count

    def _warn(self, outcome: int, where: Any) -> None:
        messages, warned = {}, self.store.warned
        if outcome >= CUT and "cut" not in warned:
            path = self.store.schema.leaves[outcome // CUT - 1].path
            messages["cut"] = (
                f"trace {label(path)} is not the {twin(str(path[0]))!r} of the step before, which "
                "was neither terminated nor truncated, so that episode was cut there. Push "
                "terminated= and truncated=, or call end_episode() if you reset without either. "
                "`traces.cuts` counts further cuts."
            )
        if outcome & SAW_RESET and where is None and self.lead and "reset" not in warned:
            messages["reset"] = (
                "a step with reward 0 starts from the last state of the episode that just ended. "
                "It was stored, but it looks like a vector environment's reset step, which is no "
                "transition. Leave those out with where=, or let "
                "trajectories.integrations.gymnasium.Record do the pushing."
            )
        warned.update(messages)
        for message in messages.values():
            warn(message)


def _intake(schema: Schema, lead: Lead, many: bool, prioritized: bool) -> objects.Intake:
    """The kernel's description of a step. It has the addresses of the schema's names."""
    values: list[tuple[int, ...]] = []
    shapes: list[int] = []
    index: dict[Path, int] = {}

    def add(path: Path, node: Any, kind: int | None = None) -> bool:
        """Give `node` a row, and say whether it is a branch."""
        parent = index.get(path[:-1], 0)
        key = id(path[-1]) if path and isinstance(path[-1], str) else path[-1] if path else 0
        index[path], row = len(values), [parent, int(key)]
        if isinstance(node, Trace):
            kind = kind or (objects.OPTIONAL if path[0] in FLAGS else objects.ARRAY)
            row += [kind, len(lead + node.shape), len(shapes), DTYPES.index(node.dtype)]
            row += [node.nbytes, *_integers(node.dtype)]
            shapes.extend(lead + node.shape)
        else:
            row += [objects.DICT if isinstance(node, dict) else objects.TUPLE, len(node)]
        values.append((*row, *[0] * (objects.VALUE.itemsize // 8 - len(row))))
        return not isinstance(node, Trace)

    add(("where",), WHERE, objects.OPTIONAL if lead else objects.ABSENT)
    add(("priority",), PRIORITY, objects.OPTIONAL if prioritized else objects.ABSENT)
    walk(lambda *_: None, schema.step, opens=add)
    stored, table = schema.leaves, np.array(values, objects.VALUE)
    inputs = [(index[path], index.get((twin(str(path[0])), *path[1:]), 0)) for path, *_ in stored]
    rewards = [i for i, x in enumerate(stored) if x.path == ("reward",) and not x.trace.shape]
    return objects.Intake(
        values=table,
        shapes=np.array(shapes, np.int64),
        known=_KNOWN,
        many=many,
        streams=(lead or [1])[0],
        step_bytes=int(table["width"].sum()) * (lead or [1])[0],
        inputs=np.array(inputs, objects.INPUT),
        shifted=sum(leaf.shifted for leaf in stored),
        state=sum(leaf.path[0] == "state" for leaf in stored),
        reward=rewards[0] if rewards else -1,
    )


def _integers(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The range of the integers that a dtype surely holds."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
    return (0, 1) if dtype.kind == "b" else (-(2**53), 2**53)
