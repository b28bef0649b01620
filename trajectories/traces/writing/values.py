"""One value as an array or a tensor of exactly its trace's form, or a clear error."""

import contextlib
import functools
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import LISTS, as_numpy, indexable, is_plain, on_device, refuse_masked
from ..._util.devices import is_ordinary, torch_dtype
from ..._util.trees import Path, label
from ...errors import SchemaError
from ..storage.schema import FLAGS, MAX_AXES, Trace

#: The axes in front of a step's own shape: time for `extend`, then streams with `num_envs`.
Lead = tuple[int, ...]
Mask = NDArray[np.bool_] | None

_OBJECT = np.dtype(object)
_PAD = (
    " If its shape varies from step to step, pad it to the largest: see "
    '"Tokens and entity lists" in docs/recipes.md.'
)


def parts_of(value: Any, node: Any, path: Path, lenient: bool = False) -> Any:
    """Those of a value for a dict or a tuple of traces, in order. `lenient` takes a list too."""
    if isinstance(node, dict):
        is_mapping = isinstance(value, (dict, Mapping))
        if not is_mapping or set(value.keys()) != node.keys():
            came = f"keys {list(value.keys())}" if is_mapping else reprlib.repr(value)
            raise SchemaError(f"trace {label(path)} takes keys {list(node)}, but got {came}.")
        return [value[key] for key in node]
    stands_in = lenient and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
    if not ((isinstance(value, tuple) or stands_in) and len(value) == len(node)):
        raise SchemaError(
            f"trace {label(path)} takes a tuple of {len(node)}, but got {reprlib.repr(value)}."
        )
    return value


def parse_where(where: Any, lead: Lead) -> NDArray[np.bool_]:
    try:
        return convert(where, Trace((), "bool"), ("where",), lead)
    except SchemaError:
        raise SchemaError(
            f"where= takes a bool for each stream, in shape {lead}, but got {where!r:.200}."
        ) from None


def numbers(value: Any, path: Path) -> NDArray[Any]:
    """`value` as an array of real numbers. Integers stay integers, of 64 bits if Python's own."""
    array = _read(value, path)
    if array.dtype == np.int32 and is_plain(value):  # numpy 1 on Windows
        return array.astype(np.int64)
    if _may_be_rounded(value, array):
        exact = _exact(value, path)
        if all(isinstance(x, int) for x in exact.flat):
            dtype = np.dtype(np.int64 if exact.min() < 0 else np.uint64)
            return _integers(exact, Trace(exact.shape, dtype), path, None)
    return array


def _read(value: Any, path: Path) -> NDArray[Any]:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = as_numpy(value, borrow=True)
        if array.dtype == object:  # as a dataframe has a column of vectors
            array = as_numpy(array.tolist(), borrow=True)
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error)
        if "inhomogeneous" in reason:
            reason += _PAD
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


def _may_be_rounded(value: Any, array: NDArray[Any]) -> bool:
    """numpy makes floats of integers that stand beside floats, or beside ones of another sign."""
    if array.dtype != np.float64 or getattr(value, "dtype", _OBJECT) is not _OBJECT:
        return False
    return type(value) is not float and bool(((abs(array) >= 2**53) & np.isfinite(array)).any())


def _exact(value: Any, path: Path) -> NDArray[np.object_]:
    """`value` as Python's own numbers, each read by itself."""

    def each(part: Any) -> Any:
        if isinstance(part, (*LISTS, range)):
            return [each(item) for item in part]
        if getattr(part, "dtype", None) is _OBJECT:
            return each(part.tolist())
        if hasattr(part, "dtypes") and part.ndim == 2:  # a dataframe, whose columns may differ
            return each(list(part.itertuples(index=False)))
        return _read(part, path).tolist()

    return np.array(each(value), object)


def _integers(exact: NDArray[Any], trace: Trace, path: Path, counts: Mask) -> NDArray[Any]:
    low, high = np.iinfo(trace.dtype).min, np.iinfo(trace.dtype).max
    fits = np.reshape([low <= x <= high and x % 1 == 0 for x in exact.flat], exact.shape)
    if (mangled := ~fits if counts is None else ~fits & counts).any():
        raise SchemaError(
            f"trace {label(path)} holds {trace.dtype}, but got {exact[mangled].flat[0]}."
        )
    return np.where(fits, exact, 0).astype(trace.dtype)


