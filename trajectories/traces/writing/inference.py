"""The schema that a first push fixes."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import is_plain
from ..._util.devices import numpy_dtype
from ..._util.trees import Path, children, is_branch, label, leaves, part_at, plain, walk
from ...errors import SchemaError
from ..storage.memory import round_up
from ..storage.schema import FLAGS, Schema, Trace, check_depth, twin
from .values import Lead, joined, numbers

_USUAL_NAMES = {
    "terminated": r"(is_?|next_|not_?)?(done|term|terminal|terminated?|termination)s?"
    r"|is_last|episode_ends?",
    "truncated": r"(is_?|next_)?(trunc|truncated?|truncation|time_?out|time_?limit(.truncated)?)s?",
}


class Label(str):
    """Text that stands for every step of an episode. Unlike other text, it needs no schema."""


def text_of(length: int) -> str:
    """The dtype for undeclared text of this length, with room for some that is longer."""
    return f"U{round_up(length + 1, 64)}"


def first_schema(step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead) -> Schema | None:
    """That of a first push, unless it leaves in doubt what was meant. None if it has no steps."""
    if 0 in lead:
        for path, value in leaves(step):
            if (shape := numbers(value, path).shape)[:1] != (0,):
                raise SchemaError(
                    f"trace 'state' has no steps, but {label(path)} has shape {shape}."
                )
        return None
    schema = infer(step, shifted, lead)
    _refuse_flag_names(step)
    if not lead:
        _refuse_lone_axis(step)
    return schema


def _refuse_flag_names(step: Mapping[str, Any]) -> None:
    for flag, pattern in _USUAL_NAMES.items():
        if flag not in step:
            for name in step:
                if re.fullmatch(pattern, name, re.IGNORECASE):
                    raise SchemaError(
                        f"{name!r} would be an ordinary trace, and end no episode. Push "
                        "terminated= for a terminal state and truncated= for a time limit, or "
                        "declare a schema that has it as a trace of your own."
                    )


def _refuse_lone_axis(step: Mapping[str, Any]) -> None:
    shapes = [tuple(getattr(value, "shape", ())) for _, value in leaves(step)]
    if "reward" in step and all(x[:1] == (1,) for x in shapes) and max(map(len, shapes)) > 1:
        raise SchemaError(
            "every value of this first push has an axis of length 1 in front, as a vector "
            "environment of one gives. Pass num_envs=1 if it counts environments. If batches "
            "should keep that axis, declare a schema."
        )


def infer(step: Mapping[str, Any], shifted: tuple[str, ...], lead: Lead) -> Schema:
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
        dtype = _float_for(array) if array.dtype.kind == "f" and is_plain(value) else array.dtype
        try:
            return Trace(array.shape[len(lead) :], dtype)
        except SchemaError as error:
            raise SchemaError(f"trace {label(path)} cannot be stored: {error}") from None

    implied = {*FLAGS, *map(twin, shifted)}
    declared = {
        name: Trace() if name == "reward" else walk(trace_of, value, (name,), opens, plain)
        for name, value in step.items()
        if name not in implied
    }
    return Schema(declared, shifted)


def _float_for(floats: NDArray[Any]) -> str:
    """For Python's own. From 2**24 on, float32 would be off by whole units, as for a time."""
    return "float64" if (abs(floats[np.isfinite(floats)]) >= 2**24).any() else "float32"


def _form(value: Any, path: Path) -> NDArray[Any]:
    """An array of its shape and dtype. A tensor's numbers stay on their device."""
    if (tensor := joined(value)) is None:
        return numbers(value, path)
    return np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), tensor.shape)
