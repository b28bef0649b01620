"""The one way in: every step that is stored passes through a `Writer`."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import label
from ...errors import SchemaError, warn
from ...kernels import write as kernels
from ...kernels.tables import WRITES
from ...kernels.write import END, GO_ON, JOIN, NO_ROOM, Destination, write
from ..storage.column import Column
from ..storage.schema import Schema, twin
from ..storage.store import Finish, Store
from .device import DeviceSteps
from .inference import first_schema
from .steps import Steps, check_resets, stored_ends
from .timeline import by_time
from .values import Lead, parse_where

_MOST_KEPT = 1 << 16  # steps of a write, beyond which its packers' memory is let go


class Observer(Protocol):
    """Sees the steps that are stored, and no others."""

    def check(self, steps: Steps) -> Finish:
        """Before they are stored. It may refuse them, and does all that can fail."""


class Writer:
    """Writes into a store's streams, and counts what it wrote.

    Args:
        store: where the steps go.
        streams: one stream, or a range of them that a push has on axis 0. None is all.
        tally: the steps and ended episodes so far, which the kernel that stores them adds to.
        afresh: whether each write begins an episode. It is for a writer of one stream.
        is_client: whether it stores a client's steps. No other may write into a client's streams.
    """

    def __init__(
        self,
        store: Store,
        streams: int | range | None = None,
        tally: NDArray[np.int64] | None = None,
        afresh: bool = False,
        is_client: bool = False,
    ) -> None:
        if streams is None:
            streams = 0 if store.num_envs is None else range(store.num_envs)
        self.store, self.tally = store, np.zeros(2, np.int64) if tally is None else tally
        self.lead: Lead = (len(streams),) if isinstance(streams, range) else ()
        self.owners = np.array(streams, np.int64).reshape(-1)
        self._to = self.destination(self.owners, [END] if afresh else [])
        self._spare = store.spare_steps[self.lead], store.spare_steps[None]  # pushes, extends
        self._is_client = is_client
        self._others: dict[tuple[int | range, bool], Writer] = {}

    def of(self, streams: int | range, afresh: bool = False) -> "Writer":
        """The writer of some of the store's streams, with the same tally."""
        if (streams, afresh) not in self._others:
            self._others[streams, afresh] = Writer(self.store, streams, self.tally, afresh)
        return self._others[streams, afresh]

    def destination(self, owners: NDArray[np.int64], endings: Any) -> Destination:
        return Destination(owners=owners, endings=np.array(endings, np.uint8), tally=self.tally)

    def add(
        self,
        step: dict[str, Any],
        where: Any,
        priority: Any,
        many: bool,
        observer: Observer | None = None,
        to: Destination | None = None,
        times: int | None = None,
    ) -> bool:
        """A push, or with `many` an extend, all or nothing. Returns whether it cut an episode."""
        store = self.store
        with store.lock, store.alone():
            lead, spare = self.lead, self._spare[many]
            if where is not None and not lead:
                raise SchemaError(NO_STREAMS)
            if many:
                if times is None:
                    step, times = by_time(step, store.schema, store.shifted)
                lead = (times, *lead)
            # A write that fails may leave them half packed, and does not hand them back.
            steps = spare.pop() if spare else self.new_steps(step, lead)
            if steps is None:
                return False
            steps.pack(step, where, priority, lead)
            cut = self.store_steps(steps, to or self._to, observer)
            if steps.borrowers:
                steps.give_back()
            if steps.count <= _MOST_KEPT:
                spare.append(steps)
        if cut >= 0 and store.first_time("cut"):
            path = store.schema.leaves[cut].path
            warn(
                f"trace {label(path)} is not the {twin(str(path[0]))!r} of the step before, which "
                "was neither terminated nor truncated, so that episode was cut there. Push "
                "terminated= and truncated=, or call end_episode() if you reset without either. "
                "`traces.cuts` counts further cuts."
            )
        return cut >= 0

    def new_steps(self, step: dict[str, Any], lead: Lead) -> Steps | None:
        """For the store's schema, or else that which `step` implies. No steps imply none."""
        store = self.store
        store.check_writable()
        schema, columns = store.schema, store.ring.columns
        if not schema:
            if (inferred := first_schema(step, store.shifted, lead)) is None:
                return None
            schema = store.schema_of(inferred.traces)
            columns = store.columns_of(schema)
        return steps_for(store, schema, columns)

    def store_steps(self, steps: Steps, to: Destination, observer: Observer | None = None) -> int:
        """Store packed steps. Returns the column that cut an episode, or a negative number."""
        store, ring = self.store, self.store.ring
        if steps.schema is not store.schema:  # a first push fixes it only once nothing can fail
            ring = store.allocate(store.columns_of(steps.schema))
            ring = store.with_room(ring, to.owners, _times(steps, to))
        finish = steps.encode(ring, to.owners)
        if store.inboxes and not self._is_client:
            store.check_free(to.owners[steps.where.values.array.reshape(-1, len(to.owners)).any(0)])
        is_cleared = False
        if self.lead and store.suspects_resets:
            is_cleared = check_resets(stored_ends(ring, to.owners), steps) is None
        if observer is not None:
            finish += observer.check(steps)

        if store.snapshots:
            for snapshot in tuple(store.snapshots):
                snapshot.keep_ahead(ring, to.owners, _times(steps, to))
        store.schema, store.ring = steps.schema, ring
        try:
            if finish:
                store.under_way = ring.index.changes.item(WRITES), finish
            while (outcome := write(ring.handle, steps.inputs.handle, to.handle)) == NO_ROOM:
                ring = store.ring = store.with_room(ring, to.owners, _times(steps, to))
            for each in finish:
                each(ring)
        except BaseException:  # a Ctrl-C must not part the kernel from what follows it
            store.complete()
            raise
        finally:
            store.under_way = None
        if is_cleared:
            store.suspects_resets = False
        return outcome

    def end_episode(self, where: Any, ending: int = END) -> None:
        endings = np.where(chosen(where, self.lead), ending, GO_ON).astype(np.uint8)
        with self.store.lock:
            kernels.end_episodes(self.store.ring.index.handle, self._to.handle, endings)

    def join_stacks(self, where: Any) -> None:
        """Let the next episodes' stacks reach back. Plain steps lack the last frame for that."""
        self.end_episode(where, JOIN if self.store.shifted else END)


def steps_for(store: Store, schema: Schema, columns: Sequence[Column]) -> Steps:
    if store.device is None:
        return Steps(schema, store.priorities, columns)
    return DeviceSteps(schema, store.priorities, columns, store.device)


def chosen(where: Any, lead: Lead) -> NDArray[np.bool_]:
    """The streams that `where` selects."""
    if where is None:
        return np.ones(lead or 1, bool)
    if not lead:
        raise SchemaError(NO_STREAMS)
    return parse_where(where, lead)


NO_STREAMS = "where= selects streams, but these traces have no num_envs."


def _times(steps: Steps, to: Destination) -> int:
    return steps.count // len(to.owners)
