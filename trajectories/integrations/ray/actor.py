"""The Ray actor around a shard, which keeps trying when a restart fails."""

import threading
import time
import warnings
from pathlib import Path
from typing import Any

from ...traces.storage import memory
from .cluster import connected
from .messages import RETRY_SECONDS, Blueprint, NotBack
from .shard import Shard


class ShardActor:
    """Ray runs `__init__` again when the process has died, but never again once that has raised."""

    def __init__(self, blueprint: Blueprint, directory: Path, index: int, shards: int) -> None:
        memory.ends_by_kill = True
        self._index, self._arguments = index, (blueprint, directory, index, shards)
        self._shard: Shard | None = None
        with warnings.catch_warnings(action="ignore"):  # Ray answers by a call that it deprecates
            restarted = connected().get_runtime_context().was_current_actor_reconstructed
        if not restarted:
            self._shard = Shard(*self._arguments)  # an error here is raised to the user
        elif not self._try_to_open():
            threading.Thread(target=self._keep_trying, daemon=True).start()

    def write(self, *arguments: Any) -> None:
        self._opened().write(*arguments)

    def sync(self, *arguments: Any) -> Any:
        return self._opened().sync(*arguments)

    def draw(self, *arguments: Any) -> Any:
        return self._opened().draw(*arguments)

    def save(self) -> None:
        self._opened().save()

    def _opened(self) -> Shard:
        if self._shard is None:
            raise NotBack(f"shard {self._index} cannot restart, and keeps trying: {self._cause}")
        return self._shard

    def _try_to_open(self) -> bool:
        try:
            self._shard = Shard(*self._arguments)
        except Exception as error:
            self._cause = f"{type(error).__name__}: {error}"
        return self._shard is not None

    def _keep_trying(self) -> None:
        """On a thread of its own, so that the learner's calls never wait for a long load."""
        while self._shard is None:
            time.sleep(RETRY_SECONDS)
            self._try_to_open()
