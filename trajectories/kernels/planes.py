"""Three colours, between a plane for each and side by side in each pixel."""

import numpy as np

from .jit import entry
from .tables import Bytes, ReadOnlyBytes


@entry
def to_planes(pixels: ReadOnlyBytes, planes: Bytes) -> None:
    size = len(planes) // 3
    red, green, blue = planes[:size], planes[size : 2 * size], planes[2 * size :]
    for i in range(size):
        at = np.uint64(3 * i)
        red[i], green[i], blue[i] = pixels[at], pixels[at + np.uint64(1)], pixels[at + np.uint64(2)]


@entry
def to_pixels(planes: ReadOnlyBytes, pixels: Bytes) -> None:
    size = len(planes) // 3
    red, green, blue = planes[:size], planes[size : 2 * size], planes[2 * size :]
    for i in range(size):
        at = np.uint64(3 * i)
        pixels[at], pixels[at + np.uint64(1)], pixels[at + np.uint64(2)] = red[i], green[i], blue[i]
