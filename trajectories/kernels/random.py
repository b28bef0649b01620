"""SplitMix64: a random stream whose whole state is one counter, which each sampler owns."""

import numpy as np

from .jit import entry, kernel
from .tables import Ints, Random


@kernel
def uniform(random: Random) -> float:
    """A number in [0, 1)."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@kernel
def below(random: Random, limit: int) -> int:
    """An integer in [0, limit)."""
    return int(uniform(random) * limit)


@entry
def fill_below(random: Random, limit: int, out: Ints) -> None:
    for i in range(len(out)):
        out[i] = below(random, limit)


@entry
def shuffle(random: Random, items: Ints) -> None:
    """Fisher and Yates' way."""
    for i in range(len(items) - 1, 0, -1):
        j = np.uint64(below(random, i + 1))
        items[np.uint64(i)], items[j] = items[j], items[np.uint64(i)]
