"""Finding whole episodes. Rows number them in order, so each is a binary search away."""

from .jit import inline, kernel
from .ring import Stream, first_eligible, key_of, row_of
from .tables import FIRST, OPEN, Ints, Ring


@inline
def _admitted(ring: Ring, stream: Stream, stack: int, partial: bool) -> tuple[int, int, int]:
    """The oldest eligible position, the number of the first admitted episode, and how many are."""
    low = first_eligible(ring, stream, stack)
    if low == stream.end:
        return low, 0, 0
    row = row_of(stream, low)
    first, last = ring.episodes[row], stream.episodes
    if not partial:
        first += not ring.marks[row] & FIRST
        last -= stream.status == OPEN
    return low, first, max(last - first + 1, 0)


@kernel
def count_episodes(ring: Ring, stack: int, partial: bool) -> int:
    total = 0
    for owner in range(len(ring.streams)):
        total += _admitted(ring, ring.streams[owner], stack, partial)[2]
    return total


@kernel
def find_episodes(ring: Ring, stack: int, partial: bool, indices: Ints, keys: Ints) -> None:
    """Write each episode's first key. `indices` ascend, and count stream after stream."""
    i = passed = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        oldest, first, count = _admitted(ring, stream, stack, partial)
        while i < len(indices) and indices[i] < passed + count:
            low, high = oldest, stream.end
            while low < high:
                middle = (low + high) >> 1
                if ring.episodes[row_of(stream, middle)] < first + indices[i] - passed:
                    low = middle + 1
                else:
                    high = middle
            keys[i] = key_of(ring, owner, low)
            i += 1
        passed += count
