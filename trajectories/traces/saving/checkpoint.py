"""A store as the tensors of a checkpoint, and back.

Each leaf is a tensor of its own, whatever records it shares in memory, so the format does not
depend on that packing. The kernels need only offsets and strides, so they can still sample it.
"""

import contextlib
import io
import json
import mmap
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.extras import needs
from ..._util.trees import walk
from ...checkpoints import container
from ...checkpoints.container import Tensor
from ...kernels.audit import first_unsound
from ...kernels.native.jit import entry
from ...kernels.tables import LARGEST, Ring
from ..storage import layout
from ..storage.layout import COUNTERS
from ..storage.memory import PIECE_BYTES
from ..storage.priorities import Priorities
from ..storage.schema import Schema, Trace, name_of
from ..storage.store import Store
from . import saved_logs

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


def _tensors(schema: Schema, rows: int, prioritized: bool) -> dict[str, Tensor]:
    """A tensor for each of `layout.views`."""
    tensors = {"marks": Tensor((rows,), np.dtype(np.uint8)), "episodes": Tensor((rows,), _INT64)}
    for path, trace, _, compressed in schema.leaves:
        shape, dtype = ((), _INT64) if compressed else (trace.shape, trace.dtype)
        if dtype.kind == "U":  # which safetensors lacks
            shape, dtype = (*shape, dtype.itemsize // 4), np.dtype(np.uint32)
        tensors[json.dumps(path)] = Tensor((rows, *shape), dtype)
    return tensors | ({"masses": Tensor((rows,), np.dtype(np.float64))} if prioritized else {})


def _with_streams(tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {"streams": Tensor((count, len(COUNTERS)), _INT64)} | tensors


def _transfer(
    ring: Ring,
    views: dict[str, NDArray[Any]],
    move: Callable[[str, NDArray[Any], Any], None],
    progress: str | None,
) -> None:
    """Call `move` on the rows in use, a few megabytes at a time, so that it is a single pass.

    It gets them as a slice, or as an index if they lie in several streams.
    """
    row_bytes, used = sum(view.itemsize for view in views.values()), layout.used(ring)
    step, ends = max(PIECE_BYTES // row_bytes, 1), np.cumsum(used)
    total, gaps = int(ends[-1]), ring.streams["base"] - (ends - used)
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
        ring, priorities = store.ring, store.priorities
        if priorities is not None:
            largest = float(ring.settings[LARGEST]) if ring else priorities.largest
            priorities = {x: getattr(priorities, x) for x in ("alpha", "beta", "eps")}
            priorities["largest"] = largest
        settings = {name: getattr(store, name) for name in ("capacity", "num_envs", "shifted")}
        settings |= {"schema": ring and _encode_schema(store.schema), "priorities": priorities}
        settings["compressed"] = store.compressed
        manifest = {"traces": settings, "trajectory": trajectory}
        if ring is None:
            container.Writer(file, manifest, {}).finish()
            return
        tensors = _tensors(store.schema, int(layout.used(ring).sum()), bool(priorities))
        logs = saved_logs.Saving(store.schema, ring)
        writer = container.Writer(
            file, manifest, _with_streams(tensors, store.streams) | logs.tensors
        )
        writer.write("streams", np.stack([ring.streams[name] for name in COUNTERS], axis=1))
        views, doing = dict(zip(tensors, logs.views, strict=True)), "saving" if progress else None
        _transfer(ring, views, lambda name, view, rows: writer.write(name, view[rows]), doing)
        logs.write(writer)
        writer.finish()


def dumps(store: Store) -> bytes:
    write(file := io.BytesIO(), store, None, False)
    return file.getvalue()


def loads(data: bytes, what: str) -> Store:
    with container.blaming(f"the pickled {what}"):
        return read(container.Reader(io.BytesIO(data)))


def read(
    reader: container.Reader, mapped: bool = False, directory: Any = None, progress: bool = False
) -> Store:
    """The store of a checkpoint. Its rows go to RAM or under `directory`, or stay if `mapped`."""
    saved = reader.manifest["traces"]
    priorities = None if saved["priorities"] is None else Priorities(**saved["priorities"])
    settings = saved["capacity"], saved["num_envs"], saved["shifted"]
    store = Store(*settings, directory, priorities, saved.get("compressed"))
    if saved["schema"] is None:
        reader.expect({})
        return store
    schema, count = store.schema_of(_decode_schema(saved["schema"])), store.streams
    rows = checks.integer("the number of rows", reader.length("marks"), least=0)
    tensors = _tensors(schema, rows, priorities is not None)
    reader.expect(_with_streams(tensors, count) | saved_logs.expected(reader, schema, count))
    counters, used = _read_counters(reader, count, store.size, rows)

    if mapped:
        block = np.frombuffer(mmap.mmap(reader.file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        widths = [1, 8, *(leaf.row_bytes for leaf in schema.leaves)]
        places = [(reader.offsets[name], width) for name, width in zip(tensors, widths)]  # noqa: B905
        ring = layout.ring_over(block, schema, places, count, used, store.tree_settings())
    else:
        ring = layout.allocate(
            schema, count, store.size or used + 2, store.tree_settings(), store.directory
        )
    ring.streams["end"] = used

    def fill(name: str, view: NDArray[Any], rows: Any) -> None:
        direct = isinstance(rows, slice) and view.flags.carray
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        reader.read(name, buffer := view[rows] if direct else np.empty(count, view.dtype))
        if view.flags.writeable and not direct:
            view[rows] = buffer

    views = dict(zip(tensors, layout.views(ring), strict=True))
    _transfer(ring, views, fill, "loading" if progress else None)
    sizes = saved_logs.read(reader, schema, ring)
    reader.verify()
    layout.adopt(ring, counters)
    if (stream := entry(first_unsound)(ring)) >= 0:
        raise ValueError(f"the episode marks or priorities of stream {stream} are impossible.")
    saved_logs.check(schema, ring, sizes)
    store.schema, store.ring = schema, ring
    return store


def _read_counters(
    reader: container.Reader, count: int, size: int | None, rows: int
) -> tuple[dict[str, NDArray[np.int64]], NDArray[np.int64]]:
    """Each stream's counters, and how many rows they imply."""
    table = np.empty((count, len(COUNTERS)), np.int64)
    reader.read("streams", table)
    reader.verify("streams")
    counters = dict(zip(COUNTERS, table.T, strict=True))
    used = counters["end"] - counters["start"]
    used = used if size is None else np.minimum(used, size)
    if table.min() < 0 or table.max() > 2**60 // count or used.min() < 0 or used.sum() != rows:
        raise ValueError(f"its streams' counters do not fit its capacity and its {rows:,} rows.")
    return counters, used
