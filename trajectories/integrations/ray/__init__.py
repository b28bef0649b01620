"""Replay sharded over Ray actors. Importing this does not import Ray."""

from .client import Client
from .cluster import local_cluster
from .replay import ShardedReplay
from .shard import ShardWarning

__all__ = ["Client", "ShardWarning", "ShardedReplay", "local_cluster"]
