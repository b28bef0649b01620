"""What a dataset's `meta` folder says, in the same form for every version."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from ..._util import checks
from ...errors import SchemaError
from ...traces.datasets import blaming, downloaded

VERSIONS = ("v2.0", "v2.1", "v3.0")


class Entry(NamedTuple):
    """Where an episode is: its rows, and for each video its file, begin and end in seconds."""

    length: int
    data: Path
    videos: dict[str, tuple[Path, float, float]]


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
            if (version := info["codebase_version"]) not in VERSIONS:
                raise SchemaError(f"its version is {version!r}, but only {VERSIONS} can be read.")
            self.fps = checks.number("fps", info["fps"], low=1e-3)
            self.features = {
                name: {**x, "dtype": x["dtype"], "shape": tuple(x["shape"])}
                for name, x in info["features"].items()
            }
            total, self._old = info["total_episodes"], version != "v3.0"
            self._chunk = checks.integer("chunks_size", info["chunks_size"]) if self._old else 1

        self.tasks: dict[int, str] = {}
        for source, row in _rows(root / "meta" / ("tasks.jsonl" if self._old else "tasks.parquet")):
            with blaming(source):  # the second is pandas' name for an index that has none
                task = row["task" if "task" in row or self._old else "__index_level_0__"]
                if not isinstance(task, str):
                    raise SchemaError(f"a task must be text, but got {task!r}.")
                self.tasks[row["task_index"]] = task

        episodes, listing = {}, root / "meta" / ("episodes.jsonl" if self._old else "episodes")
        for path in [listing] if self._old else sorted(listing.glob("*/[!.]*.parquet")):
            for source, row in _rows(path):
                with blaming(source):
                    index = checks.integer("episode_index", row["episode_index"], least=0)
                with blaming(f"episode {index} of {source}"):
                    if index in episodes:
                        raise SchemaError("it is listed twice.")
                    episodes[index] = self._entry(index, row)
        if len(episodes) != total:
            raise SchemaError(f"{listing} has {len(episodes)} episodes, but info.json has {total}.")
        self.episodes = dict(sorted(episodes.items()))

    def _entry(self, index: int, row: dict[str, Any]) -> Entry:
        def file(template: str, prefix: str, **fields: Any) -> Path:
            if self._old:
                fields |= {"episode_index": index, "episode_chunk": index // self._chunk}
            else:
                fields |= {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
            return self.root / _filled(template, self._info[template], fields)

        videos = {}
        for name in (name for name, x in self.features.items() if x["dtype"] == "video"):
            prefix = f"videos/{name}"
            times = [] if self._old else [row[f"{prefix}/{x}_timestamp"] for x in ("from", "to")]
            begin, end = map(float, times or (0, "inf"))
            videos[name] = (file("video_path", prefix, video_key=name), begin, end)
        length = checks.integer("length", row["length"], least=0)
        return Entry(length, file("data_path", "data"), videos)


def _filled(name: str, template: str, fields: dict[str, Any]) -> str:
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
    return text


def _text(path: Path) -> str:
    return Path(downloaded(path)).read_text(encoding="utf-8-sig")


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with where it stands."""
    with blaming(path):
        if path.suffix == ".parquet":
            with pq.ParquetFile(downloaded(path)) as file:
                names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                rows = [(str(path), row) for row in file.read(names).to_pylist()]
        else:
            rows = []
            for number, line in enumerate(_text(path).split("\n"), 1):
                with blaming(f"line {number}"):
                    rows += [(f"{path}, line {number}", json.loads(line))] if line.strip() else []
    return iter(rows)
