"""Running means and variances."""

import reprlib
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..arrays import Array, as_numpy, like
from ..nested import Path, label
from . import naming
from .base import TRAINING, Site, Transform, check_fields
from .naming import Names
from .teaching import teach
from .values import cast, dtype_of

# Statistics are replaced whole, so readers need no lock. Writers share this one, which leaves
# the transforms free to be pickled.
_learning = threading.Lock()


class Moments(NamedTuple):
    """Of `steps` values, for each of their elements, in float64."""

    steps: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Moments":
        """Along axis 0. A step with a NaN or an infinity is left out: it would stay for ever."""
        values = values.astype(np.float64)
        finite = np.isfinite(values)
        if not finite.all():
            values = values[finite.reshape(len(values), -1).all(1)]
        if len(values) < 2:
            return cls(len(values), values.sum(0), np.zeros(values.shape[1:]))
        with np.errstate(all="ignore"):
            shifted = values - values[0]  # so that a constant's variance is exactly 0
            return cls(len(values), values[0] + shifted.mean(0), shifted.var(0))

    def merged(self, other: "Moments") -> "Moments":
        """Of both sets of values (Chan's formula), unless that overflows."""
        if not other.steps:
            return self
        share = other.steps / (self.steps + other.steps)
        with np.errstate(all="ignore"):
            gap = other.mean - self.mean
            variance = (1 - share) * (self.variance + share * gap * gap) + share * other.variance
        if not np.isfinite(variance).all():
            return self
        return Moments(self.steps + other.steps, self.mean + share * gap, variance)


class Normalize(Transform):
    """Gives (x - mean) / sqrt(variance + eps), by the running statistics of what was pushed.

    As the transform of a `Trajectory`, or a stage of it, it learns from every step pushed there,
    as the stages before it deliver that step. Until it has learnt something, it takes in whatever
    the traces hold already. Calling it never changes it; `update` teaches it by hand.

    Each element of a step has its own statistics, and `next_x` uses those of `x`. An element that
    has not varied yet is only centred. The result is float32, unless the input is another float.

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
        self._moments: dict[Path, Moments] = {}
        self._warned = False

    @property
    def frozen(self) -> bool:
        """Whether the statistics stay as they are."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = checks.flag("frozen", value)

    @property
    def count(self) -> dict[Any, int]:
        """The steps learnt from, by trace name or, for a nested part, by path."""
        return {key: moments.steps for key, moments in self._by_name().items()}

    @property
    def mean(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the means, keyed as `count` is."""
        return {key: np.array(moments.mean) for key, moments in self._by_name().items()}

    @property
    def variance(self) -> dict[Any, NDArray[np.float64]]:
        """Copies of the population variances, keyed as `count` is."""
        return {key: np.array(moments.variance) for key, moments in self._by_name().items()}

    def update(self, steps: Any) -> None:
        teach(self, steps, [self])

    def state_dict(self) -> Any:
        moments = [
            {
                "path": list(path),
                "count": steps,
                "shape": list(mean.shape),
                "mean": mean.ravel().tolist(),
                "variance": variance.ravel().tolist(),
            }
            for path, (steps, mean, variance) in self._moments.items()
        ]
        return {"moments": moments}

    def load_state_dict(self, state: Any) -> None:
        check_fields("the state of Normalize", state, "moments")
        if not isinstance(state["moments"], list):
            raise TypeError(f"moments must be a list, but got {reprlib.repr(state['moments'])}.")
        moments = dict(map(self._read, state["moments"]))
        with _learning:
            self._moments = moments

    def _read(self, entry: Any) -> tuple[Path, Moments]:
        check_fields("each of the moments", entry, "path", "count", "shape", "mean", "variance")
        (path,) = naming.check_paths("path", [entry["path"]])
        if not any(path[: len(named)] == named for named in self._paths):
            raise ValueError(f"{self} does not name trace {label(path)}, which this state is for.")
        shape = [checks.integer("each axis", axis, least=0) for axis in entry["shape"]]
        mean, variance = (_floats(key, entry[key]).reshape(shape) for key in ("mean", "variance"))
        if (variance < 0).any():
            raise ValueError(f"a variance must not be negative, but got {variance.min()}.")
        return path, Moments(checks.integer("count", entry["count"], least=0), mean, variance)

    def _by_name(self) -> dict[Any, Moments]:
        return {path[0] if len(path) == 1 else path: m for path, m in self._moments.items()}

    @property
    def _learners(self) -> list[Any]:
        return [self]

    @property
    def _untaught(self) -> bool:
        return not (self._moments or self._frozen)

    def _learn(self, lessons: Iterable[dict[Path, Moments]]) -> None:
        found: dict[Path, Moments] = {}
        for lesson in lessons:
            found = _merged(found, lesson)
        with _learning:
            self._moments = _merged(self._moments, found)

    def _change(self, array: Array, site: Site) -> Array:
        moments, shape = self._moments.get(site.named), tuple(array.shape)
        lessons = site.mode.lessons or {}
        if moments is not None:
            own = shape[1:] if self in lessons else shape[max(len(shape) - moments.mean.ndim, 0) :]
            if own != moments.mean.shape:
                raise ValueError(
                    f"Normalize has statistics for steps of shape {moments.mean.shape}, but trace "
                    f"{label(site.path)} has shape {shape}."
                )
        if self in lessons:
            if site.path == site.named:
                if not shape:
                    raise ValueError(
                        f"trace {label(site.path)} has no axis of steps to learn from."
                    )
                lessons[self][site.named] = Moments.of(as_numpy(array))
            if all(lessons.values()):
                return array  # no later stage will look at it

        dtype = dtype_of(array) if "float" in dtype_of(array) else "float32"
        working = "float64" if dtype == "float64" else "float32"
        result = cast(array, working)
        if moments is not None:
            scale = np.where(moments.variance > 0, np.sqrt(moments.variance + self._eps), 1)
            mean, scale = like(np.array([moments.mean, scale], working), array)
            result = (result - mean) / scale
        else:
            result = result + 0  # a new array, as it will be once there are statistics
            if site.mode is TRAINING and not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self} has learnt nothing of trace {label(site.named)}, and passes it "
                    "through. It learns, unless frozen, as a Trajectory's transform or a stage of "
                    "it, but not inside a function. Or teach it with update(steps).",
                    stacklevel=2,
                )
        if self._clip is not None:
            result = result.clip(-self._clip, self._clip)
        return cast(result, dtype)


def _merged(old: dict[Path, Moments], new: dict[Path, Moments]) -> dict[Path, Moments]:
    merged = dict(old)
    for path, moments in new.items():
        zeros = np.zeros(moments.mean.shape)
        merged[path] = old.get(path, Moments(0, zeros, zeros)).merged(moments)
    return merged


def _floats(name: str, values: Any) -> NDArray[np.float64]:
    if not isinstance(values, list) or not all(type(x) in (int, float) for x in values):
        raise TypeError(f"{name} must be a list of numbers, but got {reprlib.repr(values)}.")
    if not all(abs(x) <= sys.float_info.max for x in values):
        raise ValueError(f"{name} must be finite, but got {reprlib.repr(values)}.")
    return np.array(values, np.float64)
