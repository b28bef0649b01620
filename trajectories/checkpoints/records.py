"""A trajectory's sampler, controller and transform as plain JSON data, and back.

Only the package's own classes are rebuilt. The user's own are passed to `load` again, and get
their state back if they have `state_dict` and `load_state_dict`.
"""

import functools
import json
from fractions import Fraction
from typing import Any

from .._util.parts import BUILT_IN, Part, inner_of, is_built_in, members_of, title_of


class NeedsPart(Exception):
    """The checkpoint is sound, but `load` was not given the part that it needs."""


def controller_record(controller: Any) -> dict[str, Any]:
    if not is_built_in(controller):
        raise TypeError(f"only this package's controllers can be saved, but got {controller!r}.")
    saved = {"type": type(controller).__name__} | controller.part_arguments()
    if not isinstance(controller.ratio, int | float):
        saved["ratio"] = Fraction(str(controller.ratio)).as_integer_ratio()
    return saved | controller.part_state()


def build_controller(saved: Any) -> Any:
    others = ("type", "inserted", "sampled", "carried")
    arguments = {k: v for k, v in saved.items() if k not in others}
    if isinstance(arguments["ratio"], list):
        numerator, denominator = arguments["ratio"]
        arguments["ratio"] = Fraction(numerator, denominator)
    controller = BUILT_IN[saved["type"]](**arguments)
    controller.load_part_state(saved)
    return controller


def sampler_records(sampler: Any) -> list[dict[str, Any]]:
    """A record for each distinct sampler, the outermost first. They refer to others by index."""
    members = members_of(sampler)
    index = {id(member): i for i, member in enumerate(members)}
    records = []
    for member in members:
        record: dict[str, Any] = {"type" if is_built_in(member) else "yours": type(member).__name__}
        record["inner"] = {name: index[id(inner)] for name, inner in inner_of(member).items()}
        if isinstance(member, Part):
            record |= {"arguments": member.part_arguments()} | member.part_state()
        if hasattr(member, "state_dict"):
            record["state"] = _state_of(member)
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
        sampler = BUILT_IN[record["type"]](**inner, **record.get("arguments", {}))
        sampler.load_part_state(record)
        return sampler

    return build(0)


def _restore(records: Any, index: int, sampler: Any) -> Any:
    """Give a sampler that was passed again, and those in it, what was saved of them."""
    record, inner = records[index], inner_of(sampler)
    kind = record.get("type") or record["yours"]
    if type(sampler).__name__ != kind or inner.keys() != record["inner"].keys():
        holding = f" of {list(record['inner'])}" if record["inner"] else ""
        raise NeedsPart(f"it was saved with a {kind}{holding}, but got {sampler!r}.")
    if isinstance(sampler, Part):
        sampler.load_part_state(record)
    if "state" in record:
        sampler.load_state_dict(record["state"])
    for name, each in inner.items():
        _restore(records, record["inner"][name], each)
    return sampler


def transform_record(transform: Any) -> dict[str, Any]:
    if not isinstance(transform, Part):
        return {"config": None} if transform is None else {"yours": title_of(transform)}
    state = _state_of(transform)
    try:
        return {"config": transform.get_config(), "state": state}  # type: ignore[attr-defined]
    except TypeError:
        return {"yours": repr(transform), "state": state}


def build_transform(saved: Any, given: Any, base: Any) -> Any:
    if given is None:
        if "yours" in saved:
            raise NeedsPart(_pass_again("transform", saved["yours"]))
        if saved["config"] is None:
            return None
        try:
            transform = base.from_config(saved["config"])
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


def _state_of(owner: Any) -> Any:
    state = owner.state_dict()
    try:
        return state if all(map(is_built_in, members_of(owner))) else json.loads(json.dumps(state))
    except TypeError as error:
        raise TypeError(
            f"the state_dict() of {owner!r} must be plain JSON data: {error}."
        ) from None


def _pass_again(part: str, what: Any) -> str:
    return (
        f"its {part} holds your own code, which is not saved ({what!s:.300}). "
        f"Pass it again: load(path, {part}=...). For the steps alone, pass traces_only=True."
    )
