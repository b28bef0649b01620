"""Reading datasets of flat arrays, as D4RL has them. HDF5 files need the `d4rl` extra."""

import contextlib
import itertools
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .._util.arrays import differs
from .._util.extras import needs
from .._util.trees import Path, indexed, label, leaves, map_leaves, walk
from ..errors import NotEnoughData, SchemaError
from ..traces.circular import CircularTraces, store_of
from ..traces.fitting import traces_of, warn_unless_they_fit
from ..traces.storage.schema import Trace
from ..traces.stream import owner_of
from ..traces.writing.values import convert, numbers

__all__ = ["load_dataset"]

_NEEDED = ("observations", "actions", "rewards", "terminals", "timeouts")
_PIECE_BYTES = 1 << 24
_NO_TIMEOUTS = """
If 'terminals' has every end of an episode, and each is a true one, add timeouts that are all False.
If episodes also end at a time limit, add timeouts that are True on those steps."""
_ONLY_ENDS = """
If 'terminals' marks each episode's last observation, as in OGBench, those steps are not terminal:
    data = dict(data)  # or dict(np.load(path))
    data["timeouts"], data["terminals"] = data["terminals"], np.zeros_like(data["terminals"])
    data.setdefault("rewards", np.zeros(len(data["terminals"]), np.float32))"""

Arrays = dict[str, Any]


def load_dataset(source: str | os.PathLike[str] | Mapping[str, Any], into: Any = None) -> Any:
    """The `observations`, `actions`, `rewards`, `terminals` and `timeouts` of a dataset, as traces.

    Without `next_observations`, a next state is the following row of the same episode. A terminal
    step needs none, and gets its own state. The last step of any other episode is left out, and
    the one before it bootstraps. With `next_observations`, every step is kept and `timeouts` may
    be missing: a step is then truncated if the next row does not follow from it.

    The arrays are read in pieces, and twice, so that every step is checked before the first is
    stored. Nothing is unpickled.

    Args:
        source: the path of an HDF5 or npz file, or a mapping of arrays. Other arrays are ignored.
        into: traces or a trajectory without `num_envs`, or one stream of either. By default, new
            traces that hold exactly the dataset, in its own dtypes. Too small ones get a warning.
            With `transitions=False` they get every row as a step.

    Returns:
        `into`, or the new traces.

    Raises:
        SchemaError: if an array is missing, short or malformed, or does not fit `into`.
    """
    trial = None if into is None else _trial_for(into)
    transitions = trial is None or trial.transitions
    with _opened(source) as found:
        arrays, count, flagged, unfinished = _choose(found), 0, 0, False
        for steps in _steps(arrays, transitions):
            trial = _trial_like(steps) if trial is None else trial
            store_of(trial).trust_boundaries()  # the real traces will say so
            trial.extend(**steps)
            ends = steps["terminated"] | steps["truncated"]
            count, flagged = count + len(ends), flagged + int(ends.sum())
            unfinished = not ends[-1] if len(ends) else unfinished
        if trial is None or count == 0:
            raise NotEnoughData("the dataset has no step with a next state.")

        if into is None:
            into = CircularTraces(count + flagged + trial.cuts + 1, trial.schema)
        warn_unless_they_fit(into, count, [count + flagged + trial.cuts + unfinished])
        into.end_episode()
        for steps in _steps(arrays, transitions):
            into.extend(**steps)
        into.end_episode()
    return into


def _trial_for(into: Any) -> CircularTraces:
    """Small traces that refuse whatever `into` would."""
    owner, traces = owner_of(into), traces_of(into)
    one_stream = isinstance(traces, CircularTraces) and (owner is not into or not traces.num_envs)
    if not one_stream or not hasattr(into, "extend"):
        raise TypeError(
            "into must be traces or a Trajectory without num_envs, or a .stream(index) of either, "
            f"but got {into!r}."
        )
    return CircularTraces(1, traces.schema, shifted=traces.shifted, transitions=traces.transitions)


def _trial_like(steps: Arrays) -> CircularTraces:
    stored = {name: steps[name] for name in ("state", "action", "reward")}
    return CircularTraces(1, map_leaves(lambda x: Trace(x.shape[1:], x.dtype), stored))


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
                for name in members.keys() & {*_NEEDED, "next_observations"}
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


