"""Going through the starts once each, and going on from where a saved run was."""

import copy
import dataclasses
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.parts import KnownAttributes
from ..batch import Batch
from ..errors import NotEnoughData
from ..kernels import random
from ..traces.circular import CircularTraces, check_traces
from ..traces.storage.store import Store

Item = TypeVar("Item")
Keys = NDArray[np.int64]


@dataclasses.dataclass
class Place:
    """An epoch, and how far it has come. It is the same in all parts, so any can resume from it.

    Attributes:
        starts: those of all parts.
        selection: a checksum of the `keys=` that they were picked by, or None.
        seed: of their order, or None if they are not shuffled.
        parts: how many there are.
        done: how many starts each part has given.
        own, others: at a save, the `_extent` of its traces, and of the sampler's other ones.
    """

    starts: Keys
    selection: int | None
    seed: int | None
    parts: int
    done: int = 0
    own: int = 0
    others: Sequence[int] = ()

    def rest(self, rank: int) -> Keys:
        """What that part has yet to give. All are equally long, so a few starts may be in none."""
        length = len(self.starts) // self.parts
        if self.seed is None:
            return self.starts[rank * length :][self.done : length]
        keys, seed = self.starts[rank :: self.parts].copy(), np.array([self.seed], np.int64)
        random.shuffle(seed.view(np.uint64), keys)
        return keys[self.done : length]

    def to_record(self) -> dict[str, Any]:
        """As JSON data. The starts become runs of equal gaps, which is two for an episode."""
        gaps = np.diff(self.starts, prepend=0)
        firsts = np.flatnonzero(np.diff(gaps, prepend=np.nan))
        runs = np.concatenate([gaps[firsts], np.diff(firsts, append=len(gaps))])
        return vars(self) | {"starts": runs.astype(float).tolist()}  # floats are saved as a tensor

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        checks.integer("an epoch's parts", record["parts"])
        checks.integer("an epoch's place", record["done"], least=0)
        checks.integer("an epoch's seed", record["seed"] or 0, least=0)
        gaps, counts = np.array(record["starts"], np.int64).reshape(2, -1)
        return dataclasses.replace(cls(**record), starts=gaps.repeat(counts).cumsum())


class Bookmarks:
    """A sampler's places: those of the loops that run now, and those that were loaded."""

    def __init__(self, records: Any = ()) -> None:
        self.running = weakref.WeakValueDictionary[tuple[Store, int], Place]()  # with its own id
        self._loaded = [Place.from_record(record) for record in records]
        self._served = weakref.WeakSet[Store]()

    def records(self) -> list[dict[str, Any]]:
        """Of loops over the same starts, only the latest counts."""
        latest = {}
        for (store, _), place in list(self.running.items()):
            place.own = _extent(store)
            place.others = [_extent(x) for x in self._served if x is not store] or place.others
            latest[store, place.selection, place.seed is None] = place
        return [place.to_record() for place in [*latest.values(), *self._loaded]]

    def place_for(self, sampler: Any, traces: Any, keys: Any, shuffle: bool, parts: int) -> Place:
        """Where the sampler's next epoch begins: at a loaded place, or else afresh."""
        store, selection = check_traces(traces), None
        self._served.add(store)
        if keys is not None:
            keys = checks.flat_keys(keys)
            traces.locate(keys)  # which refuses a key that never named a step
            selection = zlib.crc32(np.sort(keys).tobytes())
        if place := self._take(traces, selection, shuffle):
            if place.parts != parts:
                rest = np.concatenate([place.rest(rank) for rank in range(place.parts)])
                place = dataclasses.replace(place, starts=rest, parts=parts, done=0)
            self.running[store, id(place)] = place  # until its loop begins
            return place
        starts = sampler.eligible(traces)
        if keys is not None:
            starts, indices, _ = np.intersect1d(keys, starts, return_indices=True)
            if not shuffle:
                starts = keys[np.sort(indices)]
        if not shuffle:
            return Place(starts, selection, None, parts)
        seed = np.empty(1, np.int64)  # of a stream of its own, so that this one moves by one draw
        random.fill_below(sampler.random_stream, 2**53, seed)
        return Place(starts, selection, seed.item(), parts)

    def _take(self, traces: CircularTraces, selection: int | None, shuffle: bool) -> Place | None:
        """The first loaded place of such an epoch of these traces."""
        extent = _extent(check_traces(traces))
        for index, place in enumerate(self._loaded):
            is_alike = place.selection == selection and (place.seed is not None) == shuffle
            if not is_alike or (extent in place.others and extent != place.own):
                continue
            try:
                traces.locate(place.starts)
            except KeyError:  # these traces never had its starts
                continue
            del self._loaded[index]
            if place.others and (extent in place.others or extent != place.own):
                raise ValueError(
                    "this sampler served several traces and was saved in mid-epoch, and cannot "
                    "tell whether that was in these. Give each a sampler of its own. The place is "
                    "now forgotten, so the next epoch() is a whole one."
                )
            return place
        return None


def _extent(store: Store) -> int:
    """A number that grows with every push, and outlasts a save."""
    return int(store.newest_keys().sum())


def _in_turn(count: int, make: Callable[[int], Batch]) -> Iterator[tuple[int, Any]]:
    for number in range(count):
        try:
            yield number, make(number)
        except NotEnoughData:
            continue


@dataclasses.dataclass(eq=False, repr=False)
class Epoch(KnownAttributes, Generic[Item]):
    """Batches that have each start once. Every loop over it takes them in the same order.

    A start that has gone meanwhile is skipped, and so is a batch that has none left.
    """

    _store: Store
    _bookmarks: Bookmarks
    _place: Place
    _count: int
    _size: int
    _make: Callable[[int], Batch]
    _deliver: Callable[[int, Callable[[int], Batch]], Iterator[tuple[int, Any]]] = _in_turn

    def through(self, deliver: Any) -> "Epoch[Any]":
        """The same epoch, with `deliver` in place of `_in_turn`."""
        return dataclasses.replace(self, _deliver=deliver)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        running, place = self._bookmarks.running, copy.copy(self._place)
        running.pop((self._store, id(self._place)), None)
        running[self._store, id(place)] = place
        try:
            for number, batch in self._deliver(self._count, self._make):
                place.done = self._place.done + (number + 1) * self._size
                yield batch
        finally:
            running.pop((self._store, id(place)), None)

    def __repr__(self) -> str:
        return f"Epoch({self._count} batches)"


def check_part(part: Any) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise TypeError(f"part must be a pair (rank, count), but got {part!r}.")
    count = checks.integer("the count in part", part[1])
    return checks.integer(f"the rank in part={part!r}", part[0], 0, count - 1), count
