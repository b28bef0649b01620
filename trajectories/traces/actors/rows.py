"""What every client does, however its steps travel: it checks them, and lays them out in rows.

A *row* is one time of all the client's streams. `store_rows` is the other end.
"""

import os
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.parts import KnownAttributes
from ..._util.trees import Path, leaves, map_leaves, walk
from ...errors import SchemaError
from ...kernels.write import END, GO_ON
from ..storage.index import Priorities
from ..storage.schema import Schema, Trace, twin_path
from ..storage.store import Store
from ..writing.steps import Ends, Steps, check_resets
from ..writing.timeline import by_time
from ..writing.values import Lead
from ..writing.writer import NO_STREAMS, Observer, Writer, chosen

#: An array for each part of a step, and for the next three, with the rows on axis 0.
Rows = dict[Path, NDArray[Any]]

WHERE = ("where",)
PRIORITY = ("priority",)  # NaN where none was given
ENDING = ("__ending",)  # of the episode before the step, even where there is no step


class Form(NamedTuple):
    """All that a client knows of its traces."""

    schema: Schema
    priorities: Priorities | None
    streams: int | range
    suspects_resets: bool
    shown_stacks: tuple[int, list[str]] | None = None  # for `Store.show_stacks`

    @classmethod
    def of(cls, store: Store, streams: int | range) -> "Form":
        return cls(store.schema, store.priorities, streams, store.suspects_resets)

    @property
    def group(self) -> range:
        streams = self.streams
        return streams if isinstance(streams, range) else range(streams, streams + 1)

    def traces(self) -> dict[Path, Trace]:
        """Those of a row."""
        own = {WHERE: Trace((), bool), PRIORITY: Trace((), "f8"), ENDING: Trace((), "u1")}
        return dict(leaves(self.schema.step)) | own

    def twins(self) -> list[tuple[Path, Path]]:
        """Each shifted array, and its `next_…`."""
        return [(leaf.path, twin_path(leaf.path)) for leaf in self.schema.leaves if leaf.shifted]

    def zeros(self, lead: Lead) -> Rows:
        return {path: np.zeros(lead + x.shape, x.dtype) for path, x in self.traces().items()}


class Sender(KnownAttributes):
    """The base of clients. Each process that pushes begins new episodes."""

    form: Form

    def __init__(self, form: Form) -> None:
        self.form, self._lock = form, threading.RLock()
        self._lead: Lead = (len(form.streams),) if isinstance(form.streams, range) else ()
        self._spare: list[Steps] = []  # a failed write does not hand its own back
        self._process: int | None = None
        self._ends: list[Ends] | None = [] if form.suspects_resets and self._lead else None

    @property
    def schema(self) -> dict[str, Any]:
        """That of the traces."""
        return map_leaves(lambda x: x, self.form.schema.traces)

    @property
    def shifted(self) -> tuple[str, ...]:
        """That of the traces."""
        return self.form.schema.shifted

    @property
    def num_envs(self) -> int | None:
        """How many streams a push has on axis 0, if it has that axis."""
        return self._lead[0] if self._lead else None

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`. It is checked here."""
        self._add(step, where, priority, None)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """`CircularTraces.extend`. It is checked here."""
        steps, times = by_time(steps, self.form.schema, self.shifted)
        self._add(steps, where, priority, times)

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`."""
        endings = np.where(chosen(where, self._lead), END, GO_ON)
        with self._lock:
            self._begin()
            self._skip(1, endings.reshape(self._lead))

    def show_stacks(self, depth: int, paddings: list[str]) -> None:
        """`Store.show_stacks`, once the next steps are stored."""
        self.form = self.form._replace(shown_stacks=(depth, paddings))

    def _claim(self) -> None:
        """Before this process's first write."""

    def _reserve(self, count: int) -> tuple[Rows, int]:
        """Where the next `count` rows go: arrays, and the first place in them."""
        raise NotImplementedError

    def _commit(self, count: int) -> None:
        """Those rows are whole."""
        raise NotImplementedError

    def _begin(self) -> None:
        if self._process != os.getpid():
            self._claim()
            self._skip(1, END)
            self._process = os.getpid()

    def _skip(self, count: int, endings: Any) -> None:
        """Send rows without steps."""
        rows, first = self._reserve(count)
        rows[WHERE][first : first + count], rows[ENDING][first : first + count] = False, endings
        self._commit(count)

    def _add(self, step: Any, where: Any, priority: Any, times: int | None) -> None:
        if where is not None and not self._lead:
            raise SchemaError(NO_STREAMS)
        with self._lock:
            steps = self._spare.pop() if self._spare else Steps(*self.form[:2])
            steps.pack(step, where, priority, self._lead if times is None else (times, *self._lead))
            ends = None if self._ends is None else check_resets(self._ends, steps)
            self._begin()
            count = 1 if times is None else times
            rows, first = self._reserve(count)
            place = first if times is None else slice(first, first + count)
            for path, packer in steps.packers.items():
                rows[path][place] = packer.values.array
            rows[WHERE][place], rows[ENDING][place] = steps.where.values.array, GO_ON
            rows[PRIORITY][place] = np.nan if priority is None else steps.priority.values.array
            self._commit(count)
            if ends is not self._ends:
                self._ends = ends
            steps.give_back()
            self._spare.append(steps)


def store_rows(writer: Writer, rows: Rows, observer: Observer | None = None) -> None:
    """Store rows of the writer's streams, as one write. They have those streams on axis 1."""
    store, where, priority = writer.store, rows[WHERE], None
    given = np.where(where, rows[PRIORITY], np.nan)
    if not (lacks := np.isnan(given)).all():  # a step without one gets the largest before it
        largest = np.fmax(np.fmax.accumulate(np.abs(given).ravel()), store.max_priority)
        priority = np.where(lacks, largest.reshape(given.shape), given)
    values = walk(lambda path, _: rows[path], store.schema.step)
    to = writer.destination(writer.owners, rows[ENDING].ravel())
    writer.add(values, where, priority, True, observer, to, len(where))
