"""Kernels check no bounds in production, so the state machine also runs with the checks on."""

from .helpers import python

OVERRUN = """
import numpy as np
from trajectories.kernels.native import raw
from trajectories.kernels.native.jit import entry, kernel
from trajectories.kernels.padding import mark_steps
from trajectories.kernels.tables import Bytes

def copy_eight(memory: Bytes, offset: int) -> None:
    raw.copy(raw.at(memory, offset, 8), raw.at(memory, 0, 8), 8)

memory = np.zeros(64, np.uint8)[:16]
entry(kernel(copy_eight))(memory, 8)
print("within bounds")
for wrong in memory[::2], memory.view(np.int32), memory.reshape(2, 8), list(memory):
    try:
        entry(kernel(copy_eight))(wrong, 0)
    except TypeError as error:
        print(error)
for wrong in np.zeros((2, 4), bool)[:, ::2], [False] * 4:
    try:
        entry(mark_steps)(np.array([0, 1, 2], np.int64), 2, wrong)
    except TypeError as error:
        print(error)
entry(kernel(copy_eight))(memory, 9)
"""


def test_the_state_machine_passes_with_bounds_checks():
    result = python("-m", "pytest", "tests/test_state_machine.py", NUMBA_BOUNDSCHECK="1")
    assert "2 passed" in result.stdout


def test_bounds_checks_catch_a_wrong_array_and_a_raw_copy_that_is_one_byte_over():
    result = python("-c", OVERRUN, check=False, NUMBA_BOUNDSCHECK="1")
    assert "within bounds" in result.stdout
    assert (
        result.stdout.count("'memory' of copy_eight must be a contiguous 1-d array of uint8") == 4
    )
    assert result.stdout.count("'mask' of mark_steps must be a contiguous array") == 2
    assert "IndexError: raw access out of bounds" in result.stderr
