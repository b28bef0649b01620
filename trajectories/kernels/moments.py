"""Running means, variances and ranges, each element on its own.

Moments are five runs of float64, one after the other: counts, means, population variances, and the
least and the greatest values. A last number counts the lessons that they have been taught.

New steps are first added up in sums, which are six runs: the count of finite values, the first of
them, the sum of the differences from that one and of their squares, the least and the greatest.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from .native.jit import inline, kernel, kernel_with_gil
from .native.objects import THE_STEP, WHERE, Intake, given
from .native.raw import int64, itemsize, load, read_number, store
from .native.structs import Struct
from .tables import FLOAT32, Floats, rows_of, table

MOMENTS, SUMS = 5, 6  # runs

#: The addresses of moments and of their sums, and the index of their array in an `Intake`, or -1
#: if it has been added up already. Ranges are kept only where they are wanted.
LESSON = table("elements", "moments", "sums", "value", "ranged")


class Lessons(Struct):
    table: Annotated[NDArray[Any], rows_of(LESSON)]
    learn: int  # the address of the kernel that a write calls once it has stored steps, or 0
    kept: Any  # what the table has the addresses of


NO_LESSONS = Lessons(table=np.zeros(0, LESSON), learn=0, kept=None)


@inline
def _widen(least: int, run: int, count: float, low: float, high: float) -> None:
    """Have a range of `count` numbers reach to `low` and `high`, unless those are NaN."""
    below, above = load(least, np.float64), load(least + run, np.float64)
    store(least, low if (count == 0) | (low < below) else below)
    store(least + run, high if (count == 0) | (high > above) else above)


@inline
def _add_number(sums: int, run: int, number: float, ranged: bool) -> None:
    finite, count = math.isfinite(number), load(sums, np.float64)
    first = number if count == 0 else load(sums + run, np.float64)
    gap = number - first if finite else 0.0
    store(sums, count + (1.0 if finite else 0.0))
    store(sums + run, first)
    store(sums + 2 * run, load(sums + 2 * run, np.float64) + gap)
    store(sums + 3 * run, load(sums + 3 * run, np.float64) + gap * gap)
    if ranged:
        number = number if finite else math.nan
        _widen(sums + 4 * run, run, count, number, number)


@inline
def _add_step(sums: int, elements: int, step: int, dtype: int, ranged: bool) -> None:
    if dtype == FLOAT32:  # apart, so that it is vectorized
        for i in range(elements):
            number = np.float64(load(step + 4 * i, np.float32))
            _add_number(sums + 8 * i, 8 * elements, number, ranged)
    else:
        for i in range(elements):
            wide = read_number(step + itemsize(dtype) * i, dtype)
            _add_number(sums + 8 * i, 8 * elements, wide, ranged)


@inline
def _merge(lesson: Any) -> None:
    """Move the sums into the moments, by Chan's formula, wherever the result is finite."""
    run = 8 * lesson.elements
    for offset in range(0, run, 8):
        sums, moments = lesson.sums + offset, lesson.moments + offset
        count, mean = load(sums, np.float64), load(moments + run, np.float64)
        drift, total = load(sums + 2 * run, np.float64) / count, load(moments, np.float64) + count
        spread = load(sums + 3 * run, np.float64) / count - drift * drift
        share, gap = count / total, load(sums + run, np.float64) + drift - mean
        variance = (1 - share) * (load(moments + 2 * run, np.float64) + share * gap * gap)
        variance += share * (0.0 if spread < 0 else spread)
        if math.isfinite(variance):
            if lesson.ranged:
                low, high = load(sums + 4 * run, np.float64), load(sums + 5 * run, np.float64)
                _widen(moments + 3 * run, run, total - count, low, high)
            store(moments, total)
            store(moments + run, mean + share * gap)
            store(moments + 2 * run, variance)
    for offset in range(0, 4 * run, 8):  # a range begins anew when its count is 0
        store(lesson.sums + offset, 0.0)
    store(lesson.moments + MOMENTS * run, load(lesson.moments + MOMENTS * run, np.float64) + 1)


@kernel
def add_steps(sums: Floats, values: int, dtype: int, steps: int, ranged: int) -> None:
    """Add up so many `steps` from the address `values`."""
    elements = len(sums) // SUMS
    for step in range(steps):
        address = values + step * elements * itemsize(dtype)
        _add_step(int64(sums.ctypes.data), elements, address, dtype, ranged != 0)


@kernel_with_gil
def merge(lessons: Lessons) -> None:
    """Learn what has been added up."""
    for index in range(len(lessons.table)):
        _merge(lessons.table[index])


@kernel_with_gil
def learn_written(lessons: Lessons, intake: Intake) -> int:
    """Learn from the very arrays that are being written, while the write still holds them."""
    items = intake.values[THE_STEP].number * intake.streams
    for index in range(len(lessons.table)):
        lesson = lessons.table[index]
        value, ranged = intake.values[lesson.value], lesson.ranged != 0
        for item in range(items if lesson.value >= 0 else 0):
            if load(given(intake.values[WHERE], item), np.int8):
                _add_step(lesson.sums, lesson.elements, given(value, item), value.dtype, ranged)
        _merge(lesson)
    return 0
