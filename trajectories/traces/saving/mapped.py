"""Traces that sample a checkpoint where it lies: watching that file, and reopening it elsewhere.

`multiprocessing` pickles such traces as their path, and the other process maps the same file. Any
other pickle may outlive the file, and so holds the steps.
"""

import os
import weakref
import zlib
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ...checkpoints import container
from ...errors import CheckpointError
from ..circular import CircularTraces, store_of
from ..prioritized import traces_over
from ..storage.store import Store
from . import checkpoint


class _Source(NamedTuple):
    path: str
    rows: Any  # what `_rows_of` gave when it was mapped


_sources: weakref.WeakKeyDictionary[Store, _Source] = weakref.WeakKeyDictionary()


class _Watch:
    """Refuses every call once something has written other bytes into the mapped file."""

    def __init__(self, store: Store, reader: container.FileReader) -> None:
        self._bytes, self._path = store.ring.memory, reader.file.name
        self._sums = [(reader.bytes_of(name), x) for name, x in reader.checksums.items()]
        self._descriptor = os.dup(reader.file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._refused = reader.stamp

    def __call__(self) -> None:
        stamp = container.stamp_of(self._descriptor)
        if stamp == self._stamp:
            return
        if stamp != self._refused and stamp[0] == len(self._bytes) and self._is_the_same():
            self._stamp = stamp  # it was only touched
            return
        self._refused = stamp
        raise CheckpointError(
            f"{self._path} was written over while it was loaded with mmap=True, so its steps are "
            "gone. Load it again. To replace such a file, copy to a new name and rename that."
        )

    def _is_the_same(self) -> bool:
        return all(zlib.crc32(self._bytes[part]) == checksum for part, checksum in self._sums)


def remember(traces: CircularTraces, reader: container.FileReader) -> None:
    """Note that `traces` map the file of `reader`."""
    store = store_of(traces)
    if store.schema:
        store.hooks.append(_Watch(store, reader))
        _sources[store] = _Source(os.path.realpath(reader.file.name), _rows_of(reader))
        ForkingPickler.register(type(traces), _reduce)


def _rows_of(reader: container.FileReader) -> Any:
    """What tells these rows from others. It leaves out what `_reduce` sends, so saving keeps it."""
    settings = reader.manifest["traces"]
    varying = ("streams", "masses", "manifest")
    sums = {name: x for name, x in reader.checksums.items() if not name.startswith(varying)}
    return settings | {"priorities": settings["priorities"] is None}, sums


def _check(reader: container.FileReader, source: _Source) -> None:
    if _rows_of(reader) != source.rows:
        raise ValueError(
            "it has changed since it was loaded with mmap=True, so another process would sample "
            "other steps. Load it again."
        )


def _reduce(traces: CircularTraces) -> Any:
    store = store_of(traces)
    if (source := _sources.get(store)) is None:
        return traces.__reduce_ex__(2)
    with container.reading(source.path) as reader:  # here the user sees the error
        _check(reader, source)
    with store.lock:  # all that can change while the rows cannot
        arrays = {x: getattr(store.ring.index, x).copy() for x in ("streams", "sums", "settings")}
    public = {name: x for name, x in vars(traces).items() if not name.startswith("_")}
    return _reopen, (source, arrays, store.priorities, public)


def _reopen(source: _Source, arrays: Any, priorities: Any, public: Any) -> CircularTraces:
    with container.reading(source.path) as reader:
        _check(reader, source)
        store = checkpoint.read(reader, mapped=True)
        remember(traces := traces_over(store), reader)
    for name, array in arrays.items():
        getattr(store.ring.index, name)[...] = array
    store.priorities = priorities
    vars(traces).update(public)
    return traces
