"""What clients, shards and the learner send each other."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...traces.circular import CircularTraces, store_of
from ...traces.prioritized import CircularPrioritizedTraces
from ...traces.storage.schema import Compressed

#: A key is `life << LIFE_SHIFT | key in its shard * shards + shard`. A shard's life counts its
#: restarts: it uses positions again after one, and the life tells their keys apart.
LIFE_SHIFT = 48

#: The pause between tries, while a shard cannot restart.
RETRY_SECONDS = 1.0


class Blueprint(NamedTuple):
    """How to make empty traces elsewhere."""

    capacity: int | None
    schema: dict[str, Any] | None
    num_envs: int | None
    shifted: tuple[str, ...]
    compressed: Compressed
    directory: Path | None
    priorities: dict[str, float] | None

    @classmethod
    def of(cls, traces: CircularTraces) -> Self:
        priorities = None
        if isinstance(traces, CircularPrioritizedTraces):
            priorities = {"alpha": traces.alpha, "eps": traces.eps}
        layout = traces.capacity, traces.schema, traces.num_envs, traces.shifted, traces.compressed
        return cls(*layout, store_of(traces).directory, priorities)

    def build(self) -> CircularTraces:
        arguments: Any = self._asdict() | {"transitions": bool(self.shifted)}
        priorities = arguments.pop("priorities")
        if priorities is None:
            return CircularTraces(**arguments)
        return CircularPrioritizedTraces(**arguments, **priorities)


class Chunk(NamedTuple):
    """Checked pushes of one client. `where` and `priorities` have time and streams as axes."""

    stamp: int  # random, so that a shard knows a chunk that comes a second time
    streams: slice
    steps: dict[str, Any]  # those that `where` selects, stream after stream, without `next_…`
    last: NDArray[np.bool_]  # the steps that the one after them does not follow on from
    after: dict[str, Any]  # the `next_…` of those steps. Every other is the next step's own value
    where: NDArray[np.bool_]
    priorities: NDArray[np.float64]  # NaN where none was given
    cut: NDArray[np.bool_]  # the streams whose open episode ended before these steps


class NotBack(RuntimeError):
    """A shard's answer to any call while its restart fails. It keeps trying."""


def cause_of(error: Any) -> str:
    """The message of a shard's `NotBack`, without the traceback that Ray wraps it in."""
    return str(error.cause)


class ShardWarning(UserWarning):
    """A shard of a `ShardedReplay` went down, or came back without some of its steps."""


class Status(NamedTuple):
    """A shard's report of itself."""

    life: int
    lost: int  # steps, over all its lives
    steps: int
    mass: float  # of the starts that a sampler can draw; without priorities each has 1
    largest: float  # the largest priority that it knows of
    refused: bool  # whether an update had a key that never named a step
