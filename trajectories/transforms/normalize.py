"""Scaling by running statistics, and back."""

import math
import reprlib
import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import Array, library, like
from .._util.parts import built_in
from .._util.trees import Path, label
from ..errors import warn
from ..kernels import standardize
from ..kernels.native.jit import entry
from ..traces.reading.outputs import empty
from . import naming
from .base import EVALUATION, LIVE, TRAINING, Origin, check_fields, revision
from .learning import Learner, Lesson
from .moments import RunningMoments
from .naming import Names
from .values import cast, dtype_of

#: The dtypes with values that float32 cannot tell apart.
_WIDE = ("float64", "int32", "int64", "uint32", "uint64")
_SAVED = {"standard": ("mean", "variance"), "range": ("mean", "variance", "least", "greatest")}
_FAR = 20  # times the desired goals' scale, from which the achieved ones are on another
_KERNELS = {np.dtype("f4"): standardize.in_float32, np.dtype("f8"): standardize.in_float64}


@built_in
class Normalize(Learner):
    """Gives (x - mean) / sqrt(variance + eps), by the running statistics of what was pushed.

    As the transform of a `Trajectory`, or a stage of it, it learns from every step pushed there,
    as the stages before it deliver that step. Until it has learnt something, it takes in whatever
    the traces hold already. Calling it never changes it; `update` teaches it by hand.

    Each element of a step has its own statistics, and `next_x` uses those of `x`. A NaN or an
    infinity is left out of its own element's. An element that has not varied yet is only centred.
    The result is float32, unless the input is another float.

    It changes the zeros that pad a sequence too, so mask with `valid`. A refused push may still
    have made it take in the prefill. A range cannot be loaded from a state that has none.

    Args:
        names: as for every `Transform`.
        mode: "range" maps the least and the greatest value seen to -1 and 1 instead.
        restore: whether `inverse` takes an `action`, or a chunk of them, back to the environment's
            units. If it is not given, it does not, and warns once if `action` is named.
        eps: added to each variance. A range has none.
        clip: limit the result to [-clip, clip].
        frozen: learn nothing. It can be set at any time.
    """

    _mode, _restore = "standard", None
    #: The paths of the achieved and the desired goals, until it has warned of them.
    _goals: tuple[Path, Path] | None = None
    _warned_of_actions = False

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
        if not isinstance(mode, str) or mode not in _SAVED:
            raise ValueError(f"mode must be 'standard' or 'range', but got {mode!r}.")
        self._mode = mode
        self._restore = None if restore is None else checks.flag("restore", restore)
        if restore and not self._actions():
            raise ValueError(f"restore=True needs 'action' among the names, but got {names!r}.")
        self._eps = checks.number("eps", eps)
        self._clip = None if clip is None else checks.number("clip", clip)
        self.frozen = frozen
        self._moments: dict[Path, RunningMoments] = {}
        self._warned = False

    @property
    def frozen(self) -> bool:
        """Whether the statistics stay as they are."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = checks.flag("frozen", value)
        revision[0] += 1

    @property
    def count(self) -> dict[Any, int]:
        """The steps learnt from, by trace name or, for a nested part, by path."""
        return {key: int(moments.count.max(initial=0)) for key, moments in self._by_name().items()}

    @property
    def mean(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the means, keyed as `count` is."""
        return {key: np.array(moments.mean) for key, moments in self._by_name().items()}

    @property
    def variance(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the population variances, keyed as `count` is."""
        return {key: np.array(moments.variance) for key, moments in self._by_name().items()}

    @property
    def taught(self) -> bool:
        return any(moments.taught for moments in list(self._moments.values()))

    def inverse(self, action: Any) -> Any:
        """With `restore=True`, the action in the environment's units. Otherwise it is unchanged."""
        if self._restore:
            named = naming.plan(self._actions(), None)
            return self._map_named(self._unscale, {"action": action}, named, LIVE)["action"]
        if self._restore is None and not self._warned_of_actions and self._actions():
            self._warned_of_actions = True
            warn(
                f"{self} scales the batches' actions, but leaves the policy's as they are. Pass "
                "restore=True to take them back to the environment's units, or restore=False if "
                "they are in those.",
                UserWarning,
            )
        return action

    def watch_goals(self, achieved: Path, desired: Path) -> None:
        """Have it warn if hindsight would put the `achieved` far off the scale of the `desired`."""
        self._goals = achieved, desired

    def state_dict(self) -> Any:
        entries = []
        for path, moments in self._learnt().items():
            most = moments.count.max(initial=0)
            count = int(most) if (moments.count == most).all() else moments.count.ravel().tolist()
            record = {"path": list(path), "count": count, "shape": list(moments.shape)}
            record |= {key: getattr(moments, key).ravel().tolist() for key in _SAVED[self._mode]}
            entries.append(record)
        return {"moments": entries}

    def load_state_dict(self, state: Any) -> None:
        check_fields("the state of Normalize", state, "moments")
        if not isinstance(state["moments"], list):
            raise TypeError(f"moments must be a list, but got {reprlib.repr(state['moments'])}.")
        self._moments = dict(map(self._read, state["moments"]))
        revision[0] += 1

    def __getstate__(self) -> dict[str, Any]:
        moments = {path: m.runs for path, m in self._learnt().items()}
        return vars(self) | {"_moments": moments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        moments = {path: _restored(*each) for path, each in state["_moments"].items()}
        vars(self).update(state, _moments=moments)

    def lessons(self, steps: Any) -> list[Lesson]:
        lessons = []

        def note(array: Array, origin: Origin) -> Array:
            if origin.path == origin.named:
                if not array.shape:
                    raise ValueError(
                        f"trace {label(origin.path)} has no axis of steps to learn from."
                    )
                shape, known = tuple(array.shape[1:]), self._moments.get(origin.path)
                if known is not None and not known.taught and known.shape != shape:
                    del self._moments[origin.path]  # of a push that was refused
                moments = self._moments.get(origin.path) or self._moments.setdefault(
                    origin.path, RunningMoments(shape, self._mode == "range")
                )
                if shape != moments.shape:
                    raise _other_shape(moments, array, origin)
                lessons.append((moments, array))
            return array

        self._map(note, steps, EVALUATION)
        return lessons

    def _read(self, record: Any) -> tuple[Path, RunningMoments]:
        saved = _SAVED["range" if isinstance(record, dict) and "least" in record else "standard"]
        check_fields("each of the moments", record, "path", "count", "shape", *saved)
        if len(saved) < len(_SAVED[self._mode]):
            raise ValueError(f"{self} needs a range, but this state is of mode='standard'.")
        (path,) = naming.check_paths("path", [record["path"]])
        if not any(path[: len(named)] == named for named in self._paths):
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
        return path, _restored(count, mean, variance, *ends)

    def _learnt(self) -> dict[Path, RunningMoments]:
        return {path: x.total() for path, x in self._moments.copy().items() if x.taught}

    def _by_name(self) -> dict[Any, RunningMoments]:
        return {path[0] if len(path) == 1 else path: m for path, m in self._learnt().items()}

    def _actions(self) -> tuple[Path, ...]:
        return tuple(path for path in self._paths if path[0] == "action")

    def _moments_of(self, array: Array, origin: Origin) -> RunningMoments | None:
        moments = self._moments.get(origin.named)
        if moments is None or not moments.taught:
            return None
        if (shape := moments.shape) and array.shape[-len(shape) :] != shape:
            raise _other_shape(moments, array, origin)
        return moments

    def _terms(self, runs: Any) -> tuple[Any, Any, float]:
        """What stands for the mean, the variance and `eps` in the formula, in numpy or torch."""
        if self._mode == "standard":
            return runs[1], runs[2], self._eps
        half = (runs[4] - runs[3]) / 2
        return (runs[3] + half)[...], (half * half)[...], 0.0  # arrays, even of no axes

    def _centre_and_scale(self, runs: Any) -> Array:
        (centre, spread, eps), calls = self._terms(runs), library(runs[0])
        return calls.stack([centre, calls.where(spread > 0, calls.sqrt(spread + eps), 1)])

    def _change(self, array: Array, origin: Origin) -> Array:
        moments = self._moments_of(array, origin)
        if origin.mode is TRAINING:
            if moments is None:
                self._warn_untaught(origin)
            elif (goals := self._goals) and origin.path[:2] == goals[1]:
                self._check_goals(moments, goals[0] + origin.path[2:], origin.path)
        if moments is not None and type(array) is np.ndarray and array.dtype in _KERNELS:
            return self._of_array(array, moments)

        given, values = dtype_of(array), _as_floats(array)
        if moments is None:
            result = self._clipped(values + 0)  # a new array, as it will be later
        elif isinstance(values, np.ndarray):
            result = self._of_array(values, moments)
        else:
            centre, scale = self._beside(values, moments, origin)
            result = self._clipped((values - centre) / scale)
        return cast(result, given if "float" in given else "float32")

    def _unscale(self, array: Array, origin: Origin) -> Array:
        if (moments := self._moments_of(array, origin)) is None:
            self._warn_untaught(origin)
            return array
        centre, scale = self._beside(values := _as_floats(array), moments, origin)
        return values * scale + centre

    def _warn_untaught(self, origin: Origin) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"{self} has learnt nothing of trace {label(origin.named)}, and passes it "
                "through. It learns, unless frozen, as a Trajectory's transform or a stage of "
                "it, but not inside a function. Or teach it with update(steps).",
                UserWarning,
            )

    def _check_goals(self, moments: RunningMoments, achieved: Path, desired: Path) -> None:
        if (reached := self._moments.get(achieved)) is not None and reached.shape == moments.shape:
            (centre, scale), reached = self._centre_and_scale(moments.total().runs), reached.total()
            far = (np.sqrt(reached.variance + (reached.mean - centre) ** 2) / scale).max()
            if far <= _FAR:
                return
        self._goals = None
        warn(
            f"hindsight puts {label(achieved)} in the place of {label(desired)}, but {self} has "
            "them on different scales, so relabelled goals can come out huge. Leave the goals out, "
            "as in names=[('state', 'observation')], and scale both by one fixed rule.",
            UserWarning,
        )

    def _of_array(self, values: NDArray[Any], moments: RunningMoments) -> Array:
        shape, dtype = values.shape, values.dtype
        centre, spread, eps = self._terms(moments.total().runs)
        values, result = np.ascontiguousarray(values), empty(shape, dtype)
        if count := values.size:
            kernel, clip = entry(_KERNELS[dtype]), math.inf if self._clip is None else self._clip
            kernel(values, result, centre, spread, count, centre.size, eps, clip)
        return result if shape else result[()]

    def _beside(self, values: Array, moments: RunningMoments, origin: Origin) -> Any:
        """The centre and the scale, in the library, the dtype and the device of `values`."""
        key = moments, values.dtype, getattr(values, "device", None)  # one copy for both twins
        if key not in origin.shared:
            is_there = moments.resident is not None and moments.resident.device == key[2]
            runs = moments.total_there() if is_there else moments.total().runs
            both = cast(self._centre_and_scale(runs), dtype_of(values))
            origin.shared[key] = tuple(like(both, values))
        return origin.shared[key]

    def _clipped(self, values: Array) -> Array:
        return values if self._clip is None else values.clip(-self._clip, self._clip)


def _as_floats(array: Array) -> Array:
    wide = dtype_of(array) in _WIDE and not getattr(array, "is_mps", False)  # which has no float64
    return cast(array, "float64" if wide else "float32")


def _other_shape(moments: RunningMoments, array: Array, origin: Origin) -> ValueError:
    return ValueError(
        f"Normalize has statistics for steps of shape {moments.shape}, but trace "
        f"{label(origin.path)} has shape {tuple(array.shape)}."
    )


def _restored(*runs: Any) -> RunningMoments:
    moments = RunningMoments(np.shape(runs[1]), ranged=len(runs) > 3)
    for run, numbers in zip(moments.runs, runs, strict=True):
        run[...] = numbers
    moments.numbers[-1] = 1
    return moments


def _floats(name: str, values: Any) -> NDArray[np.float64]:
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float}:
        raise TypeError(f"{name} must be a list of numbers, but got {reprlib.repr(values)}.")
    if not all(abs(x) <= sys.float_info.max for x in values):
        raise ValueError(f"{name} must be finite, but got {reprlib.repr(values)}.")
    return np.array(values, np.float64)
