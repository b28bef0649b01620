"""Copying one store's steps into another, a few megabytes at a time, with every episode's end."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import as_numpy
from .._util.trees import Path, leaves, part_at, walk
from ..errors import SchemaError
from ..kernels.tables import JOINED, OPEN
from ..kernels.write import END, GO_ON, JOIN
from .address import episodes_holding, in_pieces
from .reading.reader import read
from .storage.column import Codes, Column
from .storage.index import rows_at
from .storage.schema import FLAGS, Trace, check_transitions, twin
from .storage.store import Store
from .writing.steps import Steps
from .writing.writer import Writer, steps_for


class _Episodes(NamedTuple):
    """Those to copy, in order."""

    firsts: NDArray[np.int64]  # keys
    lengths: NDArray[np.int64]
    owners: NDArray[np.int64]  # the streams that they go to
    endings: NDArray[np.int64]  # of whatever comes before each of them there
    open_lasts: NDArray[np.int64]  # the last keys of those that stay open


def copy_steps(source: Store, writer: Writer, episodes: Any) -> None:
    target = writer.store
    if source is target:
        raise ValueError("traces cannot be extended from themselves. Copy them to others first.")
    one, other = sorted([source, target], key=id)  # so that two opposite copies cannot deadlock
    with one.lock, other.lock, source.steady(), target.alone():
        if target.shifted:
            who, cure = "a copy into traces of transitions", " Build the copy with that too."
            check_transitions(source.shifted, who, cure)
        keys = source.episode_starts() if episodes is None else episodes
        firsts, lengths = episodes_holding(source, keys)
        if len(firsts) == 0:
            return
        chosen = _dealt(source, target, firsts, lengths)
        most = max(source.max_priority, target.max_priority)
        target.check_free(chosen.owners)
        _check(source, target, chosen)
        steps = steps_for(target, target.schema, target.ring.columns)
        for keys, numbers in in_pieces(source, chosen.firsts, chosen.lengths):
            owners = chosen.owners[numbers]
            endings = np.where(keys == chosen.firsts[numbers], chosen.endings[numbers], GO_ON)
            values, priorities = _read(source, keys, target, chosen.open_lasts)
            steps.pack(values, None, priorities, keys.shape)
            target.make_room(*np.unique(owners, return_counts=True))
            writer.of(0).store_steps(steps, writer.destination(owners, endings))

        still_open = chosen.open_lasts % source.streams
        ended = np.zeros(target.streams, bool)
        ended[chosen.owners], ended[still_open] = True, False
        writer.of(range(target.streams)).end_episode(ended)
        for ours, theirs in _carried(source, target).values():
            for owner in still_open.tolist():
                if (pushed := ours.last_pushed(source.ring, owner)) is not None:
                    theirs.remember(target.ring, owner, pushed)
        if source.priorities and target.priorities:
            target.max_priority = min(most, target.priorities.limit)


def _dealt(source: Store, target: Store, firsts: Any, lengths: Any) -> _Episodes:
    index, endings = source.ring.index, np.full(len(firsts), END)
    if source.streams != target.streams:
        order = np.argsort(firsts)
        owners = np.array(target.deal(lengths[order].tolist()))
        return _Episodes(firsts[order], lengths[order], owners, endings, firsts[:0])
    owners, lasts = firsts % source.streams, firsts + (lengths - 1) * source.streams
    if target.shifted:  # stacks go on over an end only into the very episode that they did before
        is_next = firsts[1:] == lasts[:-1] + 2 * source.streams
        endings[1:][is_next & (index.marks[rows_at(index, firsts[1:])] & JOINED > 0)] = JOIN
    is_open = (lasts == source.newest_keys()[owners]) & (index.streams["status"][owners] == OPEN)
    return _Episodes(firsts, lengths, owners, endings, lasts[is_open])


def _check(source: Store, target: Store, chosen: _Episodes) -> None:
    """Give the target a schema if it has none, or else try every step that might not fit."""
    if not target.schema:
        twins = set(map(twin, target.shifted or source.shifted))
        schema = target.schema_of({k: x for k, x in source.schema.step.items() if k not in twins})
        for name in schema.step.keys() - source.schema.step.keys():
            raise SchemaError(f"trace {name!r} is missing. Got only {list(source.schema.step)}.")
        target.declare(schema.traces)
    target.check_writable()
    alike = dict(leaves(_copied(source, target))) == dict(leaves(target.schema.step))
    ours, theirs = source.priorities, target.priorities
    if not alike or (ours and theirs and ours.limit > theirs.limit):
        for keys, _ in in_pieces(source, chosen.firsts, chosen.lengths):
            steps, priorities = _read(source, keys, target, chosen.open_lasts)
            Steps(target.schema, theirs).pack(steps, None, priorities, keys.shape)


def _copied(source: Store, target: Store) -> dict[str, Any]:
    """Plain steps have no use for the twins."""
    twins = () if target.shifted else tuple(map(twin, source.shifted))
    return {name: node for name, node in source.schema.step.items() if name not in twins}


def _carried(source: Store, target: Store) -> dict[Path, tuple[Any, Any]]:
    """The pairs of lossy columns that code alike, by path. Their codes go from one to the other."""
    theirs, pairs = {column.leaf: column for column in target.ring.columns}, {}
    for ours in source.ring.columns:
        leaf = ours.leaf._replace(shifted=ours.leaf.shifted and bool(target.shifted))
        if ours.lossy and leaf in theirs:
            pairs[leaf.path] = ours, theirs[leaf]
    return pairs


def _read(
    source: Store, keys: NDArray[np.int64], target: Store, open_lasts: NDArray[np.int64]
) -> tuple[dict[str, Any], Any]:
    """The arguments of an extend, and its priorities."""
    step, carried, ring = _copied(source, target), _carried(source, target), source.ring
    columns: dict[Path, Column] = {
        x: ring.columns[source.schema.column(x)] for x, _ in leaves(step)
    }
    batch = read(source, keys, tuple(x for x in columns if columns[x].leaf.path not in carried))
    resident = dict(leaves(target.schema.step)) if target.device is not None else {}

    def value(path: Path, trace: Trace) -> Any:
        column: Any = columns[path]
        is_twin = column.leaf.path != path
        if column.leaf.path in carried:
            return Codes(
                column.codes_at(ring, rows_at(ring.index, keys + source.streams * is_twin))
            )
        if resident.get(path) == trace and path[0] not in FLAGS:  # it needs no checking
            return part_at(batch, path)
        array = as_numpy(part_at(batch, path))
        if column.lossy and is_twin:  # an open episode goes on from the frame that was pushed
            for i in np.flatnonzero(np.isin(keys, open_lasts)).tolist():
                if (pushed := column.last_pushed(ring, keys.item(i) % source.streams)) is not None:
                    array[i] = pushed
        return array

    ours, priorities = source.priorities, None
    if ours and target.priorities:
        priorities = ours.of_masses(source.masses(keys))
    return walk(value, step), priorities
