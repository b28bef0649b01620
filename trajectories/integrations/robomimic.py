"""Reading the HDF5 demonstrations of robomimic and Isaac Lab. It needs the `robomimic` extra."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .._util.extras import needs
from .._util.trees import Path
from ..errors import SchemaError
from ..traces.storage.schema import Trace

with needs("robomimic"):
    import h5py

    from ..traces.datasets import Episode, Pictures, blaming, chosen, downloaded, load

__all__ = ["load_dataset"]


def load_dataset(
    path: str | os.PathLike[str],
    into: Any = None,
    *,
    split: str | None = None,
    episodes: Iterable[int] | None = None,
    cameras: Iterable[str] | None = None,
    size: tuple[int, int] | None = None,
    jpeg: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    transitions: bool = False,
) -> Any:
    """The demos of a file as traces, each an episode.

    `obs/X` is `state["X"]`, with pictures channels first. `actions` is `action`, `rewards` is
    `reward`, and the N of `demo_N` is `episode_index`. A demo is terminated if the last of its
    `dones` is set, and otherwise truncated. With `transitions=True`, its final state comes from
    `next_obs` where there is one.

    `split` names a mask, such as "train". `episodes` lists the N of the demos to read. The other
    arguments, and the errors, are those of `trajectories.integrations.lerobot.load_dataset`.
    """
    with opened(path, split, episodes, cameras) as found:
        return load(found, into, size, jpeg, directory, transitions)


@contextlib.contextmanager
def opened(
    path: Any, split: Any = None, episodes: Any = None, cameras: Any = None
) -> Iterator[list[Episode]]:
    """Its episodes, with their shapes checked and no picture read."""
    path = os.path.expanduser(path)
    with blaming(path):
        file = h5py.File(downloaded(path), "r")
    with file:
        with blaming(path):
            if "data" not in file:
                raise SchemaError(f"it has {list(file)}, but no group 'data' of demos.")
            names = set(file["data"])
            if split is not None:
                if split not in (masks := list(file.get("mask", ()))):
                    raise SchemaError(f"split= is {split!r}, but its masks are {masks}.")
                listed = set(file["mask"][split].asstr()[:])
                for name in listed - names:
                    raise SchemaError(f"mask {split!r} lists {name!r}, which is not in 'data'.")
                names = listed
        demos = {int(name[5:]): name for name in names if re.fullmatch(r"demo_\d+", name)}
        found = []
        for index in chosen("episodes", episodes, dict(sorted(demos.items())), path):
            with blaming(source := f"episode {index} ({demos[index]}) of {path}"):
                found.append(_episode(file["data"][demos[index]], index, source))
        there = {str(key[-1]): key for episode in found for key in episode.pictures}
        for name in there.keys() - chosen("cameras", cameras, there, path):
            for episode in found:
                episode.pictures.pop(there[name], None)
        yield found


def _episode(demo: Any, index: int, source: str) -> Episode:
    if "actions" not in demo:
        raise SchemaError(f"it has {list(demo)}, but no 'actions'.")
    length, parts = int(demo.attrs.get("num_samples", len(demo["actions"]))), [*_under(demo, "obs")]
    final = "next_obs" in demo and all(f"next_{name}" in demo for name in parts)
    plain = [name for name in ("actions", "rewards", "dones") if name in demo]
    for name in [*plain, *parts, *(f"next_{name}" for name in parts if final)]:
        if (shape := demo[name].shape) != (
            due := (length, *demo[name.removeprefix("next_")].shape[1:])
        ):
            raise SchemaError(f"{name!r} has shape {shape}, but {length} steps need {due}.")

    def read(name: str, low: int = 0, high: int = length + final) -> Any:
        rows = demo[name][low:high]
        return np.concatenate([rows, demo[f"next_{name}"][-1:]]) if high > length else rows

    def arrays() -> dict[Path, Any]:
        found: dict[Path, Any] = {
            ("state", name[4:]): read(name) for name in parts if not _is_picture(demo[name])
        }
        found |= {("action",): demo["actions"][:], ("episode_index",): np.full(length, index, "i8")}
        if "rewards" in demo:
            rewards = demo["rewards"][:]
            found["reward",] = rewards[:, 0] if rewards.shape[1:] == (1,) else rewards
        return found

    pictures: dict[Path, Pictures] = {
        ("state", x[4:]): Pictures(
            source, Trace(demo[x].shape[1:], demo[x].dtype), partial(read, x)
        )
        for x in parts
        if _is_picture(demo[x])
    }
    terminated = "dones" in demo and bool(demo["dones"][-1:].any())
    return Episode(source, length, terminated, arrays, pictures, final)


def _under(demo: Any, name: str) -> Iterator[str]:
    for part, value in demo.get(name, {}).items():
        is_group = isinstance(value, h5py.Group)
        yield from _under(demo, f"{name}/{part}") if is_group else [f"{name}/{part}"]


def _is_picture(array: Any) -> bool:
    """Floats may be depth, but small arrays of them, such as two hands' points, are no picture."""
    if array.ndim != 4 or array.shape[3] not in (1, 3, 4):
        return False
    return array.dtype == np.uint8 or array.shape[3] == 1 or min(array.shape[1:3]) >= 32
