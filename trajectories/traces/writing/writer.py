"""The one way in: every step that is stored passes through a `Writer`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...errors import warn
from ...kernels.moments import NO_LESSONS, Lessons
from ...kernels.native.intake import converting
from ...kernels.native.jit import entry
from ...kernels.tables import CLOSED, JOINING, OPEN, STEP
from ...kernels.write import CUT, DECLINED, EPISODES, SAW_RESET, UNREADY, Destination, write
from ..storage.column import Outside
from ..storage.index import rows_at
from ..storage.schema import twin
from ..storage.store import Store
from .advice import check_flag_names
from .arrival import Arrival
from .intake import intake_of
from .priorities import parse_priority
from .staging import Staged
from .steps import Steps, checked, outline, parse_where
from .values import Lead


class Writer:
    """Writes into a store's streams, and counts what it wrote.

    Args:
        store: where the steps go.
        num_envs: how many streams it writes, on axis 0 of a push. None is one, with no such axis.
        first: the first of them.
        tally: the steps and ended episodes so far, which the kernel that stores them adds to.
        afresh: whether each write begins an episode. It is for a writer of one stream.
    """

    def __init__(
        self,
        store: Store,
        num_envs: int | None,
        first: int = 0,
        tally: NDArray[np.int64] | None = None,
        afresh: bool = False,
    ) -> None:
        self.store = store
        self.lead: Lead = () if num_envs is None else (num_envs,)
        self._streams = slice(first, first + (num_envs or 1))
        self.tally = np.zeros(2, np.int64) if tally is None else tally
        self._to = Destination(
            first=first, tally=self.tally, afresh=afresh, placed=np.zeros(0, np.int64)
        )
        self._intakes: list[Any] = [None, None]  # of a push, and of an extend
        self._kernel: Any = None
        self._singles: dict[tuple[int, bool], Writer] = {}

    def of_stream(self, index: int, afresh: bool = False) -> "Writer":
        """The writer of one of these streams alone, with the same tally."""
        if (key := (index, afresh)) not in self._singles:
            self._singles[key] = Writer(
                self.store, None, self._streams.start + index, self.tally, afresh
            )
        return self._singles[key]

    def add(
        self, step: Any, where: Any, priority: Any, many: bool, lessons: Lessons = NO_LESSONS
    ) -> None:
        """A push, or with `many` an extend. The kernel takes the usual ones without any parsing.

        No other thread may have `step` itself. `lessons` are learnt if and only if it is stored.
        """
        store = self.store
        with store.lock:
            outcome, intake = UNREADY, self._intakes[many]
            if intake is not None:
                outcome = self._kernel(store.ring, intake, self._to, lessons, step, where, priority)
            if not outcome:
                return
            if outcome == DECLINED:
                key = self.lead, many
                self._intakes[many] = store.intakes[key] = converting(store.intakes[key])
            if outcome < 0:
                self._write(self.parse(step, where, priority, many), lessons)
            else:
                self._warn(outcome, where)

    def write(self, steps: Steps, lessons: Lessons) -> None:
        """Store what `parse` gave."""
        with self.store.lock:
            self._write(steps, lessons)

    def parse(self, step: dict[str, Any], where: Any, priority: Any, many: bool) -> Steps:
        """Check and convert the arguments of `add`. Nothing changes.

        For traces on a device, the lock is held from here until they are written.
        """
        store = self.store
        steps = outline(
            step, many, self.lead, store.schema or None, store.shifted, store.compressed
        )
        if steps.schema is None:
            return steps
        if store.device is None:
            steps = checked(steps, where, self.lead)
        else:
            arrival = Arrival(store, self._streams, self.lead, steps, where, priority)
            steps, priority = arrival.steps._replace(arrival=arrival), arrival.priority
        if store.first_time("names"):
            check_flag_names(step)
        if priority is None:
            return steps
        given = parse_priority(store.priorities, priority, steps.lead, steps.where)
        return steps._replace(priority=given)

    def _write(self, steps: Steps, lessons: Lessons) -> None:
        store, many = self.store, len(steps.lead) > len(self.lead)
        if steps.schema is None:
            return None
        times = steps.lead[0] if many else 1
        if not store.schema:
            store.make_room(steps.schema, self._streams, times)
        elif store.schema is not steps.schema:  # another thread's first push came in between
            steps = self.parse(steps.values, steps.where, steps.priority, many)
        store.check_writable()
        self._kernel = entry(write)
        if (key := (self.lead, many)) not in store.intakes:
            store.intakes[key] = intake_of(store, *key)

        def call(to: Destination, values: Any) -> int:
            arguments = store.intakes[key], to, lessons, values, steps.where, steps.priority
            if (outcome := self._kernel(store.ring, *arguments)) == UNREADY:
                store.make_room(store.schema, self._streams, times)
                outcome = self._kernel(store.ring, *arguments)
            assert outcome >= 0, "the kernel takes whatever has been parsed"
            return outcome

        if not (steps.arrival or any(isinstance(x, Outside) for x in store.ring.kinds)):
            self._intakes[many] = store.intakes[key]
            return self._warn(call(self._to, steps.values), steps.where)
        if store.ring.index.grows:  # now, since that replaces the columns
            store.make_room(store.schema, self._streams, times)
        staged = Staged(store, steps, times, range(self._streams.start, self._streams.stop))
        try:
            outcome = call(self._to.but(placed=staged.placed), staged.values)
            staged.store()
        except BaseException:  # a Ctrl-C must not leave steps in the index that a column lacks
            staged.store()
            raise
        return self._warn(outcome, steps.where)

    def open_episodes(self, where: Any = None) -> NDArray[np.bool_]:
        """For each stream, whether `where` selects it and its episode is open."""
        return (self._records()["status"] == OPEN) & self._chosen(where)

    def end_episode(self, where: Any) -> None:
        with self.store.lock:
            ending, status = self.open_episodes(where), self._records()["status"]
            status[(status == JOINING) & self._chosen(where)] = CLOSED
            if count := np.count_nonzero(ending):
                # Python looks for a Ctrl-C at calls, and there is none between these two.
                status[ending] = CLOSED
                self.tally[EPISODES] += count

    def join_stacks(self, where: Any) -> None:
        """Let the stacks of the next episodes reach back into those that have just ended.

        Plain steps cannot, since they do not store the frame that an episode ends with.
        """
        with self.store.lock:
            streams = self._records()
            ended = (streams["status"] != OPEN) & (streams["end"] > streams["start"])
            ended &= bool(self.store.shifted)
            if ended.any():  # but not into one that was dropped
                index, keys = self.store.ring.index, self.store.newest_keys()[self._streams]
                ended[ended] = index.marks[rows_at(index, keys[ended])] & STEP > 0
            streams["status"][ended & self._chosen(where)] = JOINING

    def _records(self) -> NDArray[Any]:
        return self.store.ring.index.streams[self._streams]

    def _chosen(self, where: Any) -> Any:
        return True if where is None else parse_where(where, self.lead, self.lead)

    def _warn(self, outcome: int, where: Any) -> None:
        messages, first_time = [], self.store.first_time
        if outcome >= CUT and first_time("cut"):
            path = self.store.schema.leaves[outcome // CUT - 1].path
            messages.append(
                f"trace {label(path)} is not the {twin(str(path[0]))!r} of the step before, which "
                "was neither terminated nor truncated, so that episode was cut there. Push "
                "terminated= and truncated=, or call end_episode() if you reset without either. "
                "`traces.cuts` counts further cuts."
            )
        if outcome & SAW_RESET and where is None and self.lead and first_time("reset"):
            messages.append(
                "a step starts from the last state of the episode that just ended. It was stored, "
                "but with a vector environment that has one of two causes. With next-step "
                "autoreset, it is the reset step, which is no transition: leave those out with "
                "where=. With same-step autoreset, that last state was already the next episode's "
                "first: push info['final_obs'] as next_state. "
                "trajectories.integrations.gymnasium.Record handles both."
            )
        for message in messages:
            warn(message)
