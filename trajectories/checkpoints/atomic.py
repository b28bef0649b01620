"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, synced, if the block succeeds."""
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / f".saving-{secrets.token_hex(8)}"
    unnamed = _open_unnamed(folder)
    try:
        with open(temporary, "xb") if unnamed is None else open(unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                with _opened(folder) as descriptor:
                    os.link(f"/proc/self/fd/{unnamed}", temporary.name, dst_dir_fd=descriptor)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        try:
            os.replace(temporary, path)
        except PermissionError as error:
            error.strerror = (
                f"{error.strerror}, so nothing was saved. Windows cannot replace a file that is "
                "open, as one loaded with mmap=True is. Save under another name"
            )
            raise
    finally:
        temporary.unlink(missing_ok=True)
    # The file is saved by now. Windows, and some shared folders, cannot sync a directory.
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


def _open_unnamed(folder: Path) -> int | None:
    """On Linux, a file with no name yet, so that a killed save leaves no gigabytes behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not every file system has them
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
