"""From ragged windows to rows of one length."""

import numpy as np

from .native.jit import kernel
from .native.objects import data_of
from .native.raw import memcpy, store
from .native.structs import Contiguous
from .tables import Ints


@kernel
def longest(offsets: Ints) -> int:
    """The steps of the longest window, or -1 unless the offsets rise from 0."""
    if len(offsets) == 0 or offsets[0] != 0:
        return -1
    most = 0
    for i in range(1, len(offsets)):
        if offsets[i] < offsets[i - 1]:
            return -1
        most = max(most, offsets[i] - offsets[i - 1])
    return most


@kernel
def mark_steps(offsets: Ints, length: int, mask: Contiguous) -> None:
    """Set the places of `mask[window]` that hold a step."""
    begin = data_of(mask)
    for i in range(len(offsets) - 1):
        for place in range(offsets[i + 1] - offsets[i]):
            store(begin + i * length + place, np.uint8(1))


@kernel
def spread(offsets: Ints, length: int, width: int, values: Contiguous, padded: Contiguous) -> None:
    """Copy each window's steps, of `width` bytes each, to the beginning of `padded[window]`."""
    for i in range(len(offsets) - 1):
        size = (offsets[i + 1] - offsets[i]) * width
        memcpy(data_of(padded) + i * length * width, data_of(values) + offsets[i] * width, size)
