"""Getting memory for rows and for batches, and refusing what cannot fit."""

import contextlib
import errno
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.values import CACHE_LINE

#: Whether this process is ended by a kill, as a Ray actor is, and so cannot remove its files.
ends_by_kill = False

#: What is kept for later batches: of their blocks, and of each store's plans and windows.
BUDGET, _MOST_BLOCKS = 1 << 28, 64
_SMALL = 1 << 17  # bytes, below which the system's allocator reuses memory by itself

#: Work on a whole buffer takes so many bytes at a time, and so needs little memory of its own.
PIECE_BYTES = 1 << 22


def round_up(nbytes: int, unit: int = CACHE_LINE) -> int:
    return -(-nbytes // unit) * unit


def zeros(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed bytes that begin on a cache line. The system supplies each page when first used."""
    block = np.zeros(nbytes + CACHE_LINE, np.uint8)
    begin = -block.ctypes.data % CACHE_LINE
    return block[begin : begin + nbytes]


def require(nbytes: int, purpose: str, fix: str) -> None:
    """Raise MemoryError now, rather than be killed hours later when the pages are used."""
    if nbytes < 1 << 24:
        return
    there = available()
    if there is not None and nbytes > there:
        raise MemoryError(
            f"{purpose} needs {nbytes:,} bytes of memory, but {there:,} are available. {fix}"
        )


def available() -> int | None:
    """The memory that this process could still take, as far as the system tells."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(KeyError, ValueError, OSError):
        lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        kilobytes = {line[0]: int(line[1]) for line in lines}
        limits.append(1024 * (kilobytes["MemAvailable:"] + kilobytes["SwapFree:"]))
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return min(limits, default=None)


def mapped(nbytes: int, directory: Path) -> NDArray[np.uint8]:
    """Zeroed bytes in a new file under `directory`, which goes when they do."""
    directory.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(directory).free
    if nbytes > free:
        raise MemoryError(
            f"this buffer needs {nbytes:,} bytes of disk, but {directory} has {free:,} free."
        )
    # The system removes a `TemporaryFile` itself, but only on Windows can the user see it. There
    # it is also the only way, since no program can remove a file that is mapped.
    if ends_by_kill or hasattr(os, "O_TEMPORARY"):
        with tempfile.TemporaryFile(prefix="traces-", suffix=".rows", dir=directory) as file:
            return np.frombuffer(_map(file, nbytes), np.uint8)
    descriptor, name = tempfile.mkstemp(prefix="traces-", suffix=".rows", dir=directory)
    try:
        with open(descriptor, "r+b") as file:
            mapping = _map(file, nbytes)
    except BaseException:
        os.unlink(name)
        raise
    weakref.finalize(mapping, _remove, name, os.getpid())
    return np.frombuffer(mapping, np.uint8)


def _map(file: IO[bytes], nbytes: int) -> mmap.mmap:
    """Reserve the bytes first: a full disk under a sparse mapping would kill the process."""
    try:
        os.posix_fallocate(file.fileno(), 0, nbytes)
    except (AttributeError, OSError) as error:  # macOS, Windows and some file systems lack it
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        file.writelines(
            bytes(min(PIECE_BYTES, nbytes - at)) for at in range(0, nbytes, PIECE_BYTES)
        )
        file.flush()
    return mmap.mmap(file.fileno(), nbytes)


def _remove(name: str, creator: int) -> None:
    if os.getpid() == creator:
        with contextlib.suppress(OSError):
            os.unlink(name)


class Cache(dict[Any, Any]):
    """What a store keeps from one batch to the next. Each has its `nbytes`, and the oldest go."""

    def keep(self, key: Any, value: Any) -> Any:
        while len(self) >= 32 or sum(each.nbytes for each in self.values()) > BUDGET:
            del self[next(iter(self))]
        self[key] = value
        return value


class _Lease:
    """Every array in a block leads back to this, and so keeps it alive."""

    def __init__(self, block: NDArray[np.uint8]) -> None:
        self.block, self.__array_interface__ = block, block.__array_interface__


#: The blocks of the whole process, the least recently used first. They need no lock.
blocks: dict[weakref.ref[_Lease], NDArray[np.uint8]] = {}


def free_block(nbytes: int) -> NDArray[np.uint8]:
    """At least so many bytes for a batch. Fresh pages are slow, so large blocks are used again."""
    if nbytes < _SMALL:
        return np.empty(nbytes, np.uint8)
    size = round_up(nbytes, 1 << (nbytes.bit_length() - 4))  # ragged batches vary
    known = list(blocks.copy().items())[::-1]
    for old, block in known:
        if old() is None and len(block) == size and blocks.pop(old, None) is not None:
            break
    else:
        block, held = zeros(size), size
        for count, (old, other) in enumerate(known):
            held += len(other)
            if held > max(BUDGET, 6 * size) or count >= _MOST_BLOCKS:
                blocks.pop(old, None)
    lease = _Lease(block)
    blocks[weakref.ref(lease)] = block
    return np.asarray(lease)


#: What gives the bytes that batches are gathered into.
allocator: ContextVar[Callable[[int], NDArray[np.uint8]] | None] = ContextVar(
    "allocator", default=None
)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty` of numbers for a result, in reused memory."""
    return np.ndarray(shape, dtype, free_block(math.prod(shape) * dtype.itemsize))


def require_for_batch(nbytes: int) -> None:
    require(nbytes, "this batch", "Lower batch_size, n or stack.")
