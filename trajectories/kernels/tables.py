"""The arrays and tables that steer the kernels, so that one compiled kernel serves every schema."""

from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

Bytes = Annotated[NDArray[np.uint8], numba.uint8[::1]]
Bools = Annotated[NDArray[np.bool_], numba.boolean[::1]]
Ints = Annotated[NDArray[np.int64], numba.int64[::1]]
Floats = Annotated[NDArray[np.float64], numba.float64[::1]]
Random = Annotated[NDArray[np.uint64], numba.uint64[::1]]


def _table(*fields: str) -> np.dtype[Any]:
    return np.dtype([(field, np.int64) for field in fields], align=True)


#: The dtypes that a trace can hold. Tables name one by its index here.
DTYPES = tuple(np.dtype(code) for code in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split())  # noqa: SIM905
FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 = range(11)

STREAM = _table(
    "base",  # the first of this stream's rows in the ring
    "size",  # how many rows it owns
    "start",  # the position that was written to row `base` when the stream was last empty
    "lap",  # the position that was written there most recently, which saves a division
    "end",  # one past the newest position
    "episodes",  # how many episodes it has begun
    "status",  # of the newest episode
    "cuts",  # how many episodes were cut because a step did not follow the one before
)
CLOSED, OPEN, FLAGGED = range(3)  # FLAGGED: closed by `terminated` or `truncated`

STEP, FIRST = 1, 2  # the bits of a row's mark


class Tree(NamedTuple):
    """A sum tree with a leaf for every row. Without priorities its arrays are empty."""

    sums: Floats  # every level, the leaves first
    levels: Ints  # where each level begins in `sums`
    settings: Floats  # indexed by the names below


ALPHA, EPS, LARGEST = range(3)


class Ring(NamedTuple):
    """All that a buffer stores."""

    memory: Bytes
    marks: Bytes  # one per row, side by side, so that those of a million rows stay in cache
    episodes: Ints  # the number of each row's episode within its stream
    streams: Annotated[NDArray[Any], numba.from_dtype(STREAM)[::1]]
    tree: Tree


# Row r of a leaf is the `width` bytes at memory[offset + r * stride].
_PLACE = ("offset", "stride", "width", "dtype")

#: The address and the size of each array that holds a leaf of the new steps.
Sources = Annotated[NDArray[np.int64], numba.int64[:, ::1]]

#: A leaf to write, with the indices in `sources` of its x and, if it is shifted, its next_x.
INPUT = _table(*_PLACE, "source", "next_source")

#: What a push should hold for a leaf. `key`, `model` (an array of the right shape and dtype) and
#: `scalar` (the dtype's scalar type, or 0 for a leaf with axes) are addresses of Python objects.
#: `low` and `high` bound the integers that it takes.
EXPECTED = _table("key", "model", "scalar", "nbytes", "dtype", "low", "high")
Expected = Annotated[NDArray[Any], numba.from_dtype(EXPECTED)[::1]]


#: The Python types that `locate` knows. It is given their addresses, in this order.
KINDS = (np.ndarray, float, np.float64, int, bool)
ARRAY, REAL, NUMPY_REAL, INTEGER, BOOLEAN = range(len(KINDS))


class Inputs(NamedTuple):
    """The steps to write. Shifted leaves come first, and the two flags last."""

    leaves: Annotated[NDArray[Any], numba.from_dtype(INPUT)[::1]]
    sources: Sources
    tally: Ints  # the steps and episodes of the last write, for a caller that missed its result
    shifted: int  # how many leaves are shifted
    state: int  # how many of those belong to `state`
    reward: int  # which leaf is the scalar reward, or -1
    grows: bool  # whether to ask for more room rather than overwrite


#: A leaf to gather, into the output block at `target`. `row` is START, LAST or AFTER.
OUTPUT = _table(*_PLACE, "target", "row", "action")
COPY, STACK, SUM = range(3)

#: One column per window. START is the row of its first step, LAST that of its last, and
#: AFTER the one that holds the last step's next_x.
Windows = Annotated[NDArray[np.int64], numba.int64[:, ::1]]
WINDOW_FIELDS = 6
OWNER, KEY, LENGTH, START, LAST, AFTER = range(WINDOW_FIELDS)


class Draw(NamedTuple):
    """What choosing windows needs."""

    windows: Windows
    stack: int  # frames of history that a start must have, its own included
    lows: Ints  # scratch: one per stream
    totals: Ints  # scratch: one per stream
    masses: Floats  # scratch: one per window, and one per start that may lack history


class Outputs(NamedTuple):
    """What to gather, and where in the output block each array goes (-1: nowhere)."""

    leaves: Annotated[NDArray[Any], numba.from_dtype(OUTPUT)[::1]]
    stack: int
    zero_padding: bool
    chunk: int  # how many windows are copied while the next so many are fetched
    terminated: int  # the offset of that flag in the ring
    terminated_stride: int
    key: int
    steps: int
    discount: int
    weight: int
    offsets: int
