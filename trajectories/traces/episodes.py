"""Whole episodes: a table of them, finding those that hold some keys, and dropping them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.keys import integers
from .._util.trees import leaves
from ..batch import Batch
from ..kernels import episodes as kernels
from ..kernels.address import place_keys
from ..kernels.tables import FIRST, OPEN, make_windows
from . import address
from .reading.plans import FoldedPlan, Request
from .reading.reader import Reader
from .storage.index import rows_at
from .storage.schema import FLAGS
from .storage.store import Store


def table(store: Store) -> Batch:
    """An episode is a window of any length, and its return that of a discount factor of 1."""
    with store.lock:
        index, keys = store.ring.index, store.episode_starts()
        count, owners = len(keys), keys % store.streams
        sums: Any = {"steps": keys} | dict.fromkeys(FLAGS, np.zeros(0, bool))
        if store.schema:
            reward = leaves(store.schema.step.get("reward", ()))
            summed = ("reward",) if reward and all(x.dtype.kind != "U" for _, x in reward) else ()
            windows = make_windows(count)
            store.call_on_keys(place_keys, keys, windows.handle)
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


def holding(store: Store, keys: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first keys and the lengths of the episodes that hold these, in the traces' order."""
    flat, _ = integers("keys", keys)
    found = address.locate(store, flat)
    firsts, places = np.unique((flat - found.before * store.streams)[found.stored], True)
    order = np.argsort(firsts % store.streams, kind="stable")
    return firsts[order], (found.before + found.after + 1)[found.stored][places][order]


def drop(store: Store, keys: Any) -> int:
    with store.lock:
        store.check_writable()
        firsts, lengths = holding(store, keys)
        if steps := int(lengths.sum()):
            ring, episodes = store.ring, np.repeat(np.arange(len(firsts)), lengths + 1)
            later = np.arange(len(episodes)) - (np.cumsum(lengths + 1) - lengths - 1)[episodes]
            rows = rows_at(ring.index, firsts[episodes] + later * store.streams)
            store.before_change(rows)
            store.removals += 1
            kernels.drop(ring.index.handle, firsts)
            for column in ring.columns:
                slots = column.slots(ring)
                slots[rows] = np.zeros((), slots.dtype)
        return steps
