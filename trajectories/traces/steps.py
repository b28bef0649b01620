"""Parsing: from what users push to arrays of exactly the schema's form, or to a clear error."""

import contextlib
import functools
import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import as_numpy, is_plain
from .._util.trees import Path, children, is_branch, label, leaves, plain, walk
from ..errors import SchemaError
from .advice import check_lone_axis
from .schema import FLAGS, Schema, Trace, check_depth, check_name, twin
from .timeline import by_time, has_none

#: The axes in front of a step's own shape: time for `extend`, then streams with `num_envs`.
Lead = tuple[int, ...]
Mask = NDArray[np.bool_] | None

WHERE, PRIORITY = Trace((), "bool"), Trace((), "float64")


class Steps(NamedTuple):
    """A push or an extend that has passed every check. All its arrays begin with `lead`."""

    schema: Schema | None  # None for no steps, where there is none to infer
    lead: Lead
    values: dict[str, Any]  # as `schema.step`, with a contiguous array for each `Trace`
    where: Mask = None
    priority: NDArray[np.float64] | None = None


def parse(
    step: Mapping[str, Any],
    where: Any,
    many: bool,
    streams: Lead,
    schema: Schema | None,
    shifted: tuple[str, ...],
    compressed: tuple[Any, ...] = (),
) -> Steps:
    """Check a push, or with `many` an extend, against `schema` or the one that it implies."""
    if many:
        step, times = by_time(step, schema)
    lead = (times, *streams) if many else streams
    if schema is None and 0 in lead:
        for path, value in leaves(step):
            if (shape := numbers(value, path).shape)[:1] != (0,):
                raise SchemaError(
                    f"trace 'state' has no steps, but {label(path)} has shape {shape}."
                )
        return Steps(None, lead, {})
    mask = None if where is None else parse_where(where, lead, streams)
    if schema is None:
        schema = infer(step, shifted, lead, compressed)
        if not lead:
            check_lone_axis(step)
    for name in step:
        if name not in schema.step:
            check_name(name)
            raise SchemaError(f"there is no trace {name!r}. A step has {list(schema.step)}.")

    def leaf(value: Any, trace: Trace, path: Path) -> NDArray[Any]:
        if path[0] in twins and has_none(value, len(lead)):
            now = functools.reduce(operator.getitem, path[1:], values[twins[path[0]]])
            value = _fill(value, now, may_lack(), path)
        return convert(value, trace, path, lead, mask)

    def may_lack() -> NDArray[np.bool_]:
        ends = convert(
            step.get("terminated", np.zeros(lead, bool)), WHERE, ("terminated",), lead, mask
        )
        return ends if mask is None else ends | ~mask

    twins: dict[Any, str] = {twin(name): name for name in shifted}
    values: dict[str, Any] = {}
    for name, node in schema.step.items():
        if name in twins and name in step and step[name] is None:
            values[name] = walk(lambda path, trace: leaf(None, trace, path), node, (name,))
        elif name in step:
            values[name] = conform(leaf, step[name], node, (name,))
        elif name in FLAGS:
            values[name] = np.zeros(lead, bool)
        else:
            raise SchemaError(f"trace {name!r} is missing. Got only {list(step)}.")
    return Steps(schema, lead, values, mask)


def _fill(later: Any, now: Any, may_lack: Any, path: Path) -> Any:
    """`later`, with `now` in the place of each None, along the axes of `may_lack`."""
    if later is None:
        if not may_lack.all():
            raise SchemaError(
                f"trace {label(path)} is None, which it may be only with terminated=True. Any "
                "other step bootstraps from it, a truncated one too."
            )
        return now
    if not has_none(later, may_lack.ndim) or len(later) != len(may_lack):
        return later
    return [_fill(*each, path) for each in zip(later, now, may_lack, strict=True)]


def parse_where(where: Any, lead: Lead, streams: Lead) -> NDArray[np.bool_]:
    if not streams:
        raise SchemaError("where= selects streams, but these traces have no num_envs.")
    try:
        return convert(where, WHERE, ("where",), lead)
    except SchemaError:
        raise SchemaError(
            f"where= takes a bool for each stream, in shape {lead}, but got {where!r:.200}."
        ) from None


