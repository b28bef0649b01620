"""Copying planned rows out of the ring, into one block of output memory."""

import numpy as np

from .extending import Bundle, Bundles, move
from .jit import entry, kernel
from .tables import Bytes, Ints, Ring, Slots, int64
from .values import blank, copy, prefetch_run


class Gathered(Bundle):
    """An array of a batch that holds rows of a column."""

    column: int
    rows: Ints  # -1 for zeros
    each: int  # how many of them a sample has
    target: int  # where it begins in the block


class Made(Bundle):
    """An array of a batch that the plan has made."""

    source: Bytes
    target: int


class Outputs(Bundle):
    gathered: Bundles[Gathered]
    made: Bundles[Made]
    chunk: int  # how many samples are copied while the next so many are fetched


@kernel
def _copy_rows(
    slots: Slots, output: Gathered, low: int, high: int, last: int, block: Bytes, width: int
) -> None:
    """Each copy fetches a row of the next chunk, so that the two overlap."""
    rows, memory, stride, ahead = output.rows, slots.memory, slots.stride, high - low
    for i in range(low, high):
        if i + ahead < last:
            prefetch_run(memory, rows[np.uint64(i + ahead)] * stride, width)
        row = rows[np.uint64(i)]
        if row < 0:
            blank(block, output.target + i * width, width)
        else:
            copy(block, output.target + i * width, memory, row * stride, width)


@entry
def gather(ring: Ring, outputs: Outputs, low: int, high: int, block: Bytes) -> None:
    """The samples from `low` to `high`, so that threads may share a batch."""
    for place in range(len(outputs.gathered)):
        output = outputs.gathered[place]
        slots = ring.slots[output.column]
        for i in range(low * output.each, min(low + outputs.chunk, high) * output.each):
            prefetch_run(slots.memory, output.rows[np.uint64(i)] * slots.stride, slots.width)
    if low == 0:
        for place in range(len(outputs.made)):
            made = outputs.made[place]
            move(block, made.target, made.source, 0, len(made.source))
    for sample in range(low, high, outputs.chunk):
        for place in range(len(outputs.gathered)):
            output = outputs.gathered[place]
            slots, last = ring.slots[output.column], high * output.each
            begin, end = sample * output.each, min(sample + outputs.chunk, high) * output.each
            width = slots.width
            if width == 1:  # with a constant width, a copy is a single move
                _copy_rows(slots, output, begin, end, last, block, int64(1))
            elif width == 4:
                _copy_rows(slots, output, begin, end, last, block, int64(4))
            else:
                _copy_rows(slots, output, begin, end, last, block, width)
