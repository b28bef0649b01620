"""Reading the HDF5 demonstrations of robomimic and Isaac Lab. It needs the `robomimic` extra."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import SchemaError, Trace
from .._util.extras import needs
from . import _datasets as datasets
from ._datasets import Choice, Pictures, Recording, blaming, chosen

with needs("robomimic"):
    import h5py
    from tqdm import tqdm

__all__ = ["load_dataset"]

_RENAMED = {"obs": "state", "actions": "action", "rewards": "reward"}
_path_of = partial(datasets.path_of, observed="obs/", renamed=_RENAMED)


def load_dataset(
    path: str | os.PathLike[str],
    into: Any = None,
    *,
    split: str | None = None,
    episodes: Iterable[int] | None = None,
    cameras: Iterable[str] | None = None,
    features: Iterable[str] | None = None,
    terminated: str | bool | None = None,
    size: tuple[int, int] | None = None,
    jpeg: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    transitions: bool = False,
) -> Any:
    """The demos of a file as traces, each an episode.

    `obs/X` is `state["X"]`, `actions` is `action` and `rewards` is `reward`. The arguments that are
    not listed here, and the errors, are those of `integrations.lerobot.load_dataset`.

    Args:
        split: the name of a mask, such as "train".
        episodes: the N of each `demo_N` to read, which is its `episode_index`.
        features: the arrays to read beside the cameras, such as "actions" and "obs/eef_pos". By
            default, all of `obs` and each array that every demo has for its steps, but `dones`
            and the simulator's `states`.
        terminated: the array that is not zero on terminal steps, an attribute that says so of the
            last, or False for none. By default `dones`, or else Isaac Lab's `success`.
    """
    with opened(path, Choice(episodes, cameras, features, terminated), split) as source:
        return datasets.load(source, into, size, jpeg, directory, transitions)


@contextlib.contextmanager
def opened(path: Any, choice: Choice, split: Any = None) -> Iterator[datasets.Source]:
    with blaming(path := os.path.expanduser(path)):
        file = h5py.File(datasets.downloaded(path), "r")
    with file:
        with blaming(path):
            demos = _demos(file, split)
        demos = {index: demos[index] for index in chosen("episodes", choice.episodes, demos, path)}
        demos = {index: demo for index, demo in demos.items() if not _has_no_step(demo)}
        first: Any = next(iter(demos.values()), {})
        arrays, rows = dict(_under(first, first)), (len(first.get("actions", ())),)
        cameras = [x for x in arrays if _path_of(x)[0] == "state" and _channels(arrays[x])]
        shared = set(first).intersection(*demos.values()) - {"states", "dones", "next_obs"}
        further = [x for x in arrays if x in shared and arrays[x].shape[:1] == rows]
        usual = [x for x in further if arrays[x].dtype.kind in "biuf" and x not in cameras]
        picked = choice.among({x: _path_of(x) for x in arrays}, cameras, usual, path)
        # Whole groups are read, so that an array which only some demos have is noticed.
        names = [*(_RENAMED if choice.features is None else ()), *picked]
        unseen = set(cameras) - picked.keys()

        def source(transitions: bool) -> Iterator[Recording]:
            for index, demo in tqdm(demos.items(), unit="demo", delay=1, leave=False):
                with blaming(where := f"episode {index} ({demo.name[6:]}) of {path}"):
                    read = {name: x for name, x in _under(demo, names) if name not in unseen}
                    episode = _episode(demo, index, where, read, choice.terminated, transitions)
                yield episode

        yield source


def _demos(file: Any, split: Any) -> dict[int, Any]:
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
    numbered = sorted((int(x[5:]), x) for x in names if re.fullmatch(r"demo_\d+", x))
    return {index: file["data"][name] for index, name in numbered}


def _has_no_step(demo: Any) -> bool:
    """Isaac Lab writes such a demo when a recording ends just after a reset."""
    return not (len(demo.get("actions", ())) or demo.attrs.get("num_samples", "obs" in demo))


def _under(group: Any, names: Iterable[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays that have these names or lie in such groups, each with its path."""
    for name in names:
        if isinstance(value := group.get(name), h5py.Group):
            yield from _under(value, value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value


def _episode(
    demo: Any, index: int, source: str, read: dict[str, Any], terminated: Any, transitions: bool
) -> Recording:
    if "actions" not in demo:
        raise SchemaError(f"it has {list(demo)}, but no 'actions'.")
    length = int(demo.attrs.get("num_samples", len(demo["actions"])))
    seen = [name for name in read if _path_of(name)[0] == "state"]
    later = dict(_under(demo, [f"next_{name}" for name in seen]))
    final = transitions and len(later) == len(seen) > 0
    for name, array in (read | later).items():
        due = (length, *read.get(name.removeprefix("next_"), array).shape[1:])
        if array.shape != due:
            raise SchemaError(f"{name!r} has shape {array.shape}, but {length} steps need {due}.")

    flags = datasets.ends(_terminal(demo, terminated, length), transitions)
    episode = Recording(source, {}, {}, *flags, final)
    for name, array in read.items():
        parts = [array, later[f"next_{name}"][-1:]] if final and name in seen else [array]
        if name in seen and (axis := _channels(array)):
            channels, *sides = np.roll(array.shape[1:], 1 if axis == 3 else 0)
            trace, numbers = Trace((channels, *sides), array.dtype), np.arange(length + final)
            is_colour = datasets.is_colour(name, channels)
            frames = partial(_frames, parts, axis, trace)
            episode.pictures[_path_of(name)] = Pictures(source, trace, is_colour, frames, numbers)
        else:
            episode.arrays[_path_of(name)] = np.concatenate([part[:] for part in parts])
    episode.arrays.setdefault(("episode_index",), np.full(length, index, np.int64))
    return episode


def _terminal(demo: Any, name: Any, length: int) -> datasets.Flags:
    if name is None:
        name = "dones" if "dones" in demo else "success" in demo.attrs and "success"
    if name is False:
        return np.zeros(length, bool)
    if name not in demo:
        return (np.arange(length) == length - 1) & bool(demo.attrs[name])
    if demo[name].shape not in ((length,), (length, 1)):
        raise SchemaError(f"{name!r} has shape {demo[name].shape}, not a flag for {length} steps.")
    return demo[name][:].reshape(length) != 0


def _channels(array: Any) -> int | None:
    """The axis of a camera's channels, or None for any other array.

    Floats may be depth, but small arrays of them, such as two hands' points, are no picture.
    """
    for axis in (3, 1) if array.ndim == 4 else ():
        channels, sides = array.shape[axis], np.delete(array.shape, [0, axis])
        if channels in (1, 3, 4) and (array.dtype == np.uint8 or channels == 1 or min(sides) >= 32):
            return axis
    return None


def _frames(parts: list[Any], axis: int, trace: Trace, numbers: Any) -> Iterator[Any]:
    span = 1 + datasets.PIECE_BYTES // trace.nbytes
    for part in parts:
        for low in range(0, len(part), span):
            yield from np.moveaxis(part[low : low + span], axis, 3)
