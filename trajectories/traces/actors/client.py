"""The actor's end of a channel."""

import os
import time
from multiprocessing import context, reduction
from typing import Any

from ...errors import TrajectoryClosed
from ...kernels.write import GO_ON
from .channel import CLOSED, FAILURE, HEAD, NAP, PADDINGS, SIZE, STACKS, TAIL, USER, Channel, fence
from .rows import Form, Rows, Sender

#: The seconds for which a user that was just killed is given time to end.
GRACE = 1.0


class Client(Sender):
    """Pushes into its streams from another process. Get it from `client(streams)`.

    Pass it as an argument of a `multiprocessing.Process`. One process uses it at a time. Once that
    has ended, it can go to another, whose first write cuts the open episodes.

    If the owner cannot store steps, as when its memory is full, they wait and are tried again.
    The error is raised by one call of the owner's, and until it has passed by each write here.
    """

    def __init__(self, form: Form, blocks: bool, *descriptors: int) -> None:
        """If it `blocks`, each write waits until the owner has stored or refused it."""
        super().__init__(form)
        self._channel, self._blocks = Channel(form, self._lead, *descriptors), blocks
        self._state, self._next_look = self._channel.state, 0.0

    def show_stacks(self, depth: int, paddings: list[str]) -> None:
        """The form stays in this process, so they go through the header."""
        self._state[STACKS] = 4 * depth + sum(PADDINGS[name] for name in paddings)

    def _claim(self) -> None:
        deadline = time.monotonic() + GRACE
        while not self._channel.lock(os.F_TLOCK):
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"process {self._state[USER]} is using {self!r}, and a stream has one user at "
                    "a time. Give each actor a client of other streams."
                )
            time.sleep(0.01)
        self._state[USER] = os.getpid()

    def _reserve(self, count: int) -> tuple[Rows, int]:
        channel, state = self._channel, self._state
        if (now := time.monotonic()) > self._next_look:
            if not channel.wake():
                raise self._closed()
            self._next_look = now + NAP
        if state[CLOSED]:
            raise self._closed()
        if self._blocks:
            if state[HEAD] != state[TAIL]:  # whoever wrote those was interrupted or killed
                self._wait(0)
            state[FAILURE] = 0  # that was the answer to an earlier write
        elif state[FAILURE]:
            channel.raise_failure()
        if count > state[SIZE]:
            self._wait(0)
            for array in channel.lay_out(count).values():
                array.view("u1").fill(0)  # or a skipped row might hold bytes that are no text
            state[SIZE] = count
        size = state[SIZE]
        if (first := state[HEAD] % size) + count > size:  # a write lies in one piece
            self._skip(size - first, GO_ON)
            first = 0
        if state[HEAD] - state[TAIL] > size - count:
            self._wait(size - count)
        return channel.rows(), first

    def _commit(self, count: int) -> None:
        state = self._state
        fence()
        state[HEAD] = head = state[HEAD] + count
        fence()
        if self._blocks or state[CLOSED]:  # the owner may have taken its last look
            self._wait(0)
            self._channel.raise_failure()
        elif head % (state[SIZE] // 2) < count:
            self._channel.wake()

    def _wait(self, most: int) -> None:
        """Until at most so many rows are left for the owner to store."""
        channel, state = self._channel, self._state
        is_there = channel.wake()
        while state[HEAD] - state[TAIL] > most:
            if not self._blocks:  # or else the owner goes past what it cannot store
                channel.raise_failure()
            if not is_there:
                raise self._closed()
            is_there = channel.listen()
        fence()

    def _closed(self) -> TrajectoryClosed:
        return TrajectoryClosed(
            f"nothing was stored: the owner of {self!r} has closed or ended, or has given those "
            "streams to a newer client."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            raise TypeError(
                "a client can be neither copied nor sent through a queue or to a pool's task. Pass "
                "it in the args of a multiprocessing.Process, or in a pool's initargs."
            )
        files = self._channel.header, self._channel.ring, self._channel.bell
        return _arrived, (self.form, self._blocks, [reduction.DupFd(x.fileno()) for x in files])

    def __repr__(self) -> str:
        return f"client({self.form.streams})"


def _arrived(form: Form, blocks: bool, files: list[Any]) -> Client:
    return Client(form, blocks, *(file.detach() for file in files))
