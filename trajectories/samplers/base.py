"""What the samplers share."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.keys import convert_keys
from .._util.parts import KnownAttributes, Seeded, show
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import random
from ..kernels.cut import measure
from ..kernels.eligible import Rule
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.plans import Request
from ..traces.reading.reader import reader_of, rounded
from ..traces.reading.selectors import Starts, starts_of
from ..traces.storage.column import Later
from ..traces.storage.store import Store
from .epochs import Bookmarks, Epoch, Place, check_part

Names = str | Iterable[str | Sequence[str | int]] | None
Padding = Literal["repeat", "zero"]

_PICKLED = ("names", "stack", "zero_padding")  # of a request


@runtime_checkable
class Sampler(Protocol):
    """Anything that a `Trajectory` can draw from."""

    def sample(self, traces: CircularTraces, /) -> Any:
        """One batch. Raises `NotEnoughData` if nothing is eligible."""


def check_sampler(name: str, sampler: Any) -> Sampler:
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise TypeError(f"{name} must be an object with sample(traces), but got {sampler!r}.")
    return sampler


@functools.cache
def drafts(kind: type) -> bool:
    """Whether this class's `sample` takes the lock itself, and has a `draft_batch` beside it."""
    return next(("draft_batch" in vars(x) for x in kind.__mro__ if "sample" in vars(x)), False)


#: Puts starts into `starts.windows`, and returns how many.
Selector = Callable[[Store, Starts], int]


