"""One stream of shared traces, to push into on its own."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

from .._util import checks
from .storage.store import Store
from .writing.episodes import add_episode
from .writing.writer import Writer


class Stream:
    """Writes to one stream, as traces without `num_envs` do. Get it from `stream(index)`.

    Attributes:
        owner: the traces or the trajectory that it is a stream of.
        index: which of their streams.
    """

    def __init__(
        self,
        owner: Any,
        index: int,
        writer: Writer,
        add: Callable[..., None],
        end: Callable[..., None],
    ) -> None:
        """`add` and `end` are like the methods of `Writer`, and are given one for this stream."""
        self.owner, self.index = owner, check_stream(writer.store, index)
        self._all, self._writer, self._add, self._end = (
            writer,
            writer.of_stream(self.index),
            add,
            end,
        )

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """Copy one step in."""
        self._add(self._writer, step, where, priority, False)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """Do what many pushes would, all or nothing. Each argument has time on axis 0."""
        self._add(self._writer, steps, where, priority, True)

    def add_episode(self, /, *, terminated: bool = False, **columns: Any) -> None:
        """`CircularTraces.add_episode`, into this stream."""
        add_episode(self._all.of_stream(self.index, afresh=True), self._add, terminated, columns)

    def end_episode(self, where: Any = None) -> None:
        """Cut this stream's open episode. Its last step bootstraps."""
        self._end(self._writer, where)

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("stream", self.index), (self.owner,)  # a deep copy copies arguments

    def __repr__(self) -> str:
        return f"{self.owner!r}.stream({self.index})"


def owner_of(into: Any) -> Any:
    """What `into` is a stream of, or else itself."""
    return into.owner if isinstance(into, Stream) else into


def check_stream(store: Store, index: Any) -> int:
    index = checks.integer("a stream's index", index, least=-(2**62))
    if not 0 <= index < store.streams:
        raise IndexError(
            f"there is no stream {index}: these traces have num_envs={store.num_envs}, so their "
            f"streams are 0 to {store.streams - 1}."
        )
    return index
