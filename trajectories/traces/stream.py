"""One stream of shared traces, or a group of them, to push into on its own."""

import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._util import checks
from .._util.parts import KnownAttributes
from .storage.store import Store
from .writing.timeline import episode_steps
from .writing.writer import Writer


class Stream(KnownAttributes):
    """Get it from `stream(index)`. It writes as traces do, with `num_envs` if it is a group.

    Attributes:
        owner: the traces or the trajectory that it is a stream of.
        index: which of their streams: a number, or a range.
    """

    owner: Any
    index: int | range

    def __init__(
        self,
        owner: Any,
        index: int | range,
        writer: Writer,
        add: Callable[..., object],
        end: Callable[..., None],
    ) -> None:
        """`add` and `end` are like the methods of `Writer`, and are given one for this stream."""
        self.owner, self.index = owner, check_streams(writer.store, index)
        self._writer, self._add, self._end = writer.of(self.index), add, end
        self._process: int | None = os.getpid()

    @property
    def num_envs(self) -> int | None:
        """How many streams a group has."""
        return len(self.index) if isinstance(self.index, range) else None

    def _own_writer(self) -> Writer:
        if self._process != os.getpid():
            raise RuntimeError(
                "this stream is of traces in another process, so its steps would go into a copy "
                f"and be lost. Give an actor process traces.client({self.index}) in its place."
            )
        return self._writer

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """Copy one step in, or one step of each stream of a group."""
        self._add(self._own_writer(), step, where, priority, False)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """Do what many pushes would, all or nothing. Each argument has time on axis 0."""
        self._add(self._own_writer(), steps, where, priority, True)

    def add_episode(self, /, *, terminated: bool = False, **columns: Any) -> None:
        """`CircularTraces.add_episode`, into this stream or the group's emptiest."""
        writer, index = self._own_writer(), self.index
        if isinstance(index, range):
            index = writer.store.deal(among=writer.owners)[0]
        writer, terminated = writer.of(index, afresh=True), checks.flag("terminated", terminated)
        steps = episode_steps(columns, terminated, writer.store.schema, writer.store.shifted)
        self._add(writer, steps, None, steps.pop("priority", None), True)
        if len(steps["terminated" if terminated else "truncated"]) == 0:
            self._end(writer, None)

    def end_episode(self, where: Any = None) -> None:
        """Cut its open episode, or a group's that are in `where`. The last step bootstraps."""
        self._end(self._own_writer(), where)

    def __reduce__(self) -> tuple[Any, ...]:
        return _stream_of, (self.owner, self.index)  # a deep copy copies the arguments

    def __repr__(self) -> str:
        return f"{self.owner!r}.stream({self.index})"


def _stream_of(owner: Any, index: int | range, is_astray: bool = False) -> Stream:
    stream = owner.stream(index)
    if is_astray:
        vars(stream)["_process"] = None
    return stream


ForkingPickler.register(Stream, lambda stream: (_stream_of, (stream.owner, stream.index, True)))


def owner_of(into: Any) -> Any:
    """What `into` is a stream of, or else itself."""
    return into.owner if isinstance(into, Stream) else into


def check_streams(store: Store, index: Any) -> int | range:
    """The index of a stream, or a range of them."""
    if not isinstance(index, range):
        index = checks.integer("a stream's index, unless it is a range,", index, least=-(2**62))
    elif not index:
        raise ValueError(f"a group needs a stream, but {index} is empty.")
    for each in (index[0], index[-1]) if isinstance(index, range) else (index,):
        if not 0 <= each < store.streams:
            raise IndexError(
                f"there is no stream {each}: these traces have num_envs={store.num_envs}, so "
                f"their streams are 0 to {store.streams - 1}."
            )
    return index
