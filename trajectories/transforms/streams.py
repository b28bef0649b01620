"""Making a batch on a CUDA side stream, so that its copies overlap the learner's kernels."""

import functools
from collections.abc import Callable
from typing import Any

from .._util.arrays import Array, is_tensor
from .._util.parts import members_of
from .base import Stage
from .device import ToDevice
from .values import map_arrays


def make_ahead(make: Callable[[], Any], transform: Stage | None) -> Callable[[], Any]:
    """Call `make` now. The result is a function that hands the batch to its calling thread."""
    stages = members_of(transform)
    devices = [x.device for x in stages if isinstance(x, ToDevice) and x.device.type == "cuda"]
    if not devices:
        batch = make()
        return lambda: batch

    import torch

    device = devices[-1]
    side = _side_stream(device)
    with torch.cuda.stream(side):
        batch = make()
        ready = side.record_event()

    def receive() -> Any:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(ready)

        def claim(array: Array) -> Array:
            # Without this, freed memory would return to the side stream while kernels read it.
            if is_tensor(array) and array.device == device:
                (array.values() if array.is_nested else array).record_stream(stream)
            return array

        map_arrays(claim, batch)
        return batch

    return receive


@functools.cache
def _side_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)
