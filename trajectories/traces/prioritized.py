"""Traces whose steps are drawn in proportion to their priorities."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..errors import SchemaError
from ..kernels import tree
from ..kernels.jit import entry
from ..kernels.tables import LARGEST
from ..ragged import Ragged
from .circular import CircularTraces
from .container import Reader
from .convert import Lead, convert, convert_keys, numbers
from .schema import Trace

_PRIORITY = Trace((), "float64")


def convert_update(keys: Any, priorities: Any) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Flat copies of the arguments of `update_priorities`, of one length."""
    keys = convert_keys(keys)
    if type(priorities) is Ragged:
        raise SchemaError("expected one priority a key, but got a Ragged. Reduce each window.")
    values = numbers(priorities, ("priority",))
    if values.size != len(keys) or values.shape[1:] not in ((), (1,)):
        raise SchemaError(
            f"expected {len(keys)} priorities, one a key, but got shape {values.shape}."
        )
    return keys, values.astype(np.float64).ravel()


class CircularPrioritizedTraces(CircularTraces):
    """`CircularTraces` from which samplers draw a step with probability P ∝ (|p| + eps)^alpha.

    A new step gets p = max(1, the largest |p| ever applied), unless it is pushed with `priority=`.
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
    ) -> None:
        self._configure(alpha, beta, eps, largest=1.0)
        super().__init__(capacity, schema, num_envs=num_envs, shifted=shifted, directory=directory)

    @property
    def alpha(self) -> float:
        """How strongly priorities count: 0 draws uniformly."""
        return self._priority_settings[0]

    @property
    def eps(self) -> float:
        """What is added to each |priority|, so that every step can be drawn."""
        return self._priority_settings[1]

    @property
    def beta(self) -> float:
        """How fully the weights correct for the priorities. Set it as training goes."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = checks.number("beta", value)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Give the steps of `keys` new priorities, from arrays or tensors. It is all or nothing.

        Overwritten keys are ignored, and the last of duplicates wins.
        """
        keys, values = convert_update(keys, priorities)
        with self._lock:
            bad = 0 if len(keys) else -1
            if self._bound is not None:
                ring, update = self._bound.storage.ring, entry(tree.update_priorities)
                bad = update(ring, keys, values, self._limit, np.empty_like(keys))
        if bad >= 0:
            self._check(values)
            raise KeyError(f"key {keys[bad]} never named a step of these traces.")

    def _configure(self, alpha: float, beta: float, eps: float, largest: float) -> None:
        alpha, eps = checks.number("alpha", alpha, high=100), checks.number("eps", eps, high=1)
        self._limit = tree.LIMIT ** (1 / max(alpha, 1.0)) - eps
        self._priority_settings = (alpha, eps, checks.number("largest", largest, 1, self._limit))
        self.beta = beta

    def _describe_priorities(self) -> dict[str, float]:
        settings = (
            self._bound.storage.ring.tree.settings if self._bound else self._priority_settings
        )
        largest = float(settings[LARGEST])
        return {"alpha": self.alpha, "beta": self.beta, "eps": self.eps, "largest": largest}

    def _restore(self, reader: Reader, mmap: bool, directory: Any, progress: bool) -> None:
        self._configure(**reader.manifest["traces"]["priorities"])
        super()._restore(reader, mmap, directory, progress)

    def _given(self, priority: Any, lead: Lead, mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        values = convert(priority, _PRIORITY, ("priority",), lead).flatten()
        self._check(values[mask] if len(mask) else values)
        return values

    def _check(self, priorities: NDArray[np.float64]) -> None:
        good = np.abs(priorities) < self._limit
        if not good.all():
            raise SchemaError(
                f"a priority must be finite and below {self._limit:.0e} in size, but got "
                f"{priorities[~good][0]}. Nothing was changed."
            )
