"""Copying one store's steps into another, a few megabytes at a time, with every episode's end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arrays import as_numpy
from .._util.trees import Path, indexed, leaves, part_at, walk
from ..errors import SchemaError
from ..kernels.tables import JOINED, OPEN
from . import address
from .episodes import holding
from .reading.reader import read
from .storage.coded import Coded
from .storage.index import rows_at
from .storage.memory import PIECE_BYTES
from .storage.schema import FLAGS, Trace, check_transitions, twin
from .storage.store import Store
from .writing.writer import Writer


def copy_steps(source: Store, writer: Writer, episodes: Any) -> None:
    target = writer.store
    if source is target:
        raise ValueError("traces cannot be extended from themselves. Copy them to others first.")
    one, other = sorted([source, target], key=id)  # so that two opposite copies cannot deadlock
    with one.lock, other.lock:
        if target.shifted:
            check_transitions(
                source.shifted,
                "a copy into traces of transitions",
                " Build the copy with that too.",
            )
        firsts, lengths = holding(source, source.episode_starts() if episodes is None else episodes)
        if len(firsts) == 0:
            return
        same, most = source.streams == target.streams, max(source.max_priority, target.max_priority)
        lasts = firsts + (lengths - 1) * source.streams
        # Stacks go on over an end only into the very episode that they reached before.
        joins = firsts[1:][same & (firsts[1:] == lasts[:-1] + 2 * source.streams)]
        joins = joins[source.ring.index.marks[rows_at(source.ring.index, joins)] & JOINED > 0]
        if same:
            owners = firsts % source.streams
        else:
            order = np.argsort(firsts)
            firsts, lengths = firsts[order], lengths[order]
            owners = np.array(target.deal(lengths.tolist()))
        _check(source, writer.of_stream(0), firsts, lengths)

        order = np.argsort(owners, kind="stable")
        for mine in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            owner = int(owners[mine[0]])
            stream = writer.of_stream(owner)
            for keys in _chunks(source, firsts[mine], lengths[mine]):
                _copy(source, keys, stream, joins)
            is_newest = same and lasts[mine[-1]] == source.newest_keys()[owner]
            if not (is_newest and source.ring.index.streams["status"][owner] == OPEN):
                stream.end_episode(None)
            else:
                for ours, theirs in _carried(source, target).values():
                    theirs.go_on_from(ours, target.ring, owner)
        if source.priorities and target.priorities:
            target.max_priority = min(most, target.priorities.limit)


def _check(source: Store, writer: Writer, firsts: Any, lengths: Any) -> None:
    """Give the target a schema if it has none, or else try every step that might not fit."""
    target = writer.store
    if not target.schema:
        twins = set(map(twin, target.shifted or source.shifted))
        schema = target.schema_of({k: x for k, x in source.schema.step.items() if k not in twins})
        for name in schema.step.keys() - source.schema.step.keys():
            raise SchemaError(f"trace {name!r} is missing. Got only {list(source.schema.step)}.")
        target.declare(schema.traces)
    target.check_writable()
    alike = dict(leaves(source.schema.pick(_names(source, target)))) == dict(
        leaves(target.schema.step)
    )
    ours, theirs = source.priorities, target.priorities
    if not alike or (ours and theirs and ours.limit > theirs.limit):
        for keys in _chunks(source, firsts, lengths):
            steps, priorities = _read(source, keys, target)
            writer.parse(steps, None, priorities, True)


def _chunks(source: Store, firsts: Any, lengths: Any) -> Iterator[NDArray[np.int64]]:
    """The keys of these episodes."""
    ends = np.cumsum(lengths)
    size = max(PIECE_BYTES // (64 + sum(x.nbytes for _, x in leaves(source.schema.step))), 1)
    for begin in range(0, ends[-1], size):
        counted = np.arange(begin, min(begin + size, ends[-1]))
        episodes = np.searchsorted(ends, counted, side="right")
        yield firsts[episodes] + (counted - ends[episodes] + lengths[episodes]) * source.streams


def _names(source: Store, target: Store) -> tuple[str, ...]:
    """Plain steps have no use for the twins."""
    twins = () if target.shifted else tuple(map(twin, source.shifted))
    return tuple(name for name in source.schema.step if name not in twins)


def _carried(source: Store, target: Store) -> dict[Path, tuple[Coded, Coded]]:
    """The pairs of columns that code alike, by path. Their bytes go from one to the other."""
    theirs = {column.leaf: column for column in target.ring.kinds}
    coded = [x for x in source.ring.kinds if isinstance(x, Coded)]
    alike = [
        (x, theirs.get(x.leaf._replace(shifted=x.leaf.shifted and bool(target.shifted))))
        for x in coded
    ]
    return {ours.leaf.path: (ours, other) for ours, other in alike if other}


def _read(source: Store, keys: NDArray[np.int64], target: Store) -> tuple[dict[str, Any], Any]:
    schema, carried, codes = source.schema, _carried(source, target), {}
    step = schema.pick(_names(source, target))
    for path, _ in leaves(step):
        stored = schema.leaves[schema.column(path)].path
        if pair := carried.get(stored):
            later = source.streams * (stored != path)
            codes[path] = pair[0].codes_at(rows_at(source.ring.index, keys + later))
    batch = read(source, keys, tuple(path for path, _ in leaves(step) if path not in codes))
    kept = dict(leaves(target.schema.step)) if target.device is not None else {}

    def value(path: Path, trace: Trace) -> Any:
        """A tensor stays one unless its values need checking."""
        if path in codes:
            return codes[path]
        stays = kept.get(path) == trace and path[0] not in FLAGS
        return part_at(batch, path) if stays else as_numpy(part_at(batch, path))

    steps = walk(value, step)
    ours = source.priorities
    return steps, ours.of_masses(source.masses(keys)) if ours and target.priorities else None


def _copy(source: Store, keys: NDArray[np.int64], stream: Writer, joins: NDArray[np.int64]) -> None:
    """Write in pieces, parted where no flag ends an episode, and at the keys in `joins`."""
    steps, priorities = _read(source, keys, stream.store)
    begins = address.locate(source, keys).before == 0
    joined = np.isin(keys, joins)
    flagged = np.append(False, (steps["terminated"] | steps["truncated"])[:-1])
    parts = sorted({0, *np.flatnonzero(begins & (joined | ~flagged)).tolist(), len(keys)})
    for piece in map(slice, parts, parts[1:]):
        if begins[piece.start]:
            stream.end_episode(None)
        if joined[piece.start]:
            stream.join_stacks(None)
        given = None if priorities is None else priorities[piece]
        stream.add(indexed(steps, piece), None, given, True)
