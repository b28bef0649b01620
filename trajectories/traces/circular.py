"""The buffer that users push steps into."""

import copy
import html
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import on_device
from .._util.devices import narrowed
from .._util.parts import KnownAttributes
from .._util.trees import indexed, label, leaves, map_leaves
from ..batch import Batch
from ..checkpoints.container import PathLike
from . import address
from .actors.client import Client
from .actors.inbox import Inbox
from .copying import copy_steps
from .reading.reader import read
from .saving import background, checkpoint
from .storage.store import Store
from .stream import Stream
from .writing.writer import Writer

_Value = TypeVar("_Value")

HOW_TO_SAMPLE = (
    "The sampler has the batch_size, and the call is sampler.sample(traces) or trajectory.sample()."
)


class _OfTheStore(Generic[_Value]):
    """Unlike a property, it gives way to a subclass that has an attribute of that name."""

    def __set_name__(self, kind: Any, name: str) -> None:
        self._name = name

    def __get__(self, traces: Any, kind: Any = None) -> _Value:
        return cast(_Value, self if traces is None else getattr(store_of(traces), self._name))


class _NoSample:
    """Other buffers have a `sample(32)`."""

    def __get__(self, traces: Any, kind: Any = None) -> NoReturn:
        raise AttributeError(f"traces have no sample. {HOW_TO_SAMPLE}")


