"""What all transforms share: finding the named arrays, configuration and state."""

import enum
import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from .._util.arrays import Array, is_tensor, is_text
from .._util.parts import BUILT_IN, KnownAttributes, Part, is_built_in, show, title_of
from .._util.trees import Path, children, is_branch, label, map_leaves, rebuild
from ..batch import Batch, MissingAttribute, MissingKey
from ..errors import SchemaError
from ..ragged import Ragged
from ..traces.storage.schema import BATCH_FIELDS
from . import naming
from .naming import MISSING, Names, Routes
from .values import plain_array

Stage = Callable[[Any], Any]
_OURS = f"{__package__}."

#: It grows whenever a `Compose` gains a stage, for those who have worked something out about one.
revision = [0]


class Mode(enum.IntEnum):
    """What a pipeline is run on. Each is further from a training batch than the one before."""

    FRESH = 0  # a training batch that nothing else holds, so that its arrays may be written over
    TRAINING = 1
    EVALUATION = 2  # from here on, nothing is random
    STEPS = 3  # to learn from; from here on, traces of a sampled batch may be missing
    LIVE = 4  # one observation; from here on, there is no batch axis
    BOUNDS = 5  # a space's example or bounds, which a `Cast` clips rather than refuses


FRESH, TRAINING, EVALUATION, STEPS, LIVE, BOUNDS = Mode


class Origin(NamedTuple):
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
    #: All that came with it.
    batch: Any = None
    #: Where that batch lies among those of a combined sampler.
    member: Path = ()


Change = Callable[[Array, Origin], Array]


