"""What the samplers share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.keys import convert_keys
from .._util.parts import KnownAttributes, Seeded, show
from ..batch import Batch
from ..errors import NotEnoughData, warn
from ..kernels import random
from ..kernels.cut import measure
from ..kernels.eligible import Rule
from ..kernels.native.jit import entry
from ..traces.circular import CircularTraces, check_traces, store_of
from ..traces.reading.plans import Request
from ..traces.reading.reader import Later, reader_of, rounded
from ..traces.reading.selectors import Starts, starts_of
from ..traces.storage.store import Store
from .epochs import Epoch, check_part, share_of

Names = str | Iterable[str | Sequence[str | int]] | None
Padding = Literal["repeat", "zero"]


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
    _unseeded = False  # whether its stream is one that no other process has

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
        self._unseeded = seed is None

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
        """Draw a batch, with replacement: uniformly, or by priority if the traces have them."""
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
    ) -> Epoch[Batch]:
        """Batches that have each start that is eligible now once. Priorities play no part.

        Args:
            traces: where the starts are. Those that go meanwhile are skipped.
            shuffle: take them in a new order, which comes from the sampler's seed.
            drop_last: leave out a last batch that is smaller than the others.
            part: `(rank, count)`. Processes with one seed get disjoint parts of equal length.
        """
        rank, parts = check_part(part)
        shuffle, drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
        if self._size == 0:
            raise ValueError("an epoch needs a batch_size above 0.")
        if shuffle and parts > 1 and self._unseeded:
            overlap = f"with no seed, part={part!r} overlaps the parts of other processes."
            warn(f"{overlap} Give the sampler the same seed= in each.", UserWarning)
        keys = self.eligible(traces)
        if shuffle:  # by a stream of its own, so that this one moves on by just one draw
            entry(random.fill_below)(self.random_stream, 2**53, seed := np.empty(1, np.int64))
            entry(random.shuffle)(seed.view(np.uint64), keys)
        keys = share_of(keys, rank, parts)
        size = self._size or max(len(keys), 1)
        rule, request = self._rule._replace(newest=0), self._request._replace(weighted=False)

        def make(number: int) -> Batch:
            select = functools.partial(self._select_remaining, keys[number * size :][:size])
            if len((batch := self._batch(traces, select, rule, request)).key) == 0:
                raise NotEnoughData("the starts of this batch have all gone.")
            return batch

        return Epoch((len(keys) + (size - 1) * (not drop_last)) // size, make)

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
        if (count := self._select_remaining(keys, store, starts)) < len(keys):
            bad = keys[np.append(keys[:count] != starts.windows.key[:count], True).argmax()]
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
        store = store_of(traces) if type(traces) is CircularTraces else check_traces(traces)
        jobs, n = [] if later is None else later, self._n
        with store.lock:
            starts = store.selectors.get(rule) or starts_of(store, rule, self)
            used = count = select(store, starts)
            room = size = count if count == self._size else rounded(count)
            if request.plan.ragged:
                used = entry(measure)(store.ring.index, starts.windows, count, n)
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
        return {"random": str(self.random_stream[0])}

    def load_part_state(self, record: dict[str, Any]) -> None:
        for name in record["arguments"].keys() & {"n", "gamma", "batch_size", "newest"}:
            setattr(self, name, record["arguments"][name])
        self.random_stream[0] = checks.integer("random", int(record["random"]), 0, 2**64 - 1)
        self._unseeded = False

    def stream_entropy(self) -> int:
        return int(self.random_stream[0])

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        #: The whole state of the kernels' generator.
        self.random_stream = seeds.generate_state(1, np.uint64).view(np.uint64)

    def __getstate__(self) -> dict[str, Any]:
        """It names no inner class, so that those are free to change."""
        kept = ("names", "stack", "zero_padding")
        state = {name: x for name, x in vars(self).items() if name not in ("_rule", "_unseeded")}
        state["_newest"] = self._rule.newest
        return state | {"_request": {name: getattr(self._request, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        request = state["_request"]
        if "_random" in state:  # as format 1 had it
            self.random_stream, self._size = vars(self).pop("_random"), request.size
            request = {x: getattr(request, x) for x in ("names", "stack", "zero_padding")}
        self._request, self._rule = (
            self._form._replace(**request),
            Rule(request["stack"] or 1, newest=vars(self).pop("_newest", 0)),
        )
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


class SettableLength(StepSampler):
    """A sampler whose windows have up to `n` steps."""

    @property
    def n(self) -> int:
        """The most steps that a window has. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n = checks.integer("n", value)
