"""Wrappers for Gymnasium environments. They need the `gymnasium` extra."""

from ..._util.extras import needs

with needs("gymnasium"):
    from .record import Record
    from .transformed import Transformed

__all__ = ["Record", "Transformed"]
