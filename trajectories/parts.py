"""A trajectory's sampler, controller and transform as plain JSON data, and back.

Only the package's own classes are rebuilt. The user's own are passed to `load` again, and get
their state back if they have `state_dict` and `load_state_dict`.
"""

import functools
import inspect
import json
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
from .samplers.combined import MetaSampler, MultiBatchSampler, inner_of, members_of
from .samplers.episodes import EpisodesSampler
from .samplers.multistep import MultiStepSampler
from .samplers.nstep import NStepBatchSampler
from .samplers.single import BatchSampler
from .transforms.base import Transform, describe

_SAMPLERS = {
    kind.__name__: kind
    for kind in (BatchSampler, NStepBatchSampler, MultiStepSampler, EpisodesSampler)
}
_SETTABLE = ("n", "gamma", "batch_size", "count")
_CONTROLLERS = {
    kind.__name__: kind
    for kind in (
        InsertSampleRatioController,
        EpisodeSampleRatioController,
        AsyncInsertSampleRatioController,
    )
}


class NeedsPart(Exception):
    """The checkpoint is sound, but `load` was not given the part that it needs."""


def describe_controller(controller: Controller) -> dict[str, Any]:
    if type(controller) not in _CONTROLLERS.values():
        raise TypeError(f"only {list(_CONTROLLERS)} can be saved, but got {controller!r}.")
    saved = {"type": type(controller).__name__} | controller._arguments()
    if type(controller.ratio) not in (int, float):
        saved["ratio"] = controller._fraction
    return saved | {"inserted": controller.inserted, "sampled": controller.sampled}


def build_controller(saved: Any) -> Controller:
    arguments = {k: v for k, v in saved.items() if k not in ("type", "inserted", "sampled")}
    if isinstance(arguments["ratio"], list):
        numerator, denominator = arguments["ratio"]
        arguments["ratio"] = Fraction(numerator, denominator)
    controller = _CONTROLLERS[saved["type"]](**arguments)
    controller.inserted = checks.integer("inserted", saved["inserted"], least=0)
    controller.sampled = checks.integer("sampled", saved["sampled"], least=0)
    return controller


def describe_sampler(sampler: Any) -> list[dict[str, Any]]:
    """A record for each distinct sampler, the outermost first. They refer to others by index."""
    members = members_of(sampler)
    index = {id(member): i for i, member in enumerate(members)}
    records = []
    for member in members:
        kind = type(member)
        ours = kind in (*_SAMPLERS.values(), MetaSampler, MultiBatchSampler)
        record: dict[str, Any] = {"type" if ours else "yours": kind.__name__}
        record["inner"] = {name: index[id(inner)] for name, inner in inner_of(member).items()}
        if isinstance(member, WindowSampler):
            names = inspect.signature(kind).parameters if ours else _SETTABLE
            record["arguments"] = {x: getattr(member, x) for x in names if hasattr(member, x)}
            record["random"] = str(member._random[0])
        elif isinstance(member, MultiBatchSampler):
            record["arguments"] = {"count": member.count}
        if hasattr(member, "state_dict"):
            record["state"] = _as_json(member, member.state_dict())
        records.append(record)
    return records


def build_sampler(records: Any, given: Any) -> Any:
    yours = [record["yours"] for record in records if "yours" in record]
    if given is not None:
        return _restore(records, 0, given) if yours else given
    if yours:
        raise NeedsPart(_pass_again("sampler", ", ".join(yours)))

    @functools.cache
    def build(index: int) -> Any:
        record = records[index]
        inner = {name: build(i) for name, i in record["inner"].items()}
        if record["type"] == "MetaSampler":
            return MetaSampler(**inner)
        kind = MultiBatchSampler if inner else _SAMPLERS[record["type"]]
        return _load_random(kind(**inner, **record["arguments"]), record)

    return build(0)


def _restore(records: Any, index: int, sampler: Any) -> Any:
    """Give a sampler that was passed again, and those in it, what was saved of them."""
    record, inner = records[index], inner_of(sampler)
    kind = record.get("type") or record["yours"]
    if type(sampler).__name__ != kind or inner.keys() != record["inner"].keys():
        holding = f" of {list(record['inner'])}" if record["inner"] else ""
        raise NeedsPart(f"it was saved with a {kind}{holding}, but got {sampler!r}.")
    for name, value in record.get("arguments", {}).items():
        if name in _SETTABLE:
            setattr(sampler, name, value)
    if "state" in record:
        sampler.load_state_dict(record["state"])
    for name, each in inner.items():
        _restore(records, record["inner"][name], each)
    return _load_random(sampler, record)


def _load_random(sampler: Any, record: Any) -> Any:
    if isinstance(sampler, WindowSampler):
        sampler._random[0] = checks.integer("random", int(record["random"]), 0, 2**64 - 1)
    return sampler


def describe_transform(transform: Any) -> dict[str, Any]:
    if not isinstance(transform, Transform):
        return {"config": None} if transform is None else {"yours": describe(transform)}
    state = _as_json(transform, transform.state_dict())
    try:
        return {"config": transform.get_config(), "state": state}
    except TypeError:
        return {"yours": repr(transform), "state": state}


def build_transform(saved: Any, given: Any) -> Any:
    if given is None:
        if "yours" in saved:
            raise NeedsPart(_pass_again("transform", saved["yours"]))
        if saved["config"] is None:
            return None
        try:
            transform = Transform.from_config(saved["config"])
        except ValueError as error:  # such as a device that this machine lacks
            raise ValueError(f"{error} You can pass another: load(path, transform=...).") from None
        transform.load_state_dict(saved["state"])
        return transform
    if "state" in saved:
        try:
            given.load_state_dict(saved["state"])
        except (ValueError, TypeError, AttributeError) as error:
            was = saved.get("yours") or saved["config"]
            raise NeedsPart(
                f"it was saved with {was}, whose state does not fit {given}: {error}"
            ) from None
    return given


def _as_json(owner: Any, state: Any) -> Any:
    try:
        return json.loads(json.dumps(state))
    except TypeError as error:
        raise TypeError(
            f"the state_dict() of {owner!r} must be plain JSON data: {error}."
        ) from None


def _pass_again(part: str, what: Any) -> str:
    return (
        f"its {part} holds your own code, which is not saved ({what!s:.300}). "
        f"Pass it again: load(path, {part}=...). For the steps alone, pass traces_only=True."
    )
