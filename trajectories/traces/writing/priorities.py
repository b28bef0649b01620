"""Checking the priorities that come with a push or an update."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.keys import integers
from ...errors import SchemaError
from ...ragged import Ragged
from ..storage.priorities import Priorities
from .steps import PRIORITY
from .values import Lead, Mask, convert, numbers


def parse_priority(
    settings: Priorities | None, priority: Any, lead: Lead, where: Mask
) -> NDArray[np.float64]:
    """A checked copy of a push's `priority=`."""
    if settings is None:
        raise SchemaError(
            "priority= needs CircularPrioritizedTraces, but these have no priorities."
        )
    values = convert(priority, PRIORITY, ("priority",), lead).copy()
    settings.check(values if where is None else values[where])
    return values


def convert_update(keys: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Flat copies of the arguments of `update_priorities`, of one length."""
    flat, shape = integers("keys", keys)
    if type(priorities) is Ragged:
        raise SchemaError("expected one priority a key, but got a Ragged. Reduce each window.")
    values = numbers(priorities, ("priority",))
    if values.shape != shape and _squeezed(values.shape) != _squeezed(shape):
        raise SchemaError(
            f"expected {len(flat)} priorities, one a key in shape {shape}, but got shape "
            f"{values.shape}."
        )
    return flat, values.astype(np.float64, order="C").ravel()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the last axes of length 1, as a network's output has."""
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape
