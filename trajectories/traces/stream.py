"""One stream of shared traces, to push into on its own."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

from .._util import checks
from .storage.store import Store


class Stream:
    """Writes to one stream, as traces without `num_envs` do. Get it from `stream(index)`.

    Attributes:
        owner: the traces or the trajectory that it is a stream of.
        index: which of their streams.
    """

    def __init__(
        self, owner: Any, index: int, add: Callable[..., None], end: Callable[[Any], None]
    ) -> None:
        self.owner, self.index, self._add, self._end = owner, index, add, end

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """Copy one step in."""
        self._add(step, where, priority, False)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """Do what many pushes would, all or nothing. Each argument has time on axis 0."""
        self._add(steps, where, priority, True)

    def end_episode(self, where: Any = None) -> None:
        """Cut this stream's open episode. Its last step bootstraps."""
        self._end(where)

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
