"""A trajectory's sampler, controller and transform as plain JSON data, and back.

Only the package's own classes are rebuilt. The user's own are passed to `load` again, and get
their state back if they have `state_dict` and `load_state_dict`.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from . import checks
from .controllers import (
    AsyncInsertSampleRatioController,
    Controller,
    EpisodeSampleRatioController,
    InsertSampleRatioController,
)
from .samplers.base import WindowSampler
from .samplers.combined import MetaSampler, MultiBatchSampler
from .samplers.episodes import EpisodesSampler
from .samplers.multistep import MultiStepSampler
from .samplers.nstep import NStepBatchSampler
from .samplers.single import BatchSampler
from .transforms.base import Transform, describe

_SAMPLERS = {
    kind.__name__: kind
    for kind in (BatchSampler, NStepBatchSampler, MultiStepSampler, EpisodesSampler)
}
_CONTROLLERS = {
    kind.__name__: kind
    for kind in (
        InsertSampleRatioController,
        EpisodeSampleRatioController,
        AsyncInsertSampleRatioController,
    )
}


def describe_controller(controller: Controller) -> dict[str, Any]:
    if type(controller) not in _CONTROLLERS.values():
        raise TypeError(f"only {list(_CONTROLLERS)} can be saved, but got {controller!r}.")
    arguments = controller._arguments()
    if type(controller.ratio) not in (int, float):
        arguments["ratio"] = controller._fraction
    counts = {"inserted": controller.inserted, "sampled": controller.sampled}
    return {"class": type(controller).__name__, "arguments": arguments} | counts


def build_controller(saved: Any) -> Controller:
    arguments = dict(saved["arguments"])
    if isinstance(arguments["ratio"], list):
        numerator, denominator = arguments["ratio"]
        arguments["ratio"] = Fraction(numerator, denominator)
    controller = _CONTROLLERS[saved["class"]](**arguments)
    controller.inserted = checks.integer("inserted", saved["inserted"], least=0)
    controller.sampled = checks.integer("sampled", saved["sampled"], least=0)
    return controller


def describe_sampler(sampler: Any) -> dict[str, Any]:
    """Each distinct sampler once, inner ones first; the outer ones refer to them by index."""
    members = _members(sampler)
    index = {id(member): i for i, member in enumerate(members)}
    configs: list[Any] = []
    for member in members:
        if type(member) is MetaSampler:
            arguments: Any = {name: index[id(each)] for name, each in member.samplers.items()}
        elif type(member) is MultiBatchSampler:
            arguments = {"sampler": index[id(member.sampler)], "count": member.count}
        elif type(member) in _SAMPLERS.values():
            arguments = member._arguments()
        else:
            return {"yours": type(member).__qualname__, "state": list(map(_state_of, members))}
        configs.append({"class": type(member).__name__, "arguments": arguments})
    return {"config": configs, "state": list(map(_state_of, members))}


def build_sampler(saved: Any, given: Any) -> Any:
    if given is None:
        _refuse_if_yours(saved, "sampler")
        built: list[Any] = []
        for config in saved["config"]:
            kind, arguments = config["class"], config["arguments"]
            if kind == "MetaSampler":
                built.append(MetaSampler(**{name: built[i] for name, i in arguments.items()}))
            elif kind == "MultiBatchSampler":
                built.append(MultiBatchSampler(built[arguments["sampler"]], arguments["count"]))
            else:
                built.append(_SAMPLERS[kind](**arguments))
        given = built[-1]
    members, states = _members(given), saved["state"]
    if len(members) != len(states):
        raise ValueError(f"it holds {len(states)} samplers, but {given!r} has {len(members)}.")
    for member, state in zip(members, states, strict=True):
        if isinstance(member, WindowSampler):
            member._random[0] = checks.integer("a sampler's state", state, least=0, most=2**64 - 1)
        elif state is not None:
            member.load_state_dict(state)
    return given


def describe_transform(transform: Any) -> dict[str, Any]:
    if not isinstance(transform, Transform):
        return {"config": None} if transform is None else {"yours": describe(transform)}
    try:
        return {"config": transform.get_config(), "state": transform.state_dict()}
    except TypeError:
        return {"yours": repr(transform), "state": transform.state_dict()}


def build_transform(saved: Any, given: Any) -> Any:
    if given is None:
        _refuse_if_yours(saved, "transform")
        try:
            given = None if saved["config"] is None else Transform.from_config(saved["config"])
        except ValueError as error:  # such as a device that this machine lacks
            raise ValueError(f"{error} You can pass another: load(path, transform=...).") from None
    if "state" in saved:
        if not isinstance(given, Transform):
            raise ValueError(f"it holds the state of a Transform, but got {given!r} for it.")
        given.load_state_dict(saved["state"])
    return given


def _members(sampler: Any) -> list[Any]:
    seen: set[int] = set()

    def walk(outer: Any) -> Iterator[Any]:
        if id(outer) not in seen:
            seen.add(id(outer))
            if isinstance(outer, MetaSampler):
                for inner in outer.samplers.values():
                    yield from walk(inner)
            elif isinstance(outer, MultiBatchSampler):
                yield from walk(outer.sampler)
            yield outer

    return list(walk(sampler))


def _state_of(part: Any) -> Any:
    if isinstance(part, WindowSampler):
        return int(part._random[0])
    return part.state_dict() if hasattr(part, "state_dict") else None


def _refuse_if_yours(saved: Any, part: str) -> None:
    if "yours" in saved:
        raise ValueError(
            f"its {part} holds your own code, which is not saved ({saved['yours']!s:.300}). "
            f"Pass it again: load(path, {part}=...)."
        )
