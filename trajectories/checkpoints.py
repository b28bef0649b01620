"""Opening a checkpoint."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from . import parts
from .errors import CheckpointError
from .samplers.base import Sampler
from .traces import container, saving
from .traces.circular import CircularTraces
from .traces.prioritized import CircularPrioritizedTraces
from .trajectory import Trajectory


def load(
    path: saving.PathLike,
    *,
    sampler: Sampler | None = None,
    transform: Any = None,
    traces_only: bool = False,
    mmap: bool = False,
    directory: saving.PathLike | None = None,
    progress: bool = False,
) -> Any:
    """The traces or the trajectory that was saved at `path`. No code in the file is run.

    Args:
        path: the checkpoint.
        sampler: the trajectory's sampler again, if it holds a class of your own. It then gets
            the saved state. Otherwise it replaces the saved sampler, as it is.
        transform: its transform again, if it holds your own code or names a device that is not
            here. It gets the saved state.
        traces_only: of a trajectory, load only the traces.
        mmap: sample the file in place, read-only, rather than copy its rows to memory.
        directory: keep the rows in a mapped file there, as `CircularTraces` does.
        progress: show a progress bar, which needs the `progress` extra.

    Raises:
        FileNotFoundError: if there is no such file.
        CheckpointError: if it is no checkpoint, is damaged, or has a newer format.
        TypeError: if it needs a `sampler` or a `transform` that was not passed.
    """
    if mmap and directory is not None:
        raise ValueError("mmap=True leaves the rows in the checkpoint, so it takes no directory.")
    with open_checkpoint(path) as file, _asking(path), saving.blaming(path):
        reader = container.Reader(file)
        saved = reader.manifest["trajectory"]
        if saved is None or traces_only:
            if sampler is None and transform is None:
                return read_traces(reader, mmap, directory, progress)
            raise parts.NeedsPart("traces alone take no sampler or transform.")
        # The parts come first, so that a missing one is reported before a long read.
        sampler = parts.build_sampler(saved["sampler"], sampler)
        controller = parts.build_controller(saved["controller"])
        transform = parts.build_transform(saved["transform"], transform)
        traces = read_traces(reader, mmap, directory, progress)
        return Trajectory(traces, sampler, controller, transform, prefetch=saved["prefetch"])


@contextlib.contextmanager
def _asking(path: saving.PathLike) -> Iterator[None]:
    """A missing argument is no `CheckpointError`, which a program may take for damage."""
    try:
        yield
    except parts.NeedsPart as error:
        raise TypeError(f"cannot load {path}: {error}") from None


def open_checkpoint(path: saving.PathLike) -> BinaryIO:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise CheckpointError(f"cannot load {path}: a checkpoint is a plain file.")
    return open(path, "rb")


def read_traces(
    reader: container.Reader, mmap: bool, directory: saving.PathLike | None, progress: bool
) -> CircularTraces:
    prioritized = reader.manifest["traces"]["priorities"] is not None
    traces = object.__new__(CircularPrioritizedTraces if prioritized else CircularTraces)
    traces._restore(reader, mmap, directory, progress)
    return traces
