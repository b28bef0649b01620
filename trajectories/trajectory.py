"""Traces, a sampler, a controller and a transform, as one object for the training loop."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Literal, Never, Protocol, Self, overload

from ._util import checks
from ._util.extras import TypeVar
from ._util.parts import FollowsClients, KnownAttributes, members_of
from .checkpoints import records
from .checkpoints.container import PathLike
from .controllers import AsyncInsertSampleRatioController, Controller, InsertSampleRatioController
from .errors import NotEnoughData, warn
from .pacing import Gate, Prefetcher
from .samplers.base import WindowSampler
from .samplers.combined import Sampler, check_sampler, drafts
from .samplers.epochs import Epoch
from .traces.actors.client import Client
from .traces.actors.inbox import Inbox
from .traces.circular import HOW_TO_SAMPLE, CircularTraces, check_traces
from .traces.prioritized import CircularPrioritizedTraces
from .traces.saving import background
from .traces.stream import Stream
from .traces.writing.writer import Writer
from .transforms.base import ArrayTransform, Transform, check_stage
from .transforms.compose import Compose
from .transforms.delivery import Delivery
from .transforms.device import ToDevice
from .transforms.learning import Teacher

Traces_co = TypeVar("Traces_co", bound=CircularTraces, covariant=True, default=CircularTraces)
Batch_co = TypeVar("Batch_co", covariant=True, default=Any)
SomeTraces = TypeVar("SomeTraces", bound=CircularTraces)
SomeBatch = TypeVar("SomeBatch")


class SamplerOf(Protocol[Batch_co]):
    """A sampler, by what it gives."""

    def sample(self, traces: Any, /) -> Batch_co: ...


class Trajectory(KnownAttributes, Generic[Traces_co, Batch_co]):
    """Push steps in, and iterate to get as many batches as the controller allows now.

    To a type checker it is a `Trajectory[its traces, its batches]`.

    Args:
        traces: where the steps go.
        sampler: what a batch is.
        controller: how many batches each step earns; by default, one.
        transform: applied to each batch, such as `ToDevice`. A `Normalize` in it learns from
            what is pushed.
        prefetch: how many batches a background thread makes ahead. They miss the newest steps,
            priorities and settings, and which ones depends on timing, so runs are no longer
            repeatable. Traces on an accelerator need no such thread, and start none.
    """

    @overload
    def __init__(  # these transforms keep a batch's form
        self: "Trajectory[SomeTraces, SomeBatch]",
        traces: SomeTraces,
        sampler: SamplerOf[SomeBatch],
        controller: Controller | None = None,
        transform: ArrayTransform | ToDevice | Compose[Transform] | None = None,
        *,
        prefetch: int = 0,
    ) -> None: ...
    @overload
    def __init__(
        self: "Trajectory[SomeTraces, SomeBatch]",
        traces: SomeTraces,
        sampler: Sampler,
        controller: Controller | None = None,
        transform: Callable[[Any], SomeBatch] | None = None,
        *,
        prefetch: int = 0,
    ) -> None: ...
    def __init__(
        self,
        traces: Any,
        sampler: Sampler,
        controller: Controller | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        prefetch: int = 0,
    ) -> None:
        controller = InsertSampleRatioController() if controller is None else controller
        if not isinstance(controller, Controller):
            raise TypeError(f"controller must be one of the controllers, but got {controller!r}.")
        self._store, self._traces, self._controller = check_traces(traces), traces, controller
        self._writer = Writer(self._store, tally=controller.tally)
        self._transform: Any = None
        self.sampler, self.transform = sampler, transform
        self._prefetch = checks.integer("prefetch", prefetch, least=0, most=1024)
        # On an accelerator a batch never waits, and one thread and stream keep its work in order.
        self._ahead = self._prefetch if getattr(self._store.device, "type", "cpu") == "cpu" else 0
        self._prefetcher = Prefetcher(self._ahead) if self._ahead else None
        self._gate: Gate | None = None
        if isinstance(controller, AsyncInsertSampleRatioController):
            self._gate = Gate(self._store, controller)

    @property
    def traces(self) -> Traces_co:
        """The stored steps. Those pushed straight into them earn no batches."""
        return self._traces

    @property
    def controller(self) -> Controller:
        """The controller, with its counts `inserted` and `sampled`."""
        return self._controller

    @property
    def sampler(self) -> Any:
        """What a batch is. It can be replaced at any time."""
        return self._sampler

    @sampler.setter
    def sampler(self, value: Sampler) -> None:
        delivery = Delivery(check_sampler("sampler", value), self._transform)
        kind: Any = type(value)
        self._sampler, self._delivery, self._locks_itself = value, delivery, drafts(kind)

    @property
    def transform(self) -> Any:
        """What is applied to each batch. It can be replaced at any time."""
        return self._transform

    @transform.setter
    def transform(self, value: Callable[[Any], Any] | None) -> None:
        stage = None if value is None else check_stage("transform", value)
        delivery = Delivery(self._sampler, stage)
        teacher = Teacher(value, self._store) if isinstance(value, Transform) else None
        self._transform, self._delivery, self._teacher = value, delivery, teacher
        self._follow_clients()

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """`CircularTraces.push`, counted by the controller."""
        self._add(self._writer, step, where, priority, False)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """`CircularTraces.extend`, counted by the controller."""
        self._add(self._writer, steps, where, priority, True)

    def add_episode(self, /, *, terminated: bool = False, **columns: Any) -> None:
        """`CircularTraces.add_episode`, counted by the controller."""
        self.stream(self._store.deal()[0]).add_episode(terminated=terminated, **columns)

    def _observer(self) -> Teacher | None:
        teacher = self._teacher
        return teacher if teacher is not None and teacher.has_learners() else None

    def _add(self, writer: Writer, step: Any, where: Any, priority: Any, many: bool) -> None:
        teacher = self._observer()
        if self._gate is None:
            writer.add(step, where, priority, many, teacher)
        else:
            self._gate.push(writer.add, step, where, priority, many, teacher)

    def end_episode(self, where: Any = None) -> None:
        """`CircularTraces.end_episode`, counted by the controller."""
        self._end_episode(self._writer, where)

    def _end_episode(self, writer: Writer, where: Any) -> None:
        writer.end_episode(where)
        if self._gate is not None:
            self._gate.wake()

    def stream(self, index: int | range) -> Stream:
        """`CircularTraces.stream`, counted by the controller."""
        return Stream(self, index, self._writer, self._add, self._end_episode)

    def client(self, streams: int | range) -> Client:
        """`CircularTraces.client`, counted by the controller. It ends with this trajectory."""
        client = Inbox(self, self._writer, Trajectory._observer, self._gate).connect(streams)
        self._follow_clients()
        return client

    def _follow_clients(self) -> None:
        if self._store.inboxes:
            for part in self._controller, *members_of(self._transform):
                if isinstance(part, FollowsClients):
                    part.follow_clients(self._store)

    def sample(self, *nothing: Never) -> Batch_co:
        """One transformed batch, now. The controller does not count it."""
        if nothing:
            raise TypeError(f"sample takes no argument, but got {nothing[0]!r}. {HOW_TO_SAMPLE}")
        delivery = self._delivery
        batch = self._draw(delivery.sampler)
        return batch if delivery.finish is None else delivery.finish(batch)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """`CircularPrioritizedTraces.update_priorities`."""
        if not isinstance(self._traces, CircularPrioritizedTraces):
            raise TypeError(
                f"{type(self._traces).__name__} have no priorities to update. Give the trajectory "
                "CircularPrioritizedTraces."
            )
        self._traces.update_priorities(keys, priorities)

    def epoch(
        self,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        part: tuple[int, int] | None = None,
        keys: Any = None,
    ) -> Epoch[Batch_co]:
        """The sampler's `epoch`, transformed and prefetched. The controller does not count it."""
        sampler = self._sampler
        if not isinstance(sampler, WindowSampler):
            raise TypeError(
                f"an epoch needs one of the samplers that draw starts, but got {sampler!r}."
            )
        epoch = sampler.epoch(
            self._traces, shuffle=shuffle, drop_last=drop_last, part=part, keys=keys
        )
        return epoch.through(self._delivered)

    def _delivered(self, count: int, make: Callable[[int], Any]) -> Iterator[tuple[int, Batch_co]]:
        """After a drop, or a batch that was not made ahead, prefetching begins anew from there."""
        store, delivery, prefetcher = self._store, self._delivery, Prefetcher(self._ahead)
        version: Any = None

        def begin(numbers: Iterator[int]) -> Callable[[], Any]:
            return delivery.ahead(lambda sampler: self._taught(make(next(numbers))))

        try:
            for number in range(count):
                finish = None
                if self._ahead and not store.is_held():
                    if version is None or version[0] != store.removals:
                        version = store.removals, itertools.count(number)
                    finish = prefetcher.take(partial(begin, version[1]), version)
                if finish is None:
                    version = None
                    try:
                        finish = begin(iter([number]))
                    except NotEnoughData:
                        continue
                yield number, finish()
        finally:
            prefetcher.close(wait=not store.is_held())

    def _taught(self, batch: Any) -> Any:
        """`batch`, once the transform has learnt from the stored steps, if it had not yet."""
        if teacher := self._observer():
            teacher.catch_up()
        return batch

    def _draw(self, sampler: Sampler) -> Any:
        if self._locks_itself:
            batch = sampler.sample(self._traces)
        else:
            with self._store.lock:
                batch = sampler.sample(self._traces)
        return self._taught(batch)

    def _sample_ahead(self) -> Callable[[], Any]:
        return self._delivery.ahead(self._draw)

    def __iter__(self) -> Iterator[Batch_co]:
        """The batches that are allowed now. With nothing eligible, it keeps its credit."""
        controller, store, gate = self._controller, self._store, self._gate
        counted, progress = False, 0

        def count() -> None:
            nonlocal counted, progress
            progress = gate.progress() if gate else 0
            # Python looks for a Ctrl-C at calls, such as of `__setattr__`. These two make none.
            controller.__dict__["sampled"] += 1
            counted = True

        while True:
            counted = False
            try:
                if gate is not None:
                    gate.claim(count)
                else:
                    with store.lock:
                        if controller.owed() > 0:
                            count()
                if not counted:
                    return
                if self._prefetcher is None or store.is_held():
                    batch = self.sample()
                else:
                    version = store.removals, self._sampler, self._transform
                    finish = self._prefetcher.take(self._sample_ahead, version)
                    batch = finish() if finish else self.sample()
            except BaseException as error:
                with store.mutex:
                    if counted:
                        controller.sampled -= 1
                if not isinstance(error, NotEnoughData):
                    raise
                self._warn_if_starved(error)
                if gate is None:
                    return
                gate.starve(progress)
            else:
                yield batch

    def _warn_if_starved(self, error: NotEnoughData) -> None:
        """Until the buffer is full, more steps may be all that it needs."""
        if self._traces.full and self._store.first_time("starved"):
            warn(f"the traces are full, but give no batch: {error}", UserWarning)

    @overload
    def save(self, path: PathLike, *, progress: bool = ..., wait: Literal[True] = ...) -> None: ...
    @overload
    def save(
        self, path: PathLike, *, progress: bool = ..., wait: Literal[False]
    ) -> Future[None]: ...
    def save(self, path: PathLike, *, progress: bool = False, wait: bool = True) -> Any:
        """`CircularTraces.save`, with the state of the sampler, controller and transform too."""
        return background.save(self._store, path, self._described, progress, wait)

    def _described(self) -> dict[str, Any]:
        return {
            "sampler": records.sampler_records(self.sampler),
            "controller": records.controller_record(self._controller),
            "transform": records.transform_record(self._transform),
            "prefetch": self._prefetch,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Threads, and what was prefetched, stay behind."""
        arguments = {
            "traces": self._traces,
            "sampler": self._sampler,
            "controller": self._controller,
            "transform": self._transform,
            "prefetch": self._prefetch,
        }
        return {k: v for k, v in vars(self).items() if k[0] != "_"} | {"_arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Trajectory.__init__(self, **vars(self).pop("_arguments"))

    def close(self) -> None:
        """Stop the prefetch thread and the clients, and release all that a controller holds.

        With a blocking controller, iteration then ends and pushes raise `TrajectoryClosed`.
        """
        for inbox in self._store.inboxes:
            if inbox.owner() is self:
                inbox.close()
        if self._gate is not None:
            self._gate.close()
        if self._prefetcher is not None:
            # A signal handler may have interrupted a push, whose lock the thread then waits for.
            self._prefetcher.close(wait=not self._store.is_held())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shown = (self._traces, self.sampler, self._controller, self._transform)
        lines = "".join(f"    {part!r},\n" for part in shown if part is not None)
        return f"Trajectory(\n{lines})"
