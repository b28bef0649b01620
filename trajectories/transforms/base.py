"""What all transforms share: finding the named arrays, configuration and state."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..arrays import Array, is_tensor
from ..batch import Batch
from ..nested import Path, label
from ..ragged import Ragged
from ..traces.schema import BATCH_FIELDS
from . import naming
from .live import as_observation, as_step, call_on_steps, may_lack
from .naming import MISSING, Names
from .values import plain_array

Stage = Callable[[Any], Any]


class Mode(NamedTuple):
    """Why a pipeline is being run."""

    random: bool = True
    #: One observation: it has no batch axis, and no trace but `state`.
    live: bool = False
    #: For pushed steps: what each transform that is to learn has found in them, by path.
    lessons: dict[Any, dict[Path, Any]] | None = None
    #: Only the host will read the result, and no stage needs the device.
    on_host: bool = False
    #: The values are a space's example or bounds, which a `Cast` clips rather than refuses.
    made_up: bool = False

    @property
    def partial(self) -> bool:
        """Whether traces of a sampled batch may be missing."""
        return self.live or self.lessons is not None


TRAINING, EVALUATION, LIVE = Mode(), Mode(random=False), Mode(random=False, live=True)


class Site(NamedTuple):
    """Where an array comes from."""

    path: Path
    #: For a part of `next_x` that came along with `x`, the path of that part of `x`.
    named: Path
    #: Whether axis 0 is known to count samples or steps.
    batched: bool
    #: The windows, if the array holds the values of a `Ragged`.
    offsets: Array | None
    mode: Mode
    #: For what the arrays of one batch must share.
    shared: dict[Any, Any]


class Transform:
    """A callable from a batch to a new batch. Its input is never changed.

    It takes a `Batch`, a dict, a tuple, a bare array, or the lists and dicts of batches that
    combined samplers give; numpy or torch, dense or `Ragged`. Several threads may call it at once.

    To write your own, subclass this and define `apply`. Set `random = True` on the class if it is
    an augmentation, which live observations skip.

    Args:
        names: the traces to change: a name, or a list in which a tuple is a nested path. Naming
            `x` covers `next_x` too. The default is `state`.
        out_names: where to write the results, one for each name, leaving the originals in place.
    """

    random: ClassVar[bool] = False

    _known: ClassVar[dict[str, type["Transform"]]] = {}
    _names: tuple[Path, ...] | None = None
    _out_names: tuple[Path, ...] | None = None

    def __init_subclass__(cls) -> None:
        if cls.__module__.rpartition(".")[0] == __package__ and not cls.__name__.startswith("_"):
            Transform._known[cls.__name__] = cls

    def __init__(self, *, names: Names = None, out_names: Names = None) -> None:
        if names is not None:
            self._names = naming.check_paths("names", names)
        if out_names is not None:
            outs = self._out_names = naming.check_paths("out_names", out_names)
            if len(outs) != len(self._paths):
                raise ValueError(
                    f"out_names must have one name for each of {naming.spell(self._paths)}, "
                    f"but got {out_names!r}."
                )
            if any(path[0] in BATCH_FIELDS or hasattr(Batch, str(path[0])) for path in outs):
                raise ValueError(
                    f"out_names must not hide a Batch's method or its {', '.join(BATCH_FIELDS)}, "
                    f"but got {out_names!r}."
                )

    def __call__(self, batch: Any) -> Any:
        """A new batch, in which all that is not named has passed through."""
        return self._run(batch, TRAINING)

    def apply(self, array: Array) -> Array:
        """For a subclass to define: a new array in place of one that is named.

        It is called for each array on its own, so `state` and `next_state` get different random
        draws. A `Ragged` comes as its flat values. To use a transform, call the transform itself.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no apply(array). Define it in a transform of your own, "
            "and use any transform as transform(batch)."
        )

    def observation(self, x: Any) -> Any:
        """A live observation as batches would show it as `state`, but with randomness off.

        If `out_names` writes beside `state`, the result is a dict of `state` and those names.
        """
        return as_observation(run(self, as_step(x), LIVE))

    def inverse(self, action: Any) -> Any:
        """The policy's action as the environment takes it. Only `ToDevice` changes it."""
        return action

    def update(self, steps: Any) -> None:
        """Let each `Normalize` that is not frozen learn from steps, as it does from pushes.

        Args:
            steps: traces, or a batch, dict or bare array with unstacked steps along axis 0.
        """

    def as_module(self) -> Any:
        """A `torch.nn.Module` that calls this transform, with randomness off in `eval()` mode."""
        from .module import TransformModule

        return TransformModule(self)

    def get_config(self) -> dict[str, Any]:
        """The class's name under "type", and the arguments by name, as plain JSON data."""
        if not is_known(self):
            raise TypeError(
                f"{type(self).__qualname__} has no config: only this package's transforms do."
            )
        return {"type": type(self).__name__, **self._arguments()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The transform that `get_config` described. Bad data raises ValueError or TypeError."""
        if not isinstance(config, Mapping):
            raise TypeError(f"a config must be a dict, but got {reprlib.repr(config)}.")
        known = {name: kind for name, kind in cls._known.items() if issubclass(kind, cls)}
        arguments = dict(config)
        name = arguments.pop("type", None)
        if not isinstance(name, str) or name not in known:
            raise ValueError(
                f"a config's type must be one of {sorted(known)}, but got {reprlib.repr(name)}."
            )
        try:
            return known[name]._build(arguments)
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"the config of {name} holds too large a value: {error}") from None

    def state_dict(self) -> Any:
        """All that changes with use (random streams, statistics), as plain JSON data."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        """Take on a `state_dict`. Bad data raises ValueError or TypeError and changes nothing."""
        check_fields(f"the state of {type(self).__name__}", state)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        shown = (
            f"{name}={value!r}"
            for name, value in self._arguments().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _change(self, array: Array, site: Site) -> Array:
        """`apply`, for the transforms that need to know where the array is from."""
        return array if self.random and not site.mode.random else self.apply(array)

    @property
    def _paths(self) -> tuple[Path, ...]:
        return self._names or (("state",),)

    @property
    def _stages(self) -> list[Stage]:
        return [self]

    @property
    def _learners(self) -> list[Any]:
        """The stages that learn from pushes. Whoever holds this list sees later additions."""
        return []

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, each of which is kept under its name with an underscore."""
        names = inspect.signature(type(self)).parameters
        kept = {name: getattr(self, f"_{name}") for name in names if hasattr(self, f"_{name}")}
        return {k: naming.spell(v) if k in ("names", "out_names") else v for k, v in kept.items()}

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def _run(self, batch: Any, mode: Mode) -> Any:
        if naming.is_group(batch):
            if isinstance(batch, list):
                return [self._run(each, mode) for each in batch]
            return {name: self._run(each, mode) for name, each in batch.items()}
        if not self._is_bare(batch):
            return self._run_named(batch, self._paths, self._out_names or self._paths, mode)
        path, out = self._paths[0], (self._out_names or self._paths)[0]
        result = self._run_named(naming.replace({}, path, batch), (path,), (out,), mode)
        return naming.find(result, path) if out == path else result

    def _is_bare(self, batch: Any) -> bool:
        """Whether `batch` has no names to pick from, and so is itself the thing named."""
        if isinstance(batch, tuple):
            return self._names is None and "state" not in naming.children(batch)
        return not isinstance(batch, Mapping)

    def _run_named(
        self, batch: Any, paths: tuple[Path, ...], outs: tuple[Path, ...], mode: Mode
    ) -> Any:
        # Each source with its target, and the name that it goes by.
        plan = {path: (out, path) for path, out in zip(paths, outs, strict=True)}
        for path, out in zip(paths, outs, strict=True):
            following = naming.twin_path(path)
            plan[following] = plan.get(following, (naming.twin_path(out),))[0], path
        found = {path: naming.find(batch, path) for path in plan}
        optional = mode.partial and not any(self is learner for learner in mode.lessons or ())
        for path in paths:
            absent = found[path] is MISSING and found[naming.twin_path(path)] is MISSING
            if absent and not (optional and may_lack(batch, path, mode.live)):
                raise naming.unknown(batch, path)

        result, batched = batch, isinstance(batch, Batch) and not mode.live
        shared: dict[Any, Any] = {}
        for path, (out, named) in plan.items():
            if found[path] is not MISSING:
                site = Site(path, named, batched, None, mode, shared)
                result = naming.replace(result, out, self._walk(found[path], site))
        return result

    def _walk(self, node: Any, site: Site) -> Any:
        if isinstance(node, np.ndarray) or is_tensor(node):
            return self._change(node, site)
        if isinstance(node, Ragged):
            inner = site._replace(batched=True, offsets=node.offsets)
            return node.with_values(self._change(node.values, inner))
        if isinstance(node, Mapping | tuple):
            parts = {
                key: self._walk(x, site._replace(path=(*site.path, key), named=(*site.named, key)))
                for key, x in naming.children(node).items()
            }
            return naming.rebuild(node, parts)
        array = plain_array(node)
        if array is None:
            raise TypeError(
                f"{type(self).__name__} takes arrays, but trace {label(site.path)} is "
                f"{reprlib.repr(node)}."
            )
        return self._change(array, site)


def is_known(stage: Stage) -> bool:
    """Whether `stage` is one of this package's transforms, and no subclass of one."""
    return Transform._known.get(type(stage).__name__) is type(stage)


def check_stage(name: str, stage: Any) -> Stage:
    if isinstance(stage, type) or not callable(stage):
        raise TypeError(f"{name} must be a function of a batch, but got {stage!r}.")
    if type(stage).__module__ == f"{__package__}.module":  # which cannot be imported without torch
        raise TypeError(
            f"{name} must be the transform itself, not its as_module(), which would neither learn "
            f"from pushes nor be saved. Pass {stage.transform!r}."
        )
    return stage


def describe(stage: Stage) -> str:
    return getattr(stage, "__qualname__", None) or repr(stage)


def run(stage: Stage, batch: Any, mode: Mode) -> Any:
    """Apply a transform or a plain function."""
    if mode is TRAINING:
        return stage(batch)
    if isinstance(stage, Transform):
        if any(type(stage).__call__ is kind.__call__ for kind in Transform._known.values()):
            return stage._run(batch, mode)
        if stage.random and not mode.random:  # otherwise its own `__call__` is a plain function
            return batch
    if mode.partial and isinstance(batch, Batch):
        return call_on_steps(stage, describe(stage), batch, mode.live)
    return stage(batch)


def check_fields(what: str, data: Any, *fields: str) -> None:
    """Refuse `data` unless it is a dict of exactly these fields."""
    if not isinstance(data, Mapping):
        raise TypeError(f"{what} must be a dict, but got {reprlib.repr(data)}.")
    if set(data) != set(fields):
        raise ValueError(f"{what} must have {list(fields)}, but has {reprlib.repr(list(data))}.")