class CircularTraces(KnownAttributes):
    """Steps in order, a ring of them for each stream. The oldest go first.

    Raw steps are stored once; windows, returns and frame stacks are derived when sampling. Every
    step has `state`, `next_state`, `terminated` and `truncated`, and any other traces you like.
    Calls from several threads are serialized. A buffer that cannot fit in the available memory
    raises `MemoryError` when its schema is fixed.

    Args:
        capacity: rows in all, shared evenly among the streams. An episode spends one row more
            than it has steps, and each stream has one spare. None grows without bound.
        schema: maps names to `Trace`s, or to dicts and tuples of them. By default the first
            push fixes it.
        num_envs: the number of streams. If given, every push has them on axis 0.
        shifted: the traces that are stored once and read as both `x` and `next_x`. `state`
            always is.
        directory: keep the rows in a memory-mapped file there, not in RAM. The file is working
            space that goes when the traces do; use `save` to keep the steps.
        compressed: the traces or nested paths to store compressed, without loss. It pays where a
            step differs from the one before in few places, as an emulator's frames do. For
            cameras, map each to `JPEG(quality)`, and any others to True.
        transitions: with False, steps are plain, as imitation needs: nothing is shifted, and there
            is no `next_state`. Episodes then end only by the flags or by `end_episode`.
        device: keep the rows in torch tensors there, and give tensors there. The flags, rewards
            and text are stored on the host. A pushed tensor is checked by shape and dtype alone.
            This has not been run on a GPU.
    """

    lock = _OfTheStore[AbstractContextManager[Any]]()
    """`with traces.lock:` makes several calls one moment. It is re-entrant."""

    device = _OfTheStore[Any]()
    """The `torch.device` that the rows are on, or None."""

    if not TYPE_CHECKING:
        sample = _NoSample()

    def __init__(
        self,
        capacity: int | None,
        schema: Mapping[str, Any] | None = None,
        *,
        num_envs: int | None = None,
        shifted: str | Iterable[str] = ("state",),
        directory: PathLike | None = None,
        compressed: str | Iterable[Any] | Mapping[Any, Any] = (),
        transitions: bool = True,
        device: Any = None,
    ) -> None:
        store = Store(capacity, num_envs, shifted, directory, None, compressed, transitions, device)
        self._attach(store, schema)

    def _attach(self, store: Store, schema: Mapping[str, Any] | None = None) -> None:
        if schema is not None:
            store.declare(schema)
        self._store, self._writer = store, Writer(store)

    @property
    def capacity(self) -> int | None:
        """As given."""
        return self._store.capacity

    @property
    def num_envs(self) -> int | None:
        """As given."""
        return self._store.num_envs

    @property
    def shifted(self) -> tuple[str, ...]:
        """The traces that have a `next_` twin."""
        return self._store.shifted

    @property
    def transitions(self) -> bool:
        """As given."""
        return bool(self._store.shifted)

    @property
    def compressed(self) -> Any:
        """As given: a tuple, or a dict."""
        return copy.copy(self._store.compressed)

    @property
    def schema(self) -> dict[str, Any] | None:
        """The schema as it would be declared, or None until the first push fixes it."""
        return map_leaves(lambda x: x, self._store.schema.traces) or None

    @property
    def nbytes(self) -> int:
        """The bytes set aside for rows and priorities. Unused rows take no real memory yet.

        Compressed traces count with what they hold now.
        """
        with self._store.lock:
            ring = self._store.ring
            beside = ring.index.sums.nbytes + sum(column.nbytes for column in ring.columns)
            return ring.memory.nbytes + beside if self._store.schema else 0

    @property
    def full(self) -> bool:
        """Whether the oldest steps have begun to go."""
        with self._store.lock:
            sizes = self._store.ring.index.streams["size"]
            return bool((self._store.rows_given() > sizes).any())

    @property
    def cuts(self) -> int:
        """How often an episode was cut because a step did not follow the one before."""
        with self._store.lock:
            return sum(self._store.ring.index.streams["cuts"].tolist())

    def __len__(self) -> int:
        return self._store.count()

    def __getitem__(self, name: str | int | slice) -> Any:
        """A copy of one trace: oldest step first, stream after stream.

        `"key"` and `"priority"` give those in the same order, and an index or a slice a `Batch` of
        those steps. This is for looking: its cost grows with the buffer.
        """
        store = self._store

        def placed(array: NDArray[Any]) -> Any:
            if store.device is None:
                return array
            return on_device(narrowed(array, store.device), store.device)

        with store.lock, store.steady():
            keys = store.keys()
            if isinstance(name, slice):
                return read(store, keys[name].copy()) if store.schema else Batch(key=placed(keys))
            if isinstance(name, numbers.Integral):
                if not -len(keys) <= int(name) < len(keys):
                    raise IndexError(f"index {name} is out of range for {len(keys)} steps.")
                return indexed(read(store, keys[[int(name)]]), 0)
            if isinstance(name, str) and name == "key":
                return placed(keys)
            if isinstance(name, str) and name == "priority" and store.priorities:
                return placed(store.priorities.of_masses(store.masses(keys)))
            if isinstance(name, list) or getattr(name, "ndim", None):
                raise KeyError(
                    "traces take a name, an index or a slice. For the steps of a mask or of "
                    "several indices, call traces.at(traces['key'][mask])."
                )
            if not isinstance(name, str) or name not in self:
                known = list(store.schema.step) if store.schema else "nothing yet"
                raise KeyError(f"there is no trace {name!r}. A step has {known}.")
            return read(store, keys, (name,))[name]

    def __contains__(self, name: object) -> bool:
        return bool(self._store.schema) and name in self._store.schema.step

    __iter__ = None  # iterating by index would copy the keys once for every step

    def __repr__(self) -> str:
        fill = f"{len(self):,} steps, capacity={self.capacity}"
        streams = "" if self.num_envs is None else f", num_envs={self.num_envs}"
        shifted = f", shifted={self.shifted}" if len(self.shifted) > 1 else ""
        shifted += "" if self.shifted else ", transitions=False"
        compressed = f", compressed={self.compressed}" if self.compressed else ""
        device = self._store.device
        stored = compressed if device is None else f", device='{device}'"
        return f"{type(self).__name__}({fill}{streams}{shifted}{stored}, schema={self.schema})"

    def _repr_html_(self) -> str:
        capacity, count, bar = self.capacity, len(self), ""
        facts = [f"{count:,} steps", f"capacity {capacity:,}" if capacity else "unbounded"]
        if self.num_envs is not None:
            facts.append(f"{self.num_envs} streams")
        facts += [f"{self.cuts:,} cuts", f"{self.nbytes:,} bytes"]
        if capacity:
            filled = capacity if self.full else count
            bar = f' <progress value="{filled}" max="{capacity}"></progress>'
        rows = "<tr><th>trace</th><th>shape</th><th>dtype</th><th>shifted</th></tr>"
        for path, trace in leaves(self.schema or {}):
            cells = label(path), trace.shape, trace.dtype, "yes" if path[0] in self.shifted else ""
            rows += "<tr>" + "".join(f"<td>{html.escape(str(x))}</td>" for x in cells) + "</tr>"
        return f"<p><b>{type(self).__name__}</b>: {', '.join(facts)}{bar}</p><table>{rows}</table>"

    def push(self, /, *, where: Any = None, priority: Any = None, **step: Any) -> None:
        """Copy one step in, or with `num_envs` one step of each stream. It is all or nothing.

        A `state` and the `next_state` before it are compared as stored, and a NaN equals a NaN. A
        first `state` of integers takes the float dtype of a `next_state` such as `[0.5, 0]`.

        Args:
            where: a bool for each stream, to push into only some.
            priority: the step's priority, for prioritized traces.
            **step: a value for every trace. The two flags default to False.
        """
        self._writer.add(step, where, priority, False)

    def extend(self, /, *, where: Any = None, priority: Any = None, **steps: Any) -> None:
        """Do what many pushes would, all or nothing. Each argument has time on a further axis 0."""
        self._writer.add(steps, where, priority, True)

    def add_episode(self, /, *, terminated: bool = False, **columns: Any) -> None:
        """Store one whole episode, all or nothing, with `num_envs` in the emptiest stream.

        It ends an open episode first. Give `state` one entry more than the others, for the last
        `next_state`. Without that no transition is invented: a terminated last step gets its own
        state as the next, and any other last step is left out.

        Args:
            terminated: whether the last step is. Otherwise it is truncated.
            **columns: each trace, with time on axis 0, but no flags and no `next_` twins. A `str`
                stands for every step. There may be a `priority` for each step too.
        """
        self.stream(self._store.deal()[0]).add_episode(terminated=terminated, **columns)

    def extend_from(self, other: "CircularTraces", *, episodes: Any = None) -> None:
        """Copy the steps of other traces, or only of the `episodes` that hold these keys.

        Those are keys of steps, such as `other.episodes().key[:2]`, not numbers of episodes.
        Their capacity, streams, dtypes and compression may differ. With equal `num_envs` it goes
        stream to stream, and open episodes stay open. Otherwise it deals whole episodes to the
        emptiest stream, oldest first, and ends each. What does not fit goes as in any push.
        Every episode keeps its end. Priorities and `max_priority` come along if both have them.
        If the schema refuses a step, none is copied. An episode whose beginning was overwritten
        begins, in the copy, at its oldest stored step.
        """
        copy_steps(check_traces(other), self._writer, episodes)

    def end_episode(self, where: Any = None) -> None:
        """Cut the open episode of each stream, or of those in `where`. Its last step bootstraps."""
        self._writer.end_episode(where)

    def stream(self, index: int | range) -> Stream:
        """One stream, with the `push`, `extend` and other writes of traces without `num_envs`.

        A range is a group of streams, which pushes as traces with so many `num_envs` do. This is
        how threads that act at their own pace, or the agents of one game, share a buffer.
        """
        return Stream(self, index, self._writer, Writer.add, Writer.end_episode)

    def client(self, streams: int | range) -> Client:
        """Like `stream`, but for another process. The traces need a schema.

        Pass it as an argument of a forked or spawned `multiprocessing.Process`. A push that has
        returned there is stored, and every later call here sees it.
        """
        return Inbox(self, self._writer).connect(streams)

    def episodes(self) -> Batch:
        """A row for each stored episode, in the order of `traces[name]`.

        It has the `key` of its first stored step, its `stream`, its stored `steps`, whether it is
        `terminated`, `truncated` or `open`, whether it is `whole`, with its beginning stored, and
        the sum of `reward`, if there is one.
        """
        return address.episode_table(self._store)

    def locate(self, keys: Any) -> address.Location:
        """Whether each is `stored`, its `stream`, and its episode's steps `before` and `after`.

        Here and below, keys are arrays or tensors of any shape. A key of -1, or one that was
        overwritten or dropped, is not stored. One that never named a step raises `KeyError`.
        """
        return address.locate(self._store, keys)

    def at(self, keys: Any, names: Any = None) -> Batch:
        """Those steps, or their traces in `names`, with the keys' shape before each one's own.

        Where a key is not stored, it has zeros and a `key` of -1.
        """
        flat, shape = checks.integers("keys", keys)
        names = None if names is None else checks.paths("names", names)
        batch = read(self._store, flat, names, often=True)
        if len(shape) == 1:
            return batch
        return map_leaves(lambda x: x.reshape(shape + x.shape[1:]), batch)

    def drop(self, keys: Any) -> int:
        """Remove the whole episodes that hold these keys, and return how many steps went.

        Their rows are used again when the ring comes round. After an open episode is dropped, the
        next step begins a new one.
        """
        return address.drop(self._store, keys)

    def advance(self, keys: Any, steps: Any) -> NDArray[np.int64]:
        """The keys so many `steps` later, or earlier if negative, and -1 where not stored.

        They stop at either end of the stored part of the episode. `steps` broadcasts.
        """
        return address.advance(self._store, keys, steps)

    def update(self, keys: Any, /, **values: Any) -> None:
        """Overwrite stored values, such as a world model's latents. It is all or nothing.

        Each value has the keys' shape before its own, and is checked as in a push. Keys that are
        not stored are skipped, and the last of duplicates wins. Shifted traces, the two flags and
        compressed traces are refused.
        """
        address.update(self._store, keys, values)

    def clear(self) -> None:
        """Forget every step. The schema and the memory stay, and no key is used again.

        The next step of each stream begins an episode, as after `end_episode`.
        """
        self._store.clear()

    @overload
    def save(self, path: PathLike, *, progress: bool = ..., wait: Literal[True] = ...) -> None: ...
    @overload
    def save(
        self, path: PathLike, *, progress: bool = ..., wait: Literal[False]
    ) -> Future[None]: ...
    def save(self, path: PathLike, *, progress: bool = False, wait: bool = True) -> Any:
        """Write this moment to one file that `trajectories.load` opens. Other threads go on.

        It replaces an older checkpoint atomically, and refuses to replace anything else.

        Args:
            progress: show a bar, which needs the `progress` extra.
            wait: with False, it returns a `Future` at once. A failure comes from its `result()`,
                or else from the next `save`, or is printed at exit. Both of those wait for it.
        """
        return background.save(self._store, path, lambda: None, progress, wait)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds a checkpoint, so it does not depend on how the rows lie in memory."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if self._store.device is not None:
            public["_device"] = str(self._store.device)
        if self._store.external():
            public["_compressed"] = self._store.compressed
        return public | {"_checkpoint": checkpoint.dumps(self._store)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It takes a pickle's state, or that with the store which a checkpoint gave."""
        vars(self).update(state)
        data, *rest = (vars(self).pop(x, None) for x in ("_checkpoint", "_device", "_compressed"))
        self._attach(state.get("_store") or checkpoint.loads(data, "traces", *rest))


#: The package's ways from traces to what stands behind them.
store_of: Callable[[CircularTraces], Store] = operator.attrgetter("_store")
writer_of: Callable[[CircularTraces], Writer] = operator.attrgetter("_writer")


def check_traces(traces: Any) -> Store:
    if not isinstance(traces, CircularTraces):
        hint = " Pass its .traces." if hasattr(traces, "traces") else ""
        if isinstance(traces, int):
            hint = f" {HOW_TO_SAMPLE}"
        raise TypeError(f"traces must be CircularTraces, but got {type(traces).__name__}.{hint}")
    return store_of(traces)
