"""The fence around the code that knows layouts and private names."""

import numpy as np
import pytest

from trajectories.kernels.native.structs import Struct
from trajectories.kernels.tables import Ints


class Counts(Struct):
    counts: Ints
    total: int


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros(4, np.int32),
        np.zeros(4, np.dtype(np.int64).newbyteorder()),
        np.zeros(4, np.int64)[::2],
        np.zeros((2, 2), np.int64),
        [0, 0],
        0,
    ],
)
def test_a_struct_refuses_an_array_that_its_kernels_would_misread(wrong):
    sound = Counts(counts=np.zeros(4, np.int64), total=0)
    with pytest.raises(
        TypeError, match="'counts' of Counts must be a contiguous 1-d array of int64"
    ):
        sound.but(counts=wrong)
    with pytest.raises(TypeError, match="'total' of Counts must be a number"):
        sound.but(total=sound.counts)
