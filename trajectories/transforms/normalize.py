"""Scaling by running statistics, and back."""

import reprlib
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import Array, as_numpy, library, like
from .._util.parts import FollowsClients, Part, built_in, inner_of, members_of, title_of
from .._util.trees import Path, children, label
from ..batch import Batch
from ..kernels.moments import centre_and_scale
from ..samplers.hindsight import HindsightSampler
from . import naming
from .base import EVALUATION, LIVE, STEPS, ArrayTransform, Origin, Stage, check_fields
from .learning import Lesson, teach
from .moments import Moments, merged, moments_of, standardized
from .naming import MISSING, Names
from .values import cast, dtype_of, is_on_host, widest_float

#: The dtypes with values that float32 cannot tell apart.
_WIDE = ("float64", "int32", "int64", "uint32", "uint64")
#: The rows of the moments after the count.
_SAVED = {"standard": ("mean", "variance"), "range": ("mean", "variance", "least", "greatest")}
_TEACH_BATCHES = (
    "Or make it a Transform with apply(). Or teach a new Normalize such batches with "
    "transform.update(batch), and set its frozen = True before any push or sample."
)


@built_in
class Normalize(ArrayTransform, FollowsClients):
    """Gives (x - mean) / sqrt(variance + eps), by the running statistics of what was pushed.

    In a trajectory's transform it learns from each step that is stored through that trajectory, and
    first from those that the traces hold already, even if that push is then refused. Calling it
    never changes it; `update` teaches it by hand.

    Each element of a step has its own statistics, and `next_x` uses those of `x`. A NaN or an
    infinity is left out of its own element's. An element that has not varied yet is only centred.
    The result is float32, unless the input is another float. It changes the zeros that pad a
    sequence too, so mask with `valid`. Goals that a `HindsightSampler` has paired stay so.

    Args:
        names: as for every `Transform`.
        mode: "range" maps the least and the greatest value seen to -1 and 1 instead.
        restore: whether `inverse` takes an `action`, or a chunk of them, back to the environment's
            units. If `action` is named, `inverse` needs to be told.
        eps: added to each variance. A range has none.
        clip: limit the result, for an n-step `reward` the sum, to [-clip, clip].
        frozen: learn nothing. It can be set at any time.
    """

    def __init__(
        self,
        names: Names = None,
        *,
        out_names: Names = None,
        mode: Literal["standard", "range"] = "standard",
        restore: bool | None = None,
        eps: float = 1e-8,
        clip: float | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(names=names, out_names=out_names)
        self._mode = checks.choice("mode", mode, *_SAVED)
        self._restore = None if restore is None else checks.flag("restore", restore)
        if restore and not self._actions():
            raise ValueError(f"restore=True needs 'action' among the names, but got {names!r}.")
        self._eps = checks.number("eps", eps)
        self._clip = None if clip is None else checks.number("clip", clip)
        self.frozen = frozen
        #: It is replaced and never changed, so that only learning needs the lock.
        self._moments: dict[Path, Moments] = {}
        #: For each part of `state` that is a goal, the other one, which shares its scale.
        self._partners: dict[str, str] = {}
        self._samplers: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    @property
    def frozen(self) -> bool:
        """Whether the statistics stay as they are."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._catch_up()
        self._frozen = checks.flag("frozen", value)

    @property
    def count(self) -> dict[Any, int]:
        """The steps learnt from, by trace name or, for a nested part, by path."""
        return {_key(path): int(x[0].max(initial=0)) for path, x in self._on_host().items()}

    @property
    def mean(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the means, keyed as `count` is."""
        return self._rows(1)

    @property
    def variance(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the population variances, keyed as `count` is."""
        return self._rows(2)

    def inverse(self, action: Any) -> Any:
        """With `restore=True`, the action in the environment's units. With False, unchanged."""
        if self._restore is None and self._actions():
            raise ValueError(
                f"{self} scales the batches' actions, so a policy's may be scaled too. Pass "
                "restore=True to take them back to the environment's units, or restore=False if "
                "they are in those."
            )
        if not self._restore:
            return action
        routes = naming.routes(self._actions(), None)
        return self._map(self._unscale, Batch(action=action), LIVE, routes)["action"]

    def update(self, steps: Any) -> None:
        teach(self, steps)

    def state_dict(self) -> Any:
        entries = []
        for path, (counts, *rows) in self._on_host().items():
            most = counts.max(initial=0)
            count = int(most) if (counts == most).all() else counts.ravel().tolist()
            record = {"path": list(path), "count": count, "shape": list(counts.shape)}
            for key, row in zip(_SAVED[self._mode], rows, strict=True):
                record[key] = row.ravel().tolist()
            entries.append(record)
        if self._partners:
            return {"moments": entries, "goals": dict(self._partners)}
        return {"moments": entries}

    def load_state_dict(self, state: Any) -> None:
        optional = ["goals"] if "goals" in children(state) else []
        check_fields("the state of Normalize", state, "moments", *optional)
        records, goals = state["moments"], state.get("goals", {})
        if not isinstance(records, list):
            raise TypeError(f"moments must be a list, but got {reprlib.repr(records)}.")
        if not isinstance(goals, dict) or not all(type(x) is str for x in goals.values()):
            raise TypeError(f"goals must map names to names, but got {reprlib.repr(goals)}.")
        moments = dict(self._read(record, goals) for record in records)
        self._moments, self._partners = moments, self._partners | goals

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_moments": self._on_host()}
        return {k: x for k, x in state.items() if k not in ("_samplers", "_lock", "_store")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Released pickles have each row of the moments apart, and the count may be one number."""
        moments = {path: _stacked(*rows) for path, rows in state["_moments"].items()}
        vars(self).update(
            {"_mode": "standard", "_restore": None, "_partners": {}} | state, _moments=moments
        )
        self._samplers, self._lock = weakref.WeakValueDictionary(), threading.RLock()

    def meet_sampler(self, sampler: Any) -> None:
        if isinstance(sampler, Part):
            self._samplers[id(sampler)] = sampler
        for member in members_of(sampler):
            if isinstance(member, HindsightSampler):
                achieved, desired = (member.part_arguments()[x] for x in ("achieved", "desired"))
                for one, other in (achieved, desired), (desired, achieved):
                    if any(path[:2] in (("state",), ("state", one)) for path in self._paths):
                        self._partners = self._partners | {one: other, other: one}

    def is_learning(self) -> bool:
        return not self._frozen

    def taught(self) -> bool:
        """Whether it has learnt something of all that it needs."""
        moments = self._moments
        if self._partners and any(self._partner(path) not in moments for path in moments):
            return False
        return bool(moments)

    def study(self, pieces: Iterable[Any], sampled: bool = False, only_new: bool = False) -> Lesson:
        """Sum up these batches of steps. The lesson takes them in once, however often it is run.

        Args:
            sampled: they may have an axis of time, with places that are not valid.
            only_new: leave out the traces that it has learnt before.
        """
        known, found = self._moments, dict[Path, Moments]()
        for steps in pieces:
            for path, array in self._arrays_to_learn(steps, sampled).items():
                if not array.shape:
                    raise ValueError(f"trace {label(path)} has no axis of steps to learn from.")
                moments = found.get(path, known.get(path))
                if moments is not None and moments.shape[1:] != array.shape[1:]:
                    raise _other_shape(moments, array, path)
                if len(array) and not (only_new and path in known):
                    new = moments_of(array, 1 + len(_SAVED[self._mode]))
                    found[path] = merged(found.get(path), new)
        total = _all_merged(known, found)

        def lesson() -> None:
            nonlocal found
            with self._lock:
                now = self._moments  # which another trajectory's thread may have replaced since
                now = total if now is known else _all_merged(now, found)
                # Python looks for a Ctrl-C at calls, such as of `__setattr__`. This makes none.
                self.__dict__["_moments"], found = now, {}

        return lesson

    def _arrays_to_learn(self, steps: Any, sampled: bool) -> dict[Path, Array]:
        arrays: dict[Path, Array] = {}

        def note(array: Array, origin: Origin) -> Array:
            padded = sampled and origin.offsets is None
            arrays[origin.path] = _valid_steps(array, origin) if padded else array
            return array

        self._map(note, steps, EVALUATION, naming.without_twins(self._names))
        if self._partners and (unnamed := set(map(self._partner, arrays)) - set(arrays)):
            self._map(note, steps, EVALUATION, naming.without_twins(tuple(unnamed)))
        return arrays

    def check_replaced(self, batch: Any, replaced: Mapping[Path, Stage]) -> None:
        """Refuse a batch if the functions that `replaced` its traces may treat steps otherwise."""

        def check(array: Array, origin: Origin) -> Array:
            moments = self._moments.get(origin.named)
            if origin.path not in replaced or moments is None:
                return array
            if origin.offsets is not None or array.ndim > moments.ndim:  # whose first is the rows
                form, cure = "has an axis of time", _TEACH_BATCHES
            elif _has_sums(origin):
                form, cure = "holds n-step sums", "Or change each reward before its push."
            else:
                return array
            raise ValueError(
                f"{title_of(replaced[origin.path])} replaces trace {label(origin.path)}, which "
                f"{form} here, but {self} learns from single steps, for which it may give other "
                f"values. Put the Normalize before it. {cure}"
            )

        self._map(check, batch, EVALUATION)

    def _read(self, record: Any, goals: dict[str, str]) -> tuple[Path, Moments]:
        saved = _SAVED["range" if isinstance(record, dict) and "least" in record else "standard"]
        check_fields("each of the moments", record, "path", "count", "shape", *saved)
        if len(saved) < len(_SAVED[self._mode]):
            raise ValueError(f"{self} needs a range, but this state is of mode='standard'.")
        (path,) = naming.check_paths("path", [record["path"]])
        allowed = [*self._paths, *(("state", goal) for goal in goals)]
        if not any(path[: len(named)] == named for named in allowed):
            raise ValueError(f"{self} does not name trace {label(path)}, which this state is for.")
        shape = [checks.integer("each axis", axis, least=0) for axis in record["shape"]]
        mean, variance, *ends = (_floats(key, record[key]).reshape(shape) for key in saved)
        if ends and (ends[0] > ends[1]).any():
            raise ValueError(f"the range of trace {label(path)} ends before it begins.")
        if isinstance(count := record["count"], list):
            count = _floats("count", count).reshape(shape)
        else:
            count = checks.integer("count", count, least=0)
        if (least := np.minimum(count, variance).min(initial=0)) < 0:
            raise ValueError(f"a count or a variance must not be negative, but got {least}.")
        return path, _stacked(count, mean, variance, *ends)[: 1 + len(_SAVED[self._mode])]

    def _on_host(self) -> dict[Path, NDArray[np.float64]]:
        """That waits for a device."""
        self._catch_up()
        return {path: as_numpy(x).astype(np.float64) for path, x in self._moments.items()}

    def _rows(self, row: int) -> dict[Any, NDArray[np.float64]]:
        known = self._on_host()
        return {_key(path): self._pooled(known, path)[row, ...] for path in known}

    def _actions(self) -> tuple[Path, ...]:
        return tuple(path for path in self._paths if path[0] == "action")

    def _partner(self, path: Path) -> Path:
        """That of the other goal, or `path` itself if it is no goal."""
        if path[0] == "state" and len(path) > 1 and path[1] in self._partners:
            return ("state", self._partners[path[1]], *path[2:])
        return path

    def _pooled(self, known: dict[Path, Moments], path: Path) -> Moments:
        partner = self._partner(path)
        if partner == path or partner not in known:
            return known[path]
        return merged(*(known[x] for x in sorted([path, partner])))

    def _known(self, origin: Origin) -> dict[Path, Moments]:
        """The same for all arrays of a batch, though another thread may push."""
        return origin.shared.setdefault("moments", self._moments)

    def _learnt(self, values: Array, origin: Origin) -> Moments:
        known = self._known(origin)
        partner = self._partner(origin.named) if origin.mode < STEPS else origin.named
        for path in origin.named, partner:
            if path not in known:
                raise ValueError(
                    f"{self} has learnt nothing of trace {label(path)}. It learns, unless "
                    "frozen, as a Trajectory's transform or a stage of it, but not inside a "
                    "function. Or teach it with update(steps) or load_state_dict(state)."
                )
        moments = self._pooled(known, origin.named)
        if moments.ndim > 1 and values.shape[1 - moments.ndim :] != moments.shape[1:]:
            raise _other_shape(moments, values, origin.path)
        return moments

    def _centre_and_scale(self, moments: Moments, values: Array, origin: Origin) -> Array:
        """In the library, the dtype and the device of `values`. Twins share one copy."""
        key = origin.named, values.dtype, getattr(values, "device", None)
        if key not in origin.shared:
            both = library(moments).stack(centre_and_scale(moments, self._eps))
            origin.shared[key] = like(cast(both, dtype_of(values)), values)
        return origin.shared[key]

    def _change(self, array: Array, origin: Origin) -> Array:
        given, values = dtype_of(array), _as_floats(array)
        if origin.mode >= STEPS and origin.named not in self._known(origin):
            result = values - 0  # a copy
        else:
            result = self._scale(values, origin)
        if self._clip is not None:
            result = result.clip(-self._clip, self._clip)
        return cast(result, given if "float" in given else "float32")

    def _scale(self, values: Array, origin: Origin) -> Array:
        moments, sums = self._learnt(values, origin), _is_n_step_sum(origin) and origin.mode < LIVE
        on_host = type(values) is type(moments) is np.ndarray
        if on_host and values.dtype == np.float32 and values.size and not sums:
            return standardized(values, moments, self._eps)
        centre, scale = self._centre_and_scale(moments, values, origin)
        if sums:
            weight = like(cast(self._weight_of_sums(origin), dtype_of(values)), values)
            centre = centre * weight.reshape(len(weight), *[1] * (values.ndim - 1))
        result = values - centre
        result /= scale
        return result

    def _unscale(self, array: Array, origin: Origin) -> Array:
        values = _as_floats(array)
        centre, scale = self._centre_and_scale(self._learnt(values, origin), values, origin)
        return values * scale + centre

    def _weight_of_sums(self, origin: Origin) -> Array:
        """Σ gamma^i for i < steps: how many times each n-step sum holds the mean reward.

        A row's `discount` is gamma^steps, unless it is terminated and so 0. Those rows take the
        gamma of the others, and if there are none, that of the sampler.
        """
        steps, discount = origin.batch["steps"], origin.batch["discount"]
        if not len(steps):
            return steps
        calls, wide = library(discount), widest_float(discount)
        steps, discount = cast(like(steps, discount), wide), cast(discount, wide)
        shown, own = discount > 1e-30, discount ** (1 / steps)
        most, least = calls.where(shown, own, 0).max(), calls.where(shown, own, 1).min()
        others = calls.where(most - least < 1e-4, most, np.nan)
        others = calls.where(shown.any(), others, self._gamma(origin.member))
        gamma = calls.where(shown, own, others)
        with np.errstate(all="ignore"):
            rate = calls.log(gamma)
            weight = calls.expm1(steps * rate) / calls.expm1(rate)
        weight = calls.where((steps == 1) | (gamma == 1), steps, weight)
        if is_on_host(weight) and calls.isnan(weight).any():  # a device keeps the NaN
            raise ValueError(
                f"{self} needs the gamma of these n-step rewards, which a terminated window's "
                "discount does not show. Make it the transform of the Trajectory that draws them, "
                "and join batches of different gammas after it."
            )
        return weight

    def _gamma(self, member: Path) -> float:
        """That of the samplers which it has met, or NaN unless they agree."""
        gammas = set()
        for sampler in list(self._samplers.values()):
            for name in member:
                holders = (inner_of(x) for x in members_of(sampler))
                sampler = next((inner[name] for inner in holders if name in inner), sampler)
            gammas |= {x.gamma for x in members_of(sampler) if hasattr(x, "gamma")}
        return gammas.pop() if len(gammas) == 1 else np.nan


def _is_n_step_sum(origin: Origin) -> bool:
    if origin.path[0] != "reward" or origin.offsets is not None:
        return False
    return children(origin.batch).keys() >= {"steps", "discount"}


def _has_sums(origin: Origin) -> bool:
    """Whether some row sums several rewards. That waits for a device."""
    return _is_n_step_sum(origin) and bool((origin.batch["steps"] > 1).any())


def _valid_steps(array: Array, origin: Origin) -> Array:
    """The steps in a sampler's array, along one axis."""
    if _has_sums(origin):
        raise ValueError(
            "trace 'reward' holds n-step sums, but Normalize learns from single rewards. "
            "Call update(traces)."
        )
    valid = naming.offsets_mask(origin.batch, origin.path)
    if valid is MISSING:
        valid = children(origin.batch).get("valid", MISSING)
        if getattr(valid, "ndim", 0) != 2 or valid.shape != array.shape[:2]:
            return array
    return as_numpy(array)[as_numpy(valid).astype(bool)]


def _all_merged(known: dict[Path, Moments], found: dict[Path, Moments]) -> dict[Path, Moments]:
    return known | {path: merged(known.get(path), x) for path, x in found.items()}


def _key(path: Path) -> Any:
    return path[0] if len(path) == 1 else path


def _as_floats(array: Array) -> Array:
    return cast(array, widest_float(array) if dtype_of(array) in _WIDE else "float32")


def _other_shape(rows: Array, array: Array, path: Path) -> ValueError:
    return ValueError(
        f"Normalize has statistics for steps of shape {tuple(rows.shape[1:])}, but trace "
        f"{label(path)} has shape {tuple(array.shape)}."
    )


def _stacked(*rows: Any) -> Moments:
    return np.array(np.broadcast_arrays(*rows), np.float64)


def _floats(name: str, values: Any) -> NDArray[np.float64]:
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float}:
        raise TypeError(f"{name} must be a list of numbers, but got {reprlib.repr(values)}.")
    if not all(abs(x) <= sys.float_info.max for x in values):
        raise ValueError(f"{name} must be finite, but got {reprlib.repr(values)}.")
    return np.array(values, np.float64)