def _choose(found: Mapping[str, Any]) -> Arrays:
    """The arrays that are read, with their lengths checked."""
    names = [name for name in (*_NEEDED, "next_observations") if name in found]
    for name in _NEEDED:
        if name not in names and not (name == "timeouts" and "next_observations" in names):
            bare = name in ("rewards", "timeouts") and "timeouts" not in names
            raise SchemaError(
                f"array {name!r} is missing. Of those that are read, got {names}."
                + _NO_TIMEOUTS * (name == "timeouts")
                + _ONLY_ENDS * (bare and "terminals" in names)
            )

    def sliceable(path: Path, value: Any) -> Any:
        return value if hasattr(value, "shape") else numbers(value, path)

    arrays = {name: walk(sliceable, found[name], (name,)) for name in names}
    shapes = {path: tuple(array.shape) for path, array in leaves(arrays)}
    longest = max(shapes, key=lambda path: shapes[path][:1])
    for path, shape in shapes.items():
        if not shape or shape[0] != shapes[longest][0]:
            raise SchemaError(
                f"array {label(path)} has shape {shape}, but {label(longest)} has shape "
                f"{shapes[longest]}. Each needs one row a step."
            )
    now, then = (
        {path[1:]: shape for path, shape in shapes.items() if path[0] == name}
        for name in ("observations", "next_observations")
    )
    if then and then != now:
        raise SchemaError(
            f"array 'next_observations' needs the parts and shapes of 'observations', "
            f"{[*now.values()]}, but has {[*then.values()]}."
        )
    return arrays


def _pieces(arrays: Arrays) -> Iterator[Arrays]:
    shapes = [array.shape for _, array in leaves(arrays)]
    length = max(_PIECE_BYTES // sum(4 * math.prod(shape[1:]) for shape in shapes), 1)

    def read(rows: slice, path: Path, array: Any) -> Any:
        values = numbers(array[rows], path)
        if path[0] in ("terminals", "timeouts"):
            return convert(values, Trace((), "bool"), path, (len(values),))
        return values[:, 0] if path == ("rewards",) and values.shape[1:] == (1,) else values

    for low in range(0, shapes[0][0], length):
        yield walk(partial(read, slice(low, low + length)), arrays)


def _steps(arrays: Arrays, transitions: bool) -> Iterator[Arrays]:
    """The arguments of one `extend` for each piece."""
    for piece, later in itertools.pairwise(itertools.chain(_pieces(arrays), [None])):
        assert piece is not None
        # For each row, the one after it. The very last has only itself.
        edge = indexed(piece, slice(-1, None)) if later is None else indexed(later, slice(1))
        after = _combine(lambda rows, last: np.concatenate([rows[1:], last]), piece, edge)
        last = np.arange(len(piece["terminals"])) == len(piece["terminals"]) - (later is None)
        steps = {"state": piece["observations"], "action": piece["actions"]}
        steps |= {"reward": piece["rewards"], "terminated": piece["terminals"]}
        if "next_observations" not in piece:
            plain = steps | {"truncated": piece["timeouts"]}
            yield _with_next_rows(steps, piece, after, last) if transitions else plain
            continue
        truncated = piece.get("timeouts", False)
        if not (transitions and "timeouts" in piece):  # or else the traces see the jumps themselves
            jumps = differs(piece["next_observations"], after["observations"])
            truncated = truncated | (jumps & ~piece["terminals"] & ~last)
        twin = {"next_state": piece["next_observations"]} if transitions else {}
        yield steps | twin | {"truncated": truncated}


def _with_next_rows(steps: Arrays, piece: Arrays, after: Arrays, last: Any) -> Arrays:
    terminal, timeout = piece["terminals"], piece["timeouts"]

    def next_state(following: Any, own: Any) -> Any:
        following[terminal] = own[terminal]
        return following

    steps["next_state"] = _combine(next_state, after["observations"], piece["observations"])
    steps["truncated"] = np.where(terminal, timeout, after["timeouts"] & ~after["terminals"])
    return indexed(steps, terminal | ~(timeout | last))


def _combine(function: Any, one: Any, other: Any) -> Any:
    others = dict(leaves(other))
    return walk(lambda path, array: function(array, others[path]), one)
