"""Sharing a large copy among threads.

These are ordinary threads that run kernels without the GIL. numba's own parallel loops would kill
forked children or abort under concurrent callers, depending on its threading layer.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ..kernels.jit import CORES

COUNT = min(CORES, 4)  # a few threads saturate memory

#: The fewest bytes that are worth waking a thread for.
WORTHWHILE = 1 << 21


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(COUNT - 1, "trajectories-gather")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Call `work(low, high)` on pieces of `range(count)`, which together move `nbytes`.

    Each thread takes the next piece when it is ready, so one that starts late delays nobody.
    """
    size = max(count * WORTHWHILE // (2 * nbytes), 1)
    lows = iter(range(0, count, size))

    def run() -> None:
        for low in lows:
            work(low, min(low + size, count))

    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # at exit, no thread can start
            helpers.extend(_pool().submit(run) for _ in range(COUNT - 1))
        run()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
