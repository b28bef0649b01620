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
from .._util.trees import Path
from . import _datasets as datasets
from ._datasets import Episode, Pictures, blaming, chosen

with needs("robomimic"):
    import h5py
    from tqdm import tqdm

__all__ = ["load_dataset"]

_RENAMED = {"obs": "state", "actions": "action", "rewards": "reward"}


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

    `obs/X` is `state["X"]`, with pictures channels first, and an `obs` of one array is `state`.
    `actions` is `action`, `rewards` is `reward`, and the N of `demo_N` is `episode_index`. With
    `transitions=True`, a demo's final state comes from `next_obs` where there is one.

    Args:
        split: the name of a mask, such as "train".
        episodes: the N of the demos to read.
        features: the arrays to read beside the cameras, such as "actions" and "obs/eef_pos". By
            default, all of `obs` and each array that every demo has for its steps, but `dones`
            and the simulator's `states`.
        terminated: the array that is not zero on terminal steps, an attribute that says so of the
            last, or False for none. By default `dones`, or else Isaac Lab's `success`.

    The other arguments, and the errors, are those of `integrations.lerobot.load_dataset`.
    """
    with opened(path, split, episodes, cameras, features, terminated) as source:
        return datasets.load(source, into, size, jpeg, directory, transitions)


@contextlib.contextmanager
def opened(
    path: Any,
    split: Any = None,
    episodes: Any = None,
    cameras: Any = None,
    features: Any = None,
    terminated: Any = None,
) -> Iterator[datasets.Source]:
    datasets.check_terminated(terminated)
    path = os.path.expanduser(path)
    with blaming(path):
        file = h5py.File(datasets.downloaded(path), "r")
    with file:
        with blaming(path):
            demos = _demos(file, split)
        demos = {index: demos[index] for index in chosen("episodes", episodes, demos, path)}
        demos = {index: demo for index, demo in demos.items() if not _has_no_step(demo)}
        first: Any = next(iter(demos.values()), {})
        arrays = dict(_under(first, first))
        seen = {_path_of(x)[-1]: x for x in arrays if _is_seen(x) and _channels(arrays[x])}
        unseen = {seen[key] for key in seen.keys() - chosen("cameras", cameras, seen, path)}
        if features is None:
            everywhere = set(first).intersection(*demos.values()) - {"states", "dones", "next_obs"}
            further = (
                x for x in sorted(everywhere & arrays.keys()) if _has_steps(arrays[x], first)
            )
            names = list(dict.fromkeys([*_RENAMED, *further]))
        else:
            paths = {name: _path_of(name) for name in arrays}
            names = [*datasets.chosen_features(features, paths, path), *seen.values()]

        def source(transitions: bool) -> Iterator[Episode]:
            for index, demo in tqdm(demos.items(), unit="demo", delay=1, leave=False):
                with blaming(where := f"episode {index} ({demo.name[6:]}) of {path}"):
                    read = {name: x for name, x in _under(demo, names) if name not in unseen}
                    episode = _episode(demo, index, where, read, terminated, transitions)
                yield episode

        yield source


def _is_seen(name: str) -> bool:
    return name.partition("/")[0] == "obs"


def _path_of(name: str) -> Path:
    if name.startswith("obs/"):
        return ("state", name.removeprefix("obs/"))
    return (_RENAMED.get(name, datasets.trace_name(name)),)


def _has_steps(array: Any, demo: Any) -> bool:
    return array.dtype.kind in "biuf" and array.shape[:1] == (len(demo.get("actions", ())),)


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
    steps = len(demo.get("actions", ())) or demo.attrs.get("num_samples", "obs" in demo)
    return not steps


def _under(group: Any, names: Iterable[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays that have these names or lie in such groups, each with its path."""
    for name in names:
        if isinstance(value := group.get(name), h5py.Group):
            yield from _under(value, value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value


def _episode(
    demo: Any, index: int, source: str, read: dict[str, Any], terminated: Any, transitions: bool
) -> Episode:
    if "actions" not in demo:
        raise SchemaError(f"it has {list(demo)}, but no 'actions'.")
    length = int(demo.attrs.get("num_samples", len(demo["actions"])))
    seen = [name for name in read if _is_seen(name)]
    later = dict(_under(demo, [f"next_{name}" for name in seen]))
    final = transitions and len(later) == len(seen) > 0
    for name, array in (read | later).items():
        due = (length, *read.get(name.removeprefix("next_"), array).shape[1:])
        if array.shape != due:
            raise SchemaError(f"{name!r} has shape {array.shape}, but {length} steps need {due}.")

    paths = {name: _path_of(name) for name in read}
    datasets.check_paths(paths)
    flags = datasets.ends(_terminal(demo, terminated, length), transitions)
    episode = Episode(source, {}, {}, *flags, final)
    for name, array in read.items():
        parts = [array, later[f"next_{name}"][-1:]] if final and name in seen else [array]
        if name in seen and (axis := _channels(array)):
            channels, *sides = np.roll(array.shape[1:], 1 if axis == 3 else 0)
            trace, numbers = Trace((channels, *sides), array.dtype), np.arange(length + final)
            is_colour = datasets.is_colour(name, channels)
            frames = partial(_frames, parts, axis, trace)
            episode.pictures[paths[name]] = Pictures(source, trace, is_colour, frames, numbers)
        else:
            episode.arrays[paths[name]] = np.concatenate([part[:] for part in parts])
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
