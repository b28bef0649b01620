"""Showing a trajectory's steps to the transforms that learn from them."""

import math
from typing import Any

from ..batch import Batch
from ..nested import map_leaves
from ..traces.circular import CircularTraces
from ..traces.convert import convert_step, infer
from ..traces.writer import Report
from .base import Transform
from .teaching import study, teach


def catch_up(transform: Transform, traces: CircularTraces) -> None:
    """Teach the stored steps, such as a prefill, to each stage that has learnt nothing yet."""
    for learner in transform._learners:
        if learner._untaught:
            with traces._lock:
                if learner._untaught:
                    teach(transform, traces, [learner])


def prepare(
    transform: Transform,
    traces: CircularTraces,
    step: dict[str, Any],
    where: Any,
    many: bool,
    report: Report,
) -> Report:
    """A `report` that also learns from `step`.

    All that can fail happens here, and the traces call the result only once they have stored
    the step. So the step is both stored and learnt, or neither.
    """
    learners = [learner for learner in transform._learners if not learner.frozen]
    steps = _as_stored(traces, step, where, many) if learners else None
    if steps is None:
        return report
    catch_up(transform, traces)
    lessons = study(transform, steps, learners)

    def learn_and_report(steps: int, episodes: int) -> None:
        for learner, lesson in lessons.items():
            learner._learn([lesson])
        if report:
            report(steps, episodes)

    return learn_and_report


def _as_stored(traces: CircularTraces, step: dict[str, Any], where: Any, many: bool) -> Any:
    """The selected steps along one axis, in the schema's dtypes, or None if there are none."""
    lead = traces._lead_of_many(step) if many else traces._lead
    if 0 in lead:
        return None
    mask = None if where is None else traces._mask(where, lead)
    bound = traces._bound
    schema = bound.storage.schema if bound else infer(step, traces.shifted, lead)
    arrays = iter(convert_step(schema, step, lead, mask).values())
    if mask is not None and not mask.any():
        return None

    def select(trace: Any) -> Any:
        array = next(arrays).reshape(math.prod(lead), *trace.shape)
        return array.copy() if mask is None else array[mask]

    return Batch(map_leaves(select, schema.step))
