"""Targets for every step of ragged windows, from numpy arrays or tensors.

Each function takes a batch of `MultiStepSampler` or `EpisodesSampler`, and values with one number
for each of its steps: a `Ragged`, or a flat array in the order of `batch.reward.values`. If any
input is a tensor, so is the result, and gradients flow to it.

In the equations γ[t] is `gamma`, or 0 if step t is terminated. A window that ends for any other
reason (truncation, its length, the newest step) bootstraps from its last `next_values`.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._util import checks
from ._util.arrays import Array, as_numpy, is_tensor, library, like
from ._util.devices import narrowed
from .ragged import Ragged, beside, longest_window, trusted

__all__ = ["lambda_returns", "retrace"]


def lambda_returns(
    batch: Mapping[str, Any], *, next_values: Array, gamma: float, lam: float
) -> Ragged:
    """The λ-return from each step to the end of its window.

        G[t] = r[t] + γ[t] · ((1 - λ) · next_values[t] + λ · G[t+1])
        G[t] = r[t] + γ[t] · next_values[t]                             at a window's last step

    Args:
        batch: has ragged `reward` and `terminated`.
        next_values: the value of each step's `next_state`.
        gamma: the discount factor.
        lam: λ. 0 gives one-step targets, and 1 the n-step return.
    """
    gamma, lam = checks.number("gamma", gamma, high=1), checks.number("lam", lam, high=1)
    windows = _Windows(batch, next_values=next_values)
    [next_values] = windows.inputs
    return windows.targets(gamma, next_values, next_values, lam)


def retrace(
    batch: Mapping[str, Any],
    *,
    q: Array,
    next_values: Array,
    ratios: Array,
    gamma: float,
    lam: float = 1.0,
) -> Ragged:
    """The Retrace target for Q(state, action) of each step (Munos et al., 2016).

        G[t] = r[t] + γ[t] · (next_values[t] + c[t+1] · (G[t+1] - q[t+1]))
        G[t] = r[t] + γ[t] · next_values[t]                             at a window's last step
        c[t] = λ · min(1, ratios[t])

    Args:
        batch: has ragged `reward` and `terminated`.
        q: Q of each step's own `state` and `action`.
        next_values: the mean of Q at each step's `next_state`, under the target policy π.
        ratios: π(action | state) / μ(action | state) of each step. μ is the policy that acted.
            A negative one is an error, or on an accelerator makes the targets before it NaN.
        gamma: the discount factor.
        lam: λ. 0 gives one-step targets.
    """
    gamma, lam = checks.number("gamma", gamma, high=1), checks.number("lam", lam, high=1)
    windows = _Windows(batch, q=q, next_values=next_values, ratios=ratios)
    q, next_values, ratios = windows.inputs
    if not getattr(ratios, "is_cpu", True):  # to look would be to wait for the device
        ratios = ratios.where(ratios >= 0, np.nan)
    elif not (ratios >= 0).all():
        raise ValueError(
            f"ratios must be at least 0, but got {ratios.min().item()}. "
            "Pass the ratios of probabilities, not their logarithms."
        )
    weights = lam * _ahead(ratios, 1).clip(max=1)
    return windows.targets(gamma, next_values, _ahead(q, 1), weights)


class _Windows:
    """A batch's rewards and the caller's inputs, as flat arrays of one library and one dtype."""

    def __init__(self, batch: Mapping[str, Any], **inputs: Array) -> None:
        for name in ("reward", "terminated"):
            if not isinstance(batch[name], Ragged):
                raise TypeError(
                    f"trace {name!r} must be a Ragged, as MultiStepSampler gives, but got "
                    f"{type(batch[name]).__name__}."
                )
        self._offsets, count = batch["reward"].offsets, len(batch["reward"].values)
        given = {"terminated": batch["terminated"], "reward": batch["reward"], **inputs}
        flat = [x.values if isinstance(x, Ragged) else x for x in given.values()]
        tensors = [x for x in flat if is_tensor(x)]
        if tensors:
            flat = [like(narrowed(x, tensors[-1].device), tensors[-1]) for x in flat]
            self._offsets = beside(self._offsets, tensors[-1])
        else:
            flat = [as_numpy(x) for x in flat]
        for name, array in zip(given, flat, strict=True):
            if array.shape != (count,):
                raise ValueError(
                    f"{name} must have one number for each of the batch's steps, shape "
                    f"({count},), but got shape {tuple(array.shape)}."
                )

        terminated, *numbers = flat
        self._xp = xp = library(tensors[-1]) if tensors else np
        dtype = xp.float64 if xp.float64 in [x.dtype for x in numbers] else xp.float32
        self._reward, *self.inputs = [x.to(dtype) if tensors else x.astype(dtype) for x in numbers]
        self._bootstraps = xp.logical_not(terminated)

    def targets(self, gamma: float, next_values: Array, baseline: Array, weights: Array) -> Ragged:
        """Solves G[t] = r[t] + γ[t] · (next_values[t] + weights[t] · (G[t+1] - baseline[t])).

        That is G[t] = total[t] + factor[t] · G[t+span] with span 1. Putting it into itself doubles
        the span, so all windows are solved together in log2(longest) rounds. Unused values are
        masked, not multiplied by 0, so that a NaN never leaves its window.
        """
        where, bootstraps = self._xp.where, self._bootstraps
        longest = longest_window(self._offsets, len(bootstraps))
        if self._xp is np:
            inside = np.ones(len(bootstraps) + 1, bool)
            inside[self._offsets] = False
        else:  # an assignment would wait for the device
            inside = bootstraps.new_ones(len(bootstraps) + 1)
            inside.index_fill_(0, self._offsets.long(), 0)
        reaches = inside[1:] & bootstraps
        with np.errstate(all="ignore") if self._xp is np else contextlib.nullcontext():
            weights = where(reaches, weights + self._xp.zeros_like(self._reward), 0)
            future = where(bootstraps, next_values, 0) - weights * where(reaches, baseline, 0)
            total, factor, span = self._reward + gamma * future, gamma * weights, 1
            while span < longest:
                total = total + factor * where(reaches, _ahead(total, span), 0)
                factor = factor * where(reaches, _ahead(factor, span), 0)
                reaches = reaches & _ahead(reaches, span)
                span *= 2
        return trusted(total, self._offsets)


def _ahead(array: Array, steps: int) -> Array:
    """`array[t + steps]` at each t. What wraps round the end is always masked."""
    return library(array).concatenate([array[steps:], array[:steps]])
