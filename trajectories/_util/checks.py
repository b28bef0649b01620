"""Checks of arguments, each with an error that names the argument and its value."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import as_numpy


def integer(name: str, value: Any, least: int = 1, most: int = 2**62) -> int:
    """`value` as an int, if it is an integer from `least` to `most`. Kernels count in int64."""
    rules = {1: "a positive integer", -(2**62): "an integer"}
    rule = rules.get(least) or f"an integer of at least {least}"
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {rule}, but got {value!r}.")
    if not least <= int(value) <= most:
        rule = rule if int(value) < least else f"at most {most}"
        raise ValueError(f"{name} must be {rule}, but got {value!r}.")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number in [low, high]."""
    rule = f"in [{low:g}, {high:g}]" if high < math.inf else f"finite and at least {low:g}"
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, {rule}, but got {value!r}.")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be {rule}, but got {value!r}.")
    return float(value)


def _unwrapped(value: Any) -> Any:
    """The number in an array or a tensor with no axes, as a schedule may give it."""
    is_wrapped = getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic)
    return value.tolist() if is_wrapped else value


def seed(value: Any) -> int | None:
    return None if value is None else integer("seed", value, least=0, most=2**128)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, *choices: str) -> Any:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, but got {value!r}.")
    return value


def paths(name: str, value: Any) -> tuple[Any, ...]:
    """As `names`, but an item may be a nested path too. One of a single name is that name."""
    listed = [value] if isinstance(value, str) or not np.iterable(value) else list(value)
    items = [tuple(item) if isinstance(item, list | tuple) else (item,) for item in listed]
    for item in items:
        if not (item and isinstance(item[0], str) and all(isinstance(x, str | int) for x in item)):
            raise TypeError(
                f"{name} must be a trace name, or a list of names and of tuples that are nested "
                f"paths, but got {value!r}."
            )
    return tuple(dict.fromkeys(item if len(item) > 1 else item[0] for item in items))


def names(name: str, value: Any) -> tuple[str, ...]:
    """One trace name or several, as a tuple without repeats."""
    listed = [value] if isinstance(value, str) or not np.iterable(value) else list(value)
    if not all(isinstance(item, str) for item in listed):
        raise TypeError(f"{name} must be a trace name or a list of them, but got {value!r}.")
    return tuple(dict.fromkeys(listed))


def integers(name: str, values: Any) -> tuple[NDArray[np.int64], tuple[int, ...]]:
    """A flat copy, which no other thread can change while a kernel checks it, and the shape."""
    array = values if type(values) is np.ndarray else as_numpy(values, borrow=True)
    if array.dtype.kind not in "iu" and array.size:
        hint = ", as in `batch.key` or `traces['key'][mask]`" if name == "keys" else ""
        raise TypeError(
            f"{name} must be integers{hint}, but got a {type(values).__name__} of {array.dtype}."
        )
    if array.dtype.kind == "u":  # a huge one must not wrap round
        array = np.minimum(array.astype(np.uint64), np.uint64(2**63 - 1))
    return array.astype(np.int64, order="C").ravel(), array.shape


def flat_keys(keys: Any) -> NDArray[np.int64]:
    flat, shape = integers("keys", keys)
    if len(shape) > 1 and shape[1:] != (1,):
        raise ValueError(
            f"keys must have one axis, but got shape {shape}. traces.at(keys) takes any shape."
        )
    return flat
