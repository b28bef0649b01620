"""Replay sharded over Ray actors. Importing this does not import Ray."""

from .client import Client
from .cluster import local_cluster
from .messages import ShardWarning
from .replay import ShardedReplay

__all__ = ["Client", "ShardWarning", "ShardedReplay", "local_cluster"]
