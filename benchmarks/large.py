"""Calls that take a millisecond, or could: `python -m benchmarks.large`.

The simulator has 4,096 environments, with states of 96 numbers and actions of 24.
"""

from functools import partial

from . import ratios
from .pairs import wide
from .ratios import Row

ASSIGNING = "numpy's slice assignment"

ROWS = [
    Row("push 4,096 environments", ASSIGNING, wide.wide_push, 3.5),
    Row(
        "the rewards alone of a 3-step batch of 32,768", "the whole batch", wide.rewards_alone, 0.25
    ),
    Row("extend by 10,000 steps", ASSIGNING, partial(wide.long_extend, 10_000), 2),
    Row("extend by 200 steps", ASSIGNING, partial(wide.long_extend, 200)),
    Row("a push and sequences, 0.001% eligible", "all eligible", wide.rare_starts, 10),
    Row("prioritized sequences, 99% of the mass on no start", "at first", wide.starved, 2),
]

if __name__ == "__main__":
    ratios.main(__doc__, ROWS)
