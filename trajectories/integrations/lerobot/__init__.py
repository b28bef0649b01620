"""Reading LeRobot's datasets, without LeRobot. It needs the `lerobot` extra."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ..._util import checks
from ..._util.extras import needs
from .._datasets import Choice, Source, load

with needs("lerobot"):
    from .episodes import Folder

__all__ = ["load_dataset"]


def load_dataset(
    root: str | os.PathLike[str],
    into: Any = None,
    *,
    episodes: Iterable[int] | None = None,
    cameras: Iterable[str] | None = None,
    features: Iterable[str] | None = None,
    terminated: str | bool | None = None,
    size: tuple[int, int] | None = None,
    jpeg: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    transitions: bool = False,
    decode: bool = True,
) -> Any:
    """A local folder of version 2.0, 2.1 or 3.0, as traces.

    `observation.X` is `state["X"]`, `task_index` is `task` and `next.reward` is `reward`. The
    manual's page on robots has the rules for other names, for pictures and for terminal steps.

    Args:
        root: the folder that holds `meta`. Nothing is downloaded.
        into: traces, a trajectory or a stream of either, which then decide `jpeg`, `directory` and
            `transitions`. If they have a schema, only its traces are read. By default, new traces
            that hold exactly the dataset.
        episodes: the `episode_index` of those to read.
        cameras: the keys of `state` to decode, such as "images.wrist".
        features: those to read beside the cameras, by the dataset's names or the traces'.
        terminated: the feature that is not zero on terminal steps, or False for none.
        size: the height and width for every camera.
        jpeg: the quality at which to store colour pictures as JPEG. It needs the `jpeg` extra.
        directory: keep the steps on disk there, not in RAM.
        transitions: whether steps have a `next_state`, by the rule of `add_episode`.
        decode: with False, the pictures stay in their files, and a batch decodes what it needs.

    Returns:
        `into`, or the new traces.

    Raises:
        FileNotFoundError: if the folder or a file is missing.
        SchemaError: if a file is damaged, or disagrees with the metadata or with `into`. It names
            the file and the episode, and `into` has no step more or less than before.
        ValueError: if `into` is too small. It gives the capacity that would do.
        MemoryError: before any video is decoded, if the dataset cannot fit.
    """
    if not checks.flag("decode", decode) and any(x is not None for x in (into, jpeg, directory)):
        raise ValueError(
            "decode=False leaves the pictures in their files, so it takes no into=, jpeg= or "
            "directory=. Leave it out, or copy some episodes with extend_from."
        )
    folder = Folder(root, Choice(episodes, cameras, features, terminated), decode)
    cure = "decode=False to leave its pictures in their videos, "
    return load(folder.episodes, into, size, jpeg, directory, transitions, cure)


@contextlib.contextmanager
def opened(root: Any, choice: Choice) -> Iterator[Source]:
    yield Folder(root, choice).episodes
