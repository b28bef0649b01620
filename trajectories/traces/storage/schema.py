"""What a step consists of: its traces, their shapes and dtypes, and which are shifted."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._util import checks
from ..._util.parts import Part, show
from ..._util.trees import Path, children, label, leaves, plain, walk
from ...errors import SchemaError
from ...kernels.tables import DTYPES

FLAGS = ("terminated", "truncated")
BATCH_FIELDS = ("key", "steps", "discount", "weight")
_RESERVED = {*BATCH_FIELDS, "priority", "where", "keys", "values", "items", "get", "padded"}

_WORTH_CODING = 32  # bytes

MAX_LEAVES = 10_000
MAX_DEPTH = 32
MAX_AXES = 24
MAX_WIDTH = 2**31 - 1


@dataclass(frozen=True, init=False, repr=False)
class Trace:
    """The shape and dtype of one step of a trace.

    The dtype is bool, an integer, a float of up to 64 bits, or text: "U64" holds 64 characters.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: int | tuple[int, ...] = (), dtype: Any = "float32") -> None:
        axes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        try:
            axes = tuple(checks.integer("each axis", axis) for axis in axes)
        except (TypeError, ValueError):
            raise SchemaError(f"a shape must hold positive integers, but got {shape!r}.") from None
        if len(axes) > MAX_AXES:
            raise SchemaError(f"a shape may have {MAX_AXES} axes, but got {len(axes)}.")
        object.__setattr__(self, "shape", axes)
        object.__setattr__(self, "dtype", _storable(dtype))

    @property
    def nbytes(self) -> int:
        """Bytes a step."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Trace({self.shape}, {name_of(self.dtype)!r})"


def name_of(dtype: np.dtype[Any]) -> str:
    return f"U{dtype.itemsize // 4}" if dtype.kind == "U" else dtype.name


def _storable(dtype: Any) -> np.dtype[Any]:
    try:
        spelled = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        if dtype is not None:
            native = np.dtype(spelled).newbyteorder("=")
            return (
                native if native.kind == "U" and native.itemsize else DTYPES[DTYPES.index(native)]
            )
    except (TypeError, ValueError, SyntaxError):
        pass
    raise SchemaError(
        "a dtype must be bool, an integer, a float of up to 64 bits, or text of a stated width "
        f"such as 'U64', but got {dtype!r}."
    )


class Kind(Part):
    """A way to store a trace that `compressed=` can name. A checkpoint has its arguments."""

    def make_column(self, leaf: "Leaf", setup: Any) -> Any:
        """The `Column` of one array. It raises `SchemaError` for one that it cannot hold."""
        raise NotImplementedError

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.part_arguments() == self.part_arguments()

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return show(self, self.part_arguments())


class Leaf(NamedTuple):
    """One stored array: a whole trace, or a part of a structured one."""

    path: Path
    trace: Trace
    shifted: bool
    compressed: bool | Kind

    @property
    def width(self) -> int:
        return self.trace.nbytes


#: Names and nested paths, to be compressed without loss or each in its own way.
Compressed = tuple[Any, ...] | dict[Any, bool | Kind]


def twin(name: str) -> str:
    return f"next_{name}"


def twin_path(path: Path) -> Path:
    return twin(str(path[0])), *path[1:]


class Schema:
    """A checked schema.

    Attributes:
        traces: the stored traces, without the implied flags and twins.
        step: every name of a step, with its structure.
        compressed: how each array was asked to be, by path. Where that is without loss, rewards,
            which are summed where they lie, and very small arrays stay as they are.
        leaves: the stored arrays: those of `state`, other shifted ones, the rest, the flags.
        numbers_text: whether text is stored by number. Files before format 4 spell it out.
    """

    def __init__(
        self,
        declared: Mapping[str, Any] | None,
        shifted: tuple[str, ...],
        compressed: Compressed = (),
        numbers_text: bool = True,
    ) -> None:
        if declared is None:
            declared = {}
        elif not isinstance(declared, Mapping):
            raise SchemaError(f"a schema maps names to Trace objects, but got {declared!r}.")
        elif not (shifted or declared.keys() - set(FLAGS)):
            raise SchemaError(f"a step needs a trace beside the flags, but got {list(declared)}.")
        for name in declared:
            check_name(name)
            if name == "next_state":
                check_transitions(shifted, "a step with a 'next_state'")
        given = {
            name: walk(_check_trace, node, (name,), _is_structure, plain)
            for name, node in declared.items()
        }
        for name in shifted:
            if name not in given:
                raise SchemaError(f"trace {name!r} is missing. Got only {list(given)}.")

        flags = dict.fromkeys(FLAGS, Trace((), "bool"))
        implied = {twin(name): given[name] for name in shifted} | flags
        for name, node in implied.items():
            if given.pop(name, node) != node:
                raise SchemaError(f"trace {name!r} is always {node}. Leave it out of the schema.")

        self.shifted, self.numbers_text = shifted, numbers_text
        self.traces = given
        self.step = given | implied
        ways = compressed if isinstance(compressed, dict) else dict.fromkeys(compressed, True)
        self.compressed = {
            (self.stored_name(str(path[0])), *path[1:]): ways[name]
            for name in sorted(ways, key=lambda x: 0 if isinstance(x, str) else len(x))
            for path, _ in leaves(self.pick([name]))  # the longest path comes last, and so counts
        }
        self.leaves = [
            Leaf(path, trace, name in shifted, self._way(path, trace))
            for name in dict.fromkeys([*shifted, *given, *flags])
            for path, trace in leaves(self.step[name], (name,))
        ]
        for leaf in self.leaves:
            if leaf.width > MAX_WIDTH:
                raise SchemaError(
                    f"trace {label(leaf.path)} has {leaf.width:,} bytes a step, but an array may "
                    f"have {MAX_WIDTH:,}."
                )
        if len(self.leaves) > MAX_LEAVES:
            raise SchemaError(f"a step may have {MAX_LEAVES} arrays, but got {len(self.leaves)}.")
        self._columns = {leaf.path: index for index, leaf in enumerate(self.leaves)}

    def _way(self, path: Path, trace: Trace) -> bool | Kind:
        way, is_read_in_place = self.compressed.get(path, False), path[0] in ("reward", *FLAGS)
        if isinstance(way, Kind) and is_read_in_place:
            raise SchemaError(f"trace {label(path)} is read where it lies, and cannot be {way}.")
        if way is True:
            return not is_read_in_place and trace.nbytes >= _WORTH_CODING
        return way

    def __bool__(self) -> bool:
        """False for that of traces whose first push has yet to fix one."""
        return bool(self.traces)

    def column(self, path: Path) -> int:
        """The index of the leaf whose rows hold the array at `path` of a step."""
        return self._columns[(self.stored_name(str(path[0])), *path[1:])]

    def pick(self, names: Iterable[Any]) -> dict[str, Any]:
        """These names and nested paths of `step`. Part of a tuple is a dict by place."""
        paths = [(name,) if isinstance(name, str) else name for name in names]
        picked: dict[Any, Any] = {}
        for path in paths:
            node, place = self.step, picked
            for depth, key in enumerate(path):
                if key not in (parts := children(node)):
                    if path[0] == "next_state":
                        check_transitions(self.shifted, "this batch")
                    holder = f"Trace {label(path[:depth])}" if depth else "A step"
                    raise SchemaError(
                        f"there is no trace {label(path)}. {holder} has {list(parts)}. A nested "
                        "path is a tuple, in a list or as a key of a dict: [('state', 'pixels')]."
                    )
                node = parts[key]
            if not any(path[:depth] in paths for depth in range(1, len(path))):
                for key in path[:-1]:
                    place = place.setdefault(key, {})
                place[path[-1]] = node
        return picked

    def stored_name(self, name: str) -> str:
        """The trace whose rows hold `name`: `state` for `next_state`."""
        stored = name.removeprefix("next_")
        return stored if stored in self.shifted else name


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise SchemaError(f"a trace name must be a string, but got {name!r}.")
    if name in _RESERVED or name.startswith(("__", "_Batch__")):
        raise SchemaError(
            f"{name!r} cannot name a trace, because batches or push use it. "
            f"Avoid {', '.join(sorted(_RESERVED))} and names that begin with '__'."
        )


def check_shifted(shifted: Any, transitions: bool) -> tuple[str, ...]:
    """The shifted traces' names, `state` first."""
    names = tuple(dict.fromkeys(("state", *checks.names("shifted", shifted))))
    for name in names:
        check_name(name)
        if name in FLAGS or name in map(twin, names):
            raise SchemaError(f"trace {name!r} cannot be shifted: it is implied by the others.")
    if checks.flag("transitions", transitions):
        return names
    if len(names) > 1:
        raise ValueError(f"with transitions=False nothing is shifted, but got shifted={shifted!r}.")
    return ()


