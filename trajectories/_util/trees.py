"""Walking nested values. Mappings and tuples are branches, and anything else is a leaf."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

Path = tuple[str | int, ...]


class Kept:
    """A mapping that is rebuilt as its own class. Others become dicts."""

    __slots__ = ()


def is_branch(path: Path, node: Any) -> bool:
    return type(node) is not np.ndarray and isinstance(node, (dict, tuple, Mapping))


def children(node: Any) -> Mapping[Any, Any]:
    """The parts of a mapping, a tuple or a list, by name or place. Anything else has none."""
    if isinstance(node, (dict, Mapping)):
        return node
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return {}


def rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    """A branch like `node`, with other `parts`."""
    kind: Any = type(node)
    if isinstance(node, (dict, Mapping)):
        return kind(parts) if isinstance(node, Kept) else parts
    if hasattr(node, "_fields"):
        return kind(*parts.values())
    return list(parts.values()) if isinstance(node, list) else tuple(parts.values())


def plain(node: Any, parts: dict[Any, Any]) -> Any:
    """A branch like `node`, as a dict or a tuple of no subclass."""
    return parts if isinstance(node, Mapping) else tuple(parts.values())


def walk(
    function: Callable[[Path, Any], Any],
    tree: Any,
    path: Path = (),
    opens: Callable[[Path, Any], bool] = is_branch,
    build: Callable[[Any, dict[Any, Any]], Any] = rebuild,
) -> Any:
    """`tree` with `function(path, leaf)` for each leaf, in order. `opens` says what is a branch."""
    if not opens(path, tree):
        return function(path, tree)
    parts = children(tree).items()
    return build(tree, {key: walk(function, x, (*path, key), opens, build) for key, x in parts})


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not is_branch((), tree):
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, x) for key, x in children(tree).items()})


def indexed(tree: Any, index: Any) -> Any:
    """`tree` with `leaf[index]` for each leaf."""
    return walk(lambda _, leaf: leaf[index], tree)


def part_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def leaves(tree: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Each leaf of `tree` with its path, in order."""
    if not is_branch(path, tree):
        return [(path, tree)]
    return [pair for key, x in children(tree).items() for pair in leaves(x, (*path, key))]


def nester(tree: Any) -> Callable[[Iterator[Any]], Any]:
    """A quick function that makes dicts and tuples like `tree` from an iterator of its leaves."""

    def build(node: Any, parts: dict[Any, Any]) -> Any:
        names, makers = list(parts), list(parts.values())
        if isinstance(node, tuple):
            return lambda items: tuple([make(items) for make in makers])
        if all(make is next for make in makers):
            return lambda items: dict(zip(names, items))  # noqa: B905
        return lambda items: {name: make(items) for name, make in parts.items()}

    return walk(lambda *_: next, tree, build=build)


def label(path: Path) -> str:
    """A path as errors show it: `'state'` or `'state'['pixels']`."""
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