class WindowSampler(KnownAttributes, Seeded):
    """Selects the starts that its rule admits, and reads them by the subclass's plan."""

    random_stream: NDArray[np.uint64]
    _form: ClassVar[Request]
    _n = 1
    _gamma = 1.0

    def __init__(
        self, batch_size: Any, stack: int | None, padding: Padding, names: Names, seed: int | None
    ) -> None:
        if not isinstance(padding, str) or padding not in ("repeat", "zero"):
            raise ValueError(f"padding must be 'repeat' or 'zero', but got {padding!r}.")
        self._request = self._form._replace(
            names=None if names is None else checks.paths("names", names),
            stack=None if stack is None else checks.integer("stack", stack),
            zero_padding=padding == "zero",
        )
        self._rule = Rule(self._request.stack or 1)
        self.batch_size = batch_size
        self.reseed_stream(np.random.SeedSequence(checks.seed(seed)))
        self._bookmarks = Bookmarks()

    @property
    def batch_size(self) -> Any:
        """How many starts a batch has. It can be set at any time."""
        return self._size

    @batch_size.setter
    def batch_size(self, value: Any) -> None:
        self._size: Any = self._check_size(value)

    @property
    def stack(self) -> int | None:
        """How many frames each state has, if they are stacked."""
        return self._request.stack

    @property
    def padding(self) -> Padding:
        """What comes before an episode's first frame in a stack."""
        return "zero" if self._request.zero_padding else "repeat"

    @property
    def names(self) -> tuple[Any, ...] | None:
        """The traces that are gathered, or None for all."""
        return self._request.names

    def sample(self, traces: CircularTraces) -> Batch:
        """Draw a batch, with replacement: uniformly, or by priority if the traces have them.

        Where under one step in 32 is a start, and for `newest` with priorities, starts come from a
        second tree of 9 bytes a row. Building it, and again after a `drop`, visits every step. With
        stacks, a burn-in or `newest`, the first draw after a push visits every stream.
        """
        return self._batch(traces, self.select_starts, self._rule, self._request)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The keys that can be drawn, in the order of `traces[name]`."""
        return check_traces(traces).keys(self._rule)

    def gather(self, traces: CircularTraces, keys: Any) -> Batch:
        """The batch that starts at `keys`. One that is not eligible raises `KeyError`."""
        select = functools.partial(self._select_keys, convert_keys(keys))
        return self._batch(traces, select, self._rule, self._request)

    def epoch(
        self,
        traces: CircularTraces,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        part: tuple[int, int] | None = None,
        keys: Any = None,
    ) -> Epoch[Batch]:
        """Batches that have each start that is eligible now once. Priorities play no part.

        A checkpoint or a pickle that is made during the loop holds its place. The loaded sampler's
        next epoch of those traces, with that `shuffle` and those `keys`, is the rest. It may be of
        another `part`, which is exact if the processes had one seed.

        Args:
            traces: where the starts are. Those that go meanwhile are skipped.
            shuffle: take them in a new order, which comes from the sampler's seed.
            drop_last: leave out a last batch that is smaller than the others.
            part: `(rank, count)`. The parts are disjoint and equally long, whatever the seeds.
            keys: take only the eligible starts among these, and unshuffled in their order.
        """
        check_traces(traces)
        rank, parts = check_part(part)
        shuffle, drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
        if self._size == 0:
            raise ValueError("an epoch needs a batch_size above 0.")
        place = self._place_of_epoch(traces, keys, shuffle, parts)
        order = place.rest(rank)
        size = self._size or max(len(order), 1)
        count = len(order) // size if drop_last else -(-len(order) // size)
        rule, request = self._rule._replace(newest=0), self._request._replace(weighted=False)

        def make(number: int) -> Batch:
            select = functools.partial(self._select_remaining, order[number * size :][:size])
            batch = self._batch(traces, select, rule, request)
            if len(batch.key) == 0:
                raise NotEnoughData("the starts of this batch have all gone.")
            return batch

        return Epoch(traces, self._bookmarks, place, count, size, make)

    def _place_of_epoch(
        self, traces: CircularTraces, keys: Any, shuffle: bool, parts: int
    ) -> Place:
        selection = None
        if keys is not None:
            keys = convert_keys(keys)
            traces.locate(keys)  # which refuses a key that never named a step
            selection = zlib.crc32(np.sort(keys).tobytes())
        loaded = self._bookmarks.take(traces, selection, shuffle, parts)
        if loaded is not None:
            return loaded
        starts = self.eligible(traces)
        if keys is not None:
            starts, indices, _ = np.intersect1d(keys, starts, return_indices=True)
            if not shuffle:
                starts = keys[np.sort(indices)]
        if not shuffle:
            return Place(starts, selection, None, parts)
        seed = np.empty(1, np.int64)  # of a stream of its own, so that this one moves by one draw
        random.fill_below(self.random_stream, 2**53, seed)
        return Place(starts, selection, seed.item(), parts)

    def eligible_mass(self, store: Store) -> float:
        """The eligible starts' chances of a draw in all. Without priorities each has 1."""
        with store.lock:
            return starts_of(store, self._rule, self).mass(store)

    def select_starts(self, store: Store, starts: Starts) -> int:
        """The selector of `sample`."""
        size = self._size  # once, since another thread may set it
        if starts.at_random(store, self.random_stream, size) < size:
            raise NotEnoughData(self._why_none(store))
        return size

    def _select_remaining(self, keys: NDArray[np.int64], store: Store, starts: Starts) -> int:
        return starts.by_key(store, keys)

    def _select_keys(self, keys: NDArray[np.int64], store: Store, starts: Starts) -> int:
        count = self._select_remaining(keys, store, starts)
        if count < len(keys):
            skipped = keys[:count] != starts.windows.key[:count]
            bad = keys[skipped.argmax() if skipped.any() else count]
            why = self._why_not() if store.schema else "nothing has been pushed yet."
            raise KeyError(f"key {bad} is not eligible: {why}")
        return count

    def draft_batch(self, traces: CircularTraces, later: Later) -> Batch:
        """`sample`, but what needs no lock is left in `later`."""
        return self._batch(traces, self.select_starts, self._rule, self._request, later)

    def _batch(
        self,
        traces: CircularTraces,
        select: Selector,
        rule: Rule,
        request: Request,
        later: Later | None = None,
    ) -> Batch:
        """Every batch of every sampler is made here."""
        store = check_traces(traces)
        jobs = [] if later is None else later
        n = self._n  # once, since another thread may set it
        with store.lock:
            starts = store.selectors.get(rule) or starts_of(store, rule, self)
            used = count = select(store, starts)
            room = size = count if count == self._size else rounded(count)
            if request.plan.ragged:
                used = measure(store.ring.index.handle, starts.windows.handle, count, n)
                room = rounded(used)
            key = request, size, room
            reader = store.readers.get(key) or reader_of(store, *key)
            batch = reader.read(store, starts.windows, count, used, n, self._gamma, jobs)
        if jobs and later is None:
            for job in jobs:
                job()
        return batch

    def _why_not(self) -> str:
        older = ", or one before the newest" if self._rule.newest else ""
        return f"it names no stored step, or one whose stack of frames was overwritten{older}."

    def part_state(self) -> dict[str, Any]:
        return {"random": str(self.random_stream[0]), "epochs": self._bookmarks.records()}

    def load_part_state(self, record: dict[str, Any]) -> None:
        self._load_settings_and_epochs(record)
        self.random_stream[0] = checks.integer("random", int(record["random"]), 0, 2**64 - 1)

    def _load_settings_and_epochs(self, record: dict[str, Any]) -> None:
        for name in record["arguments"].keys() & {"n", "gamma", "share", "batch_size", "newest"}:
            setattr(self, name, record["arguments"][name])
        self._bookmarks = Bookmarks(record.get("epochs", ()))

    def stream_entropy(self) -> int:
        return int(self.random_stream[0])

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        #: The whole state of the kernels' generator.
        self.random_stream = seeds.generate_state(1, np.uint64).view(np.uint64)

    def __getstate__(self) -> dict[str, Any]:
        """It names no inner class, so that those are free to change."""
        state = {name: x for name, x in vars(self).items() if name != "_rule"}
        state["_newest"] = self._rule.newest
        state["_bookmarks"] = self._bookmarks.records()
        state["_request"] = {name: getattr(self._request, name) for name in _PICKLED}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        request = state["_request"]
        if "_random" in state:  # as format 1 had it
            self.random_stream, self._size = vars(self).pop("_random"), request.size
            request = {name: getattr(request, name) for name in _PICKLED}
        self._request = self._form._replace(**request)
        self._rule = Rule(request["stack"] or 1, newest=vars(self).pop("_newest", 0))
        self._bookmarks = Bookmarks(state.get("_bookmarks", ()))
        self.random_stream = self.random_stream.copy()  # kernels write to it, and it may be shared

    def _check_size(self, value: Any) -> int | None:
        return checks.integer("batch_size", value, least=0)

    def _why_none(self, store: Store) -> str:
        if store.count() == 0:
            return "no step is stored yet." if store.schema else "nothing has been pushed yet."
        if store.priorities and not store.priorities.eps and len(store.keys(self._rule)):
            return "every eligible step has priority 0. Give the traces an eps above 0."
        return self._why_no_start(store)

    def _why_no_start(self, store: Store) -> str:
        return (
            f"none of the {store.count()} stored steps still has its stack of {self.stack} frames. "
            "Raise the capacity."
        )

    def __repr__(self) -> str:
        arguments = {name: x for name, x in self.part_arguments().items() if x is not None}
        if self.stack is None:
            arguments.pop("padding", None)
        return show(self, arguments)


class StepSampler(WindowSampler):
    """A sampler whose starts are steps, anywhere in their episodes."""

    @property
    def newest(self) -> int | None:
        """Starts are among so many of the newest steps, shared evenly among the streams.

        Windows and stacks may reach outside those. It can be set at any time, and None is all.
        """
        return self._rule.newest or None

    @newest.setter
    def newest(self, value: int | None) -> None:
        newest = 0 if value is None else checks.integer("newest", value)
        self._rule = self._rule._replace(newest=newest)
