"""A storage as the tensors of a checkpoint, and back.

Each leaf is a tensor of its own, whatever records it shares in memory, so the format does not
depend on that packing. The kernels need only offsets and strides, so they can still sample it.
"""

import contextlib
import json
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..errors import CheckpointError
from ..extras import needs
from ..kernels.audit import first_unsound
from ..kernels.jit import entry
from . import atomic, container, memory
from .container import Tensor
from .schema import Schema, Trace
from .storage import COUNTERS, Place, Storage, make_ring

_CHUNK_BYTES = 1 << 22
_INT64 = np.dtype(np.int64)

PathLike = str | os.PathLike[str]


def creating(path: PathLike) -> contextlib.AbstractContextManager[BinaryIO]:
    """The file for a new checkpoint, which may take the place of an older one but nothing else."""
    path = Path(os.path.realpath(os.path.expanduser(path)))
    if path.exists() and not (path.is_file() and _begins_as_checkpoint(path)):
        raise FileExistsError(
            f"{path} exists and is not a checkpoint, so it was left alone. "
            "A checkpoint is one file: give the name of a new one, or of an older checkpoint."
        )
    return atomic.replacing(path)


def _begins_as_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return container.is_checkpoint(file)


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Whatever goes wrong with a manifest's values in this block is the checkpoint's fault."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"cannot load {source}: {error}") from None
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"cannot load {source}: {error}") from None
    except (LookupError, AttributeError) as error:
        raise CheckpointError(f"cannot load {source}: its header is malformed: {error!r}") from None


def encode_schema(node: Any) -> Any:
    if isinstance(node, Trace):
        return {"shape": node.shape, "dtype": node.dtype.name}
    if isinstance(node, dict):
        return {"dict": {key: encode_schema(child) for key, child in node.items()}}
    return node and {"tuple": [encode_schema(child) for child in node]}


def decode_schema(node: Any) -> Any:
    if "dict" in node:
        return {key: decode_schema(child) for key, child in node["dict"].items()}
    if "tuple" in node:
        return tuple(map(decode_schema, node["tuple"]))
    return Trace(node["shape"], node["dtype"])


def _columns(schema: Schema, rows: int, prioritized: bool) -> dict[str, Tensor]:
    """A tensor for each of `Storage.columns`."""
    tensors = {"marks": Tensor((rows,), np.dtype(np.uint8)), "episodes": Tensor((rows,), _INT64)}
    for path, trace, _ in schema.leaves:
        tensors[json.dumps(path)] = Tensor((rows, *trace.shape), trace.dtype)
    return tensors | ({"masses": Tensor((rows,), np.dtype(np.float64))} if prioritized else {})


def _with_streams(columns: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {"streams": Tensor((count, len(COUNTERS)), _INT64)} | columns


def _transfer(
    storage: Storage,
    names: Sequence[str],
    move: Callable[[str, NDArray[Any]], None],
    progress: str | None,
) -> None:
    """Call `move` on the rows in use, a few megabytes at a time, so that it is a single pass."""
    columns = storage.columns()
    row_bytes = sum(column.itemsize for column in columns)
    step = max(_CHUNK_BYTES // row_bytes, 1)
    with contextlib.ExitStack() as stack:
        if progress:
            with needs("progress"):
                from tqdm import tqdm
            total = row_bytes * int(storage.used().sum())
            bar = stack.enter_context(tqdm(desc=progress, total=total, unit="B", unit_scale=True))
        for run in storage.runs():
            for begin in range(run.start, run.stop, step):
                end = min(begin + step, run.stop)
                for name, column in zip(names, columns, strict=True):
                    move(name, column[begin:end])
                if progress:
                    bar.update(row_bytes * (end - begin))


def write(file: BinaryIO, manifest: Any, storage: Storage | None, progress: bool) -> None:
    if storage is None:
        container.Writer(file, manifest, {}).finish()
        return
    streams = storage.ring.streams
    columns = _columns(storage.schema, int(storage.used().sum()), storage.prioritized)
    writer = container.Writer(file, manifest, _with_streams(columns, len(streams)))
    writer.write("streams", np.stack([streams[name] for name in COUNTERS], axis=1))
    _transfer(storage, list(columns), writer.write, "saving" if progress else None)
    writer.finish()


def read(
    reader: container.Reader,
    schema: Schema,
    count: int,
    size: int | None,
    priorities: Sequence[float],
    place: Path | BinaryIO | None,
    progress: bool,
) -> Storage:
    """The storage of `count` streams of `size` rows each (None: growing).

    Its rows go to RAM, or to a file if `place` is a folder. If it is the checkpoint, they stay.
    """
    rows = checks.integer("the number of rows", reader.length("marks"), least=0)
    columns = _columns(schema, rows, bool(priorities))
    reader.expect(_with_streams(columns, count))
    counters, used = _read_counters(reader, count, size, rows)

    if place is None or isinstance(place, Path):
        sizes = used + 2 if size is None else size
        storage = Storage.allocate(schema, count, sizes, priorities, place)
    else:
        offsets = [reader.offsets[name] for name in columns]
        storage = _mapped(place, schema, offsets, used, priorities)
    storage.ring.streams["end"] = used

    def fill(name: str, target: NDArray[Any]) -> None:
        direct = target.flags.carray
        buffer = target if direct else np.empty(len(target), target.dtype)
        reader.read(name, buffer)
        if target.flags.writeable and not direct:
            target[:] = buffer

    _transfer(storage, list(columns), fill, "loading" if progress else None)
    reader.verify()
    storage.adopt(counters)
    if (stream := entry(first_unsound)(storage.ring)) >= 0:
        raise ValueError(f"the episode marks or priorities of stream {stream} are impossible.")
    return storage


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


def _mapped(
    file: BinaryIO,
    schema: Schema,
    offsets: Sequence[int],
    used: NDArray[np.int64],
    priorities: Sequence[float],
) -> Storage:
    block = memory.as_bytes(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    places = [Place(offsets[i], leaf.width) for i, leaf in enumerate(schema.leaves, 2)]
    ring = make_ring(block, offsets[0], offsets[1], len(used), used, priorities)
    return Storage(schema, places, ring)
