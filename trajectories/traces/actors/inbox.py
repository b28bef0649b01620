"""The owner's end of a channel."""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from ...errors import SchemaError, TrajectoryClosed
from ...kernels.tables import WRITES
from ..stream import check_streams
from ..writing.writer import Observer, Writer
from .channel import (
    CLOSED,
    FAILURE,
    HEAD,
    PADDINGS,
    SIZE,
    STACKS,
    TAIL,
    USER,
    Channel,
    fence,
    new_file,
)
from .client import GRACE, Client
from .rows import WHERE, Form, Rows, store_rows

# A ring has at most so many bytes and rows, but at least two rows, and room for its largest extend.
# With a quarter of these bytes, a frame was measured to cost the owner nearly twice as much.
_MOST_BYTES, _MOST_ROWS = 1 << 25, 2048


class Inbox:
    """Stores a client's rows: before each use of the traces, and on a thread in between.

    With a `gate`, the thread alone stores them, when the gate lets it, and the actor waits. It
    closes with its `owner`, which `observer` is given.
    """

    def __init__(
        self,
        owner: Any,
        writer: Writer,
        observer: Callable[[Any], Observer | None] = lambda owner: None,
        gate: Any = None,
    ) -> None:
        self.owner, self._observer, self._gate = weakref.ref(owner), observer, gate
        self._store, self._tally = writer.store, writer.tally
        self._untold: Exception | None = None  # for a call of the owner's to raise
        self._stacks = 0  # STACKS, as the store was last told
        self._thread = threading.Thread(None, self._serve, "trajectories-client", daemon=True)

    def connect(self, streams: int | range) -> Client:
        store = self._store
        form = self._form = Form.of(store, check_streams(store, streams))
        self.streams = form.group
        store.check_writable()
        for kind in store.external():
            kind.refuse("take no pushes")
        if not store.schema:
            raise SchemaError(
                "a client checks its steps against the schema, but these traces have none yet. "
                "Give them one, as in CircularTraces(capacity, {'state': Trace(4), ...})."
            )
        if getattr(store.device, "type", "cpu") != "cpu" or not hasattr(os, "lockf"):
            raise NotImplementedError(
                "clients work neither on Windows nor with traces on an accelerator. Have actors "
                "send their steps through a queue, and push those into stream(index)."
            )
        older = [inbox for inbox in store.inboxes if set(inbox.streams) & set(self.streams)]
        for inbox in older:
            inbox.check_replaceable(self.streams)
        for inbox in older:  # only once none of them can refuse
            inbox.close()
        self._writer = Writer(store, form.group, self._tally, is_client=True)
        with store.lock:  # which stores what those had left, and keeps a fork out
            files, bells = (new_file(), new_file()), [x.detach() for x in socket.socketpair()]
            self._channel = Channel(form, self._writer.lead, *files, bells[0])
            self._state = self._channel.state
            row_bytes = len(form.group) * sum(x.nbytes for x in form.traces().values())
            self._state[SIZE] = min(max(_MOST_BYTES // row_bytes, 2), _MOST_ROWS)
            store.inboxes, store.hooks = [*store.inboxes, self], [*store.hooks, self.catch_up]
            # Unlike `atexit`, this comes before multiprocessing waits for the actors to end.
            self._finalizer = util.Finalize(self.owner(), self._abandon, exitpriority=0)
            self._thread.start()
            return Client(form, self._gate is not None, *map(os.dup, files), bells[1])

    def check_free(self, streams: Any) -> None:
        """Refuse another writer of these streams, while a live process pushes through it."""
        if (shared := set(self.streams).intersection(streams)) and self._is_in_use():
            raise self._taken(min(shared))

    def check_replaceable(self, streams: range) -> None:
        """Refuse a newer client of these streams, if this one is in use or has yet to be."""
        deadline = time.monotonic() + GRACE
        while self._is_in_use() or (not self._state[USER] and self._is_open()):
            if time.monotonic() >= deadline:
                raise self._taken(min(set(self.streams) & set(streams)))
            time.sleep(0.01)

    def _is_open(self) -> bool:
        return not self._state[CLOSED] and self._channel.wake()

    def _is_in_use(self) -> bool:
        is_mine = self._state[USER] == os.getpid()  # a process does not see its own mark
        return self._is_open() and (is_mine or not self._channel.lock(os.F_TEST))

    def _taken(self, stream: int) -> RuntimeError:
        return RuntimeError(
            f"stream {stream} belongs to client({self._form.streams}), and a stream has one user "
            "at a time. Use other streams, or once its process has ended, hand that client on or "
            "delete it."
        )

    def catch_up(self) -> None:
        state = self._state
        is_due = state[HEAD] != state[TAIL] or self._untold
        if is_due and self._gate is None and not self._store.is_held():
            self._take()
            if (error := self._untold) is not None:
                self._untold = None
                error.add_note(f"That came of the steps of client({self._form.streams}).")
                raise error

    def _take(self) -> None:
        """Store all that has come. What cannot be stored stays, for the next try."""
        state = self._state
        with self._store.mutex:
            head = state[HEAD]
            try:
                while (tail := state[TAIL]) < head:
                    self._store_up_to(head)
                state[FAILURE] = 0
            except Exception as error:  # or a warning that is raised once the rows are stored
                if not state[FAILURE]:
                    self._untold = error
                if state[TAIL] == tail:
                    self._channel.report(error)

    def _take_through_gate(self) -> None:
        """What cannot be stored is dropped, since the actor's call raises."""
        state, head = self._state, self._state[HEAD]

        def store() -> None:
            if state[CLOSED]:
                raise TrajectoryClosed("the client is closed.")
            self._store_up_to(head)

        try:
            while state[TAIL] < head:
                if self._waiting(head)[WHERE].any():
                    self._gate.push(store)
                else:  # the end of an episode waits for nobody
                    with self._store.mutex:
                        store()
                    self._gate.wake()
        except Exception as error:
            self._channel.report(error)
            fence()
            state[TAIL] = head

    def _waiting(self, head: int) -> Rows:
        """The rows from TAIL on, as far as `head` or the ring's end."""
        fence()
        first, count = self._state[TAIL] % self._state[SIZE], head - self._state[TAIL]
        return {path: x[first : first + count] for path, x in self._channel.rows().items()}

    def _store_up_to(self, head: int) -> None:
        store, rows, owner = self._store, self._waiting(head), self.owner()
        tail, writes = self._state[TAIL] + len(rows[WHERE]), store.ring.index.changes.item(WRITES)
        if (stacks := self._state[STACKS]) != self._stacks:
            store.show_stacks(stacks // 4, [name for name, bit in PADDINGS.items() if stacks & bit])
            self._stacks = stacks
        try:
            store_rows(self._writer, rows, None if owner is None else self._observer(owner))
            fence()
            self._state[TAIL] = tail
        except BaseException:  # after a Ctrl-C too, each row is stored once
            if store.ring.index.changes.item(WRITES) != writes:
                self._state[TAIL] = tail
            raise

    def _serve(self) -> None:
        state, take = self._state, self._take if self._gate is None else self._take_through_gate
        while self._channel.listen() and not state[CLOSED]:
            if state[HEAD] != state[TAIL]:
                take()
            self._channel.wake()
        with self._store.mutex:
            self.close()
            if self._gate is None:
                self._take()
            if not (self._untold or (state[FAILURE] and self._gate is None)):
                self._detach()
                self._finalizer.cancel()
            self._channel.bell.close()

    def _detach(self) -> None:
        """The lists are replaced, since other threads may be going through them."""
        self._store.inboxes = [x for x in self._store.inboxes if x is not self]
        self._store.hooks = [x for x in self._store.hooks if x != self.catch_up]

    def close(self) -> None:
        """Refuse further pushes. Those that have returned are still stored."""
        self._state[CLOSED] = 1
        fence()

    def _abandon(self) -> None:
        self.close()
        if self._gate is not None:
            self._gate.close()
        if util.is_exiting():  # a thread that is inside a library then can abort the process
            self._thread.join()

    def stay_behind(self) -> None:
        """In a forked child, which must neither take rows nor keep the owner's socket open."""
        self._detach()
        self._channel.close()