def check_compressed(compressed: Any) -> Compressed:
    if isinstance(compressed, Kind):
        raise TypeError(f"compressed maps names or paths to it, as in {{'state': {compressed}}}.")
    if not isinstance(compressed, Mapping):
        return checks.paths("compressed", () if compressed is None else compressed)
    for name, way in compressed.items():
        if way is not True and not isinstance(way, Kind):
            raise TypeError(f"compressed maps {name!r} to True or to a JPEG(...), but got {way!r}.")
    return {checks.paths("compressed", [name])[0]: way for name, way in compressed.items()}


def check_transitions(shifted: tuple[str, ...], who: str, cure: str = "") -> None:
    if not shifted:
        raise SchemaError(
            f"{who} needs traces that have a 'next_state', but these have transitions=False.{cure}"
        )


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise SchemaError(f"trace {path[0]!r} is nested more than {MAX_DEPTH} levels deep.")


def _is_structure(path: Path, node: Any) -> bool:
    check_depth(path)
    named = isinstance(node, Mapping) and all(isinstance(key, str) for key in node)
    return (named or isinstance(node, tuple)) and len(node) > 0


def _check_trace(path: Path, node: Any) -> Trace:
    if isinstance(node, Trace):
        return node
    raise SchemaError(
        f"trace {label(path)} must be a Trace, or a non-empty tuple or dict of them with string "
        f"keys, but got {node!r}."
    )
