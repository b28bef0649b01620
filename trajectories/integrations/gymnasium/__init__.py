"""Wrappers for Gymnasium environments. They need the `gymnasium` extra."""

from ..._util.extras import needs

with needs("gymnasium"):
    import gymnasium

if not hasattr(gymnasium.vector, "AutoresetMode"):
    raise ImportError(
        f"Record and Transformed need Gymnasium 1.1 or later, but this is {gymnasium.__version__}. "
        'Run pip install "gymnasium>=1.1", or push the steps yourself.'
    )

from .record import Record
from .transformed import Transformed

__all__ = ["Record", "Transformed"]
