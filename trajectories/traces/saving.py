"""A store as the tensors of a checkpoint, and back.

Each leaf is a tensor of its own, whatever records it shares in memory, so the format does not
depend on that packing. The kernels need only offsets and strides, so they can still sample it.
"""

import contextlib
import io
import json
import mmap
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.extras import needs
from .._util.trees import walk
from ..checkpoints import container
from ..checkpoints.container import Tensor
from ..kernels.audit import first_unsound
from ..kernels.jit import entry
from ..kernels.tables import LARGEST, Ring
from . import columns
from .columns import COUNTERS
from .priorities import Priorities
from .schema import Schema, Trace
from .store import Store

_CHUNK_BYTES = 1 << 22
_INT64 = np.dtype(np.int64)


def _encode_schema(schema: Schema) -> Any:
    return walk(
        lambda _, trace: {"shape": trace.shape, "dtype": trace.dtype.name},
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
    """A tensor for each of `columns.views`."""
    tensors = {"marks": Tensor((rows,), np.dtype(np.uint8)), "episodes": Tensor((rows,), _INT64)}
    for path, trace, _ in schema.leaves:
        tensors[json.dumps(path)] = Tensor((rows, *trace.shape), trace.dtype)
    return tensors | ({"masses": Tensor((rows,), np.dtype(np.float64))} if prioritized else {})


def _with_streams(tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {"streams": Tensor((count, len(COUNTERS)), _INT64)} | tensors


def _transfer(
    ring: Ring,
    names: Sequence[str],
    move: Callable[[str, NDArray[Any]], None],
    progress: str | None,
) -> None:
    """Call `move` on the rows in use, a few megabytes at a time, so that it is a single pass."""
    views = columns.views(ring)
    row_bytes = sum(view.itemsize for view in views)
    step = max(_CHUNK_BYTES // row_bytes, 1)
    with contextlib.ExitStack() as stack:
        if progress:
            with needs("progress"):
                from tqdm import tqdm
            total = row_bytes * int(columns.used(ring).sum())
            bar = stack.enter_context(tqdm(desc=progress, total=total, unit="B", unit_scale=True))
        for run in columns.runs(ring):
            for begin in range(run.start, run.stop, step):
                end = min(begin + step, run.stop)
                for name, view in zip(names, views, strict=True):
                    move(name, view[begin:end])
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
        manifest = {"traces": settings, "trajectory": trajectory}
        if ring is None:
            container.Writer(file, manifest, {}).finish()
            return
        tensors = _tensors(store.schema, int(columns.used(ring).sum()), bool(priorities))
        writer = container.Writer(file, manifest, _with_streams(tensors, store.streams))
        writer.write("streams", np.stack([ring.streams[name] for name in COUNTERS], axis=1))
        _transfer(ring, list(tensors), writer.write, "saving" if progress else None)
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
    store = Store(saved["capacity"], saved["num_envs"], saved["shifted"], directory, priorities)
    if saved["schema"] is None:
        reader.expect({})
        return store
    schema, count = Schema(_decode_schema(saved["schema"]), store.shifted), store.streams
    rows = checks.integer("the number of rows", reader.length("marks"), least=0)
    tensors = _tensors(schema, rows, priorities is not None)
    reader.expect(_with_streams(tensors, count))
    counters, used = _read_counters(reader, count, store.size, rows)

    if mapped:
        block = np.frombuffer(mmap.mmap(reader.file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        widths = [1, 8, *(leaf.width for leaf in schema.leaves)]
        places = [(reader.offsets[name], width) for name, width in zip(tensors, widths)]  # noqa: B905
        ring = columns.ring_over(block, schema, places, count, used, store.tree_settings())
    else:
        sizes = store.size or used + 2
        ring = columns.allocate(schema, count, sizes, store.tree_settings(), store.directory)
    ring.streams["end"] = used

    def fill(name: str, target: NDArray[Any]) -> None:
        direct = target.flags.carray
        buffer = target if direct else np.empty(len(target), target.dtype)
        reader.read(name, buffer)
        if target.flags.writeable and not direct:
            target[:] = buffer

    _transfer(ring, list(tensors), fill, "loading" if progress else None)
    reader.verify()
    columns.adopt(ring, counters)
    if (stream := entry(first_unsound)(ring)) >= 0:
        raise ValueError(f"the episode marks or priorities of stream {stream} are impossible.")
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
