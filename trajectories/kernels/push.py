"""The usual push, in one call with few arguments.

numba spends a fifth of a push on unpacking the dozen arrays that never change between pushes. So
they are unpacked once, by `freeze`, and `push` reads them back from those bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import kernel, kernel_with_gil, numba_type
from .objects import locate
from .raw import at, load, store
from .tables import Bools, Bytes, Expected, Floats, Inputs, Ints, Ring
from .write import NOT_WRITTEN, write


class Tables(NamedTuple):
    """The arguments of `locate` and `write` that stay the same."""

    expected: Expected
    kinds: Ints
    ring: Ring
    inputs: Inputs


FROZEN_BYTES = 4096  # several times what numba's form of `Tables` takes

_TABLES = numba_type(Tables)
_ZERO: Any = np.int64(0)  # as a literal, it would have each callee compiled again


@kernel
def freeze(tables: Tables, frozen: Bytes) -> None:
    """The caller must keep `tables` alive for as long as it uses `frozen`."""
    store(at(frozen, 0, FROZEN_BYTES), tables)


@kernel_with_gil
def push(step: int, frozen: Bytes, where: Bools, priorities: Floats) -> tuple[int, int, int, bool]:
    """`locate` and `write` a step that needs no converting, or else return NOT_WRITTEN."""
    expected, kinds, ring, inputs = load(at(frozen, 0, FROZEN_BYTES), _TABLES)
    inputs.tally[0] = 0
    if locate(step, _ZERO, expected, kinds, inputs.sources, _ZERO) >= 0:
        return NOT_WRITTEN, 0, -1, False
    return write(ring, inputs, _ZERO + 1, where, priorities)
