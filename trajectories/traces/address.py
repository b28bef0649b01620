"""Addressing steps and episodes by key: finding them, writing values back, and dropping them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import spread
from .._util.trees import Path, children, leaves
from ..batch import Batch
from ..errors import SchemaError
from ..kernels import address, episodes
from ..kernels.tables import FIRST, OPEN, WRITES, Ring, make_windows
from .reading.plans import FoldedPlan, Request
from .reading.reader import Reader
from .storage.device import is_resident
from .storage.index import rows_at
from .storage.memory import PIECE_BYTES
from .storage.schema import FLAGS, Trace
from .storage.store import Store
from .writing.values import as_tensor, convert, parts_of


class Location(NamedTuple):
    """Where steps are, in arrays of their keys' shape. The last three are -1 where not stored.

    Attributes:
        stored: whether the key names a step that is stored.
        stream: that step's stream.
        before: how many stored steps of its episode come before it.
        after: how many come after it.
    """

    stored: NDArray[np.bool_]
    stream: NDArray[np.int64]
    before: NDArray[np.int64]
    after: NDArray[np.int64]


def locate(store: Store, keys: Any) -> Location:
    flat, shape = checks.integers("keys", keys)
    stream, before, after = np.empty_like(flat), np.empty_like(flat), np.empty_like(flat)
    store.call_on_keys(address.locate, flat, stream, before, after)
    found = stream >= 0, stream, before, after
    return Location(*(found if len(shape) == 1 else (x.reshape(shape) for x in found)))


def advance(store: Store, keys: Any, steps: Any) -> NDArray[np.int64]:
    (flat, shape), (counts, other) = checks.integers("keys", keys), checks.integers("steps", steps)
    try:
        np.broadcast_shapes(shape, other)
    except ValueError:
        raise ValueError(
            f"steps must broadcast with keys of shape {shape}, but got shape {other}."
        ) from None
    found = locate(store, flat.reshape(shape))
    moves = np.minimum(np.maximum(counts.reshape(other), -found.before), found.after)
    return np.where(found.stored, flat.reshape(shape) + moves * store.streams, -1)


def update(store: Store, keys: Any, values: dict[str, Any]) -> None:
    flat, shape = checks.integers("keys", keys)
    rows, writes = np.empty_like(flat), list[Callable[[Ring], None]]()

    def prepare(value: Any, node: Any, path: Path) -> None:
        if not isinstance(node, Trace):
            for key, part in zip(children(node), parts_of(value, node, path), strict=True):
                prepare(part, node[key], (*path, key))
            return
        column = store.ring.columns[store.schema.column(path)]
        if store.device is not None and is_resident(column.leaf):
            value = as_tensor(value, node, path, shape, store.device, lambda: stored)
        else:
            value = convert(value, node, path, shape, stored)
        writes.append(column.overwriter(store.ring, rows, value))

    def begin() -> None:
        store.ring.index.changes[WRITES] += 1

    with store.lock, store.alone():
        store.call_on_keys(address.rows_of_steps, flat, rows)
        stored = rows.reshape(shape) >= 0  # as in a push, what is not written may be junk
        for name, value in values.items():
            prepare(value, _updatable(store, name), (name,))
        store.change_rows(rows, begin, tuple(writes))


def _updatable(store: Store, name: str) -> Any:
    step = store.schema.step if store.schema else {}
    if name not in step:
        hint = " Priorities have update_priorities." if name == "priority" else ""
        raise SchemaError(f"there is no trace {name!r}. A step has {list(step)}.{hint}")
    if name in FLAGS:
        raise SchemaError(f"trace {name!r} cannot be updated: it says where episodes end.")
    if store.schema.stored_name(name) in store.shifted:
        raise SchemaError(
            f"trace {name!r} cannot be updated: it is shifted, so two steps share each value. "
            "Keep what you write back in a trace of its own."
        )
    if any(path[0] == name for path in store.schema.compressed):
        raise SchemaError(
            f"trace {name!r} cannot be updated: it is compressed, and later steps depend on it."
        )
    return step[name]


def episode_table(store: Store) -> Batch:
    """An episode is a window of any length, and its return that of a discount factor of 1."""
    with store.lock, store.steady():
        index, keys = store.ring.index, store.episode_starts()
        count, owners = len(keys), keys % store.streams
        sums: Any = {"steps": keys} | dict.fromkeys(FLAGS, np.zeros(0, bool))
        if store.schema:
            reward = leaves(store.schema.step.get("reward", ()))
            summed = ("reward",) if reward and all(x.dtype.kind != "U" for _, x in reward) else ()
            windows = make_windows(count)
            store.call_on_keys(address.place_keys, keys, windows.handle)
            request = Request(FoldedPlan, names=(*FLAGS, *summed), weighted=False)
            reader = Reader(store, request, count, count)
            sums = reader.read(store, windows, count, count, 2**62, 1.0, [])
        is_newest = keys + (sums["steps"] - 1) * store.streams == store.newest_keys()[owners]
        return Batch(
            key=keys,
            stream=owners,
            **{name: sums[name] for name in ("steps", *FLAGS)},
            open=is_newest & (index.streams["status"][owners] == OPEN),
            whole=index.marks[rows_at(index, keys)] & FIRST > 0,
            **({"reward": sums["reward"]} if "reward" in sums else {}),
        )


def episodes_holding(store: Store, keys: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first keys and the lengths of the episodes that hold these, in the traces' order."""
    flat, _ = checks.integers("keys", keys)
    found = locate(store, flat)
    firsts, places = np.unique((flat - found.before * store.streams)[found.stored], True)
    order = np.argsort(firsts % store.streams, kind="stable")
    return firsts[order], (found.before + found.after + 1)[found.stored][places][order]


def in_pieces(
    store: Store, firsts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The keys of these episodes' steps, and which each is of, a few megabytes at a time."""
    ends, total = np.cumsum(lengths), int(lengths.sum())
    size = max(PIECE_BYTES // (64 + sum(x.nbytes for _, x in leaves(store.schema.step))), 1)
    for begin in range(0, total, size):
        counted = np.arange(begin, min(begin + size, total))
        which = np.searchsorted(ends, counted, side="right")
        yield firsts[which] + (counted - ends[which] + lengths[which]) * store.streams, which


def drop(store: Store, keys: Any) -> int:
    def blank(ring: Ring) -> None:
        for column in ring.columns:
            slots = column.slots(ring)
            slots[rows] = np.zeros((), slots.dtype)

    with store.lock, store.alone():
        store.check_writable()
        firsts, lengths = episodes_holding(store, keys)
        if steps := int(lengths.sum()):
            index, (which, later) = store.ring.index, spread(lengths + 1)
            rows = rows_at(index, firsts[which] + later * store.streams)
            store.removals += 1
            store.change_rows(rows, lambda: episodes.drop(index.handle, firsts), (blank,))
        return steps
