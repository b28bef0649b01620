"""N-step returns, summed where the rewards lie."""

import numpy as np

from .cut import Transitions
from .extending import Bundle, Bundles, prefetch, store
from .jit import entry, kernel
from .ring import following
from .tables import FLOAT64, Bytes, Ring, Singles, Windows
from .values import itemsize, read_number

_CHUNK = 16  # windows that are summed while the next so many are fetched


class Sums(Bundle):
    column: int  # of rewards
    target: Bytes  # float64 if they are, and else float32


class Returns(Bundle):
    cut: Transitions
    sums: Bundles[Sums]
    discount: Singles


@kernel
def _sum(
    ring: Ring, windows: Windows, low: int, high: int, gamma: float, cut: Transitions, sums: Sums
) -> None:
    """Σ gamma**j * reward[t + j] over each of these windows, summed in float64."""
    rewards = ring.slots[sums.column]
    size = itemsize(rewards.dtype)
    elements = rewards.width // size
    for element in range(elements):
        for i in range(np.uint64(low), np.uint64(high)):
            row, total, factor = cut.start[i], 0.0, 1.0
            wraps = cut.last[i] < row  # only then is there need to look at its stream
            for _ in range(cut.steps[i]):
                at = row * rewards.stride + element * size
                total += factor * read_number(rewards.memory, at, rewards.dtype)
                factor *= gamma
                row = following(ring.index.streams[windows.owner[i]], row) if wraps else row + 1
            place = np.int64(i) * elements + element
            if rewards.dtype == FLOAT64:
                store(sums.target, 8 * place, total)
            else:
                store(sums.target, 4 * place, np.float32(total))


@entry
def fold(ring: Ring, windows: Windows, count: int, gamma: float, out: Returns) -> None:
    """Each window's sums of rewards, and its discount. A scalar reward lies beside the flags."""
    cut, terminated = out.cut, ring.slots[-2]
    length, power = 0, 1.0
    for chunk in range(-_CHUNK, count, _CHUNK):
        low, high = max(chunk, 0), min(chunk + _CHUNK, count)
        for i in range(np.uint64(high), np.uint64(min(high + _CHUNK, count))):
            for row in range(cut.start[i], cut.start[i] + min(cut.steps[i], _CHUNK)):
                prefetch(terminated.memory, row * terminated.stride)
        for sums in out.sums:
            _sum(ring, windows, low, high, gamma, cut, sums)
        for i in range(np.uint64(low), np.uint64(high)):
            if cut.steps[i] != length:
                length, power = cut.steps[i], gamma ** cut.steps[i]
            is_terminal = terminated.memory[np.uint64(cut.last[i] * terminated.stride)]
            out.discount[i] = 0.0 if is_terminal else power
