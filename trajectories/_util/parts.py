"""How samplers, controllers and transforms say what they are, to be shown, saved and reseeded."""

import difflib
import functools
import inspect
import json
import operator
import weakref
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

Class = TypeVar("Class", bound=type)

#: The only classes that are ever built from a name in a file.
BUILT_IN: dict[str, Any] = {}

_seeded: weakref.WeakValueDictionary[int, "Seeded"] = weakref.WeakValueDictionary()

#: Settings that are easily put on the wrong object, their owner, and where a trajectory holds it.
_OWNERS = [
    ("alpha beta eps max_priority", "CircularPrioritizedTraces", "traces"),
    ("capacity num_envs", "the traces", "traces"),
    ("batch_size gamma n newest padding share stack", "the samplers that take it", "sampler"),
    ("inserted ratio sampled slack threshold timeout", "the controller", "controller"),
    ("frozen", "Normalize", "transform"),
]


class KnownAttributes:
    """Refuses to set a public attribute that nothing would read, such as `trajectory.beta`.

    A class declares its own by a property, a default or an annotation. A user's subclass is free.
    """

    if not TYPE_CHECKING:  # or a type checker would allow every name

        def __setattr__(self, name: str, value: Any) -> None:
            if name[:1] != "_":
                _check_attribute(self, name)
            super().__setattr__(name, value)


def _check_attribute(thing: Any, name: str) -> None:
    kind: Any = type(thing)
    known = _declared(kind)
    if known is None or name in known or hasattr(thing, name):
        return
    message = f"{kind.__name__} has no attribute {name!r}, so setting it would change nothing."
    for names, owner, place in _OWNERS:
        if name in names.split():
            raise AttributeError(f"{message} It belongs to {owner}: trajectory.{place}.{name}.")
    if close := difflib.get_close_matches(name, known, n=1):
        raise AttributeError(f"{message} Did you mean {close[0]!r}?")
    raise AttributeError(f"{message} For attributes of your own, make a subclass.")


@functools.lru_cache(256)
def _declared(kind: type) -> frozenset[str] | None:
    """The public names of one of the package's classes, or None for a user's class."""
    if kind.__module__.partition(".")[0] != __name__.partition(".")[0]:
        return None
    annotated = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return frozenset(name for name in dir(kind) + annotated if name[0] != "_")


class Part:
    """A sampler, controller or transform. These methods serve the package, and are no promise."""

    def part_arguments(self) -> dict[str, Any]:
        """The constructor's arguments as they are now, without the parts among them."""
        kind: Any = next(
            (kind for kind in type(self).__mro__ if kind in BUILT_IN.values()), type(self)
        )
        parameters, inner = inspect.signature(kind.__init__).parameters, self.inner_parts()
        names = [x for x, p in parameters.items() if p.kind != p.VAR_KEYWORD and x not in inner]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def inner_parts(self) -> dict[str, Any]:
        """The parts that it holds, by name."""
        return {}

    def part_state(self) -> dict[str, Any]:
        """What changes with use, as JSON data, apart from any `state_dict`."""
        return {}

    def load_part_state(self, record: dict[str, Any]) -> None:
        """Take on what `part_state` put into a checkpoint's record."""

    def _derive(self) -> None:
        """Work out anew what follows from the settings, since one was set."""


class FollowsClients(Part):
    """A part that pushes change. Its readers `_catch_up`, and its pickles leave `_store` out."""

    _store: weakref.ref[Any] | None = None

    def follow_clients(self, store: Any) -> None:
        self._store = weakref.ref(store)

    def _catch_up(self) -> None:
        """Have the pushes stored that have returned in other processes."""
        if self._store is not None and (store := self._store()) is not None:
            for inbox in store.inboxes:
                inbox.catch_up()


class Seeded(Part):
    """A part with a random stream of its own."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        _seeded[id(part)] = part
        return part

    def stream_entropy(self) -> int:
        """A number that depends on where the stream is."""
        raise NotImplementedError

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        raise NotImplementedError


class OwnsGenerator(Seeded):
    """A part whose stream is a numpy generator, which has a lock of its own, and pickles."""

    def stream_entropy(self) -> int:
        return int(self._generator.integers(2**63))

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        self._generator = np.random.default_rng(seeds)

    def part_state(self) -> dict[str, Any]:
        return {"random": json.dumps(self._stream_state())}

    def load_part_state(self, record: dict[str, Any]) -> None:
        self._generator.bit_generator.state = json.loads(record["random"])

    def _stream_state(self) -> Any:
        with self._generator.bit_generator.lock:
            return self._generator.bit_generator.state


def setting(name: str, doc: str, check: Any = None, **limits: Any) -> Any:
    """A property for the attribute `_name`. It is read-only unless it has a `check`."""

    def change(self: Any, value: Any) -> None:
        setattr(self, f"_{name}", check(name, value, **limits))
        self._derive()

    get = operator.attrgetter(f"_{name}")
    return property(get, change, doc=f"{doc} It can be set.") if check else property(get, doc=doc)


def built_in(kind: Class) -> Class:
    BUILT_IN[kind.__name__] = kind
    return kind


def is_built_in(part: Any) -> bool:
    """Whether `part` is of one of the package's classes, and of no subclass."""
    return BUILT_IN.get(type(part).__name__) is type(part)


def inner_of(part: Any) -> dict[str, Any]:
    return part.inner_parts() if isinstance(part, Part) else {}


def members_of(part: Any) -> list[Any]:
    """`part` and all that it says it holds, each once, the outermost first."""
    members = [part]
    for member in members:
        for inner in inner_of(member).values():
            if not any(inner is known for known in members):
                members.append(inner)
    return members


def every_seeded() -> list[Seeded]:
    """All in this process, wherever users' own code keeps them."""
    return list(_seeded.values())


def show(part: Any, arguments: dict[str, Any]) -> str:
    return f"{type(part).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"


def title_of(part: Any) -> str:
    """A function by its name, and anything else as it shows itself."""
    return getattr(part, "__qualname__", None) or repr(part)
