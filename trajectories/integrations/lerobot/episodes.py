"""A dataset's episodes, under the names of traces."""

import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tqdm import tqdm

from ... import SchemaError, Trace
from ...errors import warn
from ...traces import backstage
from .. import _datasets as datasets
from .._datasets import Choice, Recording, blaming, chosen
from .cameras import Camera
from .metadata import Entry, Metadata, read_table

_RENAMED = {"task_index": "task", "next.reward": "reward"}
_PLACES = ("episode_index", "frame_index", "index", "timestamp")
#: The traces know these by themselves, as places and flags.
_IMPLIED = ("frame_index", "index", "timestamp", "next.done", "next.truncated")
#: A terminal step has the flags of the first of these rules whose features a dataset has.
_TERMINAL: list[dict[str, bool]] = [
    {"next.done": True, "next.truncated": False},
    {"next.done": True, "next.success": True},
    {"is_terminal": True},
    {"next.done": True},
]
#: So many bytes of data files stay parsed from one pass over the episodes to the next.
_KEPT_BYTES = 1 << 27


class _File(NamedTuple):
    rows: dict[int, slice]  # of each episode that was chosen
    places: NDArray[np.int64]  # of those rows in the file
    columns: dict[str, NDArray[Any]]
    terminal: NDArray[np.bool_]


class Folder:
    """`episodes` is the source for the loader."""

    def __init__(self, root: Any, choice: Choice, decode: bool = True) -> None:
        self._meta = meta = Metadata(pathlib.Path(root).expanduser())
        self._indices = dict.fromkeys(chosen("episodes", choice.episodes, meta.episodes, root))
        dtypes = {name: feature["dtype"] for name, feature in meta.features.items()}
        if dtypes.get("task") == "string":
            dtypes.pop("task_index", None)
        cameras = [name for name in dtypes if dtypes[name] in ("video", "image")]
        others = [name for name in dtypes if name not in cameras]
        unheld = [name for name in others if dtypes[name] in ("language", "audio")]
        for name in unheld if choice.features is None else ():
            warn(f"feature {name!r} is left out: no trace holds {dtypes[name]!r}.", UserWarning)
        usual = [name for name in others if name not in (*_IMPLIED, *unheld)]
        paths = {name: datasets.path_of(name, "observation.", _RENAMED) for name in dtypes}
        self._paths = choice.among(paths, cameras, usual, root)
        names = [name for name in self._paths if name in others]
        with blaming(meta.root / "meta/info.json"):
            for name in (x for x in names if dtypes[x] not in (*np.sctypeDict, "string", "object")):
                raise SchemaError(f"no trace holds {name!r}, of {dtypes[name]!r}. Pass features=.")
            self._cameras = {x: Camera(x, meta, decode) for x in self._paths if x in cameras}

        self._terminal = next((x for x in _TERMINAL if x.keys() <= set(others)), {})
        if choice.terminated is not None:
            named = chosen("terminated", choice.terminated or (), others, root)
            self._terminal = dict.fromkeys(named, True)
        self._columns = {*names, *self._terminal, *(x for x in _PLACES if x in others)}
        self._files: dict[pathlib.Path, _File] = {}
        self._kept_bytes, self._texts = 0, set(meta.tasks.values())

    def episodes(self, transitions: bool) -> Iterator[Recording]:
        """Each with its files checked, and no video decoded yet."""
        meta = self._meta
        if transitions and self._terminal is _TERMINAL[-1]:
            raise SchemaError(
                f"{meta.root} has 'next.done', which LeRobot also sets at a time limit, and "
                "nothing that tells the two apart. Pass terminated='next.done' if each is a true "
                "terminal state, terminated=False if none is, or another feature that marks them."
            )
        for index in tqdm(self._indices, unit="episode", delay=1, leave=False):
            entry = meta.episodes[index]
            path, file = self._find(index, entry)
            source, rows = f"episode {index} of {path}", file.rows.get(index, slice(0, 0))
            columns = {name: column[rows] for name, column in file.columns.items()}
            with blaming(source):
                _check_entry(entry, columns)
                if not entry.length:
                    continue
                if "task_index" in self._paths:
                    columns["task_index"] = self._tasks(columns["task_index"].tolist(), entry)
            times = columns.get("timestamp", np.arange(entry.length) / meta.fps)
            pictures = {
                self._paths[name]: camera.pictures(index, path, file.places[rows], times)
                for name, camera in self._cameras.items()
            }
            arrays = {x: columns[name] for name, x in self._paths.items() if x not in pictures}
            flags = datasets.ends(file.terminal[rows], transitions)
            yield Recording(source, arrays, pictures, *flags)
        meta.check_total("frames", sum(entry.length for entry in meta.episodes.values()))

    def _find(self, index: int, entry: Entry) -> tuple[pathlib.Path, _File]:
        """The file that has an episode's rows, or else the one that should."""
        listed = self._file(entry.data[0], index)
        for path in entry.data[1:] if index not in listed.rows else ():
            if path.exists() and index in self._file(path, index).rows:
                return path, self._file(path, index)
        return entry.data[0], listed

    def _file(self, path: pathlib.Path, index: int) -> _File:
        if path in self._files:
            return self._files[path]
        with blaming(f"episode {index} of {path}"):
            table = read_table(path, self._columns.__contains__)
            for name in self._columns - set(table.column_names):
                raise SchemaError(f"info.json has the feature {name!r}, but this file does not.")
            places, rows = self._sorted(table["episode_index"].to_numpy())
            if not np.array_equal(places, np.arange(len(table))):
                table = table.take(places)
        try:
            columns, terminal = self._parsed(table)
        except ValueError:  # which is said again, of the first episode that has the fault
            for each, part in rows.items():
                with blaming(f"episode {each} of {path}"):
                    self._parsed(table[part])
            raise
        if self._kept_bytes > _KEPT_BYTES:
            self._files.popitem()
        self._kept_bytes += table.nbytes
        self._files[path] = _File(rows, places, columns, terminal)
        return self._files[path]

    def _sorted(self, owners: NDArray[Any]) -> tuple[NDArray[np.int64], dict[int, slice]]:
        """The rows of the chosen episodes, one episode after another, and where each lies."""
        indices, counts = np.unique(owners, return_counts=True)
        rows, low = {}, 0
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
            if index not in self._meta.episodes:
                raise SchemaError(f"the file has rows of episode {index}, which is not listed.")
            if index in self._indices:
                rows[index], low = slice(low, low + count), low + count
        order = np.argsort(owners, kind="stable")
        return order[np.repeat([index in rows for index in indices.tolist()], counts)], rows

    def _parsed(self, table: Any) -> tuple[dict[str, NDArray[Any]], NDArray[np.bool_]]:
        """Its arrays, and which rows are terminal."""
        columns = {x: _array(table[x], x, self._meta.features[x]) for x in self._columns}
        for name in [name for name in _PLACES[1:] if name in columns][:1]:
            if ((np.diff(columns[name]) <= 0) & (np.diff(columns["episode_index"]) == 0)).any():
                raise SchemaError(f"its rows are not in the order of their {name!r}.")
        terminal = np.full(len(table), bool(self._terminal))
        for name, flag in self._terminal.items():
            terminal &= (columns[name].reshape(len(table)) != 0) == flag
        return columns, terminal

    def _tasks(self, indices: list[int], entry: Entry) -> NDArray[Any]:
        tasks = self._meta.tasks
        for index in set(indices):
            if (task := tasks.get(index)) is None:
                raise SchemaError(f"it has the task_index {index}, which is not listed.")
            # One that the table of tasks lacks was only reworded there.
            if entry.tasks and task not in entry.tasks and self._texts >= set(entry.tasks):
                raise SchemaError(f"its task is {task!r}, but it is listed with {entry.tasks}.")
        return _text([tasks[index] for index in indices])


