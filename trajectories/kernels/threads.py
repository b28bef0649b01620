"""Work on other threads, which a Ctrl-C at any moment leaves in order.

`threading.Condition` and all that builds on it (events, futures, `Thread.start`) take their locks
in Python code, where an interrupt can leave one held. Here every wait is a `with` on a plain lock
or a `SimpleQueue`, which are written in C. numba's own parallel loops are no help: they kill forked
children or abort under concurrent callers, depending on its threading layer.
"""

import _thread
import atexit
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numba

#: The cores that this process may use, or NUMBA_NUM_THREADS. A few threads saturate memory.
_SHARERS = min(int(numba.config.NUMBA_NUM_THREADS), 4)  # type: ignore[attr-defined]

#: The fewest bytes that are worth waking a thread for.
WORTHWHILE = 1 << 21


class Job:
    """A call that one thread makes and another waits for."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._outcome: list[Any] = [None, None]
        self._running, self._unfinished = threading.RLock(), threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        with self._running:
            function, self._function = self._function, None
            if function is not None:
                try:
                    self._outcome[0] = function()
                except BaseException as error:
                    self._outcome[1] = error
                del function
                self._unfinished.release()

    def withdraw(self) -> None:
        """See that the call never starts, or wait for it if it has."""
        with self._running:
            if self._function is not None:
                self._function = None
                self._unfinished.release()

    def result(self) -> Any:
        """Wait for the call, and return or raise what it did."""
        with self._unfinished:
            if self._outcome[1] is not None:
                raise self._outcome.pop()  # kept, it would be in a cycle with its own traceback
            return self._outcome[0]


class Worker:
    """A thread that runs jobs in order. It ends on `close`, with this object, or at exit."""

    def __init__(self, name: str) -> None:
        self.pid = os.getpid()  # a forked child has none of its parent's threads
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], name=name, daemon=True)
        self._end = weakref.finalize(self, self._jobs.put, None)
        _workers[id(self)] = self
        try:  # signals reach only the main thread, so a bare one does the starting
            _thread.start_new_thread(self._thread.start, ())
        except RuntimeError:  # at exit, no thread can start
            self._end()

    def submit(self, job: Job) -> Job:
        """Queue a call. Once the thread has ended, the caller makes it."""
        self._jobs.put(job)
        if not self._end.alive:
            job.run()
        return job

    def close(self, wait: bool = True) -> None:
        self._end()
        self._jobs.put(None)  # in case an interrupt cut that call short before
        mine = self.pid == os.getpid() and self._thread is not threading.current_thread()
        if wait and mine and self._thread.is_alive():
            self._thread.join()


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
        del job


_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


@atexit.register
def _finish() -> None:
    """A thread that is still inside a library when the interpreter ends can abort the process."""
    for worker in list(_workers.values()):
        worker.close()


@functools.cache
def _helper(number: int, pid: int) -> Worker:
    return Worker(f"trajectories-{number}")


def share(work: Callable[[int, int], None], count: int, nbytes: int) -> None:
    """Call `work(low, high)` on pieces of `range(count)`, which together move `nbytes`.

    Each thread takes the next piece when it is ready, so one that starts late delays nobody.
    """
    if nbytes < WORTHWHILE or count < 2:
        work(0, count)
        return
    size = max(count * WORTHWHILE // (4 * nbytes), 1)
    # An end for each thread. Without the GIL a deque is still atomic, but an iterator is not.
    lows = deque([*range(0, count, size), *[None] * _SHARERS])

    def run() -> None:
        while (low := lows.popleft()) is not None:
            work(low, min(low + size, count))

    jobs = [Job(run) for _ in range(1, _SHARERS)]
    try:
        for number, job in enumerate(jobs, 1):
            _helper(number, os.getpid()).submit(job)
        run()
        for job in jobs:
            job.withdraw()
    except BaseException:  # no helper may go on writing into what the next batch will use
        for job in jobs:
            job.withdraw()
        raise
    for job in jobs:
        job.result()


def share_each(work: Callable[[Any], Any], items: Sequence[Any], nbytes: int = WORTHWHILE) -> None:
    """Call `work(item)` on each, which takes as long as moving `nbytes`."""

    def run(low: int, high: int) -> None:
        for item in items[low:high]:
            work(item)

    share(run, len(items), len(items) * nbytes)
