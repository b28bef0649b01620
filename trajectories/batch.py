"""What a sampler returns, and joining several into one."""

import importlib
import sys
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ._util.arrays import Array, is_tensor, is_text, library, like
from ._util.trees import Kept, Path, children, label, leaves, map_leaves, rebuild
from .errors import SchemaError
from .ragged import Ragged, join_offsets, pad, padded_layout, pin, trusted

#: Joined offsets by the ids of their pieces, so that traces that shared theirs still do.
JoinedOffsets = dict[tuple[int, ...], Array]
_BRANCHES = (dict, tuple, list, Mapping)

_CURES = {
    "discount": " NStepBatchSampler gives one, also with n=1. For single steps it is "
    "gamma * ~batch.terminated.",
    "weight": " CircularPrioritizedTraces give one.",
}


class MissingKey(KeyError):
    """A batch was asked for a trace that it lacks, with `[]`."""


class MissingAttribute(AttributeError):
    """A batch was asked for a trace that it lacks, as an attribute."""


class Batch(Kept, Mapping[str, Any]):
    """A read-only mapping from trace names to arrays, with attribute access.

    `batch.reward` is `batch["reward"]`. The arrays are the batch's own: while you hold one, or
    any view or tensor of it, no push or sample changes it. `Batch(batch, reward=r)` makes a
    batch with one trace added or replaced.
    """

    # The traces are the instance's attributes, which makes both kinds of access fast.

    def __init__(self, traces: Any = (), /, **more: Any) -> None:
        self.__dict__.update(traces)
        if more:
            self.__dict__.update(more)
        if len(sys.modules) != _modules_seen:
            _register_pytrees()

    def __getitem__(self, name: str) -> Any:
        try:
            return self.__dict__[name]
        except KeyError:
            raise MissingKey(self.__missing(name)) from None
        except TypeError:
            raise TypeError("a Batch takes a trace's name. Index each of its arrays.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __contains__(self, name: object) -> bool:
        return name in self.__dict__

    def items(self) -> ItemsView[str, Any]:
        """Each name with its trace."""
        return self.__dict__.items()

    def __getattr__(self, name: str) -> Any:
        raise MissingAttribute(self.__missing(name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Batch is read-only. Make a new one: Batch(batch, {name}=...).")

    def __missing(self, name: str) -> str:
        known, cure = ", ".join(map(repr, self.__dict__)), _CURES.get(name, "")
        return f"this batch has no {name!r}. It has {known}.{cure}"

    def __repr__(self) -> str:
        described = (f"{name}={map_leaves(_Summary, value)!r}" for name, value in self.items())
        return f"Batch({', '.join(described)})"

    def padded(self, length: int | None = None, fill: float = 0) -> tuple["Batch", Array]:
        """A batch with every ragged trace padded as by `Ragged.padded`, and the mask.

        A trace that cannot hold `fill`, such as a flag for -1, is padded with 0.
        """
        layouts: list[tuple[Array, Array, Array]] = []  # offsets, with their mask and places

        def padded(leaf: Any) -> Any:
            if not isinstance(leaf, Ragged):
                return leaf
            if not layouts or leaf.offsets is not layouts[-1][0]:
                layouts.append((leaf.offsets, *padded_layout(leaf, length)))
            return pad(leaf.values, *layouts[-1][1:], fill)

        traces = map_leaves(padded, self.__dict__)
        if not layouts:
            raise TypeError("this batch has no ragged traces to pad. MultiStepSampler gives those.")
        masks = [mask for _, mask, _ in layouts]
        tensors = [mask for mask in masks if is_tensor(mask)]  # that of text stays numpy
        return type(self)(traces), (tensors or masks)[-1]

    def pin_memory(self) -> "Batch":
        """The same traces as tensors in pinned memory, as a `DataLoader` asks for them."""
        offsets: dict[int, Any] = {}
        return map_leaves(lambda leaf: pin(leaf, offsets), self)


class _Summary:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        value = self.value
        return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)


def concatenate(batches: Iterable[Mapping[str, Any]]) -> Batch:
    """One batch with the samples of all, in order: dense or ragged, arrays or tensors.

    It leaves out `key` and `step_key`, which mean something to one buffer only. A missing `weight`
    counts as 1, and text gets the widest dtype. Any other difference in names, shapes or dtypes is
    a `SchemaError`. The batches of `MetaSampler`s are joined name by name.
    """
    listed: list[Any] = list(batches)
    for batch in listed or [None]:
        if not isinstance(batch, Mapping):
            raise TypeError(f"concatenate takes a list of batches, but got {batches!r:.200}.")
    return _join([Batch(batch.items()) for batch in listed], (), {})


def _join(nodes: list[Any], path: Path, offsets: JoinedOffsets) -> Any:
    """One trace of all batches, end to end."""
    first, forms = nodes[0], [_form(node, path) for node in nodes]
    for index, form in enumerate(forms):
        if form != forms[0]:
            one, other = (" ".join(map(str, words)) for words in (forms[0], form))
            raise SchemaError(
                f"trace {label(path)} is {one} in batch 0, but {other} in batch {index}. Cast or "
                "ToDevice may help."
            )
    if isinstance(first, Ragged):
        key = tuple(id(node.offsets) for node in nodes)
        if key not in offsets:
            offsets[key] = join_offsets([node.offsets for node in nodes])
        return trusted(_join([node.values for node in nodes], path, offsets), offsets[key])
    if not isinstance(first, _BRANCHES):
        return library(first).concatenate(nodes)
    trees = _joinable(nodes) if isinstance(first, Batch) else [children(node) for node in nodes]
    for index, tree in enumerate(trees):
        for name in tree.keys() ^ trees[0].keys():
            has, lacks = (index, 0) if name in tree else (0, index)
            raise SchemaError(
                f"batch {has} has trace {label((*path, name))}, but batch {lacks} does not."
            )
    parts = {name: _join([x[name] for x in trees], (*path, name), offsets) for name in trees[0]}
    return rebuild(first, parts)


def _joinable(batches: list[Any]) -> list[Any]:
    """Without keys, and each with a `weight` if any has one. A branch so named is a sampler's."""
    trees = [
        {k: x for k, x in batch.items() if k not in ("key", "step_key") or isinstance(x, _BRANCHES)}
        for batch in batches
    ]
    weights = [x["weight"] for x in trees if not isinstance(x.get("weight", {}), _BRANCHES)]
    for tree in trees:
        if weights and tree and "weight" not in tree:
            ones = library(weights[0]).ones(len(leaves(tree)[0][1]), dtype=weights[0].dtype)
            tree["weight"] = like(ones, weights[0])
    return trees


def _form(node: Any, path: Path) -> tuple[Any, ...]:
    """All that must be the same, as words and the values between them."""
    array = node.values if isinstance(node, Ragged) else node
    if not ((isinstance(array, np.ndarray) or is_tensor(array)) and array.ndim):
        if isinstance(node, _BRANCHES):
            return ("nested",)
        raise SchemaError(f"trace {label(path)} has no axis to join along: it is {node!r:.200}.")
    ragged = () if array is node else ("ragged",)
    dtype = "text" if is_text(array) and array.dtype.kind == "U" else array.dtype
    device = ("on", array.device) if is_tensor(array) else ()
    return (*ragged, dtype, "with samples of shape", tuple(array.shape[1:]), *device)


def _register_with_torch() -> None:
    pytree = importlib.import_module("torch.utils._pytree")
    pytree.register_pytree_node(
        Batch,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, names: Batch(dict(zip(names, values, strict=True))),
        serialized_type_name="trajectories.Batch",
        flatten_with_keys_fn=lambda batch: (
            [(pytree.MappingKey(name), value) for name, value in batch.items()],
            list(batch),
        ),
    )
    pytree.register_pytree_node(
        Ragged,
        lambda ragged: ([ragged.values, ragged.offsets], None),
        lambda parts, _: trusted(*parts),
        serialized_type_name="trajectories.Ragged",
        flatten_with_keys_fn=lambda ragged: (
            [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in _PARTS],
            None,
        ),
    )


def _register_with_jax() -> None:
    pytree = importlib.import_module("jax.tree_util")  # so that type checkers need not read JAX
    pytree.register_pytree_with_keys(
        Batch,
        lambda batch: ([(pytree.DictKey(name), x) for name, x in batch.items()], tuple(batch)),
        lambda names, values: Batch(zip(names, values, strict=True)),
        lambda batch: (vars(batch).values(), tuple(batch)),
    )
    pytree.register_pytree_with_keys(
        Ragged,
        lambda ragged: ([(pytree.GetAttrKey(x), getattr(ragged, x)) for x in _PARTS], None),
        lambda _, parts: trusted(*parts),
    )


_PARTS = ("values", "offsets")
_unregistered = {"torch": _register_with_torch, "jax": _register_with_jax}


_modules_seen = 0  # how many there were at the last look


def _register_pytrees() -> None:
    """Make `Batch` and `Ragged` pytrees of torch and of JAX, once the user has imported those."""
    global _modules_seen
    count = len(sys.modules)
    for name in list(_unregistered):
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # which waits, if another thread is still importing it
            if register := _unregistered.pop(name, None):
                register()
    _modules_seen = count


_register_pytrees()
