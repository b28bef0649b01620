"""A dataset's episodes, under the names of traces."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..._util.trees import Path, label
from ...errors import SchemaError, warn
from ...traces.datasets import Episode, blaming, chosen, downloaded, load
from ...traces.storage.schema import Trace
from ...traces.writing.values import convert
from .cameras import Stills, Videos
from .metadata import Metadata

_RENAMED = {"task_index": "task", "next.reward": "reward"}
#: The traces know these by themselves, as places and flags.
_IMPLIED = ("index", "frame_index", "timestamp", "next.done", "next.truncated")


def load_dataset(
    root: str | os.PathLike[str],
    into: Any = None,
    *,
    episodes: Iterable[int] | None = None,
    cameras: Iterable[str] | None = None,
    size: tuple[int, int] | None = None,
    jpeg: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    transitions: bool = False,
) -> Any:
    """A local folder of version 2.0, 2.1 or 3.0, as traces.

    `observation.X` is `state["X"]`, `task_index` is `task`, as text, and `next.reward` is `reward`.
    `action`, `episode_index` and your own features keep their names. Pictures are uint8 and depth
    is float32 millimetres, both channels first. An episode is terminated if its last frame has
    `next.done` without `next.truncated`, and otherwise truncated.

    Args:
        root: the folder that holds `meta`. Nothing is downloaded.
        into: traces, a trajectory or a stream of either, which then decide the last three
            arguments. If they have a schema, only its traces are read. Too small ones get a
            warning. By default, new traces that hold exactly the dataset.
        episodes: the `episode_index` of those to read.
        cameras: the keys of `state` to decode, such as "images.wrist".
        size: the height and width to resize every camera to, with antialiasing.
        jpeg: the quality at which to store pictures as JPEG. It needs the `jpeg` extra.
        directory: keep the steps on disk there, not in RAM.
        transitions: whether steps have a `next_state`, by the rule of `add_episode`. Otherwise
            every frame is a step.

    Returns:
        `into`, or the new traces.

    Raises:
        FileNotFoundError: if the folder or a file is missing.
        SchemaError: if a file is damaged, or disagrees with the metadata or with `into`. It names
            the file and the episode, and `into` has no step more or less than before.
        MemoryError: before any video is decoded, if the dataset cannot fit.
    """
    with opened(root, episodes, cameras) as found:
        return load(found, into, size, jpeg, directory, transitions)


@contextlib.contextmanager
def opened(root: Any, episodes: Any = None, cameras: Any = None) -> Iterator[list[Episode]]:
    """Its episodes, with every file checked and no video decoded."""
    folder = _Folder(Metadata(pathlib.Path(root).expanduser()), cameras)
    with contextlib.closing(folder):
        indices = chosen("episodes", episodes, folder.meta.episodes, root)
        yield [folder.episode(index) for index in indices if folder.meta.episodes[index].length]


def _path_of(feature: str) -> Path:
    if feature.startswith("observation."):
        return ("state", feature.removeprefix("observation."))
    return (_RENAMED.get(feature, feature),)


class _Folder:
    def __init__(self, meta: Metadata, cameras: Any) -> None:
        self.meta, self._table = meta, functools.lru_cache(1)(self._read)
        self._traces: dict[str, Trace] = {}
        self._cameras: dict[str, Videos | Stills] = {}
        with blaming(meta.root / "meta/info.json"):
            paths = [_path_of(name) for name in meta.features]
            for name, path in zip(meta.features, paths, strict=True):
                if paths.count(path) > 1 or (path[1:] and path[:1] in paths):
                    raise SchemaError(f"feature {name!r} and another are both {label(path[:1])}.")
            for name, feature in meta.features.items():
                dtype, shape = feature["dtype"], feature["shape"]
                if dtype == "video":
                    self._cameras[name] = Videos(feature, meta.fps)
                elif dtype == "image":
                    self._cameras[name] = Stills(name, feature)
                elif dtype == "string" or dtype in np.sctypeDict:
                    dtype = "U1" if dtype == "string" else dtype
                    self._traces[name] = Trace(() if shape == (1,) else shape, dtype)
                else:
                    warn(f"feature {name!r} is left out: no trace holds {dtype!r}.", UserWarning)
        keys = {_path_of(name)[-1]: name for name in self._cameras}
        names = [keys[key] for key in chosen("cameras", cameras, keys, meta.root)]
        self._cameras = {name: self._cameras[name] for name in names}

    def episode(self, index: int) -> Episode:
        entry = self.meta.episodes[index]
        with blaming(source := f"episode {index} of {entry.data}"):
            rows, columns = self._columns(index)
            times = columns["timestamp"].astype(float)
            done, cut = (bool(columns.get(x, [0])[-1]) for x in ("next.done", "next.truncated"))
        pictures = {}
        for name, camera in self._cameras.items():
            if isinstance(camera, Stills):
                with blaming(its := f"{name!r} in {source}"):
                    pictures[_path_of(name)] = camera.pictures(its, entry.data, rows)
            else:
                with blaming(its := f"episode {index} of {entry.videos[name][0]}"):
                    pictures[_path_of(name)] = camera.pictures(its, *entry.videos[name], times)
        arrays = functools.partial(self._arrays, index)
        return Episode(source, entry.length, done and not cut, arrays, pictures)

    def _read(self, path: pathlib.Path) -> Any:
        stills = [name for name, x in self._cameras.items() if isinstance(x, Stills)]
        with pq.ParquetFile(downloaded(path)) as file:
            for name in {*self._traces, *stills} - set(file.schema_arrow.names):
                raise SchemaError(f"info.json has the feature {name!r}, but this file does not.")
            return file.read(list(self._traces))

    def _columns(self, index: int) -> tuple[Any, dict[str, Any]]:
        """An episode's rows in its file, and what they hold."""
        entry = self.meta.episodes[index]
        table = self._table(entry.data)
        rows = np.flatnonzero(table["episode_index"].to_numpy() == index)
        if len(rows) != entry.length:
            raise SchemaError(f"it has {len(rows)} rows, but the metadata says {entry.length}.")
        table = table.take(rows)
        columns = {name: _array(table[name], name, x) for name, x in self._traces.items()}
        if (np.diff(columns["frame_index"]) <= 0).any():
            raise SchemaError("its rows are not in the order of their 'frame_index'.")
        return rows, columns

    def _arrays(self, index: int) -> dict[Path, Any]:
        columns = self._columns(index)[1]
        tasks, places = np.unique(columns["task_index"], return_inverse=True)
        for task in set(tasks.tolist()) - self.meta.tasks.keys():
            raise SchemaError(f"it has the task_index {task}, which the metadata does not list.")
        columns["task_index"] = np.array([self.meta.tasks[task] for task in tasks], str)[places]
        return {_path_of(name): x for name, x in columns.items() if name not in _IMPLIED}

    def close(self) -> None:
        for camera in self._cameras.values():
            if isinstance(camera, Videos):
                camera.close()


def _array(column: Any, name: str, trace: Trace) -> Any:
    """A column of lists of lists as one array, without a Python object for each number."""
    values, shape = column.combine_chunks(), [len(column)]
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while hasattr(values.type, "value_type") and not values.null_count:
        if len(lengths := pc.unique(pc.list_value_length(values)).to_pylist()) > 1:
            raise SchemaError(f"feature {name!r} has rows of the lengths {lengths}.")
        values, shape = values.flatten(), shape + lengths
    if values.null_count:
        raise SchemaError(f"feature {name!r} has empty values.")
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if trace.dtype.kind == "U":
        return array.astype(str)
    return convert(array, trace, (name,), (len(column),))
