"""What a sampler returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._util.arrays import Array, is_tensor
from ._util.padding import padder
from ._util.trees import Kept, map_leaves
from .ragged import Ragged, holds, pin

_CURES = {
    "discount": " NStepBatchSampler gives one, also with n=1. For single steps it is "
    "gamma * ~batch.terminated.",
    "weight": " CircularPrioritizedTraces give one.",
}


class MissingKey(KeyError):
    """A batch was asked for a trace that it lacks, with `[]`."""


class MissingAttribute(AttributeError):
    """A batch was asked for a trace that it lacks, as an attribute."""


class Batch(Kept, Mapping[str, Any]):
    """A read-only mapping from trace names to arrays, with attribute access.

    `batch.reward` is `batch["reward"]`. The arrays are the batch's own: while you hold one, or
    any view or tensor of it, no push or sample changes it. `Batch(batch, reward=r)` makes a
    batch with one trace added or replaced.
    """

    # The traces are the instance's attributes, which makes both kinds of access fast.

    def __init__(self, traces: Any = (), /, **more: Any) -> None:
        self.__dict__.update(traces, **more)

    def __getitem__(self, name: str) -> Any:
        try:
            return self.__dict__[name]
        except KeyError:
            raise MissingKey(self.__missing(name)) from None
        except TypeError:
            raise TypeError("a Batch takes a trace's name. Index each of its arrays.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __contains__(self, name: object) -> bool:
        return name in self.__dict__

    def __getattr__(self, name: str) -> Any:
        raise MissingAttribute(self.__missing(name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Batch is read-only. Make a new one: Batch(batch, {name}=...).")

    def __missing(self, name: str) -> str:
        known, cure = ", ".join(map(repr, self.__dict__)), _CURES.get(name, "")
        return f"this batch has no {name!r}. It has {known}.{cure}"

    def __repr__(self) -> str:
        described = (f"{name}={map_leaves(_Summary, value)!r}" for name, value in self.items())
        return f"Batch({', '.join(described)})"

    def padded(self, length: int | None = None, fill: float = 0) -> tuple["Batch", Array]:
        """A batch with every ragged trace padded as by `Ragged.padded`, and the mask.

        A trace that cannot hold `fill`, such as a flag for -1, is padded with 0.
        """
        windows: Any = None
        offsets = steps = mask = None

        def pad(leaf: Any) -> Any:
            nonlocal windows, offsets, steps, mask
            if not isinstance(leaf, Ragged):
                return leaf
            values = leaf.values
            if leaf.offsets is not offsets or values.shape[0] != steps:
                offsets, steps = leaf.offsets, values.shape[0]
                windows = padder(offsets, steps, length)
                if mask is None or is_tensor(offsets) or not is_tensor(mask):  # text stays numpy
                    mask = windows.mask
            return windows.pad(values, fill if holds(values, fill) else 0)

        traces = {
            name: x
            if type(x) is np.ndarray
            else pad(x)
            if type(x) is Ragged
            else map_leaves(pad, x)
            for name, x in self.__dict__.items()
        }
        if mask is None:
            raise TypeError("this batch has no ragged traces to pad. MultiStepSampler gives those.")
        return type(self)(traces), mask

    def pin_memory(self) -> "Batch":
        """The same traces as tensors in pinned memory, as a `DataLoader` asks for them."""
        offsets: dict[int, Any] = {}
        return map_leaves(lambda leaf: pin(leaf, offsets), self)


_set_traces = vars(Batch)["__dict__"].__set__


def batch_of(traces: dict[str, Any]) -> Batch:
    """`Batch(traces)`, in less time, for a dict that nothing else holds."""
    batch = object.__new__(Batch)
    _set_traces(batch, traces)
    return batch


class _Summary:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        value = self.value
        return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)
