"""Opening a checkpoint."""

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
    mmap: bool = False,
    directory: saving.PathLike | None = None,
    progress: bool = False,
) -> Any:
    """The traces or the trajectory that was saved at `path`. No code in the file is run.

    Args:
        path: the checkpoint.
        sampler: the trajectory's sampler again, if it holds a class of your own.
        transform: its transform again, if it holds your own code. It gets the saved state.
        mmap: sample the file in place, read-only, rather than copy its rows to memory.
        directory: keep the rows in a mapped file there, as `CircularTraces` does.
        progress: show a progress bar, which needs the `progress` extra.

    Raises:
        FileNotFoundError: if there is no such file.
        CheckpointError: if it is no checkpoint, is damaged, or has a newer format.
    """
    if mmap and directory is not None:
        raise ValueError("mmap=True leaves the rows in the checkpoint, so it takes no directory.")
    with open_checkpoint(path) as file, saving.blaming(path):
        reader = container.Reader(file)
        saved = reader.manifest["trajectory"]
        if saved is None:
            if sampler is not None or transform is not None:
                raise ValueError("it holds only traces, so it takes no sampler or transform.")
            return read_traces(reader, mmap, directory, progress)
        # The parts come first, so that a missing one is reported before a long read.
        sampler = parts.build_sampler(saved["sampler"], sampler)
        controller = parts.build_controller(saved["controller"])
        transform = parts.build_transform(saved["transform"], transform)
        traces = read_traces(reader, mmap, directory, progress)
        return Trajectory(traces, sampler, controller, transform, prefetch=saved["prefetch"])


def open_checkpoint(path: saving.PathLike) -> BinaryIO:
    if Path(path).exists() and not Path(path).is_file():  # opening a pipe would wait for ever
        raise CheckpointError(f"cannot load {path}: a checkpoint is a plain file.")
    return open(path, "rb")


def read_traces(
    reader: container.Reader, mmap: bool, directory: saving.PathLike | None, progress: bool
) -> CircularTraces:
    prioritized = reader.manifest["traces"]["priorities"] is not None
    traces = object.__new__(CircularPrioritizedTraces if prioritized else CircularTraces)
    traces._restore(reader, mmap, directory, progress)
    return traces
