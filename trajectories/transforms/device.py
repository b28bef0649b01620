"""The last stage: everything becomes a tensor on one device."""

from typing import Any

import numpy as np

from ..arrays import is_tensor
from ..batch import Batch
from ..nested import map_leaves
from ..ragged import Ragged


class ToDevice:
    """Turns every array of a batch into a tensor on `device`. `dtype` casts the floating ones."""

    def __init__(self, device: Any, dtype: Any = None) -> None:
        import torch

        if device == "auto":
            device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"device {device!r} is not available here: {error}") from None
        self.dtype = dtype

    def __call__(self, batch: Any) -> Any:
        import torch

        moved: dict[int, Any] = {}  # the ragged traces of a batch share their offsets

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Ragged):
                return Ragged._trusted(move(leaf.values), move(leaf.offsets))
            if not (isinstance(leaf, np.ndarray) or is_tensor(leaf)):
                return leaf
            if id(leaf) not in moved:
                tensor = torch.as_tensor(leaf)
                dtype = self.dtype if tensor.is_floating_point() else None
                moved[id(leaf)] = tensor.to(self.device, dtype)
            return moved[id(leaf)]

        result = map_leaves(move, batch)
        return Batch(result) if isinstance(batch, Batch) else result
