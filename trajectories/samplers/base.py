"""What the samplers that draw starts share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import KnownAttributes, Seeded, setting, show
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels.cut import measure
from ..kernels.eligible import Rule
from ..traces.circular import CircularTraces, check_traces
from ..traces.reading.plans import Request, StepsPlan
from ..traces.reading.reader import reader_of, rounded
from ..traces.reading.selectors import Starts, starts_of
from ..traces.storage.column import Later
from ..traces.storage.store import Store
from .epochs import Bookmarks, Epoch, Keys, check_part

Names = str | Iterable[str | Sequence[str | int]] | None
Padding = Literal["repeat", "zero"]

#: Puts starts into `starts.windows`, and returns how many.
Selector = Callable[[Store, Starts], int]


def optional(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else checks.integer(name, value, least)


class WindowSampler(KnownAttributes, Seeded):
    """Selects the starts that its `Rule` admits, and reads them as its `Request` says."""

    batch_size: Any = setting("batch_size", "How many starts a batch has.", checks.integer, least=0)
    stack: int | None = setting("stack", "How many frames each state has, if they are stacked.")
    padding: Padding = setting("padding", "What comes before an episode's first frame in a stack.")
    names: tuple[Any, ...] | None = setting("names", "The traces to gather, or None for all.")
    random_stream: NDArray[np.uint64]  # the whole state of the kernels' generator

    _form: ClassVar[Request] = Request(StepsPlan)
    _n, _gamma = 1, 1.0
    _batch_size: Any

    def __init__(
        self, size: Any, stack: Any, padding: Any, names: Any, newest: Any, seed: Any
    ) -> None:
        """A subclass sets what its `_derive` needs before it calls this."""
        self._padding = checks.choice("padding", padding, "repeat", "zero")
        self._names = None if names is None else checks.paths("names", names)
        self._stack, self._newest = optional("stack", stack), optional("newest", newest)
        self.batch_size = size
        self.random_stream, self._bookmarks = np.zeros(1, np.uint64), Bookmarks()
        self.reseed_stream(np.random.SeedSequence(checks.seed(seed)))

    def _derive(self) -> None:
        self._use(self._form, Rule())

    def _use(self, form: Request, rule: Rule) -> None:
        """A subclass's own request and rule, with the settings that all samplers have."""
        zeros = self._padding == "zero"
        self._request = form._replace(names=self._names, stack=self._stack, zero_padding=zeros)
        self._rule = rule._replace(stack=self._stack or 1, newest=self._newest or 0)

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
        select = functools.partial(self._select_keys, checks.flat_keys(keys))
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
        store = check_traces(traces)
        rank, parts = check_part(part)
        shuffle, drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
        if self._batch_size == 0:
            raise ValueError("an epoch needs a batch_size above 0.")
        place = self._bookmarks.place_for(self, traces, keys, shuffle, parts)
        order = place.rest(rank)
        size = self._batch_size or max(len(order), 1)
        count = len(order) // size if drop_last else -(-len(order) // size)
        rule, request = self._rule._replace(newest=0), self._request._replace(weighted=False)

        def make(number: int) -> Batch:
            select = functools.partial(self._select_remaining, order[number * size :][:size])
            batch = self._batch(traces, select, rule, request)
            if len(batch.key) == 0:
                raise NotEnoughData("the starts of this batch have all gone.")
            return batch

        return Epoch(store, self._bookmarks, place, count, size, make)

    def eligible_mass(self, store: Store) -> float:
        """The eligible starts' chances of a draw in all. Without priorities each has 1."""
        with store.lock:
            return starts_of(store, self._rule, self).mass(store)

    def select_starts(self, store: Store, starts: Starts) -> int:
        """The selector of `sample`."""
        size = self._batch_size  # once, since another thread may set it
        if starts.at_random(store, self.random_stream, size) < size:
            raise NotEnoughData(self._why_none(store))
        return size

    def _select_remaining(self, keys: Keys, store: Store, starts: Starts) -> int:
        return starts.by_key(store, keys)

    def _select_keys(self, keys: Keys, store: Store, starts: Starts) -> int:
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
        self, traces: Any, select: Selector, rule: Rule, request: Request, later: Any = None
    ) -> Batch:
        """Every batch of every sampler is made here."""
        store, jobs = check_traces(traces), [] if later is None else later
        with store.lock, store.steady(reuses=True):
            starts = store.selectors.get(rule) or starts_of(store, rule, self)
            batch = self._read(store, starts, select(store, starts), request, jobs)
        if later is None:
            for job in jobs:
                job()
        return batch

    def _read(self, store: Store, starts: Starts, count: int, form: Request, later: Later) -> Batch:
        n, used = self._n, count  # `n` is read once, since another thread may set it
        room = size = count if count == self._batch_size else rounded(count)
        if form.plan.ragged:
            used = measure(store.ring.index.handle, starts.windows.handle, count, n)
            room = rounded(used)
        reader = store.readers.get((form, size, room)) or reader_of(store, form, size, room)
        return reader.read(store, starts.windows, count, used, n, self._gamma, later)

    def _why_not(self) -> str:
        older = ", or one before the newest" if self._newest else ""
        return f"it names no stored step, or one whose stack of frames was overwritten{older}."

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

    def part_state(self) -> dict[str, Any]:
        return {"random": str(self.random_stream[0]), "epochs": self._bookmarks.records()}

    def load_part_state(self, record: dict[str, Any]) -> None:
        self._load_settings(record)
        self.random_stream[0] = checks.integer("random", int(record["random"]), 0, 2**64 - 1)

    def _load_settings(self, record: dict[str, Any]) -> None:
        for name in record["arguments"].keys() & {"n", "gamma", "share", "batch_size", "newest"}:
            setattr(self, name, record["arguments"][name])
        self._bookmarks = Bookmarks(record.get("epochs", ()))

    def stream_entropy(self) -> int:
        return int(self.random_stream[0])

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        self.random_stream[:] = seeds.generate_state(1, np.uint64)

    def __getstate__(self) -> dict[str, Any]:
        """It names no inner class, so that those are free to change."""
        state = {name: x for name, x in vars(self).items() if name not in ("_rule", "_request")}
        return state | {"_bookmarks": self._bookmarks.records()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_from_release(dict(state)) if "_request" in state else state)
        self._bookmarks = Bookmarks(state.get("_bookmarks", ()))
        self.random_stream = self.random_stream.copy()  # kernels write to it, and it may be shared
        self._derive()

    def __repr__(self) -> str:
        shown = {name: getattr(self, name, x) for name, x in self.part_arguments().items()}
        if "stack" in shown and self.stack is None:
            del shown["padding"]
        return show(self, {name: x for name, x in shown.items() if x is not None})


class StepSampler(WindowSampler):
    """A sampler whose starts are steps, anywhere in their episodes."""

    newest: int | None = setting("newest", "Starts are among so many newest steps.", optional)


def _from_release(state: dict[str, Any]) -> dict[str, Any]:
    """A sampler's attributes, from those that released pickles have."""
    request = state.pop("_request")
    if "_random" in state:  # format 1
        request = request._asdict()
        state["random_stream"], state["_size"] = state.pop("_random"), request["size"]
    size = state.pop("_size")
    if "_partial" in state and "_newest" not in state:  # before format 3, 0 was all episodes
        size = size or None
    state["_batch_size"], state["_newest"] = size, state.get("_newest") or None
    state["_padding"] = "zero" if request["zero_padding"] else "repeat"
    return state | {"_names": request["names"], "_stack": request["stack"]}
