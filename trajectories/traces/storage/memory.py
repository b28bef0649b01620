"""Getting memory for rows, in RAM or in a mapped file, and refusing what cannot fit."""

import contextlib
import errno
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.values import CACHE_LINE

#: Whether this process is ended by a kill, as a Ray actor is, and so cannot remove its files.
ends_by_kill = False

#: What is kept for later batches: of their blocks, and of each store's plans and windows.
BUDGET = 1 << 28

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