def _check_entry(entry: Entry, columns: dict[str, Any]) -> None:
    if (count := len(columns["episode_index"])) != entry.length:
        raise SchemaError(f"it has {count} rows, but the metadata says {entry.length}.")
    if count and entry.indices and "index" in columns:
        found = int(columns["index"][0]), int(columns["index"][-1]) + 1
        if found != entry.indices:
            raise SchemaError(
                f"its 'index' runs over {found}, but dataset_from_index and dataset_to_index are "
                f"{entry.indices}."
            )


def _array(column: Any, name: str, feature: dict[str, Any]) -> NDArray[Any]:
    """A column of lists of lists as one array, without a Python object for each number."""
    values, shape = column.combine_chunks(), [len(column)]
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while hasattr(values.type, "value_type") and not values.null_count:
        lengths = sorted(values.value_lengths().unique().to_pylist())
        if len(lengths) > 1:
            raise SchemaError(f"feature {name!r} has rows of the lengths {lengths}.")
        values, shape = values.flatten(), shape + lengths
    if values.null_count:
        raise SchemaError(f"feature {name!r} has empty values.")
    if not len(column):
        return np.zeros(0)
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if feature["dtype"] == "string":
        return _text(array.ravel().tolist()).reshape(shape)
    due = () if feature["shape"] == (1,) else feature["shape"]
    dtype = array.dtype if feature["dtype"] == "object" else feature["dtype"]  # as GR00T's kin say
    if array.shape[1:] == due and array.dtype == dtype:
        return array
    return backstage.exact_copy(array, Trace(due, dtype), (name,), (len(column),))


def _text(texts: list[str]) -> NDArray[Any]:
    """As wide as `add_episode` makes text, so that a longer one may follow."""
    return np.array(texts, backstage.text_of(max(map(len, texts), default=0)))
