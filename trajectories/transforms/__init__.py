"""From a batch to a new batch. Torch is imported only when a transform needs it."""

from .base import Transform
from .cast import Cast
from .compose import Compose
from .device import ToDevice
from .image import CenterCrop, Crop, RandomCrop, RandomShift, ScaleImage
from .normalize import Normalize
from .values import check_same_shape, to_int, to_numpy, to_torch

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
