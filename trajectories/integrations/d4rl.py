"""Reading datasets of flat arrays, as D4RL has them. HDF5 files need the `d4rl` extra."""

import contextlib
import functools
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .. import SchemaError, Trace
from .._util.arrays import differs
from .._util.extras import needs
from .._util.trees import Path, label, leaves
from ..traces import backstage
from . import _datasets as datasets

__all__ = ["load_dataset"]

_NEEDED = ("observations", "actions", "rewards", "terminals", "timeouts")
_TRACES = {"observations": "state", "actions": "action", "rewards": "reward"}
_TRACES |= {"next_observations": "next_state"}
_NO_TIMEOUTS = """
If 'terminals' has every end of an episode, and each is a true one, add timeouts that are all False.
If episodes also end at a time limit, add timeouts that are True on those steps."""
_ONLY_ENDS = """
If 'terminals' marks each episode's last observation, as in OGBench, those steps are not terminal:
    data = dict(data)  # or dict(np.load(path))
    data["timeouts"], data["terminals"] = data["terminals"], np.zeros_like(data["terminals"])
    data.setdefault("rewards", np.zeros(len(data["terminals"]), np.float32))"""


def load_dataset(source: str | os.PathLike[str] | Mapping[str, Any], into: Any = None) -> Any:
    """The `observations`, `actions`, `rewards`, `terminals` and `timeouts` of a dataset, as traces.

    Without `next_observations`, a next state is the following row of the same episode, by the rule
    of `add_episode`. With them, every step is kept and `timeouts` may be missing: a step is then
    truncated if the next row does not follow from it. The arrays are read in pieces, all are
    checked before a step is stored, and nothing is unpickled.

    Args:
        source: the path of an HDF5 or npz file, or a mapping of arrays. Other arrays are ignored.
        into: traces or a trajectory without `num_envs`, or one stream of either. By default, new
            traces that hold exactly the dataset, in its own dtypes. With `transitions=False` they
            get every row as a step.

    Returns:
        `into`, or the new traces.

    Raises:
        SchemaError: if an array is missing, short or malformed, or does not fit `into`.
        ValueError: if `into` is too small. It gives the capacity that would do.
    """
    if getattr(into, "num_envs", getattr(backstage.traces_of(into), "num_envs", None)):
        raise TypeError(
            "into must be traces or a Trajectory without num_envs, or a .stream(index) of either, "
            f"but got {into!r}."
        )
    with _opened(source) as found:
        name = "the dataset" if found is source else str(source)

        @functools.cache
        def rows(transitions: bool) -> list[datasets.Recording]:
            with datasets.blaming(name):
                return [_rows(name, _choose(found), transitions)]

        return datasets.load(rows, into, transitions=into is None)


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Mapping[str, Any]]:
    """A mapping of arrays that are read only as they are sliced."""
    if isinstance(source, Mapping):
        yield source
        return
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a mapping of arrays, but got {source!r:.200}.")
    with contextlib.ExitStack() as stack:
        if stack.enter_context(open(source, "rb")).read(2) == b"PK":
            archive = stack.enter_context(zipfile.ZipFile(source))
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            yield {
                name: _Npy(name, stack.enter_context(archive.open(members[name])))
                for name in members.keys() & {*_NEEDED, *_TRACES}
            }
            return
        with needs("d4rl"):
            import h5py
        if not h5py.is_hdf5(source):
            raise ValueError(f"{os.fspath(source)!r} is neither an HDF5 nor an npz file.")
        yield stack.enter_context(h5py.File(source, "r"))


class _Npy:
    """One array of an npz file. It is quick to read from front to back."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        old = npy.read_magic(file) == (1, 0)
        read_header: Any = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise SchemaError(f"array {name!r} holds pickled objects, which are never loaded.")
        self._name, self._file, self._begin = name, file, file.tell()

    def __getitem__(self, rows: slice) -> Any:
        low, high, _ = rows.indices(self.shape[0])
        if self._by_columns:  # no row lies in one place
            return self._read(0, self.shape[0]).reshape(self.shape, order="F")[rows].copy()
        return self._read(low, high).reshape(high - low, *self.shape[1:])

    def _read(self, low: int, high: int) -> Any:
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._begin + low * width)
        if len(data := self._file.read((high - low) * width)) < (high - low) * width:
            raise SchemaError(f"array {self._name!r} has fewer bytes than its shape {self.shape}.")
        return np.frombuffer(data, self.dtype)


def _choose(found: Mapping[str, Any]) -> dict[Path, Any]:
    """The arrays that are read, with their lengths checked."""
    names = [name for name in (*_NEEDED, "next_observations") if name in found]
    for name in _NEEDED:
        if name not in names and not (name == "timeouts" and "next_observations" in names):
            message = f"array {name!r} is missing. Of those that are read, got {names}."
            if name == "timeouts":
                message += _NO_TIMEOUTS
            if name in ("rewards", "timeouts") and "terminals" in names and "timeouts" not in names:
                message += _ONLY_ENDS
            raise SchemaError(message)

    given = leaves({name: found[name] for name in names})
    arrays = {path: x if hasattr(x, "shape") else backstage.numbers(x, path) for path, x in given}
    shapes = {path: tuple(array.shape) for path, array in arrays.items()}
    longest = max(shapes, key=lambda path: shapes[path][:1])
    for path, shape in shapes.items():
        if not shape or shape[0] != shapes[longest][0]:
            raise SchemaError(
                f"array {label(path)} has shape {shape}, but {label(longest)} has shape "
                f"{shapes[longest]}. Each needs one row a step."
            )
    now = {path[1:]: shape for path, shape in shapes.items() if path[0] == "observations"}
    then = {path[1:]: shape for path, shape in shapes.items() if path[0] == "next_observations"}
    if then and then != now:
        raise SchemaError(
            f"array 'next_observations' needs the parts and shapes of 'observations', "
            f"{[*now.values()]}, but has {[*then.values()]}."
        )
    return arrays


def _rows(source: str, arrays: dict[Path, Any], transitions: bool) -> datasets.Recording:
    """The whole dataset, with the flags that part it."""
    count, flags = arrays["terminals",].shape[0], {}
    for path in arrays.keys() & {("terminals",), ("timeouts",)}:
        flags[path[0]] = backstage.exact_copy(arrays[path][:], Trace((), "bool"), path, (count,))
    jumps = np.zeros(count, bool)
    for path in (path for path in arrays if path[0] == "next_observations"):
        later, now = arrays[path], arrays["observations", *path[1:]]
        span = 1 + datasets.PIECE_BYTES // (16 * math.prod(now.shape[1:]))
        for low in range(0, count - 1, span):
            high = min(low + span, count - 1)
            following = backstage.numbers(now[low + 1 : high + 1], path)
            jumps[low:high] |= differs(backstage.numbers(later[low:high], path), following)
    terminated, truncated = flags["terminals"], flags.get("timeouts", np.zeros(count, bool))
    if not (transitions and "timeouts" in flags):  # or else the traces report the jumps themselves
        truncated = truncated | (jumps & ~terminated)
    last = terminated | truncated | jumps | (np.arange(count) == count - 1)
    named = {(_TRACES[x[0]], *x[1:]): arrays[x] for x in arrays if x[0] in _TRACES}
    return datasets.Recording(source, named, {}, terminated, truncated, last)
