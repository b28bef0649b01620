"""From what users push to arrays of exactly the schema's shapes and dtypes, or to a clear error."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import as_numpy
from ..errors import SchemaError
from ..nested import Path, label, leaves
from .schema import FLAGS, Schema, Trace, check_depth, check_name, twin

#: The axes in front of a step's own shape: time for `extend`, then streams with `num_envs`.
Lead = tuple[int, ...]
Mask = NDArray[np.bool_] | None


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
    if array.dtype == trace.dtype:
        return np.asarray(array, order="C")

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


def convert_step(
    schema: Schema, step: Mapping[str, Any], lead: Lead, where: Mask
) -> dict[Path, NDArray[Any]]:
    """Every array of a step, twins and flags included, by path."""
    for name in step:
        if name not in schema.step:
            check_name(name)
            raise SchemaError(f"there is no trace {name!r}. A step has {list(schema.step)}.")
    arrays: dict[Path, NDArray[Any]] = {}

    def visit(node: Any, value: Any, path: Path) -> None:
        if isinstance(node, Trace):
            arrays[path] = convert(value, node, path, lead, where)
            return
        if isinstance(node, dict):
            keys: Any = node
            if not isinstance(value, Mapping) or value.keys() != node.keys():
                came = f"keys {list(value)}" if isinstance(value, Mapping) else reprlib.repr(value)
                raise SchemaError(f"trace {label(path)} takes keys {list(node)}, but got {came}.")
        else:
            keys = range(len(node))
            if not isinstance(value, tuple) or len(value) != len(node):
                raise SchemaError(
                    f"trace {label(path)} takes a tuple of {len(node)}, "
                    f"but got {reprlib.repr(value)}."
                )
        for key in keys:
            visit(node[key], value[key], (*path, key))

    for name, node in schema.step.items():
        if name in step:
            visit(node, step[name], (name,))
        elif name in FLAGS:
            arrays[(name,)] = np.zeros(lead, bool)
        else:
            raise SchemaError(f"trace {name!r} is missing. Got only {list(step)}.")
    return arrays


def count_times(steps: Mapping[str, Any], schema: Schema | None) -> int:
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


def check_empty(steps: Mapping[str, Any]) -> None:
    """Refuse an extend whose `state` is empty, unless all else is too."""
    for path, value in leaves(steps):
        if (shape := numbers(value, path).shape)[:1] != (0,):
            raise SchemaError(f"trace 'state' has no steps, but {label(path)} has shape {shape}.")


def infer(step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead) -> Schema:
    """The schema that a first step implies."""

    def visit(value: Any, path: Path) -> Any:
        check_depth(path)
        if isinstance(value, Mapping | tuple) and not value:
            raise SchemaError(
                f"trace {label(path)} is an empty {type(value).__name__}, so there is nothing to "
                "store. Leave out an environment's info, which reset() returns too."
            )
        if isinstance(value, Mapping):
            return {key: visit(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, tuple):
            return tuple(visit(child, (*path, i)) for i, child in enumerate(value))
        array = numbers(value, path)
        if array.shape[: len(lead)] != lead:
            raise SchemaError(
                f"trace {label(path)} takes a shape that begins with {lead}, one entry a step, "
                f"but got shape {array.shape}."
            )
        plain_float = array.dtype.kind == "f" and _is_plain(value)
        try:
            return Trace(array.shape[len(lead) :], "float32" if plain_float else array.dtype)
        except SchemaError as error:
            raise SchemaError(f"trace {label(path)} cannot be stored: {error}") from None

    implied = {*FLAGS, *map(twin, shifted)}
    declared = {
        name: Trace() if name == "reward" else visit(value, (name,))
        for name, value in step.items()
        if name not in implied
    }
    return Schema(declared, shifted)


def _is_plain(value: Any) -> bool:
    """Whether `value` is made of Python's own numbers, which carry no dtype."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in (float, int, bool)


def convert_keys(keys: Any) -> NDArray[np.int64]:
    """A flat copy of `keys`, which no other thread can change while a kernel checks it."""
    array = as_numpy(keys)
    if array.size and array.dtype.kind not in "iu":
        came = f"{type(keys).__name__} of {array.dtype}"
        raise TypeError(f"keys must be integers, as in `batch.key`, but got a {came}.")
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise ValueError(f"keys must have one axis, but got shape {array.shape}.")
    return array.astype(np.int64).ravel()
