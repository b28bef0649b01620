"""The steps of one write: from what users push to the inputs of the write kernel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import differs
from ..._util.trees import Path, children, indexed, walk
from ...batch import Batch
from ...errors import SchemaError
from ...kernels.extending import Bundles
from ...kernels.tables import FLAGGED, Ring
from ...kernels.write import Encoding, Inputs
from ..storage.column import Column
from ..storage.index import Priorities, last_rows
from ..storage.memory import PIECE_BYTES
from ..storage.schema import FLAGS, Schema, Trace, check_name, check_transitions, twin_path
from ..storage.store import Finish
from .packers import Packer, PriorityPacker, StructurePacker, WherePacker, pack_parts
from .values import Lead, Mask

_AUTORESET = (
    "a step starts from the last state of the episode that just ended, so nothing was stored. With "
    "next-step autoreset, it is the reset step, which is no transition: leave those out with "
    "where=. With same-step autoreset, that last state was already the next episode's first: push "
    "info['final_obs'] as next_state. trajectories.integrations.gymnasium.Record handles both. If "
    "an episode really begins where the last one ended, say so with a where= that is all True."
)


class Ends(NamedTuple):
    """Episodes that a flag has ended. Each array has an entry for each."""

    streams: NDArray[np.int64]  # by their places in a write
    terminated: NDArray[np.bool_]
    states: tuple[NDArray[Any], ...]  # the slots of each part of the last state


class Steps:
    """Checks and packs a push or an extend, and is then used again for the next.

    Args:
        columns: those that the steps go to. Without them it only checks and packs.

    Attributes:
        count: the steps of the last `pack`, over all its times and streams.
        inputs: those steps, for the write kernel, once `encode` has run.
    """

    def __init__(
        self, schema: Schema, priorities: Priorities | None, columns: Sequence[Column] = ()
    ) -> None:
        self.schema, self.borrowers = schema, list[Packer]()
        self.where, self.priority = WherePacker(), PriorityPacker(priorities)
        self.packers: dict[Path, Packer] = {}
        order = dict.fromkeys([*FLAGS, *schema.step])  # a next_x of None needs the flags and x
        self._parts = [(name, self._packer_of(schema.step[name], (name,))) for name in order]

        self.slots = dict(self.packers)  # the packers of what the slots get
        self._encodings: list[tuple[int, Encoding]] = []
        for column in columns:
            if not column.dense:
                self._add_slots(column)
        self.inputs = Inputs(
            now=Bundles(self.slots[x.path].values for x in schema.leaves),
            later=Bundles(self.slots[twin_path(x.path)].values for x in schema.leaves if x.shifted),
            where=self.where.values,
            priority=self.priority.values,
            count=0,
            has_priority=False,
            placed=np.zeros(0, np.int64),
        )
        self.lead: Lead | None = None

    def _packer_of(self, node: Any, path: Path) -> Any:
        stored = self.schema.stored_name(str(path[0]))
        if not isinstance(node, Trace):
            parts = [self._packer_of(x, (*path, key)) for key, x in children(node).items()]
            return StructurePacker(node, path, parts, stored != path[0])
        now = self.packers.get((stored, *path[1:]))
        self.packers[path] = self._packer(path, node, now)
        return self.packers[path]

    def _packer(self, path: Path, trace: Trace, now: Packer | None) -> Packer:
        return Packer(path, trace, now)

    def _add_slots(self, column: Column) -> None:
        path, shifted = column.leaf.path, column.leaf.shifted
        later = twin_path(path) if shifted else path
        for each in {path, later}:
            self.slots[each] = Packer(each, column.slot, private=True)
            self.packers[each].for_kernel = not column.lossy
        encoding = Encoding(
            now=self.packers[path].values,
            later=self.packers[later].values,
            slots=self.slots[path].values,
            later_slots=self.slots[later].values,
            where=self.where.values,
            shifted=shifted,
        )
        self._encodings.append((column.setup.place, encoding))

    def _reshape(self, lead: Lead) -> None:
        for packer in {self.where, self.priority, *self.packers.values(), *self.slots.values()}:
            packer.reshape(lead)
        self._no_flags = dict.fromkeys(FLAGS, np.zeros(lead, bool) if lead else False)
        self._flat: Batch | None = None  # views of the packers' own arrays
        self.count = self.inputs.count = math.prod(lead)
        self.lead, self.has_where = lead, True

    def pack(self, step: dict[str, Any], where: Any, priority: Any, lead: Lead) -> None:
        """Each value has the axes in `lead` in front of its own."""
        if lead != self.lead:
            self._reshape(lead)
        if len(step) != len(self._parts):
            step = self._no_flags | step
            self._check_names(step)
        if where is not None:
            self.has_where = True
            self.where.pack(where, self)
        elif self.has_where:
            self.where.values.array[()], self.has_where = True, False
        try:
            pack_parts(self._parts, step, self)
        except KeyError:
            self._check_names(step)
            raise
        if priority is not None:
            self.priority.pack(priority, self)
        if self.inputs.has_priority != (priority is not None):
            self.inputs.has_priority = priority is not None

    def _check_names(self, step: dict[str, Any]) -> None:
        known = self.schema.step
        if step.keys() == known.keys():
            return
        for name in step:
            if name not in known:
                check_name(name)
                if name == "next_state":
                    check_transitions(self.schema.shifted, "a step with a 'next_state'")
                raise SchemaError(f"there is no trace {name!r}. A step has {list(known)}.")
        missing = next(name for name in known if name not in step)
        given = [name for name in step if name not in FLAGS]
        raise SchemaError(f"trace {missing!r} is missing. Got only {given}.")

    def defers(self, packer: Packer, value: Any) -> bool:
        """Whether it will hand this value to the packer again later, in another form."""
        return False

    def mask(self) -> Mask:
        return self.where.values.array if self.has_where else None

    def may_lack(self) -> NDArray[np.bool_]:
        return self.packers["terminated",].values.array | ~self.where.values.array

    def flat(self) -> tuple[Batch, Mask]:
        """The packed values in the schema's structure, and `where`, with one axis in front."""

        def values(path: Path, trace: Trace) -> Any:
            return self.packers[path].values.array.reshape(self.count, *trace.shape)

        flat, mask = self._flat, self.mask()
        if flat is None or self.borrowers:
            flat = Batch(walk(values, self.schema.step))
            self._flat = None if self.borrowers else flat
        return flat, None if mask is None else mask.reshape(self.count)

    def slots_of(self, name: str, items: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
        """Copies of these items' slots for each part of a trace, once `encode` has run."""
        parts = (packer for path, packer in self.slots.items() if path[0] == name)
        return tuple(x.values.array.reshape(self.count, *x.trace.shape)[items] for x in parts)

    def encode(self, ring: Ring, owners: NDArray[np.int64]) -> Finish:
        """Do whatever else can fail, and change nothing that is stored."""
        for place, encoding in self._encodings:
            ring.columns[place].encode(ring, encoding, owners)
        return ()

    def give_back(self) -> None:
        while self.borrowers:
            self.borrowers.pop().give_back()


def stored_ends(ring: Ring, owners: NDArray[np.int64]) -> list[Ends]:
    """Those of these streams that no step has followed yet."""
    streams = (ring.index.streams["status"][owners] == FLAGGED).nonzero()[0]
    if len(streams) == 0:
        return []
    rows, steps = (last_rows(ring.index, owners[streams], back) for back in (0, 1))
    states = tuple(x.typed_slots(ring)[rows] for x in ring.columns if x.leaf.path[0] == "state")
    return [Ends(streams, ring.columns[-2].typed_slots(ring)[steps], states)]


def check_resets(before: list[Ends], steps: Steps) -> list[Ends] | None:
    """Refuse an autoreset step, in a write of several streams. Returns the ends that are left.

    It begins from an episode's last state, and after a termination has a reward of 0. A mistaken
    loop errs at every end, so once an end is followed by another state, this returns None.
    """
    terminated = steps.packers["terminated",].values.array
    truncated = steps.packers["truncated",].values.array
    if not (before or True in terminated.tobytes() or True in truncated.tobytes()):
        return before
    count, streams, reward = steps.count, terminated.shape[-1], steps.packers.get(("reward",))
    is_unrewarded = np.zeros(count, bool)
    if reward is not None and not reward.trace.shape:
        is_unrewarded = reward.values.array.ravel() == 0

    # For each item, and a time after the last: its stream's first step from there on, or `count`.
    where, upcoming = steps.where.values.array.ravel(), np.full(count + streams, count)
    upcoming[:count][where] = np.flatnonzero(where)
    upcoming = np.minimum.accumulate(upcoming.reshape(-1, streams)[::-1])[::-1].ravel()

    is_reset, left = False, []
    for ends, items in _each_end(before, steps):
        following = upcoming[items]
        is_followed = following < count
        followed, nexts = indexed(ends, is_followed), following[is_followed]
        if differs(followed.states, steps.slots_of("state", nexts)).any():
            return None
        is_reset = is_reset or (is_unrewarded[nexts] | ~followed.terminated).any()
        if not is_followed.all():
            left.append(indexed(ends, ~is_followed))
    if is_reset and not steps.has_where:
        raise SchemaError(_AUTORESET)
    return left


def _each_end(before: list[Ends], steps: Steps) -> Iterator[tuple[Ends, NDArray[np.int64]]]:
    """Those, and then the write's own, some megabytes at a time, with the item after each."""
    for ends in before:
        yield ends, ends.streams
    terminated, truncated = (steps.packers[name,].values.array for name in FLAGS)
    ended = np.flatnonzero((terminated | truncated) & steps.where.values.array)
    streams, nbytes = terminated.shape[-1], sum(leaf.width for leaf in steps.schema.leaves)
    for items in np.array_split(ended, 1 + len(ended) * nbytes // PIECE_BYTES):
        states = steps.slots_of("next_state", items)
        yield Ends(items % streams, terminated.ravel()[items], states), items + streams
