"""Parsing: from what users push to arrays of exactly the schema's form, or to a clear error."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.trees import Path, label, leaves, part_at, walk
from ...errors import SchemaError
from ..storage.coded import Codes
from ..storage.schema import FLAGS, Compressed, Schema, Trace, check_name, check_transitions, twin
from .advice import check_lone_axis
from .inference import infer
from .timeline import by_time, has_none
from .values import Lead, Mask, conform, convert, numbers

WHERE, PRIORITY = Trace((), "bool"), Trace((), "float64")


class Steps(NamedTuple):
    """A push or an extend that has passed every check. All its arrays begin with `lead`."""

    schema: Schema | None  # None for no steps, where there is none to infer
    lead: Lead
    values: dict[str, Any]  # as `schema.step`, with a contiguous array for each `Trace`
    where: Mask = None
    priority: NDArray[np.float64] | None = None
    arrival: Any = None  # for traces on a device


def outline(
    step: Mapping[str, Any],
    many: bool,
    streams: Lead,
    schema: Schema | None,
    shifted: tuple[str, ...],
    compressed: Compressed = (),
) -> Steps:
    """A push, or with `many` an extend, with `schema` or the one that it implies.

    Only its names are checked yet.
    """
    if many:
        step, times = by_time(step, schema, shifted)
    lead = (times, *streams) if many else streams
    if schema is None and 0 in lead:
        for path, value in leaves(step):
            if (shape := numbers(value, path).shape)[:1] != (0,):
                raise SchemaError(
                    f"trace 'state' has no steps, but {label(path)} has shape {shape}."
                )
        return Steps(None, lead, {})
    if schema is None:
        schema = infer(step, shifted, lead, compressed)
        if not lead:
            check_lone_axis(step)
    for name in step:
        if name not in schema.step:
            check_name(name)
            if name == "next_state":
                check_transitions(shifted, "a step with a 'next_state'")
            raise SchemaError(f"there is no trace {name!r}. A step has {list(schema.step)}.")
    return Steps(schema, lead, dict(step))


def checked(steps: Steps, where: Any, streams: Lead) -> Steps:
    """An outline with its values checked, for traces on the host."""
    mask = None if where is None else parse_where(where, steps.lead, streams)
    values = conformed(steps, lambda: mask, partial(convert, lead=steps.lead, where=mask))
    return Steps(steps.schema, steps.lead, values, mask)


def conformed(
    steps: Steps, where: Callable[[], Mask], parse: Callable[[Any, Trace, Path], Any]
) -> dict[str, Any]:
    """An outline's values in the schema's structure, each as `parse` gives it."""
    schema: Any = steps.schema
    step, lead = steps.values, steps.lead

    def leaf(value: Any, trace: Trace, path: Path) -> Any:
        if isinstance(value, Codes):
            return value
        if path[0] in twins and has_none(value, len(lead)):
            now = part_at(values[twins[path[0]]], path[1:])
            value = _fill(value, now, may_lack(), path)
        return parse(value, trace, path)

    def may_lack() -> NDArray[np.bool_]:
        mask = where()
        ends = convert(
            step.get("terminated", np.zeros(lead, bool)), WHERE, ("terminated",), lead, mask
        )
        return ends if mask is None else ends | ~mask

    twins: dict[Any, str] = {twin(name): name for name in schema.shifted}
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
    return values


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