def conform(
    leaf: Callable[[Any, Trace, Path], Any],
    value: Any,
    node: Any,
    path: Path,
    lenient: bool = False,
) -> Any:
    """`value` in the structure of `node`, with `leaf(part, trace, path)` for each of its traces.

    With `lenient`, a list or an array may stand for a tuple.
    """
    if isinstance(node, Trace):
        return leaf(value, node, path)
    if isinstance(node, dict):
        if not isinstance(value, Mapping) or set(value.keys()) != node.keys():
            came = (
                f"keys {list(value.keys())}" if isinstance(value, Mapping) else reprlib.repr(value)
            )
            raise SchemaError(f"trace {label(path)} takes keys {list(node)}, but got {came}.")
        return {k: conform(leaf, value[k], x, (*path, k), lenient) for k, x in node.items()}
    stands_in = lenient and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
    if not ((isinstance(value, tuple) or stands_in) and len(value) == len(node)):
        raise SchemaError(
            f"trace {label(path)} takes a tuple of {len(node)}, but got {reprlib.repr(value)}."
        )
    return tuple(conform(leaf, value[i], x, (*path, i), lenient) for i, x in enumerate(node))


def numbers(value: Any, path: Path) -> NDArray[Any]:
    """`value` as an array of real numbers."""
    try:
        array = as_numpy(value)
        if array.dtype == object:  # as a dataframe has a column of vectors
            array = as_numpy(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error)
    else:
        if array.dtype.kind in "biuf":
            return array
        reason = f"numpy reads that as dtype {array.dtype}."
        if array.dtype.kind in "UST":
            reason += " For text, declare its width in a schema, such as Trace((), 'U64')."
    raise SchemaError(
        f"trace {label(path)} takes bools, integers or floats in a regular shape, but got "
        f"{reprlib.repr(value)}: {reason}"
    )


def convert(value: Any, trace: Trace, path: Path, lead: Lead, where: Mask = None) -> NDArray[Any]:
    """A contiguous array of shape `lead + trace.shape`. Steps outside `where` may be junk."""
    array = _text(value, trace, path) if trace.dtype.kind == "U" else numbers(value, path)
    shape = lead + trace.shape
    if array.shape != shape:
        scalar = not trace.shape and array.shape == (*lead, 1)
        if not (scalar or (array.shape == (0,) and 0 in lead)):
            raise SchemaError(
                f"trace {label(path)} takes shape {shape}, but got shape {array.shape}."
                + _cure(path, array.shape, lead, trace)
            )
        array = array.reshape(shape)
    if array.dtype == trace.dtype:  # which numpy also says of two C types for one integer
        return np.asarray(array, order="C").view(trace.dtype)
    if trace.dtype.kind == "U":
        return _narrowed(array, trace, path, where)
    if array.dtype.kind == "b" or (trace.dtype == np.float64 and array.itemsize <= 8):
        return array.astype(trace.dtype, order="C")
    if trace.dtype == np.float32:
        with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return array.astype(trace.dtype, order="C")

    with np.errstate(all="ignore"):
        stored = array.astype(trace.dtype, order="C")
        if trace.dtype.kind == "f":  # rounding is ordinary, overflow is not
            mangled = np.isinf(stored)
            if mangled.any():
                mangled = mangled & np.isfinite(array)
        else:
            mangled = (stored != array) | (stored.astype(array.dtype) != array)
    if where is not None:
        mangled = mangled & where.reshape(lead + (1,) * len(trace.shape))
    if mangled.any():
        fix = f" Declare a dtype that holds it, such as {Trace(trace.shape, _wider(array))}."
        raise SchemaError(
            f"trace {label(path)} holds {trace.dtype}, but got {array[mangled].flat[0]}."
            + ("" if path[0] in FLAGS else fix)
        )
    return stored


def _cure(path: Path, came: tuple[int, ...], lead: Lead, trace: Trace) -> str:
    if path == ("reward",) and not trace.shape and came[: len(lead)] == lead:
        return f" A vector reward must be declared in a schema, as {Trace(came[len(lead) :] or 1)}."
    many = len(came) > 0 and came[1:] == lead + trace.shape
    return " Many steps need extend, and many environments num_envs." if many else ""


