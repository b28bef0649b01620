"""A store as the tensors of a checkpoint, and back.

Each leaf is a tensor of its own, whatever records it shares in memory, so the format does not
depend on that packing. The kernels need only offsets and strides, so they can still sample it.
"""

import contextlib
import functools
import io
import json
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.extras import needs
from ..._util.parts import BUILT_IN, is_built_in
from ..._util.trees import walk
from ...checkpoints import container
from ...checkpoints.container import Tensor
from ...checkpoints.records import NeedsPart
from ...kernels.episodes import first_unsound
from ...kernels.tables import Ring
from ..storage import layout, memory
from ..storage.column import Column
from ..storage.index import COUNTERS, Priorities, by_row, make_index, take_counters, used
from ..storage.memory import PIECE_BYTES
from ..storage.schema import Kind, Schema, Trace, check_compressed, name_of
from ..storage.store import Store
from .snapshot import Piece, Snapshot, pieces_of

_INT64 = np.dtype(np.int64)


def _encode_schema(schema: Schema) -> Any:
    return walk(
        lambda _, trace: {"shape": trace.shape, "dtype": name_of(trace.dtype)},
        schema.traces,
        build=lambda x, parts: {"dict": parts} if type(x) is dict else {"tuple": [*parts.values()]},
    )


def _decode_schema(node: Any) -> Any:
    if "dict" in node:
        return {key: _decode_schema(child) for key, child in node["dict"].items()}
    if "tuple" in node:
        return tuple(map(_decode_schema, node["tuple"]))
    return Trace(node["shape"], node["dtype"])


def _encode_kind(kind: Any) -> Any:
    if kind is not True and not is_built_in(kind):
        raise TypeError(f"only this package's kinds of column can be saved, but got {kind!r}.")
    return kind is True or {"type": type(kind).__name__, "arguments": kind.part_arguments()}


def _decode_kind(saved: Any) -> Any:
    if saved is not True and not issubclass(BUILT_IN[saved["type"]], Kind):
        raise ValueError(f"{saved['type']} is no kind of column.")
    return saved is True or BUILT_IN[saved["type"]](**saved["arguments"])


