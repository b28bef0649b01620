"""Copying planned rows out of the ring, into one block of output memory."""

import numpy as np

from .extending import Bundle, Bundles, move
from .jit import entry
from .tables import Bytes, Ints, Ring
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


@entry
def gather(ring: Ring, outputs: Outputs, low: int, high: int, block: Bytes) -> None:
    """The samples from `low` to `high`, so that threads may share a batch.

    Each copy fetches a row of the next chunk, so the cache misses of all columns overlap.
    """
    for output in outputs.gathered:
        slots = ring.slots[output.column]
        for i in range(low * output.each, min(low + outputs.chunk, high) * output.each):
            prefetch_run(slots.memory, output.rows[np.uint64(i)] * slots.stride, slots.width)
    if low == 0:
        for made in outputs.made:
            move(block, made.target, made.source, 0, len(made.source))
    for sample in range(low, high, outputs.chunk):
        for output in outputs.gathered:
            slots, rows, each = ring.slots[output.column], output.rows, output.each
            memory, stride, width = slots.memory, slots.stride, slots.width
            ahead = outputs.chunk * each
            for i in range(sample * each, min(sample + outputs.chunk, high) * each):
                if i + ahead < high * each:
                    prefetch_run(memory, rows[np.uint64(i + ahead)] * stride, width)
                row = rows[np.uint64(i)]
                if row < 0:
                    blank(block, output.target + i * width, width)
                else:
                    copy(block, output.target + i * width, memory, row * stride, width)
