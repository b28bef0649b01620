"""What the samplers share."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.keys import convert_keys
from .._util.parts import Seeded, show
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels.cut import cut_windows
from ..kernels.native.jit import entry
from ..kernels.tables import Windows
from ..traces.circular import CircularTraces, check_traces, store_of
from ..traces.reading.reader import Request, gatherer, rounded
from ..traces.reading.selectors import Selection, selection
from ..traces.storage.store import Store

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


class WindowSampler(Seeded):
    """Selects starts, cuts a window from each, and gathers them in the subclass's form."""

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
        self.batch_size = batch_size
        self.reseed_stream(np.random.SeedSequence(checks.seed(seed)))

    @property
    def batch_size(self) -> Any:
        """How many starts a batch has. It can be set at any time."""
        return self._size or None

    @batch_size.setter
    def batch_size(self, value: Any) -> None:
        self._size = self._check_size(value)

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
        store = store_of(traces) if type(traces) is CircularTraces else check_traces(traces)
        count, request = self._size, self._request
        with store.lock:  # as `_batch`, but a small batch is mostly calls, so this saves some
            ring, cached, history = store.ring, store.cache.get, request.stack or 1
            chosen = cached((count, history)) or selection(store, count, history)
            if not chosen.at_random(ring, chosen.draw, self.random_stream, count):
                raise NotEnoughData(self._why_none(store))
            steps = chosen.cut(ring, chosen.windows, count, self._n)
            key = request, count, rounded(steps) if request.ragged else count
            reader = cached(key) or gatherer(store, *key)
            return reader.gather(store, chosen.windows, count, steps, self._gamma)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The keys that can be drawn, in the order of `traces[name]`."""
        return check_traces(traces).keys(self._history())

    def gather(self, traces: CircularTraces, keys: Any) -> Batch:
        """The batch that starts at `keys`. One that is not eligible raises `KeyError`."""
        keys, store = convert_keys(keys), check_traces(traces)
        with store.lock:
            if len(keys) and store.ring is None:
                raise KeyError(f"key {keys[0]} is not eligible: nothing has been pushed yet.")
            size = len(keys) if len(keys) == self._size else rounded(len(keys))
            return self._batch(store, self._select_keys(store, keys, size), len(keys), size)

    def eligible_mass(self, store: Store) -> float:
        """The eligible starts' chances of a draw in all. Without priorities each has 1."""
        return store.mass(self._history())

    def _history(self) -> int:
        """The rows of its episode that a start must still have, its own included."""
        return self._request.stack or 1

    def _selection(self, store: Store, size: int) -> Selection:
        return selection(store, size, self._history())

    def _select_keys(self, store: Store, keys: NDArray[np.int64], size: int) -> Windows:
        return self._selection(store, size).by_key(store, keys)

    def _batch(self, store: Store, windows: Windows, count: int, size: int) -> Batch:
        """Cut and gather the first `count` of `size` windows."""
        steps, request = entry(cut_windows)(store.ring, windows, count, self._n), self._request
        reader = gatherer(store, request, size, rounded(steps) if request.ragged else size)
        return reader.gather(store, windows, count, steps, self._gamma)

    def part_state(self) -> dict[str, Any]:
        return {"random": str(self.random_stream[0])}

    def load_part_state(self, record: dict[str, Any]) -> None:
        for name in record["arguments"].keys() & {"n", "gamma", "batch_size"}:
            setattr(self, name, record["arguments"][name])
        self.random_stream[0] = checks.integer("random", int(record["random"]), 0, 2**64 - 1)

    def stream_entropy(self) -> int:
        return int(self.random_stream[0])

    def reseed_stream(self, seeds: np.random.SeedSequence) -> None:
        #: The whole state of the kernels' generator.
        self.random_stream = seeds.generate_state(1, np.uint64).view(np.uint64)

    def __getstate__(self) -> dict[str, Any]:
        """It names no inner class, so that those are free to change."""
        kept = ("names", "stack", "zero_padding")
        return vars(self) | {"_request": {name: getattr(self._request, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        request = state["_request"]
        if "_random" in state:  # as format 1 had it
            self.random_stream, self._size = vars(self).pop("_random"), request.size
            request = {x: getattr(request, x) for x in ("names", "stack", "zero_padding")}
        self._request = self._form._replace(**request)
        self.random_stream = self.random_stream.copy()  # kernels write to it, and it may be shared

    def _check_size(self, value: Any) -> int:
        return checks.integer("batch_size", value)

    def _why_none(self, store: Store) -> str:
        if store.count() == 0:
            return "no step is stored yet."
        if store.count(self._history()):
            return "every eligible step has priority 0. Give the traces an eps above 0."
        return (
            f"none of the {store.count()} stored steps still has its stack of {self.stack} frames. "
            "Raise the capacity."
        )

    def __repr__(self) -> str:
        arguments = {name: x for name, x in self.part_arguments().items() if x is not None}
        if self.stack is None:
            arguments.pop("padding", None)
        return show(self, arguments)


class SettableLength(WindowSampler):
    """A sampler whose windows have up to `n` steps."""

    @property
    def n(self) -> int:
        """The most steps that a window has. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n = checks.integer("n", value)
