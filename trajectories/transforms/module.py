"""A transform as a layer of a network. Importing this imports torch."""

from typing import Any

import torch


class TransformModule(torch.nn.Module):
    """Calls a transform, whose state is part of the module's `state_dict`."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, x: Any) -> Any:
        return self.transform(x) if self.training else self.transform.run_unrandom(x)

    def get_extra_state(self) -> Any:
        return self.transform.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.transform.load_state_dict(state)

    def extra_repr(self) -> str:
        return repr(self.transform)
