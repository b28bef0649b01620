"""torch's private names. Only those who have imported torch call these."""

import importlib
from typing import Any

from .probes import probe


@probe("a tensor counts its changes", "padding on a device waits for the longest window's length")
def tensors_count_changes() -> bool:
    import torch

    with torch.inference_mode(False):
        tensor = torch.zeros(2, device="cpu")
        before = tensor._version  # noqa: SLF001
        tensor[1:].add_(1)
        return tensor._version > before  # noqa: SLF001


def version_of(tensor: Any) -> int | None:
    """It grows when the tensor is changed in place. None: there is no telling."""
    if not tensors_count_changes():
        return None
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001


def pytree() -> Any:
    return importlib.import_module("torch.utils._pytree")


@probe("torch takes new kinds of pytree", "torch.compile and vmap take arrays, but no whole Batch")
def torch_has_pytrees() -> bool:
    return all(hasattr(pytree(), x) for x in ("register_pytree_node", "MappingKey", "GetAttrKey"))
