"""The schema that a first push fixes."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import is_plain
from ..._util.devices import numpy_dtype
from ..._util.trees import Path, children, is_branch, label, part_at, plain, walk
from ...errors import SchemaError
from ..storage.memory import round_up
from ..storage.schema import FLAGS, Compressed, Schema, Trace, check_depth, twin
from .tensors import joined
from .values import Lead, numbers


class Label(str):
    """Text that stands for every step of an episode. Unlike other text, it needs no schema."""


def text_of(length: int) -> str:
    """The dtype for undeclared text of this length, with room for some that is longer."""
    return f"U{round_up(length + 1, 64)}"


def infer(
    step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead, compressed: Compressed = ()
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
        if isinstance(value, list) and value and isinstance(value[0], Label):
            return Trace((), text_of(len(value[0])))
        array = _form(value, path)
        if array.shape[: len(lead)] != lead:
            raise SchemaError(
                f"trace {label(path)} takes a shape that begins with {lead}, one entry a step, "
                f"but got shape {array.shape}."
            )
        if array.dtype.kind != "f" and path[0] in shifted:  # `[0, 0]` may go on as `[0.5, 0]`
            with contextlib.suppress(LookupError, TypeError, SchemaError):
                later = part_at(step[twin(str(path[0]))], path[1:])
                other = _form(later, path)
                wider = "biuf".index(other.dtype.kind) > "biuf".index(array.dtype.kind)
                wider = wider and other.shape == array.shape
                if wider and (is_plain(value) or (numbers(later, path) % 1).any()):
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


def _form(value: Any, path: Path) -> NDArray[Any]:
    """An array of its shape and dtype. A tensor's numbers stay on their device."""
    if (tensor := joined(value)) is None:
        return numbers(value, path)
    return np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), tensor.shape)