def _tensors(
    settings: Any, columns: Sequence[Column], rows: int, length: Callable[[str], int]
) -> dict[str, Tensor]:
    """All that a manifest with these `settings` implies."""
    tensors = {"streams": Tensor((settings["num_envs"] or 1, len(COUNTERS)), _INT64)}
    tensors |= {"marks": Tensor((rows,), np.dtype(np.uint8)), "episodes": Tensor((rows,), _INT64)}
    for column in columns:
        shape, dtype = column.saved.shape, column.saved.dtype
        if dtype.kind == "U":  # which safetensors lacks
            shape, dtype = (*shape, dtype.itemsize // 4), np.dtype(np.uint32)
        tensors[_name(column)] = Tensor((rows, *shape), dtype)
    if settings["priorities"] is not None:
        tensors["masses"] = Tensor((rows,), np.dtype(np.float64))
    for column in columns:
        for array, code in column.saves.items():
            count = checks.integer("a tensor's length", length(_name(column, array)), least=0)
            tensors[_name(column, array)] = Tensor((count,), np.dtype(code))
    return tensors


def _name(column: Column, array: str = "") -> str:
    return array + json.dumps(column.leaf.path)


def _pieces(streams: NDArray[Any], row_bytes: int, progress: str | None) -> Iterator[Piece]:
    """`pieces_of`, with a bar if there is a word for it."""
    if progress is None:
        yield from pieces_of(streams, row_bytes)
        return
    with needs("progress"):
        from tqdm import tqdm
    total = row_bytes * int(used(streams).sum())
    with tqdm(desc=progress, total=total, unit="B", unit_scale=True) as bar:
        for places, rows in pieces_of(streams, row_bytes):
            yield places, rows
            bar.update(row_bytes * (places.stop - places.start))


def _settings(store: Store) -> dict[str, Any]:
    """The manifest's part on the traces."""
    settings = {name: getattr(store, name) for name in ("capacity", "num_envs", "shifted")}
    settings["schema"] = _encode_schema(store.schema) if store.schema else None
    settings["priorities"] = None
    if store.priorities is not None:
        given = {name: getattr(store.priorities, name) for name in ("alpha", "beta", "eps")}
        settings["priorities"] = given | {"largest": store.max_priority}
    settings["compressed"] = list(store.compressed)
    if isinstance(store.compressed, dict) and not store.external():
        settings["kinds"] = list(map(_encode_kind, store.compressed.values()))
    settings["numbers_text"] = store.schema.numbers_text
    return settings | {"suspects_resets": store.suspects_resets}


class Moment(Snapshot):
    """All that a checkpoint holds. `trajectory` is that part of its manifest."""

    def __init__(self, store: Store, trajectory: Any) -> None:
        self._manifest = {"traces": _settings(store), "trajectory": trajectory}
        super().__init__(store)

    def write(self, file: BinaryIO, progress: bool) -> None:
        if not self.columns:
            container.FileWriter(file, self._manifest, {}).finish()
            return
        whole, arrays = dict(self.copied), dict[str, list[NDArray[Any]]]()
        for place, saver in self.savers.items():  # first, since the header needs their sizes
            column = self.columns[place]
            whole[_name(column)], more = saver(self._all_slots(column), self.streams)
            arrays |= {_name(column, name): pieces for name, pieces in more.items()}
        lengths = {name: sum(map(len, pieces)) for name, pieces in arrays.items()}
        count, settings = len(whole["marks"]), self._manifest["traces"]
        tensors = _tensors(settings, self.columns, count, lengths.__getitem__)
        writer = container.FileWriter(file, self._manifest, tensors)
        writer.write("streams", np.stack([self.streams[name] for name in COUNTERS], axis=1))

        others = [x for x in self.columns if x.setup.place not in self.savers]
        for places, rows in _pieces(self.streams, self.row_bytes, "saving" if progress else None):
            episodes, *values = self.read(["episodes", *(x.setup.place for x in others)], rows)
            self.pass_by(rows)
            writer.write("episodes", episodes)
            for column, array in zip(others, values, strict=True):
                writer.write(_name(column), self._blanked(column, array, places))
            for name, array in whole.items():
                writer.write(name, array[places])
        for name, pieces in arrays.items():
            for piece in pieces:
                writer.write(name, piece)
        writer.finish()

    def _all_slots(self, column: Column) -> NDArray[Any]:
        slots = np.empty(len(self.copied["marks"]), f"V{column.slot.nbytes}")
        for places, rows in pieces_of(self.streams, slots.itemsize):
            [values] = self.read([column.setup.place], rows)
            slots[places] = self._blanked(column, values, places)
        return slots

    def _blanked(self, column: Column, values: NDArray[Any], places: slice) -> NDArray[Any]:
        """No file has what a dropped episode held, nor what is left over from older steps."""
        values[~column.is_read(self.copied["marks"][places])] = np.zeros((), values.dtype)
        return values


def dumps(store: Store) -> bytes:
    with store.lock, store.steady():
        store.snapshots.append(moment := Moment(store, None))
    with contextlib.closing(moment):
        moment.write(file := io.BytesIO(), False)
    return file.getvalue()


def loads(data: bytes, what: str, device: Any = None, compressed: Any = None) -> Store:
    """`compressed` is the store's own, if it has kinds that no manifest can name."""
    with container.blaming(f"the pickled {what}"):
        return read(container.FileReader(io.BytesIO(data)), device=device, compressed=compressed)


def read(
    reader: container.FileReader,
    mapped: bool = False,
    directory: Any = None,
    progress: bool = False,
    device: Any = None,
    compressed: Any = None,
) -> Store:
    """The store of a checkpoint. Its rows go to RAM or under `directory`, or stay if `mapped`."""
    saved = reader.manifest["traces"]
    store = _empty_store(saved, directory, device, compressed or saved.get("compressed"))
    if saved["schema"] is None:
        reader.expect({})
        return store
    declared, numbers_text = _decode_schema(saved["schema"]), saved.get("numbers_text") is True
    schema = Schema(declared, store.shifted, store.compressed, numbers_text)
    if store.schema_of(declared).traces != schema.traces:
        raise NeedsPart(f"{device} has no float64. Load it without device=, and extend_from it.")
    columns = store.columns_of(schema)
    rows = checks.integer("the number of rows", reader.length("marks"), least=0)
    reader.expect(_tensors(saved, columns, rows, reader.length))
    counters, counts = _read_counters(reader, store.streams, store.size, rows)
    ring = _mapped(reader, store, columns, counts) if mapped else store.allocate(columns, counts)
    ring.index.streams["end"] = counts

    _read_rows(reader, ring, "loading" if progress else None)
    take_counters(ring.index, counters)
    if (stream := first_unsound(ring.index.handle)) >= 0:
        raise ValueError(f"the episode marks or priorities of stream {stream} are impossible.")
    for column in ring.columns:
        column.load(ring, functools.partial(_take, reader, column, ring.memory if mapped else None))
    reader.verify()
    # An older file does not say. It went on after an end, and is not to fail in mid-run.
    store.suspects_resets &= bool(saved.get("suspects_resets", counters["episodes"].max() < 2))
    store.schema, store.ring = schema, ring
    return store


def _empty_store(saved: Any, directory: Any, device: Any, compressed: Any) -> Store:
    given = saved["priorities"]
    priorities = None if given is None else Priorities(given["alpha"], given["beta"], given["eps"])
    if "kinds" in saved:
        kinds = map(_decode_kind, saved["kinds"])
        compressed = dict(zip(check_compressed(compressed), kinds, strict=True))
    if device is not None and compressed:
        raise NeedsPart("its traces are compressed. Load it without device=, and extend_from it.")
    settings = saved["capacity"], saved["num_envs"], saved["shifted"]
    store = Store(*settings, directory, priorities, compressed, saved["shifted"] != [], device)
    store.max_priority = given and given["largest"]
    return store


def _read_rows(reader: container.FileReader, ring: Ring, progress: str | None) -> None:
    """In a single pass. Those that lie in the mapped file are only checked."""
    views = by_row(ring.index) | {_name(x): x.saved_rows(ring) for x in ring.columns}
    row_bytes = sum(view.itemsize for view in views.values())
    for places, rows in _pieces(ring.index.streams, row_bytes, progress):
        for name, view in views.items():
            if isinstance(rows, slice) and isinstance(view, np.ndarray) and view.flags.carray:
                reader.read(name, view[rows])
                continue
            reader.read(name, buffer := np.empty(places.stop - places.start, view.dtype))
            if not isinstance(view, np.ndarray) or view.flags.writeable:
                view[rows] = buffer
    reader.verify(*views)


def _mapped(
    reader: container.FileReader, store: Store, columns: list[Column], counts: NDArray[np.int64]
) -> Ring:
    position = os.lseek(descriptor := reader.file.fileno(), 0, os.SEEK_CUR)
    block = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
    os.lseek(descriptor, position, os.SEEK_SET)  # on Windows, mapping rewinds it
    marks, episodes = (block[reader.offsets[name] :] for name in ("marks", "episodes"))
    index = make_index(marks, episodes, store.streams, counts, store.ring.index.settings.tolist())
    places = []
    for column in columns:
        width, slots = column.slot.nbytes, block[reader.bytes_of(_name(column))]
        if column.saved != column.slot:
            slots = memory.zeros(len(index.marks) * width)
        places.append((slots, width))
    return layout.resized(layout.ring_over(block, index, columns, places))


def _take(
    reader: container.FileReader,
    column: Column,
    file: NDArray[np.uint8] | None,
    array: str,
    count: int | None = None,
    room: Callable[[int], Any] = memory.zeros,
) -> NDArray[Any]:
    """A column's `Take`."""
    name, dtype = _name(column, array), np.dtype(column.saves[array])
    begin, end = reader.place(name), reader.bytes_of(name).stop
    size = end - begin if count is None else count * dtype.itemsize
    if not 0 <= size <= end - begin:
        raise ValueError(f"the sizes of tensor {name} do not add up to its bytes.")
    if file is None and not column.setup.directory:
        memory.require(end - begin, "its compressed traces", "Pass mmap=True.")
    data = room(size) if file is None else file[begin : begin + size]
    for piece in np.split(data, range(PIECE_BYTES, size, PIECE_BYTES)):
        reader.read(name, piece if file is None else np.empty_like(piece))
    return data.view(dtype)


def _read_counters(
    reader: container.FileReader, count: int, size: int | None, rows: int
) -> tuple[dict[str, NDArray[np.int64]], NDArray[np.int64]]:
    """Each stream's counters, and how many rows they imply."""
    table = np.empty((count, len(COUNTERS)), np.int64)
    reader.read("streams", table)
    reader.verify("streams")
    counters = dict(zip(COUNTERS, table.T, strict=True))
    counts = counters["end"] - counters["start"]
    counts = counts if size is None else np.minimum(counts, size)
    if table.min() < 0 or table.max() > 2**60 // count or counts.min() < 0 or counts.sum() != rows:
        raise ValueError(f"its streams' counters do not fit its capacity and its {rows:,} rows.")
    return counters, counts