def _text(value: Any, trace: Trace, path: Path) -> NDArray[Any]:
    """`value` as an array of strings, of the width that they need."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return np.asarray(value)
    items = np.array(value, object)
    for index, item in np.ndenumerate(items):
        with contextlib.suppress(UnicodeDecodeError):  # HDF5 gives its text as bytes
            item = items[index] = item.decode() if isinstance(item, bytes) else item
        if not isinstance(item, str) or item.endswith("\0"):  # which numpy would drop
            raise SchemaError(
                f"trace {label(path)} takes text that does not end in NUL, but got "
                f"{reprlib.repr(item)}."
            )
    return items.astype(str)


def _narrowed(text: NDArray[Any], trace: Trace, path: Path, where: Mask) -> NDArray[Any]:
    lengths = np.char.str_len(text)
    longest = (lengths if where is None else lengths[where]).max(initial=0)
    if longest > (width := trace.dtype.itemsize // 4):
        raise SchemaError(
            f"trace {label(path)} holds text of up to {width} characters, but got {longest}: "
            f"{reprlib.repr(str(text[lengths == longest].flat[0]))}. Declare a wider dtype."
        )
    return text.astype(trace.dtype, order="C").view(trace.dtype)


def _wider(array: NDArray[Any]) -> str:
    if array.dtype.kind != "f":
        return array.dtype.name
    return "float32" if not (np.abs(array) > np.finfo(np.float32).max).any() else "float64"


def infer(
    step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead, compressed: tuple[Any, ...] = ()
) -> Schema:
    """The schema that a first step implies."""

    def opens(path: Path, value: Any) -> bool:
        check_depth(path)
        if is_branch(path, value) and not list(children(value).keys()):
            raise SchemaError(
                f"trace {label(path)} is an empty {type(value).__name__}, so there is nothing to "
                "store. Leave out an environment's info, which reset() returns too."
            )
        return is_branch(path, value)

    def trace_of(path: Path, value: Any) -> Trace:
        array = numbers(value, path)
        if array.shape[: len(lead)] != lead:
            raise SchemaError(
                f"trace {label(path)} takes a shape that begins with {lead}, one entry a step, "
                f"but got shape {array.shape}."
            )
        if array.dtype.kind != "f" and path[0] in shifted:  # `[0, 0]` may go on as `[0.5, 0]`
            with contextlib.suppress(LookupError, TypeError, SchemaError):
                later = functools.reduce(operator.getitem, path[1:], step[twin(str(path[0]))])
                other = numbers(later, path)
                wider = "biuf".index(other.dtype.kind) > "biuf".index(array.dtype.kind)
                if wider and other.shape == array.shape and (is_plain(value) or (other % 1).any()):
                    value, array = later, other
        plain_float = array.dtype.kind == "f" and is_plain(value)
        try:
            return Trace(array.shape[len(lead) :], "float32" if plain_float else array.dtype)
        except SchemaError as error:
            raise SchemaError(f"trace {label(path)} cannot be stored: {error}") from None

    implied = {*FLAGS, *map(twin, shifted)}
    declared = {
        name: Trace() if name == "reward" else walk(trace_of, value, (name,), opens, plain)
        for name, value in step.items()
        if name not in implied
    }
    return Schema(declared, shifted, compressed)


def integers(name: str, values: Any) -> tuple[NDArray[np.int64], tuple[int, ...]]:
    """A flat copy, which no other thread can change while a kernel checks it, and the shape."""
    array = values if type(values) is np.ndarray else as_numpy(values)
    if array.dtype.kind not in "iu" and array.size:
        hint = ", as in `batch.key`" if name == "keys" else ""
        raise TypeError(
            f"{name} must be integers{hint}, but got a {type(values).__name__} of {array.dtype}."
        )
    if array.dtype.kind == "u":  # a huge one must not wrap round
        array = np.minimum(array.astype(np.uint64), np.uint64(2**63 - 1))
    return array.astype(np.int64, order="C").ravel(), array.shape


def convert_keys(keys: Any) -> NDArray[np.int64]:
    flat, shape = integers("keys", keys)
    if len(shape) > 1 and shape[1:] != (1,):
        raise ValueError(f"keys must have one axis, but got shape {shape}.")
    return flat
