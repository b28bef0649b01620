"""Running means and variances."""

import math
import reprlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import Array, as_numpy, like
from .._util.parts import built_in
from .._util.trees import Path, label
from ..errors import warn
from ..kernels import standardize
from ..kernels.native.jit import entry
from ..traces.reading.outputs import empty
from . import naming
from .base import EVALUATION, TRAINING, Origin, check_fields, revision
from .learning import Learner, Lesson, RunningMoments
from .naming import Names
from .values import cast, dtype_of

#: The dtypes with values that float32 cannot tell apart.
_WIDE = ("float64", "int32", "int64", "uint32", "uint64")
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

    Args:
        names: as for every `Transform`.
        eps: added to each variance.
        clip: limit the result to [-clip, clip].
        frozen: learn nothing. It can be set at any time.
    """

    def __init__(
        self,
        names: Names = None,
        *,
        out_names: Names = None,
        eps: float = 1e-8,
        clip: float | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(names=names, out_names=out_names)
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

    def state_dict(self) -> Any:
        entries = []
        for path, moments in self._learnt().items():
            most = moments.count.max(initial=0)
            count = int(most) if (moments.count == most).all() else moments.count.ravel().tolist()
            record = {"path": list(path), "count": count, "shape": list(moments.shape)}
            record |= {key: getattr(moments, key).ravel().tolist() for key in ("mean", "variance")}
            entries.append(record)
        return {"moments": entries}

    def load_state_dict(self, state: Any) -> None:
        check_fields("the state of Normalize", state, "moments")
        if not isinstance(state["moments"], list):
            raise TypeError(f"moments must be a list, but got {reprlib.repr(state['moments'])}.")
        self._moments = dict(map(self._read, state["moments"]))
        revision[0] += 1

    def __getstate__(self) -> dict[str, Any]:
        moments = {path: (m.count, m.mean, m.variance) for path, m in self._learnt().items()}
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
                    origin.path, RunningMoments(shape)
                )
                if shape != moments.shape:
                    raise _other_shape(moments, array, origin)
                lessons.append((moments, as_numpy(array)))
            return array

        self._map(note, steps, EVALUATION)
        return lessons

    def _read(self, record: Any) -> tuple[Path, RunningMoments]:
        check_fields("each of the moments", record, "path", "count", "shape", "mean", "variance")
        (path,) = naming.check_paths("path", [record["path"]])
        if not any(path[: len(named)] == named for named in self._paths):
            raise ValueError(f"{self} does not name trace {label(path)}, which this state is for.")
        shape = [checks.integer("each axis", axis, least=0) for axis in record["shape"]]
        mean, variance = (_floats(key, record[key]).reshape(shape) for key in ("mean", "variance"))
        if isinstance(count := record["count"], list):
            count = _floats("count", count).reshape(shape)
        else:
            count = checks.integer("count", count, least=0)
        if (least := np.minimum(count, variance).min(initial=0)) < 0:
            raise ValueError(f"a count or a variance must not be negative, but got {least}.")
        return path, _restored(count, mean, variance)

    def _learnt(self) -> dict[Path, RunningMoments]:
        return {path: moments for path, moments in self._moments.copy().items() if moments.taught}

    def _by_name(self) -> dict[Any, RunningMoments]:
        return {path[0] if len(path) == 1 else path: m for path, m in self._learnt().items()}

    def _change(self, array: Array, origin: Origin) -> Array:
        moments = self._moments.get(origin.named)
        if moments is None or not moments.taught:
            moments = None
            self._warn_once(origin)
        elif (shape := moments.shape) and array.shape[-len(shape) :] != shape:
            raise _other_shape(moments, array, origin)
        elif type(array) is np.ndarray and array.dtype in _KERNELS:
            return self._of_array(array, moments)

        given = dtype_of(array)
        wide = given in _WIDE and not getattr(array, "is_mps", False)  # which has no float64
        values = cast(array, "float64" if wide else "float32")
        if moments is None:
            result = self._clipped(values + 0)  # a new array, as it will be later
        elif isinstance(values, np.ndarray):
            result = self._of_array(values, moments)
        else:
            result = self._of_tensor(values, moments, origin)
        return cast(result, given if "float" in given else "float32")

    def _warn_once(self, origin: Origin) -> None:
        if origin.mode is TRAINING and not self._warned:
            self._warned = True
            warn(
                f"{self} has learnt nothing of trace {label(origin.named)}, and passes it "
                "through. It learns, unless frozen, as a Trajectory's transform or a stage of "
                "it, but not inside a function. Or teach it with update(steps).",
                UserWarning,
            )

    def _of_array(self, values: NDArray[Any], moments: RunningMoments) -> Array:
        shape, dtype, mean = values.shape, values.dtype, moments.mean
        values, result = np.ascontiguousarray(values), empty(shape, dtype)
        if count := values.size:
            kernel, clip = entry(_KERNELS[dtype]), math.inf if self._clip is None else self._clip
            kernel(values, result, mean, moments.variance, count, mean.size, self._eps, clip)
        return result if shape else result[()]

    def _of_tensor(self, values: Any, moments: RunningMoments, origin: Origin) -> Array:
        key = moments, values.dtype, values.device  # `x` and `next_x` need one copy to the device
        if key not in origin.shared:
            scale = np.where(moments.variance > 0, np.sqrt(moments.variance + self._eps), 1)
            both = like(np.array([moments.mean, scale], dtype_of(values)), values)
            origin.shared[key] = both.unbind()
        mean, scale = origin.shared[key]
        return self._clipped((values - mean) / scale)

    def _clipped(self, values: Array) -> Array:
        return values if self._clip is None else values.clip(-self._clip, self._clip)


def _other_shape(moments: RunningMoments, array: Array, origin: Origin) -> ValueError:
    return ValueError(
        f"Normalize has statistics for steps of shape {moments.shape}, but trace "
        f"{label(origin.path)} has shape {tuple(array.shape)}."
    )


def _restored(count: Any, mean: Any, variance: Any) -> RunningMoments:
    moments = RunningMoments(np.shape(mean))
    moments.count[...], moments.mean[...], moments.variance[...] = count, mean, variance
    moments.numbers[-1] = 1
    return moments


def _floats(name: str, values: Any) -> NDArray[np.float64]:
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float}:
        raise TypeError(f"{name} must be a list of numbers, but got {reprlib.repr(values)}.")
    if not all(abs(x) <= sys.float_info.max for x in values):
        raise ValueError(f"{name} must be finite, but got {reprlib.repr(values)}.")
    return np.array(values, np.float64)
