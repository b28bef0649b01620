"""Reading LeRobot's datasets, without LeRobot. It needs the `lerobot` extra."""

from ..._util.extras import needs

with needs("lerobot"):
    from .reader import load_dataset
    from .reader import opened as opened

__all__ = ["load_dataset"]
