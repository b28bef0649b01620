"""Kernels check no bounds in production, so the state machine also runs with the checks on."""

import warnings

import numpy as np
import pytest
from numba.core.errors import NumbaError

from trajectories.kernels.random import shuffle
from trajectories.kernels.tables import make_windows

from .helpers import python

OVERRUN = """
import numpy as np
from trajectories.kernels.jit import entry
from trajectories.kernels.tables import Bytes
from trajectories.kernels.values import copy

@entry
def copy_eight(memory: Bytes, offset: int) -> None:
    copy(memory, offset, memory, 0, 8)

memory = np.zeros(64, np.uint8)[:16]
copy_eight(memory, 8)
print("within bounds")
copy_eight(memory, 9)
"""


def test_the_state_machine_passes_with_bounds_checks():
    result = python("-m", "pytest", "tests/test_state_machine.py", NUMBA_BOUNDSCHECK="1")
    assert "2 passed" in result.stdout


def test_bounds_checks_catch_a_copy_that_is_one_byte_over(tmp_path):
    (tmp_path / "overrun.py").write_text(OVERRUN)
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = python(tmp_path / "overrun.py", check=False, **settings)
    assert "within bounds" in result.stdout
    assert "IndexError: a copy is out of bounds" in result.stderr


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
def test_neither_a_bundle_nor_a_kernel_takes_an_array_that_it_would_misread(wrong):
    with pytest.raises(TypeError, match="'owner' of Windows must be"):
        make_windows(4).but(owner=wrong)
    is_swapped = isinstance(wrong, np.ndarray) and not wrong.dtype.isnative
    error = (TypeError, NumbaError) if is_swapped else TypeError  # numba 0.61 has its own for that
    with pytest.raises(error), warnings.catch_warnings(action="ignore"):
        shuffle(np.zeros(1, np.uint64), wrong)