class Transform(KnownAttributes, Part):
    """A callable from a batch to a new batch. Its input is never changed.

    It takes a `Batch`, a dict, a tuple, a bare array, or the lists and dicts of batches that
    combined samplers give; numpy or torch, dense or `Ragged`. Several threads may call it at once.

    For one of your own, define `apply`, and for an augmentation set `random = True` on the class.

    A bare array stands for whatever is named. An unknown name is an error for a batch.
    `observation` skips it, as a trace that only batches have, unless it names a part of the
    observation other than `action` or `reward`.

    Args:
        names: the traces to change: a name, or a list in which a tuple is a nested path. Naming
            `x` covers `next_x` too. The default is `state`.
        out_names: where to write the results, one for each name, leaving the originals in place.
            They cannot be `key`, `steps`, `discount` or `weight`.
    """

    random: ClassVar[bool] = False

    _names: tuple[Path, ...] | None = None
    _out_names: tuple[Path, ...] | None = None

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
        return self.run_in_mode(batch, TRAINING)

    def apply(self, array: Array) -> Array:
        """A new array in place of one that is named. A subclass defines it.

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
        """The policy's action as the environment takes it. See `ToDevice` and `Normalize`."""
        return action

    def update(self, steps: Any) -> None:
        """Let each `Normalize` that is not frozen learn from steps, as it does from pushes.

        Args:
            steps: traces, or a batch, dict or bare array with unstacked steps along axis 0. Of
                windows, sequences and offsets, it learns from each place that is `valid`.
        """

    def as_module(self) -> Any:
        """A `torch.nn.Module` that calls this transform, with randomness off in `eval()` mode."""
        from .module import TransformModule

        return TransformModule(self)

    def get_config(self) -> dict[str, Any]:
        """The class's name under "type", and the arguments by name, as plain JSON data."""
        if not is_built_in(self):
            raise TypeError(
                f"{type(self).__qualname__} has no config: only this package's transforms do."
            )
        return {"type": type(self).__name__, **self.part_arguments()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The transform that `get_config` described. Bad data raises ValueError or TypeError."""
        if not isinstance(config, Mapping):
            raise TypeError(f"a config must be a dict, but got {reprlib.repr(config)}.")
        known = {name: kind for name, kind in BUILT_IN.items() if issubclass(kind, cls)}
        arguments = dict(config)
        name = arguments.pop("type", None)
        if not isinstance(name, str) or name not in known:
            raise ValueError(
                f"a config's type must be one of {sorted(known)}, but got {reprlib.repr(name)}."
            )
        try:
            return known[name].from_arguments(arguments)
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
        arguments = self.part_arguments().items()
        return show(self, {k: v for k, v in arguments if repr(v) != repr(defaults[k].default)})

    def part_arguments(self) -> dict[str, Any]:
        """Each is kept under its name with an underscore."""
        names = inspect.signature(type(self)).parameters
        kept = {name: getattr(self, f"_{name}") for name in names if hasattr(self, f"_{name}")}
        return {k: naming.spell(v) if k in ("names", "out_names") else v for k, v in kept.items()}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def run_unrandom(self, batch: Any) -> Any:
        return run(self, batch, EVALUATION)

    def meet_sampler(self, sampler: Any) -> None:
        """Take note of a sampler whose batches a trajectory will bring."""

    def is_learning(self) -> bool:
        """Whether it learns from steps now. Then it has `study`, `taught` and `check_replaced`."""
        return False

    def leaves_host(self) -> bool:
        """Whether its results are on an accelerator."""
        return False

    def allocator(self) -> Callable[[int], Any] | None:
        """What gives the bytes that it would have a batch gathered into, as a first stage."""
        return None

    def send_ahead(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """`make()` on a prefetching thread. The result hands the learner this stage's input."""
        batch = make()
        return lambda: batch

    def run_in_mode(self, batch: Any, mode: Mode) -> Any:
        return self._map(self._change, batch, mode)

    def _change(self, array: Array, origin: Origin) -> Array:
        """`apply`, for the transforms that need to know where the array is from."""
        return array if self.random and origin.mode > TRAINING else self.apply(array)

    @property
    def _paths(self) -> tuple[Path, ...]:
        return self._names or (("state",),)

    def _map(
        self, change: Change, batch: Any, mode: Mode, routes: Routes = (), member: Path = ()
    ) -> Any:
        """`batch`, with `change` applied to each array that is named, or else that `routes` are."""
        routes = routes or naming.routes(self._names, self._out_names)
        if naming.is_group(batch):
            parts = children(batch).items()
            members = {k: self._map(change, x, mode, routes, (*member, k)) for k, x in parts}
            return rebuild(batch, members)
        if self._is_bare(batch):
            path, out, _ = routes[0]
            result = self._map(change, naming.replace({}, path, batch), mode, routes[:1])
            return naming.find(result, path) if out == path else result
        result, batched = batch, isinstance(batch, Batch) and mode < LIVE
        shared: dict[Any, Any] = {}
        for path, out, named in routes:
            trace = naming.find(batch, path)
            if trace is MISSING:
                if path == named:
                    naming.check_absent(batch, path, mode >= STEPS, mode >= LIVE)
                continue
            origin = Origin(path, named, batched, None, mode, shared, batch, member)
            changed = self._map_trace(change, trace, origin)
            if changed is trace and out == path and batched:  # a Batch is read-only: it can stay
                continue
            result = naming.replace(result, out, changed)
            if out != path and (mask := naming.offsets_mask(batch, path)) is not MISSING:
                result = naming.replace_mask(result, out, mask)
        return result

    def _is_bare(self, batch: Any) -> bool:
        """Whether `batch` has no names to pick from, and so is itself the thing named."""
        if isinstance(batch, tuple):
            return self._names is None and "state" not in children(batch)
        return not isinstance(batch, (Batch, Mapping))

    def _map_trace(self, change: Change, trace: Any, origin: Origin) -> Any:
        if isinstance(trace, np.ndarray) or is_tensor(trace):
            return change(trace, origin) if self._takes(trace, origin.mode) else trace
        if isinstance(trace, Ragged):
            origin = origin._replace(batched=True, offsets=trace.offsets)
            values = self._map_trace(change, trace.values, origin)
            return trace if values is trace.values else trace.with_values(values)
        if is_branch(origin.path, trace):
            parts = {}
            for key, part in children(trace).items():
                inner = origin._replace(path=(*origin.path, key), named=(*origin.named, key))
                parts[key] = self._map_trace(change, part, inner)
            return rebuild(trace, parts)
        if not self._takes(trace, origin.mode):
            return trace
        if (array := plain_array(trace)) is None:
            raise TypeError(
                f"{type(self).__name__} takes arrays, but trace {label(origin.path)} is "
                f"{reprlib.repr(trace)}."
            )
        return change(array, origin)

    def _takes(self, leaf: Any, mode: Mode) -> bool:
        """Whether a leaf is its business. Text is not."""
        return not (is_text(leaf) or (mode >= LIVE and type(leaf) is str))


class ArrayTransform(Transform):
    """One of the package's own, which needs to know where each array is from."""

    def apply(self, array: Array) -> Array:
        """The array as a batch would have it, if it were the first trace named."""
        path = self._paths[0]
        return self._change(array, Origin(path, path, False, None, TRAINING, {}))


def check_stage(name: str, stage: Any) -> Stage:
    if isinstance(stage, type) or not callable(stage):
        raise TypeError(f"{name} must be a function of a batch, but got {stage!r}.")
    if type(stage).__module__ == f"{__package__}.module":  # which cannot be imported without torch
        raise TypeError(
            f"{name} must be the transform itself, not its as_module(), which would neither learn "
            f"from pushes nor be saved. Pass {stage.transform!r}."
        )
    return stage


def run(stage: Stage, batch: Any, mode: Mode) -> Any:
    """Apply a transform, or a plain function, which is written for sampled batches."""
    if isinstance(stage, Transform):
        if not is_function(stage):
            return stage.run_in_mode(batch, mode)
        if stage.random and mode > TRAINING:
            return batch
    if mode < STEPS or not isinstance(batch, Batch):
        return stage(batch)
    if mode >= LIVE:  # it expects the twins
        batch = Batch(batch, **{f"next_{trace}": value for trace, value in batch.items()})
    try:
        result = stage(batch)
    except (MissingKey, MissingAttribute) as error:
        what = "a live observation" if mode >= LIVE else "pushed steps, for Normalize to learn from"
        raise SchemaError(
            f"{title_of(stage)} was given {what}, and {error.args[0]} Let it check first "
            "(`if name in batch`), or make it a Transform with names=."
        ) from error
    if not isinstance(result, Mapping):
        return result
    if mode >= LIVE:
        return Batch({name: x for name, x in result.items() if not name.startswith("next_")})
    return Batch(result)


def is_function(stage: Stage) -> bool:
    """Whether it is the user's own code for a whole batch, which may mix the steps in it."""
    return not (isinstance(stage, Transform) and type(stage).__call__.__module__.startswith(_OURS))


def as_step(observation: Any) -> Batch:
    """A batch whose `state` is `observation`, with Python's numbers typed as a push types them."""

    def typed(leaf: Any) -> Any:
        array = plain_array(leaf) if type(leaf) in (bool, int, float, list) else None
        if array is None and type(leaf) is list and leaf and all(type(x) is str for x in leaf):
            return np.array(leaf)
        return leaf if array is None else array[()]

    return Batch(state=map_leaves(typed, observation))


def as_observation(step: Any) -> Any:
    if not isinstance(step, Batch):
        return step
    traces = step.__dict__
    return traces["state"] if len(traces) == 1 and "state" in traces else dict(step)


def check_fields(what: str, data: Any, *fields: str) -> None:
    """Refuse `data` unless it is a dict of exactly these fields."""
    if not isinstance(data, Mapping):
        raise TypeError(f"{what} must be a dict, but got {reprlib.repr(data)}.")
    if set(data) != set(fields):
        raise ValueError(f"{what} must have {list(fields)}, but has {reprlib.repr(list(data))}.")
