"""Finding and replacing the parts of a batch that a transform names."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from .._util.trees import Path, children, label, rebuild
from ..batch import Batch
from ..errors import SchemaError
from ..traces.storage.schema import twin_path

#: One name, or a list of names and nested paths. An integer is a place in a tuple.
Names = str | int | Sequence[str | int | Sequence[str | int]] | None

#: Each trace to read, twins included, with where to write it and the name that it goes by.
Routes = tuple[tuple[Path, Path, Path], ...]

MISSING: Any = object()


def check_paths(argument: str, names: Any) -> tuple[Path, ...]:
    """`names` as paths."""
    items = names if isinstance(names, list | tuple) else [names]
    paths = tuple(tuple(x) if isinstance(x, list | tuple) else (x,) for x in items)
    keys = [key for path in paths for key in path]
    if not (paths and all(paths) and all(isinstance(k, str) or type(k) is int for k in keys)):
        raise TypeError(
            f"{argument} must be a trace name, or a list of names and of tuples that are nested "
            f"paths, but got {names!r}."
        )
    if len(set(paths)) < len(paths):
        raise ValueError(f"{argument} must not repeat a name, but got {names!r}.")
    return paths


def spell(paths: Sequence[Path] | None) -> list[Any] | None:
    """`paths` as JSON data that `check_paths` reads back."""
    return None if paths is None else [path[0] if len(path) == 1 else list(path) for path in paths]


@functools.lru_cache(256)
def routes(names: tuple[Path, ...] | None, out_names: tuple[Path, ...] | None) -> Routes:
    paths = names or (("state",),)
    pairs = list(zip(paths, out_names or paths, strict=True))
    moves = {path: (out, path) for path, out in pairs}
    for path, out in pairs:
        later = twin_path(path)
        later_out = moves[later][0] if later in moves else twin_path(out)
        moves[later] = later_out, path
    return tuple((path, *rest) for path, rest in moves.items())


@functools.lru_cache(256)
def without_twins(names: tuple[Path, ...] | None) -> Routes:
    return tuple((path, path, path) for path, _, named in routes(names, None) if path == named)


def find(tree: Any, path: Path) -> Any:
    """What `path` leads to, or `MISSING`."""
    for key in path:
        parts = {} if isinstance(tree, list) else _parts(tree)
        if key not in parts:
            return MISSING
        tree = parts[key]
    return tree


def check_absent(batch: Any, path: Path, unsampled: bool, live: bool) -> None:
    """Refuse a `path` that leads nowhere, and list the names that there are.

    Its twin will do in its place. Steps that were not sampled may lack a trace that batches have,
    unless the name seems to be meant for a part of a live observation.
    """
    in_state = find(batch, ("state", *path)) is not MISSING
    misnamed = live and in_state and path[0] not in ("action", "reward")
    if unsampled and not misnamed and path[0] not in children(batch):
        return
    if find(batch, twin_path(path)) is not MISSING:
        return
    known = path[:-1]
    while find(batch, known) is MISSING:
        known = known[:-1]
    holder = f"trace {label(known)}" if known else "the batch"
    names = ", ".join(map(repr, children(find(batch, known)))) or "no parts"
    message = f"there is no trace {label(path)}: {holder} has {names}."
    if in_state:
        message += f" For that part of 'state', pass names={[('state', *path)]}."
    raise SchemaError(message)


def replace(tree: Any, path: Path, value: Any) -> Any:
    """A copy of `tree` with `value` at `path`. A mapping can gain a name, and a tuple an end."""
    if not path:
        return value
    if type(tree) is Batch and len(path) == 1:
        return Batch(vars(tree) | {path[0]: value})
    key, parts = path[0], dict(_parts(tree))
    appends = type(tree) is tuple and key == len(tree)
    if not (isinstance(tree, Mapping) or key in parts or appends):
        raise SchemaError(f"out_names cannot add {key!r} to a {type(tree).__name__}.")
    parts[key] = replace(parts.get(key, {}), path[1:], value)
    return rebuild(tree, parts)


def offsets_mask(batch: Any, path: Path) -> Any:
    """The part of an `OffsetSampler`'s `valid` that covers `path`, or `MISSING`."""
    masks = children(batch).get("valid")
    if not isinstance(masks, dict):
        return MISSING
    for key in path:
        masks = children(masks).get(key, MISSING) if children(masks) else masks
    return masks


def replace_mask(batch: Any, path: Path, mask: Any) -> Any:
    """`batch` with `mask` in its `valid`, unless one there covers `path` already."""
    covered = offsets_mask(batch, path[:-1]) if path[1:] else MISSING
    if covered is MISSING or children(covered):
        return replace(batch, ("valid", *path), mask)
    return batch


def is_group(value: Any) -> bool:
    """Whether `value` is several batches, as from `MultiBatchSampler` or `MetaSampler`."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(x, Mapping) or is_group(x) for x in value)
    if isinstance(value, dict):
        return bool(value) and all(isinstance(x, Batch) or is_group(x) for x in value.values())
    return False


def batches_in(value: Any) -> list[Any]:
    """The batches of a group, or `value` alone."""
    if not is_group(value):
        return [value]
    return [batch for member in children(value).values() for batch in batches_in(member)]


def _parts(node: Any) -> Mapping[Any, Any]:
    return vars(node) if type(node) is Batch else children(node)
