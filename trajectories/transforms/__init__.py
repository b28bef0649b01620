"""From a batch to a new batch. Torch is imported only when a transform needs it."""

from . import pytrees  # noqa: F401 (importing it registers them)
from .base import Transform
from .cast import Cast
from .compose import Compose
from .convert import check_same_shape, to_int, to_numpy, to_torch
from .device import ToDevice
from .image import CenterCrop, Crop, RandomCrop, RandomShift, ScaleImage
from .normalize import Normalize

__all__ = [
    "Cast",
    "CenterCrop",
    "Compose",
    "Crop",
    "Normalize",
    "RandomCrop",
    "RandomShift",
    "ScaleImage",
    "ToDevice",
    "Transform",
    "check_same_shape",
    "to_int",
    "to_numpy",
    "to_torch",
]
