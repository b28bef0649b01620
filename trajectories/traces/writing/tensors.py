"""One value as a tensor of exactly its trace's form. Nothing here looks at a tensor's numbers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._util.arrays import indexable, on_device
from ..._util.devices import is_ordinary, torch_dtype
from ..._util.trees import Path, label
from ...errors import SchemaError
from ..storage.schema import MAX_AXES, Trace
from .values import Lead, Mask, convert, shaped


def joined(value: Any, depth: int = MAX_AXES) -> Any:
    """A tensor, or lists of like tensors, as one with no graph. For anything else it is None."""
    if not isinstance(value, list | tuple):
        return value.detach() if is_ordinary(value) else None
    if not (value and depth) or (first := joined(value[0], depth - 1)) is None:
        return None
    items = [first, *(joined(x, depth - 1) for x in value[1:])]
    forms = {x if x is None else (x.shape, x.dtype, x.device) for x in items}
    if len(forms) > 1:
        return None
    return sys.modules["torch"].stack(list(map(indexable, items))).view(first.dtype)


def as_tensor(
    value: Any, trace: Trace, path: Path, lead: Lead, device: Any, where: Callable[[], Mask]
) -> Any:
    """`convert` for a device. What is no tensor is checked on the host, and needs `where()`."""
    if (tensor := joined(value)) is None:
        array = convert(value, trace, path, lead, where())
        return on_device(np.require(array, requirements="W"), device)
    tensor, dtype = shaped(tensor, trace, path, lead), torch_dtype(trace.dtype)
    if not _holds(dtype, tensor.dtype):
        raise SchemaError(
            f"trace {label(path)} holds {trace.dtype}, but got a tensor of {tensor.dtype}, whose "
            f"values may not fit. Traces on a device do not look: convert it with .to({dtype})."
        )
    return tensor.resolve_neg().to(dtype).to(device).contiguous()


@functools.cache
def _holds(dtype: Any, other: Any) -> bool:
    """Whether each value of `other` fits, if only rounded."""
    (low, high), (least, most) = _range(dtype), _range(other)
    return low <= least and most <= high and dtype.is_floating_point >= other.is_floating_point


def _range(dtype: Any) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    if dtype is torch.bool:
        return 0, 1
    info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    return info.min, info.max
