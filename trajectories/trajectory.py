"""Traces, a sampler, a controller and a transform, as one object for the training loop."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from . import checks
from .controllers import AsyncInsertSampleRatioController, Controller, InsertSampleRatioController
from .errors import NotEnoughData
from .pacing import BlockingPace, Pace
from .prefetch import Prefetcher
from .samplers.base import Sampler, check_sampler
from .traces.circular import CircularTraces


class Trajectory:
    """Push steps in, and iterate to get as many batches as the controller allows now.

    Args:
        traces: where the steps go.
        sampler: what a batch is.
        controller: how many batches each step earns; by default, one.
        transform: applied to each batch, such as `ToDevice`.
        prefetch: how many batches a background thread makes ahead. They miss the newest steps
            and priorities, and which ones depends on timing, so runs are no longer repeatable.
    """

    def __init__(
        self,
        traces: CircularTraces,
        sampler: Sampler,
        controller: Controller | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        prefetch: int = 0,
    ) -> None:
        controller = InsertSampleRatioController() if controller is None else controller
        if not isinstance(traces, CircularTraces):
            raise TypeError(f"traces must be CircularTraces, but got {traces!r}.")
        if not isinstance(controller, Controller):
            raise TypeError(f"controller must be one of the controllers, but got {controller!r}.")
        if transform is not None and (isinstance(transform, type) or not callable(transform)):
            raise TypeError(f"transform must be a function of a batch, but got {transform!r}.")
        self._traces, self._controller = traces, controller
        self.sampler = check_sampler("sampler", sampler)
        self.transform = transform
        self._prefetch = checks.integer("prefetch", prefetch, least=0)
        self._prefetcher = Prefetcher(self._prefetch) if self._prefetch else None
        if isinstance(controller, AsyncInsertSampleRatioController):
            self._pace: Pace = BlockingPace(traces, controller)
        else:
            self._pace = Pace(traces, controller)

    @property
    def traces(self) -> CircularTraces:
        """The stored steps. Those pushed straight into them earn no batches."""
        return self._traces

    @property
    def controller(self) -> Controller:
        """The controller, with its counts `inserted` and `sampled`."""
        return self._controller

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`, counted by the controller."""
        pace = self._pace
        pace.add(step, where, priority, False, pace.report)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """`CircularTraces.extend`, counted by the controller."""
        self._pace.add(steps, where, priority, True, self._pace.report)

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`, counted by the controller."""
        self._traces._end_episode(where, self._pace.report)

    def sample(self) -> Any:
        """One transformed batch, now. The controller does not count it."""
        batch = self.sampler.sample(self._traces)
        return batch if self.transform is None else self.transform(batch)

    def __iter__(self) -> Iterator[Any]:
        """The batches that are allowed now. With nothing eligible, it keeps its credit."""
        pace = self._pace
        while pace.claim():
            try:
                if self._prefetcher is None:
                    batch = self.sample()
                else:
                    batch = self._prefetcher.take(self.sample, self._traces._clears)
            except BaseException as error:
                pace.refund()
                if not isinstance(error, NotEnoughData):
                    raise
                if not pace.starve():
                    return
            else:
                yield batch

    def close(self) -> None:
        """Stop the prefetch thread, and release every thread that a blocking controller holds.

        With a blocking controller, iteration then ends and pushes raise `TrajectoryClosed`.
        """
        self._pace.close()
        if self._prefetcher is not None:
            self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        parts = (self._traces, self.sampler, self._controller, self.transform)
        return (
            "Trajectory(\n"
            + "".join(f"    {part!r},\n" for part in parts if part is not None)
            + ")"
        )
