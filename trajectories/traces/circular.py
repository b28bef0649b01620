"""The buffer that users push steps into."""

import io
import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..errors import BoundaryWarning, NotEnoughData, SchemaError
from ..kernels import choose
from ..kernels.jit import entry
from ..kernels.tables import CLOSED, OPEN, Inputs
from ..kernels.write import NOT_WRITTEN
from ..nested import label, map_leaves
from . import container, display, forks, saving
from .convert import Lead, check_empty, convert, convert_step, count_times, infer
from .reader import Reader, Request
from .schema import Schema, Trace, check_shifted, twin
from .storage import Storage
from .writer import Report, Writer

_EVERY_STREAM, _NO_PRIORITIES = np.zeros(0, bool), np.zeros(0)
_FLAG = Trace((), "bool")
_MOST_READERS = 16


class _Bound(NamedTuple):
    """A storage and all that points into it, so that one assignment replaces them together."""

    storage: Storage
    writer: Writer | None  # None if the storage is read-only
    readers: dict[Request, Reader]


class CircularTraces:
    """Steps in order, a ring of them for each stream. The oldest go first.

    Raw steps are stored once; windows, returns and frame stacks are derived when sampling. Every
    step has `state`, `next_state`, `terminated` and `truncated`, and any other traces you like.
    Calls from several threads are serialized.

    Args:
        capacity: rows in all, shared evenly among the streams. An episode spends one row more
            than it has steps, and each stream has one spare. None grows without bound.
        schema: maps names to `Trace`s, or to dicts and tuples of them. By default the first
            push fixes it.
        num_envs: the number of streams. If given, every push has them on axis 0.
        shifted: the traces that are stored once and read as both `x` and `next_x`. `state`
            always is.
        directory: keep the rows in a memory-mapped file there, not in RAM. The file is working
            space that goes when the traces do; use `save` to keep the steps.
    """

    # Samplers and `Trajectory` use the underscored methods too. Users don't.

    _beta = 0.0
    _priority_settings: tuple[float, ...] = ()

    def __init__(
        self,
        capacity: int | None,
        schema: Mapping[str, Any] | None = None,
        *,
        num_envs: int | None = None,
        shifted: str | Iterable[str] = ("state",),
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._capacity = None if capacity is None else checks.integer("capacity", capacity)
        self._num_envs = None if num_envs is None else checks.integer("num_envs", num_envs)
        self._shifted = check_shifted(shifted)
        self._directory = None if directory is None else Path(directory).expanduser().absolute()
        self._lead: Lead = () if self._num_envs is None else (self._num_envs,)
        self._lock = threading.RLock()
        self._bound: _Bound | None = None
        self._warned: set[str] = set()
        self._clears = 0
        if schema is not None:
            self._bind(self._allocate(Schema(schema, self._shifted)))
        forks.watch(self)

    @property
    def capacity(self) -> int | None:
        """As given."""
        return self._capacity

    @property
    def num_envs(self) -> int | None:
        """As given."""
        return self._num_envs

    @property
    def shifted(self) -> tuple[str, ...]:
        """The traces that have a `next_` twin."""
        return self._shifted

    @property
    def schema(self) -> dict[str, Any] | None:
        """The schema as it would be declared, or None until the first push fixes it."""
        return map_leaves(lambda x: x, self._bound.storage.schema.traces) if self._bound else None

    @property
    def nbytes(self) -> int:
        """The bytes set aside for rows and priorities. Unused rows take no real memory yet."""
        return self._bound.storage.nbytes if self._bound else 0

    @property
    def full(self) -> bool:
        """Whether the oldest steps have begun to go."""
        with self._lock:
            if self._bound is None:
                return False
            streams = self._bound.storage.ring.streams
            return bool((streams["end"] - streams["start"] > streams["size"]).any())

    @property
    def cuts(self) -> int:
        """How often an episode was cut because a step did not follow the one before."""
        with self._lock:
            return int(self._bound.storage.ring.streams["cuts"].sum()) if self._bound else 0

    def __len__(self) -> int:
        with self._lock:
            return self._bound.storage.count_steps() if self._bound else 0

    def __getitem__(self, name: str) -> Any:
        """A copy of one trace: oldest step first, stream after stream."""
        with self._lock:
            if name not in self:
                known = list(self._bound.storage.schema.step) if self._bound else "nothing yet"
                raise KeyError(f"there is no trace {name!r}. A step has {known}.")
            keys = self._eligible(None)
            reader = Reader(self._storage(), Request("step", len(keys), (name,), weighted=False))
            return reader.batch(reader.find(keys, 1), 1.0, 0.0)[name]

    def __contains__(self, name: object) -> bool:
        return self._bound is not None and name in self._bound.storage.schema.step

    __iter__ = None  # `len` counts steps while `[]` takes names, so iterating would mislead

    def __repr__(self) -> str:
        fill = f"{len(self):,} steps, capacity={self._capacity}"
        streams = "" if self._num_envs is None else f", num_envs={self._num_envs}"
        shifted = "" if len(self._shifted) == 1 else f", shifted={self._shifted}"
        return f"{type(self).__name__}({fill}{streams}{shifted}, schema={self.schema})"

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """Copy one step in, or with `num_envs` one step of each stream. It is all or nothing.

        Args:
            where: a bool for each stream, to push into only some.
            priority: the step's priority, for prioritized traces.
            **step: a value for every trace. The two flags default to False.
        """
        self._add(step, where, priority, False, None)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """Do what many pushes would, all or nothing. Each argument has time on a further axis 0."""
        self._add(steps, where, priority, True, None)

    def end_episode(self, where: Any = None) -> None:
        """Cut the open episode of each stream, or of those in `where`. Its last step bootstraps."""
        self._end_episode(where, None)

    def clear(self) -> None:
        """Forget every step. The schema and the memory stay, and no key is used again.

        The next step of each stream begins an episode, as after `end_episode`.
        """
        with self._lock:
            if self._bound is not None:
                self._clears += 1
                self._bind(self._bound.storage.cleared())

    def save(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Write one file that `trajectories.load` opens. Other threads wait meanwhile.

        It replaces an older checkpoint atomically, and refuses to replace anything else.
        `progress` shows a bar, which needs the `progress` extra.
        """
        with saving.creating(path) as file:
            self._write(file, None, progress)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds a checkpoint, so it does not depend on how the rows lie in memory."""
        self._write(file := io.BytesIO(), None, False)
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"_checkpoint": file.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with saving.blaming("the pickled traces"):
            reader = container.Reader(io.BytesIO(vars(self).pop("_checkpoint")))
            self._restore(reader, False, None, False)

    def _write(self, file: BinaryIO, trajectory: Any, progress: bool) -> None:
        with self._lock:
            settings = {
                "capacity": self._capacity,
                "num_envs": self._num_envs,
                "shifted": self._shifted,
                "schema": saving.encode_schema(self.schema),
                "priorities": self._describe_priorities(),
            }
            manifest = {"traces": settings, "trajectory": trajectory}
            saving.write(file, manifest, self._bound and self._bound.storage, progress)

    def _restore(
        self, reader: container.Reader, mmap: bool, directory: Any, progress: bool
    ) -> None:
        """Initialize a new object from a checkpoint."""
        saved = reader.manifest["traces"]
        layout = {"num_envs": saved["num_envs"], "shifted": saved["shifted"]}
        CircularTraces.__init__(self, saved["capacity"], directory=directory, **layout)
        if saved["schema"] is None:
            reader.expect({})
            return
        schema = Schema(saving.decode_schema(saved["schema"]), self._shifted)
        place = reader.file if mmap else self._directory
        count, priorities = self._num_envs or 1, self._priority_settings
        self._bind(saving.read(reader, schema, count, self._size(), priorities, place, progress))

    def _describe_priorities(self) -> dict[str, float] | None:
        return None

    def _add(
        self, step: dict[str, Any], where: Any, priority: Any, many: bool, report: Report
    ) -> None:
        lead = self._lead
        if many:
            lead = self._lead_of_many(step)
            if lead[0] == 0 and self._bound is None:  # no step, so no schema to infer
                return check_empty(step)
        mask = _EVERY_STREAM if where is None else self._mask(where, lead)
        given = _NO_PRIORITIES if priority is None else self._given(priority, lead, mask)
        with self._lock:
            writer, steps = self._bound and self._bound.writer, NOT_WRITTEN
            if writer and not many and len(step) == writer.flat_size:  # the usual push: one call
                try:
                    steps, episodes, cut, reset = writer.push(id(step), writer.frozen, mask, given)
                except BaseException:
                    writer.report_late(report)
                    raise
            if steps == NOT_WRITTEN:
                steps, episodes, cut, reset = self._add_any(step, lead, mask, given, report)
            if report is not None:
                report(steps, episodes)
        if cut >= 0 or reset:
            self._warn(cut, reset and where is None and self._num_envs is not None)

    def _add_any(
        self, step: dict[str, Any], lead: Lead, mask: Any, given: Any, report: Report
    ) -> tuple[int, int, int, bool]:
        """Write steps of any spelling, and grow if they need room."""
        many = len(lead) > len(self._lead)
        times = lead[0] if many else 1
        writer = self._bound and self._bound.writer
        if writer and times and writer.staging.put(step, many and times):
            inputs = writer.staged
        else:
            writer, inputs = self._convert(step, lead, mask)
        staging = writer.staging  # which keeps alive what `inputs` points at
        while True:
            try:
                outcome = writer.write(writer.ring, inputs, times, mask, given)
            except BaseException:
                writer.report_late(report)
                raise
            if outcome[0] != NOT_WRITTEN:
                staging.alive = None
                return outcome
            writer = self._writer(self._storage().grown(times, self._directory))
            inputs = writer.staged._replace(sources=inputs.sources)

    def _convert(
        self, step: dict[str, Any], lead: Lead, mask: NDArray[np.bool_]
    ) -> tuple[Writer, Inputs]:
        """The general way in. Nothing changes until every value has passed."""
        schema = self._bound.storage.schema if self._bound else infer(step, self._shifted, lead)
        arrays = convert_step(schema, step, lead, mask if len(mask) else None)
        if self._bound is None and "terminated" not in step:
            for name in step.keys() & {"done", "dones", "terminal"}:
                message = f"{name!r} is an ordinary trace, and ends no episode. Push terminated=."
                warnings.warn(message, BoundaryWarning, stacklevel=5)
        writer = self._bound.writer if self._bound else self._writer(self._allocate(schema))
        if writer is None:
            raise RuntimeError(
                "these traces are a read-only view of a checkpoint. To push, load it without "
                "mmap=True, and with directory= if it is larger than memory."
            )
        return writer, writer.inputs(arrays)

    def _lead_of_many(self, steps: dict[str, Any]) -> Lead:
        return (count_times(steps, self._bound and self._bound.storage.schema), *self._lead)

    def _mask(self, where: Any, lead: Lead) -> NDArray[np.bool_]:
        if self._num_envs is None:
            raise SchemaError("where= selects streams, but these traces have no num_envs.")
        if type(where) is np.ndarray and where.dtype == bool and where.shape == lead:
            return where.flatten()
        try:
            return convert(where, _FLAG, ("where",), lead).flatten()
        except SchemaError:
            raise SchemaError(
                f"where= takes a bool for each stream, in shape {lead}, but got {where!r:.200}."
            ) from None

    def _given(self, priority: Any, lead: Lead, mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        raise SchemaError(
            "priority= needs CircularPrioritizedTraces, but these have no priorities."
        )

    def _end_episode(self, where: Any, report: Report) -> None:
        with self._lock:
            chosen = True if where is None else self._mask(where, self._lead)
            if self._bound is not None:
                status = self._bound.storage.ring.streams["status"]
                ending = (status == OPEN) & chosen
                status[ending] = CLOSED
                if report is not None:
                    report(0, int(ending.sum()))

    def _warn(self, cut: int, reset: bool) -> None:
        messages = {}
        if cut >= 0 and "cut" not in self._warned:
            path = self._storage().schema.leaves[cut].path
            messages["cut"] = (
                f"trace {label(path)} is not the {twin(str(path[0]))!r} of the step before, which "
                "was neither terminated nor truncated, so that episode was cut there. Push "
                "terminated= and truncated=, or call end_episode() if you reset without either. "
                "`traces.cuts` counts further cuts."
            )
        if reset and "reset" not in self._warned:
            messages["reset"] = (
                "a step with reward 0 starts from the last state of the episode that just ended. "
                "It was stored, but it looks like a vector environment's reset step, which is no "
                "transition. Leave those out with where=, or let "
                "trajectories.integrations.gymnasium.Record do the pushing."
            )
        self._warned.update(messages)
        for message in messages.values():
            warnings.warn(message, BoundaryWarning, stacklevel=4)

    def _size(self) -> int | None:
        """The rows that each stream owns, or None if they grow."""
        return self._capacity and -(-self._capacity // (self._num_envs or 1)) + 1

    def _allocate(self, schema: Schema) -> Storage:
        count, size = self._num_envs or 1, self._size() or 2
        return Storage.allocate(schema, count, size, self._priority_settings, self._directory)

    def _bind(self, storage: Storage) -> None:
        if storage.ring.memory.flags.writeable:
            self._writer(storage)
        else:
            self._bound = _Bound(storage, None, {})

    def _writer(self, storage: Storage) -> Writer:
        """Take `storage` on, to write into."""
        writer = Writer(storage, self._lead, self._capacity is None)
        self._bound = _Bound(storage, writer, {})
        return writer

    def _storage(self) -> Storage:
        if self._bound is None:
            raise NotEnoughData("nothing has been pushed yet.")
        return self._bound.storage

    def _reader(self, request: Request) -> Reader:
        """The reader for a request that will come again. The caller holds the lock."""
        bound = self._bound
        reader = bound and bound.readers.get(request)
        if not reader:
            reader = Reader(self._storage(), request)
            assert bound is not None
            if len(bound.readers) == _MOST_READERS:
                del bound.readers[next(iter(bound.readers))]
            bound.readers[request] = reader
        return reader

    def _eligible(self, stack: int | None) -> NDArray[np.int64]:
        with self._lock:
            if self._bound is None:
                return np.zeros(0, np.int64)
            storage = self._bound.storage
            keys = np.empty(storage.used().sum(), np.int64)
            return keys[: entry(choose.list_eligible)(storage.ring, stack or 1, keys)]
