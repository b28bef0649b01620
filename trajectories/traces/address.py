"""Addressing steps by key: where they are, which come next, and writing values back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.keys import integers
from .._util.trees import Path
from ..errors import SchemaError
from ..kernels import address
from .storage.device import is_resident
from .storage.schema import FLAGS, Trace
from .storage.store import Store
from .writing.tensors import as_tensor
from .writing.values import conform, convert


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
    flat, shape = integers("keys", keys)
    stream, before, after = np.empty_like(flat), np.empty_like(flat), np.empty_like(flat)
    store.call_on_keys(address.locate, flat, stream, before, after)
    found = stream >= 0, stream, before, after
    return Location(*(found if len(shape) == 1 else (x.reshape(shape) for x in found)))


def advance(store: Store, keys: Any, steps: Any) -> NDArray[np.int64]:
    (flat, shape), (counts, other) = integers("keys", keys), integers("steps", steps)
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
    flat, shape = integers("keys", keys)
    rows, writes = np.empty_like(flat), list[Callable[[], None]]()

    def prepare(value: Any, trace: Trace, path: Path) -> None:
        column = store.ring.columns[store.schema.column(path)]
        if store.device is not None and is_resident(column.leaf):
            value = as_tensor(value, trace, path, shape, store.device, lambda: stored)
        else:
            value = convert(value, trace, path, shape, stored)
        writes.append(column.overwriter(store.ring, rows, value))

    with store.lock:
        store.call_on_keys(address.rows_of_steps, flat, rows)
        stored = rows.reshape(shape) >= 0  # as in a push, what is not written may be junk
        for name, value in values.items():
            conform(prepare, value, _updatable(store, name), (name,))
        store.before_change(rows)
        try:
            for write in writes:
                write()
        except BaseException:  # a Ctrl-C must not leave some traces updated and others not
            for write in writes:
                write()
            raise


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
