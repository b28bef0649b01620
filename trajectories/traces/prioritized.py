"""Traces whose steps are drawn in proportion to their priorities."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from ..errors import SchemaError
from ..kernels import tree
from ..ragged import Ragged
from .circular import CircularTraces
from .storage.index import Priorities
from .storage.store import Store
from .writing.values import numbers


class CircularPrioritizedTraces(CircularTraces):
    """`CircularTraces` from which samplers draw a step with probability P ∝ (|p| + eps)^alpha.

    A new step gets p = `max_priority`, unless it is pushed with `priority=`.
    Batches gain `weight` = (the batch's smallest P / P)^beta, to multiply each sample's loss by.
    The other arguments are those of `CircularTraces`.
    """

    def __init__(
        self,
        capacity: int | None,
        schema: Mapping[str, Any] | None = None,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        num_envs: int | None = None,
        shifted: str | Iterable[str] = ("state",),
        directory: str | os.PathLike[str] | None = None,
        compressed: str | Iterable[Any] | Mapping[Any, Any] = (),
        transitions: bool = True,
        device: Any = None,
    ) -> None:
        priorities = Priorities(alpha, beta, eps)
        store = Store(
            capacity, num_envs, shifted, directory, priorities, compressed, transitions, device
        )
        self._attach(store, schema)

    @property
    def _priorities(self) -> Priorities:
        return cast(Priorities, self._store.priorities)

    @property
    def alpha(self) -> float:
        """How strongly priorities count: 0 draws uniformly."""
        return self._priorities.alpha

    @property
    def eps(self) -> float:
        """What is added to each |priority|, so that every step can be drawn."""
        return self._priorities.eps

    @property
    def beta(self) -> float:
        """How fully the weights correct for the priorities. Set it as training goes."""
        return self._priorities.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._priorities.beta = checks.number("beta", value)

    @property
    def max_priority(self) -> float:
        """What a new step gets. It begins at 1, rises to each larger |p|, and can be set."""
        return self._store.max_priority

    @max_priority.setter
    def max_priority(self, value: float) -> None:
        self._store.max_priority = value

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Give the steps of `keys` new priorities, from arrays or tensors. It is all or nothing.

        Keys have any shape. Those that are -1 or were overwritten are skipped, and the last of
        duplicates wins. A priority that is NaN, infinite, or large enough to overflow a sum is
        an error. With `eps=0`, a step of priority 0 is listed as eligible but never drawn.
        """
        flat, values = convert_update(keys, priorities)
        try:
            self._store.call_on_keys(tree.update_priorities, flat, values, np.empty_like(flat))
        except KeyError:
            self._priorities.check(values[flat != -1])
            raise


def traces_over(store: Store) -> CircularTraces:
    """The user's face of a store."""
    traces = object.__new__(CircularPrioritizedTraces if store.priorities else CircularTraces)
    traces.__setstate__({"_store": store})
    return traces


def convert_update(keys: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Flat copies of the arguments of `update_priorities`, of one length."""
    flat, shape = checks.integers("keys", keys)
    if type(priorities) is Ragged:
        raise SchemaError("expected one priority a key, but got a Ragged. Reduce each window.")
    values = numbers(priorities, ("priority",))
    if values.shape != shape and _squeezed(values.shape) != _squeezed(shape):
        raise SchemaError(
            f"expected {len(flat)} priorities, one a key in shape {shape}, but got shape "
            f"{values.shape}."
        )
    return flat, values.astype(np.float64, order="C").ravel()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the last axes of length 1, as a network's output has."""
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape
