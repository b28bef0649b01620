"""The arrays and tables that steer the kernels, so that one compiled kernel serves every schema."""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from .native.structs import Struct

Bytes = Annotated[NDArray[np.uint8], numba.uint8[::1]]
Ints = Annotated[NDArray[np.int64], numba.int64[::1]]
Floats = Annotated[NDArray[np.float64], numba.float64[::1]]
Random = Annotated[NDArray[np.uint64], numba.uint64[::1]]


def table(*fields: str) -> np.dtype[Any]:
    return np.dtype([(field, np.int64) for field in fields], align=True)


def rows_of(dtype: np.dtype[Any]) -> Any:
    return numba.from_dtype(dtype)[::1]


#: The dtypes that a trace can hold. Tables name one by its index here.
DTYPES = tuple(np.dtype(code) for code in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split())  # noqa: SIM905
FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 = range(11)
BOOL, TEXT = 11, 12  # text, of any width, is only compared and copied


def code_of(dtype: np.dtype[Any]) -> int:
    """What the tables call it."""
    return TEXT if dtype.kind == "U" else DTYPES.index(dtype)


STREAM = table(
    "base",  # the first of this stream's rows in the ring
    "size",  # how many rows it owns
    "start",  # the position that was written to row `base` when the stream was last empty
    "lap",  # the position that was written there most recently, which saves a division
    "end",  # one past the newest position
    "episodes",  # how many episodes it has begun
    "status",  # of the newest episode
    "cuts",  # how many episodes were cut because a step did not follow the one before
)
#: FLAGGED is closed by `terminated` or `truncated`. JOINING is closed, and the next will be JOINED.
CLOSED, OPEN, FLAGGED, JOINING = range(4)

#: The bits of a row's mark. An episode is JOINED if its first stacks hold the frames before it.
STEP, FIRST, JOINED = 1, 2, 4

#: Row r of a column is the `width` bytes at memory[offset + r * stride]. If the column is
#: compressed, a reference to them is there, and `log` is the index of its first log; else it is -1.
COLUMN = table("offset", "stride", "width", "dtype", "log")

#: One stream's frames of one compressed column.
LOG = table(
    "head",  # the address where the next goes
    "lease",  # from this address on, Python wants to give it a new page
    "limit",  # the end of its page
    "patience",  # the frames that may come before Python looks at its tail again
    "newest",  # the reference of the last frame in this page, or 0
    "latest",  # where `Logs.latest` has that frame whole
    "base",  # the address that its rows' references count from
)


class Logs(Struct):
    table: Annotated[NDArray[Any], rows_of(LOG)]
    latest: Bytes
    encode: int  # the address of that kernel, or 0 if no column is compressed
    has_room: int  # likewise


class Ring(Struct):
    """All that a buffer stores. Without priorities, the last three arrays are empty."""

    memory: Bytes
    columns: Annotated[NDArray[Any], rows_of(COLUMN)]  # shifted ones first, the two flags last
    marks: Bytes  # one per row, side by side, so that those of a million rows stay in cache
    episodes: Ints  # the number of each row's episode within its stream
    firsts: Ints  # the position where each stored episode began
    streams: Annotated[NDArray[Any], rows_of(STREAM)]
    limits: Ints  # one past each stream's last row
    changes: Ints  # indexed by WRITES and RESIZES
    logs: Logs
    pages: Any  # what owns their memory; kernels do not see it
    grows: bool  # whether it asks for more room rather than overwrite
    sums: Floats  # the levels of a sum tree with a leaf for every row, the leaves first
    levels: Ints  # where each level begins in `sums`
    settings: Floats  # indexed by ALPHA, EPS, LARGEST and LIMIT


WRITES, RESIZES = range(2)  # RESIZES counts only the writes that took more rows into use
ALPHA, EPS, LARGEST, LIMIT = range(4)


class Windows(Struct):
    """Chosen windows, or the single steps in them, with an entry for each in every array."""

    owner: Ints  # the stream
    start: Ints  # the row of the first step
    after: Ints  # the row that holds the last step's next_x
    last: Ints  # the row of the last step
    key: Ints
    length: Ints
    rows: Ints  # `start`, `after` and `last`, end to end


START, AFTER, LAST = range(3)
WINDOW_BYTES = 6 * 8


def make_windows(size: int) -> Windows:
    start, after, last, owner, key, length = every = np.zeros((6, size), np.int64)
    rows = every[:3].reshape(-1)
    return Windows(
        owner=owner, start=start, after=after, last=last, key=key, length=length, rows=rows
    )


class Draw(Struct):
    """What selecting starts needs."""

    windows: Windows
    history: int  # rows of its episode that a start must still have, its own included
    totals: Ints  # the running total of the streams' candidate rows
    counted: Ints  # the ring's count of changes when `totals` was made
    masses: Floats  # scratch: one per window
    parked: Floats  # scratch: a zero for each start that may lack its history
