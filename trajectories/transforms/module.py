"""A transform as a layer of a network. Importing this imports torch."""

from typing import Any

import torch

from .base import EVALUATION, TRAINING, Transform, run


class TransformModule(torch.nn.Module):
    """Calls a transform, whose state is part of the module's `state_dict`."""

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, x: Any) -> Any:
        return run(self.transform, x, TRAINING if self.training else EVALUATION)

    def get_extra_state(self) -> Any:
        return self.transform.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.transform.load_state_dict(state)

    def extra_repr(self) -> str:
        return repr(self.transform)
