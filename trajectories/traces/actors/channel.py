"""What an actor process shares with the owner of the traces. Nothing here has a name on disk.

    rows   . . . . x x x x x . . .     The actor writes from HEAD on, and then moves HEAD.
                   TAIL      HEAD      The owner stores up to HEAD, and then moves TAIL.

So each number has one writer, and a kill at any moment leaves whole writes only. A pair of sockets
wakes whoever waits, and tells each side when the other has gone.
"""

import mmap
import os
import select
import socket
import tempfile
import threading

import numpy as np

from ...errors import SchemaError, TrajectoryClosed
from ..writing.values import Lead
from .rows import Form, Rows

#: HEAD and TAIL count rows from the start, and the ring has SIZE. USER is the actor's process id.
#: STACKS is 0, or the depth of those that the actor shows, times 4, plus a bit for each padding.
HEAD, TAIL, SIZE, USER, CLOSED, FAILURE, STACKS = range(7)
PADDINGS = {"repeat": 1, "zero": 2}

#: The longest that either side goes without a look at the other, in seconds.
NAP = 0.1

_ERRORS = (TimeoutError, TrajectoryClosed, MemoryError, SchemaError, RuntimeError)
_MESSAGE = slice(64, 4096)  # bytes of the header, behind its numbers


def new_file() -> int:
    """A descriptor. On Linux it is plain memory, which the size of /dev/shm does not limit."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("trajectories")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def fence() -> None:
    """Other cores see what came before this first. Locks order memory, where stores may not."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class Channel:
    """One side's view of it. The descriptors become its own.

    Attributes:
        state: the header's numbers.
    """

    def __init__(self, form: Form, lead: Lead, header: int, ring: int, bell: int) -> None:
        self._traces, self._lead = form.traces(), lead
        self.header, self.ring = open(header, "r+b", 0), open(ring, "r+b", 0)  # noqa: SIM115
        self.bell = socket.socket(fileno=bell)
        self.bell.setblocking(False)
        self.header.truncate(_MESSAGE.stop)
        self._header = mmap.mmap(header, _MESSAGE.stop)
        self.state = memoryview(self._header).cast("q")
        self._rows: Rows = {}
        self._size = 0

    def close(self) -> None:
        self.state.release()
        for file in self._header, self.header, self.ring, self.bell:
            file.close()

    __del__ = close

    def rows(self) -> Rows:
        """The whole ring. The actor may change its SIZE while it is empty."""
        if self._size != (size := self.state[SIZE]):
            self._rows, self._size = self.lay_out(size), size
        return self._rows

    def lay_out(self, size: int) -> Rows:
        items, starts = size * (self._lead[0] if self._lead else 1), [0]
        for trace in self._traces.values():
            starts.append(starts[-1] + -(-items * trace.nbytes // 64) * 64)
        self.ring.truncate(starts[-1])
        memory = mmap.mmap(self.ring.fileno(), starts[-1])
        return {
            path: np.ndarray((size, *self._lead, *trace.shape), trace.dtype, memory, start)
            for (path, trace), start in zip(self._traces.items(), starts, strict=False)
        }

    def wake(self) -> bool:
        """Wake the other side. Returns whether it is still there."""
        try:
            self.bell.send(b"!")
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def listen(self) -> bool:
        """Wait to be woken, or for a `NAP`. Returns whether the other side is still there."""
        poll = select.poll()
        poll.register(self.bell, select.POLLIN)
        try:
            return not poll.poll(NAP * 1000) or bool(self.bell.recv(4096))
        except ConnectionError:
            return False

    def lock(self, command: int) -> bool:
        """Take or test the user's mark. Nobody waits for it, and it goes when its process does."""
        try:
            os.lockf(self.header.fileno(), command, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def report(self, error: Exception) -> None:
        """Tell the actor why its rows were not stored."""
        text = f"the owner could not store this client's steps: {type(error).__name__}: {error}"
        room = _MESSAGE.stop - _MESSAGE.start
        self._header[_MESSAGE] = text.encode(errors="replace")[:room].ljust(room)
        fence()
        kinds = [isinstance(error, kind) for kind in _ERRORS]
        self.state[FAILURE] = kinds.index(True) + 1 if any(kinds) else len(_ERRORS)

    def raise_failure(self) -> None:
        if failure := self.state[FAILURE]:
            raise _ERRORS[failure - 1](self._header[_MESSAGE].decode(errors="replace").rstrip())
