"""The arrays and tables that steer the kernels, so that one compiled kernel serves every schema."""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from .extending import Bundle, Bundles

int64: Any = np.int64  # to a type checker, an `int`

Bytes = Annotated[NDArray[np.uint8], numba.uint8[::1]]
ReadOnlyBytes = Annotated[NDArray[np.uint8], numba.types.Array(numba.uint8, 1, "C", readonly=True)]
Ints = Annotated[NDArray[np.int64], numba.int64[::1]]
Floats = Annotated[NDArray[np.float64], numba.float64[::1]]
Singles = Annotated[NDArray[np.float32], numba.float32[::1]]
Random = Annotated[NDArray[np.uint64], numba.uint64[::1]]


def table(*fields: str) -> np.dtype[Any]:
    return np.dtype([(field, np.int64) for field in fields], align=True)


def rows_of(dtype: np.dtype[Any]) -> Any:
    return numba.from_dtype(dtype)[::1]


#: The dtypes that a trace can hold. Tables name one by its index here.
DTYPES = tuple(np.dtype(code) for code in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split())  # noqa: SIM905
FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 = range(11)
BOOL, OPAQUE = 11, 12  # any other bytes are only compared and copied


def code_of(dtype: np.dtype[Any]) -> int:
    """What the tables call it."""
    return DTYPES.index(dtype) if dtype.kind in "biuf" else OPAQUE


STREAM = table(
    "base",  # the first of this stream's rows in the ring
    "size",  # how many rows it owns
    "start",  # the position that was written to row `base` when the stream was last empty
    "lap",  # the position that was written there most recently, which saves a division
    "end",  # one past the newest position
    "episodes",  # how many episodes it has begun
    "status",  # of the newest episode
    "cuts",  # how many episodes were cut because a step did not follow the one before
    "dropped",  # how many of its rows are marked so
)
#: FLAGGED is closed by `terminated` or `truncated`. JOINING is closed, and the next will be JOINED.
CLOSED, OPEN, FLAGGED, JOINING = range(4)

#: The bits of a row's mark. An episode is JOINED if its first stacks hold the frames before it.
#: Dropping an episode turns its STEPs into DROPPED, and makes the row that closes it a GAP.
STEP, FIRST, JOINED, DROPPED, GAP = 1, 2, 4, 8, 16


class Index(Bundle):
    """Where episodes begin and end. It knows nothing of what a step holds."""

    marks: Bytes  # one per row, side by side, so that those of a million rows stay in cache
    episodes: Ints  # the number of each row's episode within its stream
    firsts: Ints  # the position where each stored episode began
    streams: Annotated[NDArray[Any], rows_of(STREAM)]
    limits: Ints  # one past each stream's last row
    changes: Ints  # indexed by WRITES, RESIZES, RESETS and UPDATES
    grows: bool  # whether it asks for more room rather than overwrite
    # Without priorities, the rest are empty.
    sums: Floats  # the levels of a sum tree with a leaf for every row, the leaves first
    levels: Ints  # where each level begins in `sums`
    settings: Floats  # indexed by ALPHA, EPS, LARGEST and LIMIT
    updated: Ints  # a ring of the rows that were last given a new priority


#: RESIZES counts the writes that took more rows into use, RESETS the times that steps were
#: removed, and UPDATES the rows that went into `Index.updated`.
WRITES, RESIZES, RESETS, UPDATES = range(4)
ALPHA, EPS, LARGEST, LIMIT = range(4)


class Slots(Bundle):
    """What one column has of each row: `width` bytes at `memory[row * stride]`."""

    memory: Bytes
    stride: int
    width: int
    dtype: int  # by `code_of`


class Ring(Bundle):
    """All that a buffer stores. The index and the columns meet only in row numbers."""

    index: Index
    slots: Bundles[Slots]  # of each column: the shifted ones first, and the two flags last
    columns: Any  # the `Column` that each of those belongs to
    memory: Any  # the block of bytes that they lie in


class Windows(Bundle):
    """The starts that a selector chose, with an entry for each in every array."""

    owner: Ints  # the stream
    start: Ints  # the row
    key: Ints
    length: Ints  # the steps of its window, once that is cut
    masses: Floats  # scratch for draws by priority


WINDOW_BYTES = 5 * 8


def make_windows(size: int) -> Windows:
    owner, start, key, length = np.zeros((4, size), np.int64)
    return Windows(owner=owner, start=start, key=key, length=length, masses=np.zeros(size))
