"""One value as an array of exactly its trace's form, or a clear error."""

import contextlib
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import as_numpy
from ..._util.trees import Path, label
from ...errors import SchemaError
from ..storage.schema import FLAGS, Trace

#: The axes in front of a step's own shape: time for `extend`, then streams with `num_envs`.
Lead = tuple[int, ...]
Mask = NDArray[np.bool_] | None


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
