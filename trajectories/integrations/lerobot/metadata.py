"""What a dataset's `meta` folder says, in the same form for every version."""

import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from ... import SchemaError
from ..._util import checks
from .._datasets import blaming, downloaded

VERSIONS = ("v2.0", "v2.1", "v3.0")


class Entry(NamedTuple):
    """What is said of an episode. The last two may be left unsaid."""

    length: int
    data: list[Path]  # its file, and the next one, where LeRobot 0.4's converter may have put it
    videos: dict[str, tuple[Path, float, float]]  # each camera's file, begin and end in seconds
    indices: tuple[int, int] | None  # `dataset_from_index` and `dataset_to_index`
    tasks: Any


class Metadata:
    """`fps`, the `features` by name, the `tasks` by index and an `Entry` for each of `episodes`."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise FileNotFoundError(
                f"{root} is no folder, and nothing is downloaded. For a dataset on the Hugging "
                f"Face Hub, run `hf download {root.as_posix()} --repo-type dataset --local-dir "
                "FOLDER`, and pass that folder."
            )
        self.root = root
        with blaming(path := root / "meta/info.json"):
            self._info = info = json.loads(_text(path))
            if (kind := info.get("storage_format") or "lerobot") != "lerobot":
                raise SchemaError(f"this is a {kind.title()} dataset, but only parquet is read.")
            if (version := info["codebase_version"]) not in VERSIONS:
                raise SchemaError(f"its version is {version!r}, but only {VERSIONS} can be read.")
            self.fps = checks.number("fps", info["fps"], low=1e-3)
            self.features = {
                name: {**x, "dtype": x["dtype"], "shape": tuple(x["shape"])}
                for name, x in info["features"].items()
            }
            self._old = version != "v3.0"
            self._chunk = checks.integer("chunks_size", info.get("chunks_size", 1000))

        self.tasks: dict[int, str] = {}
        for source, row in _rows(root / "meta" / ("tasks.jsonl" if self._old else "tasks.parquet")):
            with blaming(source):  # the second is pandas' name for an index that has none
                task = row["task" if "task" in row or self._old else "__index_level_0__"]
                if not isinstance(task, str):
                    raise SchemaError(f"a task must be text, but got {task!r}.")
                index = checks.integer("task_index", row["task_index"], least=0)
                if self.tasks.setdefault(index, task) != task:
                    raise SchemaError(f"the task_index {index} is listed twice.")
        self.check_total("tasks", len(self.tasks))

        episodes, listing = {}, root / "meta" / ("episodes.jsonl" if self._old else "episodes")
        for path in [listing] if self._old else sorted(listing.glob("*/[!.]*.parquet")):
            for source, row in _rows(path):
                with blaming(source):
                    index = checks.integer("episode_index", row["episode_index"], least=0)
                with blaming(f"episode {index} of {source}"):
                    if index in episodes:
                        raise SchemaError("it is listed twice.")
                    episodes[index] = self._entry(index, row)
        self.check_total("episodes", len(episodes))
        self.episodes = dict(sorted(episodes.items()))

    def check_total(self, what: str, count: int) -> None:
        if (total := self._info.get(f"total_{what}", count)) != count:
            raise SchemaError(f"{self.root} has {count} {what}, but info.json has {total} in all.")

    def _entry(self, index: int, row: dict[str, Any]) -> Entry:
        def file(template: str, prefix: str, later: int = 0, **fields: Any) -> Path:
            if self._old:
                fields |= {"episode_index": index, "episode_chunk": index // self._chunk}
            else:
                chunk, number = row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"] + later
                if later and number == self._chunk:
                    chunk, number = chunk + 1, 0
                fields |= {"chunk_index": chunk, "file_index": number}
            return _filled(self.root, template, self._info[template], **fields)

        videos = {}
        for name in (name for name, x in self.features.items() if x["dtype"] == "video"):
            prefix, begin, end = f"videos/{name}", 0.0, math.inf
            if not self._old:
                begin = checks.number("from_timestamp", row[f"{prefix}/from_timestamp"])
                end = checks.number("to_timestamp", row[f"{prefix}/to_timestamp"], low=begin)
            videos[name] = (file("video_path", prefix, video_key=name), begin, end)
        data = [file("data_path", "data", later) for later in ((0,) if self._old else (0, 1))]
        indices = None
        if "dataset_from_index" in row:
            indices = row["dataset_from_index"], row["dataset_to_index"]
        length = checks.integer("length", row["length"], least=0)
        return Entry(length, data, videos, indices, row.get("tasks"))


@functools.lru_cache(64)
def _filled(root: Path, name: str, template: str, **fields: Any) -> Path:
    """`str.format` would let a template reach into objects.

    The text is checked and not the place, since a download's files may be links into a cache.
    """

    def fill(field: re.Match[str]) -> str:
        return format(fields[field[1]], field[2] or "") if field[1] in fields else field[0]

    text = re.sub(r"\{(\w+)(?::(0?\d?d))?\}", fill, template)
    path = PureWindowsPath(text)  # which knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts or "{" in text:
        raise SchemaError(
            f"{name} of info.json must lead to a file inside the dataset's folder, by the fields "
            f"{list(fields)}, but {template!r} gives {text!r}."
        )
    return root / text


def _text(path: Path) -> str:
    return Path(downloaded(path)).read_text(encoding="utf-8-sig")


def read_table(path: Path, wanted: Callable[[str], bool]) -> Any:
    """The wanted columns of a parquet file, whose checksums are verified if it has any."""
    with pq.ParquetFile(downloaded(path), page_checksum_verification=True) as file:
        return file.read(list(filter(wanted, file.schema_arrow.names)), use_threads=False)


def _rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each with where it stands."""
    with blaming(path):
        if path.suffix == ".parquet":
            table = read_table(path, lambda name: not name.startswith("stats/"))
            return [(str(path), row) for row in table.to_pylist()]
        rows = []
        for number, line in enumerate(_text(path).split("\n"), 1):
            if line.strip():
                with blaming(f"line {number}"):
                    rows.append((f"{path}, line {number}", json.loads(line)))
        return rows
