"""Cutting a window from each selected start."""

import numpy as np

from .native.jit import kernel
from .ring import episode_span, following, position_of, row_of, walk_forward
from .tables import Ring, Windows

_LONGEST_WALK = 64  # steps, beyond which looking the episode up is quicker than following its marks


@kernel
def cut_windows(ring: Ring, windows: Windows, count: int, n: int) -> int:
    """Cut each after `n` steps or at its episode's end. Returns the steps in all."""
    total = 0
    for i in range(count):
        owner, row = windows.owner[i], windows.start[i]
        stream = ring.streams[np.uint64(owner)]
        if n == 1:
            length, last = 1, row
        elif n <= _LONGEST_WALK:
            length, last = walk_forward(ring, stream, row, n)
        else:
            position = position_of(stream, row)
            length = min(episode_span(ring, owner, ring.episodes[row])[1] - position + 1, n)
            last = row_of(stream, position + length - 1)
        windows.length[i], windows.last[i], windows.after[i] = length, last, following(stream, last)
        total += length
    return total


@kernel
def unroll(ring: Ring, windows: Windows, count: int, steps: Windows) -> None:
    """Make each step of each window a window of its own, to gather a ragged batch."""
    step = 0
    for i in range(count):
        owner, row = windows.owner[i], windows.start[i]
        stream = ring.streams[owner]
        for _ in range(windows.length[i]):
            steps.owner[step], steps.start[step] = owner, row
            row = steps.after[step] = following(stream, row)
            step += 1
