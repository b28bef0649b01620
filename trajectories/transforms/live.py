"""Live observations and pushed steps, which lack some of a sampled batch's traces."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ..batch import Batch
from ..errors import SchemaError
from ..nested import Path, map_leaves
from .naming import children, in_state
from .values import plain_array

_LOOKUPS = Batch.__getitem__.__code__, Batch.__getattr__.__code__


def as_step(observation: Any) -> Batch:
    """A batch whose `state` is `observation`, with Python's numbers typed as a push types them."""

    def typed(leaf: Any) -> Any:
        array = plain_array(leaf) if type(leaf) in (bool, int, float, list) else None
        return leaf if array is None else array[()]

    return Batch(state=map_leaves(typed, observation))


def as_observation(step: Any) -> Any:
    if not isinstance(step, Batch):
        return step
    return step.state if list(step) == ["state"] else dict(step)


def may_lack(batch: Any, path: Path, live: bool) -> bool:
    """Whether `path` may be in sampled batches, rather than be meant for a part of `state`."""
    misnamed = live and in_state(batch, path) and path[0] not in ("action", "reward")
    return not misnamed and path[0] not in children(batch)


def call_on_steps(function: Callable[[Any], Any], name: str, batch: Batch, live: bool) -> Any:
    """Apply a function that is written for sampled batches."""
    if live:  # it expects the twins
        batch = Batch(batch, **{f"next_{trace}": value for trace, value in batch.items()})
    try:
        result = function(batch)
    except (KeyError, AttributeError) as error:
        *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
        if raiser.f_code not in _LOOKUPS:
            raise
        what = "a live observation" if live else "pushed steps, for Normalize to learn from"
        raise SchemaError(
            f"{name} was given {what}, and {error.args[0]} Let it check first "
            "(`if name in batch`), or make it a Transform with names=."
        ) from error
    if not isinstance(result, Mapping):
        return result
    return Batch({k: v for k, v in result.items() if not (live and k.startswith("next_"))})
