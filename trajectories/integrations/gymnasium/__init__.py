"""Wrappers for Gymnasium environments. They need the `gymnasium` extra."""

from ...extras import needs

with needs("gymnasium"):
    from .record import Record

__all__ = ["Record"]
