"""A replay buffer for Stable-Baselines3's off-policy algorithms. It needs the `sb3` extra."""

from ..._util.extras import needs

with needs("sb3"):
    from .adoption import adopt
    from .buffer import ReplayBuffer

ReplayBuffer.__module__ = __name__  # which saved models and buffers name

__all__ = ["ReplayBuffer", "adopt"]
