"""Parsing: from what users push to arrays of exactly the schema's form, or to a clear error."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import as_numpy, is_plain
from .._util.trees import Path, is_branch, label, leaves, plain, walk
from ..errors import SchemaError, warn
from .schema import FLAGS, Schema, Trace, check_depth, check_name, twin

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
) -> Steps:
    """Check a push, or with `many` an extend, against `schema` or the one that it implies."""
    lead = (_count_times(step, schema), *streams) if many else streams
    if schema is None and 0 in lead:
        for path, value in leaves(step):
            if (shape := numbers(value, path).shape)[:1] != (0,):
                raise SchemaError(
                    f"trace 'state' has no steps, but {label(path)} has shape {shape}."
                )
        return Steps(None, lead, {})
    mask = None if where is None else parse_where(where, lead, streams)
    first, schema = schema is None, schema or infer(step, shifted, lead)
    for name in step:
        if name not in schema.step:
            check_name(name)
            raise SchemaError(f"there is no trace {name!r}. A step has {list(schema.step)}.")

    def leaf(value: Any, trace: Trace, path: Path) -> NDArray[Any]:
        return convert(value, trace, path, lead, mask)

    values = {}
    for name, node in schema.step.items():
        if name in step:
            values[name] = conform(leaf, step[name], node, (name,))
        elif name in FLAGS:
            values[name] = np.zeros(lead, bool)
        else:
            raise SchemaError(f"trace {name!r} is missing. Got only {list(step)}.")
    if first and "terminated" not in step:
        for name in step.keys() & {"done", "dones", "terminal"}:
            warn(f"{name!r} is an ordinary trace, and ends no episode. Push terminated=.")
    return Steps(schema, lead, values, mask)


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
        if not isinstance(value, Mapping) or value.keys() != node.keys():
            came = f"keys {list(value)}" if isinstance(value, Mapping) else reprlib.repr(value)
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
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error)
    else:
        if array.dtype.kind in "biuf":
            return array
        reason = f"numpy reads that as dtype {array.dtype}."
    raise SchemaError(
        f"trace {label(path)} takes bools, integers or floats in a regular shape, but got "
        f"{reprlib.repr(value)}: {reason}"
    )


def convert(value: Any, trace: Trace, path: Path, lead: Lead, where: Mask = None) -> NDArray[Any]:
    """A contiguous array of shape `lead + trace.shape`. Steps outside `where` may be junk."""
    array, shape = numbers(value, path), lead + trace.shape
    if array.shape != shape:
        scalar = not trace.shape and array.shape == (*lead, 1)
        if not (scalar or (array.shape == (0,) and 0 in lead)):
            many = array.ndim == len(shape) + 1 and array.shape[1:] == shape
            raise SchemaError(
                f"trace {label(path)} takes shape {shape}, but got shape {array.shape}."
                + (" Many steps need extend, and many environments num_envs." if many else "")
            )
        array = array.reshape(shape)
    if array.dtype == trace.dtype:  # which numpy also says of two C types for one integer
        return np.asarray(array, order="C").view(trace.dtype)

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


def _wider(array: NDArray[Any]) -> str:
    if array.dtype.kind != "f":
        return array.dtype.name
    return "float32" if not (np.abs(array) > np.finfo(np.float32).max).any() else "float64"


def _count_times(steps: Mapping[str, Any], schema: Schema | None) -> int:
    """The length of an extend's time axis."""
    if "state" not in steps:
        raise SchemaError(f"trace 'state' is missing. Got only {list(steps)}.")
    value, node = steps["state"], schema and schema.step["state"]
    path: Path = ("state",)
    while not isinstance(node, Trace) and isinstance(value, Mapping | tuple) and value:
        key = next(iter(value)) if isinstance(value, Mapping) else 0
        value, path = value[key], (*path, key)
        node = node.get(key) if isinstance(node, dict) else node and node[0]
        check_depth(path)
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise SchemaError(
            f"extend takes time on axis 0, but trace {label(path)} is {reprlib.repr(value)}. "
            "Use push for one step."
        )
    return len(value)


def infer(step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead) -> Schema:
    """The schema that a first step implies."""

    def opens(path: Path, value: Any) -> bool:
        check_depth(path)
        if is_branch(path, value) and len(value) == 0:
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
    return Schema(declared, shifted)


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
