"""Opening a checkpoint."""

from typing import Any

from ._util.devices import find_device
from .checkpoints import container, records
from .samplers.combined import Sampler
from .traces.prioritized import traces_over
from .traces.saving import checkpoint, mapped
from .trajectory import Trajectory
from .transforms.base import Transform


def load(
    path: container.PathLike,
    *,
    sampler: Sampler | None = None,
    transform: Any = None,
    traces_only: bool = False,
    mmap: bool = False,
    directory: container.PathLike | None = None,
    device: Any = None,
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
        mmap: sample the file in place, read-only, rather than copy its rows to memory. Worker
            processes map it too. Once something writes into that file, every call raises
            `CheckpointError`. A `save` to its path is safe.
        directory: keep the rows in a mapped file there, as `CircularTraces` does.
        device: keep them on that torch device, as it does. The file does not say where they were.
        progress: show a progress bar, which needs the `progress` extra.

    Raises:
        FileNotFoundError: if there is no such file.
        CheckpointError: if it is no checkpoint, is damaged, or has a newer format.
        TypeError: if it needs a `sampler` or a `transform` that was not passed.
    """
    if mmap and directory is not None:
        raise ValueError("mmap=True leaves the rows in the checkpoint, so it takes no directory.")
    if device is not None:
        if mmap or directory is not None:
            raise ValueError("device= copies the rows there, so it takes no mmap and no directory.")
        device = find_device(device)
    try:
        with container.reading(path) as reader:
            saved = None if traces_only else reader.manifest["trajectory"]
            if saved is not None:  # first, so that a missing part is reported before a long read
                sampler = records.build_sampler(saved["sampler"], sampler)
                controller = records.build_controller(saved["controller"])
                transform = records.build_transform(saved["transform"], transform, Transform)
            elif sampler is not None or transform is not None:
                raise records.NeedsPart("traces alone take no sampler or transform.")
            traces = traces_over(checkpoint.read(reader, mmap, directory, progress, device))
            if mmap:
                mapped.remember(traces, reader)
            if saved is None:
                return traces
            return Trajectory(traces, sampler, controller, transform, prefetch=saved["prefetch"])  # type: ignore[arg-type]
    except records.NeedsPart as error:  # no `CheckpointError`, which a program may take for damage
        raise TypeError(f"cannot load {path}: {error}") from None
