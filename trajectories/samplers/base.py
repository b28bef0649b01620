"""What the samplers share."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..batch import Batch
from ..errors import NotEnoughData
from ..traces.circular import CircularTraces
from ..traces.convert import convert_keys
from ..traces.reader import Form, Reader, Request

Names = str | Iterable[str] | None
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


def check_traces(traces: Any) -> CircularTraces:
    if not isinstance(traces, CircularTraces):
        hint = " Pass its .traces." if hasattr(traces, "traces") else ""
        raise TypeError(f"traces must be CircularTraces, but got {type(traces).__name__}.{hint}")
    return traces


def random_stream(seed: int | None) -> NDArray[np.uint64]:
    """The state of the kernels' generator, from a seed or from the system's entropy."""
    entropy = None if seed is None else checks.integer("seed", seed, least=0, most=2**128)
    return np.random.SeedSequence(entropy).generate_state(1, np.uint64).view(np.uint64)


class WindowSampler:
    """Draws starts, cuts a window from each, and gathers it in the subclass's form."""

    _form: ClassVar[Form]
    _weighted = True
    _n = 1
    _gamma = 1.0

    def __init__(
        self, batch_size: Any, stack: int | None, padding: Padding, names: Names, seed: int | None
    ) -> None:
        if not isinstance(padding, str) or padding not in ("repeat", "zero"):
            raise ValueError(f"padding must be 'repeat' or 'zero', but got {padding!r}.")
        self._request = Request(
            form=self._form,
            size=0,
            names=None if names is None else checks.names("names", names),
            stack=None if stack is None else checks.integer("stack", stack),
            zero_padding=padding == "zero",
            weighted=self._weighted,
        )
        self.batch_size = batch_size
        self._random = random_stream(seed)

    @property
    def batch_size(self) -> Any:
        """How many starts a batch has. It can be set at any time."""
        return self._request.size or None

    @batch_size.setter
    def batch_size(self, value: Any) -> None:
        self._request = self._request._replace(size=self._check_size(value))

    @property
    def stack(self) -> int | None:
        """How many frames each state has, if they are stacked."""
        return self._request.stack

    @property
    def padding(self) -> Padding:
        """What comes before an episode's first frame in a stack."""
        return "zero" if self._request.zero_padding else "repeat"

    @property
    def names(self) -> tuple[str, ...] | None:
        """The traces that are gathered, or None for all."""
        return self._request.names

    def sample(self, traces: CircularTraces) -> Batch:
        """Draw a batch, with replacement: uniformly, or by priority if the traces have them."""
        with (traces if type(traces) is CircularTraces else check_traces(traces))._lock:
            reader = traces._reader(self._request)
            steps = reader.draw(self._random, self._n)
            if steps < 0:
                raise NotEnoughData(self._why_none(traces))
            return reader.batch(steps, self._gamma, traces._beta)

    def eligible(self, traces: CircularTraces) -> NDArray[np.int64]:
        """The keys that can be drawn, in the order of `traces[name]`."""
        return check_traces(traces)._eligible(self.stack)

    def gather(self, traces: CircularTraces, keys: Any) -> Batch:
        """The batch that starts at `keys`. One that is not eligible raises `KeyError`."""
        keys = convert_keys(keys)
        with check_traces(traces)._lock:
            if len(keys) and traces._bound is None:
                raise KeyError(f"key {keys[0]} is not eligible: nothing has been pushed yet.")
            request = self._request
            if len(keys) == request.size:
                reader = traces._reader(request)
            else:
                reader = Reader(traces._storage(), request._replace(size=len(keys)))
            return reader.batch(reader.find(keys, self._n), self._gamma, traces._beta)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Kernels write to the random stream, and an unpickled array may be shared or read-only."""
        vars(self).update(state)
        self._random = self._random.copy()

    def _check_size(self, value: Any) -> int:
        return checks.integer("batch_size", value)

    def _why_none(self, traces: CircularTraces) -> str:
        if len(traces) == 0:
            return "no step is stored yet."
        if len(traces._eligible(self.stack)):
            return "every eligible step has priority 0. Give the traces an eps above 0."
        return (
            f"none of the {len(traces)} stored steps still has its stack of {self.stack} frames. "
            "Raise the capacity."
        )

    def __repr__(self) -> str:
        names = inspect.signature(type(self)).parameters
        arguments = {x: getattr(self, x) for x in names if getattr(self, x, None) is not None}
        if self.stack is None:
            arguments.pop("padding", None)
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"


class SettableLength(WindowSampler):
    """A sampler whose windows have up to `n` steps."""

    @property
    def n(self) -> int:
        """The most steps that a window has. It can be set at any time."""
        return self._n

    @n.setter
    def n(self, value: int) -> None:
        self._n = checks.integer("n", value)
