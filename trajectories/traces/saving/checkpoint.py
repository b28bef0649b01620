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
from collections.abc import Callable, Sequence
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
from ...kernels.audit import first_unsound
from ...kernels.native.jit import entry
from ...kernels.tables import Index, Ring
from ..storage import layout, memory
from ..storage.column import Column
from ..storage.index import COUNTERS, by_row, make_index, take_counters, used
from ..storage.memory import PIECE_BYTES
from ..storage.priorities import Priorities
from ..storage.schema import Kind, Schema, Trace, check_compressed, name_of
from ..storage.store import Store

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


def _row_tensors(columns: Sequence[Column], rows: int, prioritized: bool) -> dict[str, Tensor]:
    """Those that have an entry for each row."""
    tensors = {"marks": Tensor((rows,), np.dtype(np.uint8)), "episodes": Tensor((rows,), _INT64)}
    for column in columns:
        shape, dtype = column.saved.shape, column.saved.dtype
        if dtype.kind == "U":  # which safetensors lacks
            shape, dtype = (*shape, dtype.itemsize // 4), np.dtype(np.uint32)
        tensors[_name(column)] = Tensor((rows, *shape), dtype)
    return tensors | ({"masses": Tensor((rows,), np.dtype(np.float64))} if prioritized else {})


def _tensors(
    store: Store, columns: Sequence[Column], rows: int, length: Callable[[str], int]
) -> dict[str, Tensor]:
    tensors = {"streams": Tensor((store.streams, len(COUNTERS)), _INT64)}
    tensors |= _row_tensors(columns, rows, store.priorities is not None)
    for column in columns:
        for array, dtype in column.saves.items():
            count = checks.integer("a tensor's length", length(_name(column, array)), least=0)
            tensors[_name(column, array)] = Tensor((count,), np.dtype(dtype))
    return tensors


def _name(column: Column, array: str = "") -> str:
    return array + json.dumps(column.leaf.path)


def _transfer(
    index: Index,
    views: dict[str, NDArray[Any]],
    move: Callable[[str, NDArray[Any], Any], None],
    progress: str | None,
) -> None:
    """Call `move` on the rows in use, a few megabytes at a time, so that it is a single pass.

    It gets them as a slice, or as an index if they lie in several streams.
    """
    row_bytes, counts = sum(view.itemsize for view in views.values()), used(index)
    step, ends = max(PIECE_BYTES // row_bytes, 1), np.cumsum(counts)
    total, gaps = int(ends[-1]), index.streams["base"] - (ends - counts)
    with contextlib.ExitStack() as stack:
        if progress:
            with needs("progress"):
                from tqdm import tqdm
            bar = tqdm(desc=progress, total=row_bytes * total, unit="B", unit_scale=True)
            stack.enter_context(bar)
        for begin in range(0, total, step):
            end = min(begin + step, total)
            low, high = gaps[np.searchsorted(ends, [begin, end - 1], side="right")].tolist()
            rows: Any = slice(begin + low, end + high)
            if low != high:
                rows = np.arange(begin, end)
                rows += gaps[np.searchsorted(ends, rows, side="right")]
            for name, view in views.items():
                move(name, view, rows)
            if progress:
                bar.update(row_bytes * (end - begin))


def write(file: BinaryIO, store: Store, trajectory: Any, progress: bool) -> None:
    """A whole checkpoint. `trajectory` is that part of its manifest."""
    with store.lock:
        ring, index, p = store.ring, store.ring.index, store.priorities
        settings = {name: getattr(store, name) for name in ("capacity", "num_envs", "shifted")}
        settings["schema"] = _encode_schema(store.schema) if store.schema else None
        settings["priorities"] = p and {x: getattr(p, x) for x in ("alpha", "beta", "eps")} | {
            "largest": store.max_priority
        }
        settings["compressed"] = list(store.compressed)
        if isinstance(store.compressed, dict):
            settings["kinds"] = list(map(_encode_kind, store.compressed.values()))
        manifest = {"traces": settings, "trajectory": trajectory}
        if not store.schema:
            container.FileWriter(file, manifest, {}).finish()
            return
        views, arrays = by_row(index), dict[str, list[NDArray[Any]]]()
        for column in ring.kinds:
            views[_name(column)], more = column.save(ring)
            arrays |= {_name(column, name): pieces for name, pieces in more.items()}
        rows = int(used(index).sum())
        tensors = _tensors(store, ring.kinds, rows, lambda name: sum(map(len, arrays[name])))
        writer = container.FileWriter(file, manifest, tensors)
        writer.write("streams", np.stack([index.streams[name] for name in COUNTERS], axis=1))
        doing = "saving" if progress else None
        _transfer(index, views, lambda name, view, rows: writer.write(name, view[rows]), doing)
        for name, pieces in arrays.items():
            for piece in pieces:
                writer.write(name, piece)
        writer.finish()


def dumps(store: Store) -> bytes:
    write(file := io.BytesIO(), store, None, False)
    return file.getvalue()


def loads(data: bytes, what: str, device: Any = None) -> Store:
    with container.blaming(f"the pickled {what}"):
        return read(container.FileReader(io.BytesIO(data)), device=device)


def read(
    reader: container.FileReader,
    mapped: bool = False,
    directory: Any = None,
    progress: bool = False,
    device: Any = None,
) -> Store:
    """The store of a checkpoint. Its rows go to RAM or under `directory`, or stay if `mapped`."""
    saved = reader.manifest["traces"]
    given = saved["priorities"]
    priorities = None if given is None else Priorities(given["alpha"], given["beta"], given["eps"])
    settings = saved["capacity"], saved["num_envs"], saved["shifted"]
    compressed = saved.get("compressed")
    if "kinds" in saved:
        compressed = dict(
            zip(check_compressed(compressed), map(_decode_kind, saved["kinds"]), strict=True)
        )
    if device is not None and compressed:
        raise NeedsPart("its traces are compressed. Load it without device=, and extend_from it.")
    store = Store(*settings, directory, priorities, compressed, saved["shifted"] != [], device)
    store.max_priority = given and given["largest"]
    if saved["schema"] is None:
        reader.expect({})
        return store
    schema = store.schema_of(_decode_schema(saved["schema"]))
    columns = store.columns_of(schema)
    rows = checks.integer("the number of rows", reader.length("marks"), least=0)
    reader.expect(_tensors(store, columns, rows, reader.length))
    counters, counts = _read_counters(reader, store.streams, store.size, rows)
    ring = (
        _mapped(reader, store, columns, counts) if mapped else store.allocate(columns, counts + 2)
    )
    ring.index.streams["end"] = counts

    def fill(name: str, view: NDArray[Any], rows: Any) -> None:
        direct = isinstance(rows, slice) and isinstance(view, np.ndarray) and view.flags.carray
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        reader.read(name, buffer := view[rows] if direct else np.empty(count, view.dtype))
        if not direct and (not mapped or view.flags.writeable):
            view[rows] = buffer

    views = by_row(ring.index) | {_name(x): x.saved_rows(ring) for x in ring.kinds}
    _transfer(ring.index, views, fill, "loading" if progress else None)
    reader.verify(*views)
    take_counters(ring.index, counters)
    if (stream := entry(first_unsound)(ring.index)) >= 0:
        raise ValueError(f"the episode marks or priorities of stream {stream} are impossible.")
    for column in ring.kinds:
        column.load(ring, functools.partial(_take, reader, column, ring.memory if mapped else None))
    reader.verify()
    store.schema, store.ring = schema, ring
    return store


def _mapped(
    reader: container.FileReader, store: Store, columns: list[Column], counts: NDArray[np.int64]
) -> Ring:
    position = os.lseek(descriptor := reader.file.fileno(), 0, os.SEEK_CUR)
    block = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
    os.lseek(descriptor, position, os.SEEK_SET)  # on Windows, mapping rewinds it
    marks, episodes = (block[reader.offsets[name] :] for name in ("marks", "episodes"))
    index = make_index(marks, episodes, store.streams, counts, store.ring.index.settings.tolist())
    places = [(reader.offsets[_name(column)], column.slot.nbytes) for column in columns]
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
    begin, end = reader.place(name), reader.offsets[name] + reader.length(name) * dtype.itemsize
    size = end - begin if count is None else count * dtype.itemsize
    if not 0 <= size <= end - begin:
        raise ValueError(f"the sizes of tensor {name} do not add up to its bytes.")
    if file is None and not column.site.directory:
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
