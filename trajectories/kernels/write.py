"""Writing steps into the ring. A push or an extend is one call, so nothing can interrupt it."""

from typing import Any

from .jit import inline, kernel
from .raw import at, copy, prefetch, read_number, same, within
from .ring import Stream, following, row_of
from .tables import (
    CLOSED,
    FIRST,
    FLAGGED,
    LARGEST,
    OPEN,
    STEP,
    UINT8,
    Bools,
    Floats,
    Inputs,
    Ring,
)
from .tree import mass_of, refresh

NOT_WRITTEN = -1


@inline
def _stored(ring: Ring, leaf: Any, row: int) -> int:
    return at(ring.memory, leaf.offset + row * leaf.stride, leaf.width)


@inline
def _given(inputs: Inputs, source: int, item: int, width: int) -> int:
    return within(inputs.sources[source, 0], inputs.sources[source, 1], item * width, width)


@inline
def _number(inputs: Inputs, leaf: Any, item: int, dtype: int) -> float:
    return read_number(_given(inputs, leaf.source, item, leaf.width), dtype)


@inline
def _first_mismatch(ring: Ring, inputs: Inputs, item: int, row: int) -> int:
    """The first shifted leaf whose x is not the next_x stored in `row`, or `inputs.shifted`."""
    for index in range(inputs.shifted):
        leaf = inputs.leaves[index]
        given = _given(inputs, leaf.source, item, leaf.width)
        if not same(given, _stored(ring, leaf, row), leaf.width, leaf.dtype):
            return index
    return inputs.shifted


@inline
def _append(ring: Ring, stream: Stream, inputs: Inputs, item: int, row: int, begins: bool) -> int:
    """Write one step into `row`, and its next_x into the row after, which is returned."""
    after = following(stream, row)
    for index in range(len(inputs.leaves)):
        leaf = inputs.leaves[index]
        width = leaf.width
        if begins or index >= inputs.shifted:
            copy(_stored(ring, leaf, row), _given(inputs, leaf.source, item, width), width)
        if index < inputs.shifted:
            copy(_stored(ring, leaf, after), _given(inputs, leaf.next_source, item, width), width)
    stream.episodes += begins
    stream.end += 1 + begins
    if stream.end > stream.lap + stream.size:
        stream.lap += stream.size
    ring.marks[row], ring.marks[after] = (STEP | FIRST if begins else STEP), 0
    ring.episodes[row] = ring.episodes[after] = stream.episodes
    return after


@kernel
def write(
    ring: Ring, inputs: Inputs, times: int, where: Bools, priorities: Floats
) -> tuple[int, int, int, bool]:
    """Append `times` steps to every stream that `where` selects (all, if it is empty).

    Returns the steps written (or NOT_WRITTEN, if a growing ring must grow first),
    the episodes that ended, the leaf that caused the first cut (or -1), and whether a step
    looked like a vector environment's reset step.
    """
    streams, tree = ring.streams, ring.tree
    inputs.tally[0] = 0
    if inputs.grows:
        for owner in range(len(streams)):
            if streams[owner].end - streams[owner].start + 2 * times > streams[owner].size:
                return NOT_WRITTEN, 0, -1, False
    default_mass = mass_of(tree, tree.settings[LARGEST]) if len(tree.levels) else 0.0
    terminated, truncated = inputs.leaves[-2], inputs.leaves[-1]
    steps, episodes, cut, saw_reset = 0, 0, -1, False

    for time in range(times):
        for owner in range(len(streams)):
            item = time * len(streams) + owner
            if len(where) and not where[item]:
                continue
            stream = streams[owner]
            row = row_of(stream, stream.end - 1)
            begins = True
            if stream.status != CLOSED:
                mismatch = _first_mismatch(ring, inputs, item, row)
                if stream.status == OPEN:
                    begins = mismatch < inputs.shifted
                    if begins:
                        stream.cuts += 1
                        episodes += 1
                        cut = mismatch if cut < 0 else cut
                elif mismatch >= inputs.state and inputs.reward >= 0:
                    reward = inputs.leaves[inputs.reward]
                    saw_reset |= _number(inputs, reward, item, reward.dtype) == 0
            if begins:
                row = following(stream, row)
            after = _append(ring, stream, inputs, item, row, begins)

            # With many streams, their next rows are more than the processor can foresee.
            record = terminated.stride
            prefetch(_stored(ring, terminated, after) + 1, record)

            ends = _number(inputs, terminated, item, UINT8) != 0
            ends |= _number(inputs, truncated, item, UINT8) != 0
            stream.status = FLAGGED if ends else OPEN
            steps += 1
            episodes += ends

            if len(tree.levels):
                tree.sums[row], tree.sums[after] = default_mass, 0.0
                if len(priorities):
                    tree.sums[row] = mass_of(tree, priorities[item])
                    tree.settings[LARGEST] = max(tree.settings[LARGEST], abs(priorities[item]))
                if after > row:
                    refresh(tree, row, after)
                else:
                    refresh(tree, row, row)
                    refresh(tree, after, after)
    inputs.tally[0], inputs.tally[1] = steps, episodes
    return steps, episodes, cut, saw_reset