def convert(value: Any, trace: Trace, path: Path, lead: Lead, where: Mask = None) -> NDArray[Any]:
    """A contiguous array of shape `lead + trace.shape`. Steps outside `where` may be junk."""
    array = _text(value, trace, path) if trace.dtype.kind == "U" else _read(value, path)
    array = shaped(array, trace, path, lead)
    if array.dtype == trace.dtype:  # which numpy also says of two C types for one integer
        return np.asarray(array, order="C").view(trace.dtype)
    if trace.dtype.kind == "U":
        return _narrowed(array, trace, path, where)
    counts = None if where is None else where.reshape(lead + (1,) * len(trace.shape))
    if trace.dtype.kind in "iu" and _may_be_rounded(value, array):
        return _integers(_exact(value, path).reshape(array.shape), trace, path, counts)
    if array.dtype.kind == "b":
        return array.astype(trace.dtype, order="C")
    if trace.dtype.char in "fd":
        try:
            with np.errstate(all="ignore", over="raise"):
                return array.astype(trace.dtype, order="C")
        except FloatingPointError:
            pass  # whether that step counts is seen below

    with np.errstate(all="ignore"):
        stored = array.astype(trace.dtype, order="C")
        if trace.dtype.kind == "f":  # rounding is ordinary, overflow is not
            mangled = np.isinf(stored)
            if mangled.any():
                mangled = mangled & np.isfinite(array)
        else:
            mangled = (stored != array) | (stored.astype(array.dtype) != array)
            if array.dtype.kind == "f" and trace.dtype.itemsize == 8:
                # ARM gives the largest integer for a float beyond it, and the two compare equal.
                mangled = mangled | (stored == np.iinfo(trace.dtype).max)
    if counts is not None:
        mangled = mangled & counts
    if mangled.any():
        fix = f" Declare a dtype that holds it, such as {Trace(trace.shape, _wider(array))}."
        if trace.dtype == np.uint8 and len(trace.shape) > 1 and array.dtype.kind == "f":
            fix = " Push pictures from 0 to 255, and scale batches with ScaleImage. Or else:" + fix
        raise SchemaError(
            f"trace {label(path)} holds {trace.dtype}, but got {array[mangled].flat[0]}."
            + ("" if path[0] in FLAGS else fix)
        )
    return stored


def shaped(array: Any, trace: Trace, path: Path, lead: Lead) -> Any:
    """An array or a tensor in shape `lead + trace.shape`."""
    shape, came = lead + trace.shape, tuple(array.shape)
    if came == shape:
        return array
    if not ((not trace.shape and came == (*lead, 1)) or (came == (0,) and 0 in lead)):
        raise SchemaError(
            f"trace {label(path)} takes shape {shape}, but got shape {came}."
            + _cure(path, came, lead, trace)
        )
    return array.reshape(shape)


def _cure(path: Path, came: tuple[int, ...], lead: Lead, trace: Trace) -> str:
    if path == ("reward",) and not trace.shape and came[: len(lead)] == lead:
        cure = f" A vector reward must be declared in a schema, as {Trace(came[len(lead) :] or 1)}."
        return cure if lead else " Many environments need num_envs." + cure
    if came and came[0] and came[1:] == lead + trace.shape:
        cure = " Many steps need extend, and many environments num_envs."
        return cure if lead else f"{cure} If it is one step's, declare {Trace(came, trace.dtype)}."
    if len(came) == len(lead + trace.shape) and came[: len(lead)] == lead:
        return _PAD
    return ""


def _text(value: Any, trace: Trace, path: Path) -> NDArray[Any]:
    """`value` as an array of strings, of the width that they need."""
    try:
        refuse_masked(value)
    except ValueError as error:
        raise SchemaError(f"trace {label(path)} takes text, but {error}") from None
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return np.asarray(value)
    items = np.array(value, object)
    for index, item in np.ndenumerate(items):
        with contextlib.suppress(UnicodeDecodeError):  # HDF5 gives its text as bytes
            item = item.decode() if isinstance(item, bytes) else item
        if not isinstance(item, str) or item.endswith("\0"):  # which numpy would drop
            raise SchemaError(
                f"trace {label(path)} takes text that does not end in NUL, but got "
                f"{reprlib.repr(item)}."
            )
        items[index] = str.__str__(item)  # numpy would store an Enum's name for its value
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


def joined(value: Any, depth: int = MAX_AXES) -> Any:
    """A tensor, or lists of like tensors, as one with no graph. For anything else it is None."""
    if not isinstance(value, list | tuple):
        return value.detach() if is_ordinary(value) else None
    if not (value and depth) or (first := joined(value[0], depth - 1)) is None:
        return None
    items = [first, *(joined(x, depth - 1) for x in value[1:])]
    forms = {x if x is None else (x.shape, x.dtype, x.device) for x in items}
    if len(forms) > 1:
        return None
    return sys.modules["torch"].stack(list(map(indexable, items))).view(first.dtype)


def as_tensor(
    value: Any, trace: Trace, path: Path, lead: Lead, device: Any, where: Callable[[], Mask]
) -> Any:
    """`convert` for a device. It checks a tensor by shape and dtype, and all else on the host."""
    if (tensor := joined(value)) is None:
        array = convert(value, trace, path, lead, where())
        return on_device(np.require(array, requirements="W"), device)
    tensor, dtype = shaped(tensor, trace, path, lead), torch_dtype(trace.dtype)
    if not _holds(dtype, tensor.dtype):
        raise SchemaError(
            f"trace {label(path)} holds {trace.dtype}, but got a tensor of {tensor.dtype}, whose "
            f"values may not fit. Traces on a device do not look: convert it with .to({dtype})."
        )
    return tensor.resolve_neg().to(dtype).to(device).contiguous()


@functools.cache
def _holds(dtype: Any, other: Any) -> bool:
    """Whether each value of `other` fits, if only rounded."""
    (low, high), (least, most) = _range(dtype), _range(other)
    return low <= least and most <= high and dtype.is_floating_point >= other.is_floating_point


def _range(dtype: Any) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    if dtype is torch.bool:
        return 0, 1
    info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    return info.min, info.max
