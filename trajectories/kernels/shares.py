"""How much of a draw one ring is due, when several rings are sampled as one."""

from .jit import kernel
from .ring import first_eligible, oldest, row_of
from .tables import STEP, Floats, Ring
from .tree import swap_ineligible, total_mass


@kernel
def count_ineligible(ring: Ring, stack: int) -> int:
    """The stored steps that lack history: at most `stack - 1` a stream."""
    count = 0
    for owner in range(len(ring.streams)):
        stream = ring.streams[owner]
        for position in range(oldest(stream), first_eligible(ring, stream, stack)):
            count += ring.marks[row_of(stream, position)] & STEP
    return count


@kernel
def eligible_mass(ring: Ring, stack: int, parked: Floats) -> float:
    """The mass of the steps that have their history. `parked` holds a zero for each other step.

    Those may hold nearly all the mass, so they leave the tree for a moment: subtracting them
    would round the rest away.
    """
    swap_ineligible(ring, stack, parked)
    mass = total_mass(ring.tree)
    swap_ineligible(ring, stack, parked)
    return mass
