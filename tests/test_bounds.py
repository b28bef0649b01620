"""Kernels check no bounds in production, so the state machine also runs with the checks on."""

from .helpers import python

OVERRUN = """
import numpy as np
from trajectories.kernels.native import raw
from trajectories.kernels.native.jit import entry, kernel
from trajectories.kernels.tables import Bytes

def copy_eight(memory: Bytes, offset: int) -> None:
    raw.copy(raw.at(memory, offset, 8), raw.at(memory, 0, 8), 8)

memory = np.zeros(64, np.uint8)[:16]
entry(kernel(copy_eight))(memory, 8)
print("within bounds")
entry(kernel(copy_eight))(memory, 9)
"""


def test_the_state_machine_passes_with_bounds_checks():
    result = python("-m", "pytest", "tests/test_state_machine.py", NUMBA_BOUNDSCHECK="1")
    assert "1 passed" in result.stdout


def test_bounds_checks_catch_a_raw_copy_that_is_one_byte_over():
    result = python("-c", OVERRUN, check=False, NUMBA_BOUNDSCHECK="1")
    assert "within bounds" in result.stdout
    assert "IndexError: raw access out of bounds" in result.stderr
