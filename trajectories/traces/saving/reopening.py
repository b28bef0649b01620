"""Handing traces that map a checkpoint to another process, which maps the same file.

Only `multiprocessing` pickles them this way. Any other pickle may outlive the file, and so holds
the steps.
"""

import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ...checkpoints import container
from ..circular import CircularTraces, store_of
from ..prioritized import traces_over
from ..storage.store import Store
from . import checkpoint


class _Source(NamedTuple):
    path: str
    rows: Any  # what `_rows_of` gave when it was mapped


_sources: weakref.WeakKeyDictionary[Store, _Source] = weakref.WeakKeyDictionary()


def remember(traces: CircularTraces, reader: container.FileReader) -> None:
    """Note that `traces` map the file of `reader`."""
    if store_of(traces).schema:
        _sources[store_of(traces)] = _Source(os.path.realpath(reader.file.name), _rows_of(reader))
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
