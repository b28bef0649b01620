"""Moving and scaling the pixels of contiguous images."""

import numpy as np

from .arguments import data
from .jit import inline, kernel
from .raw import copy, load, store
from .structs import Object


@inline
def _repeat_pixel(
    row: int, rows: int, stride: int, pixel: int, x: int, low: int, high: int
) -> None:
    """In each of `rows`, copy the pixel in column `x` to the columns from `low` to `high`."""
    for column in range(low, high):
        for begin in range(row, row + rows * stride, stride):
            copy(begin + column * pixel, begin + x * pixel, pixel)


@kernel
def copy_windows(
    images: Object,
    windows: Object,
    corners: Object,
    frames: int,
    height: int,
    width: int,
    rows: int,
    columns: int,
    pixel: int,
    low: int,
    high: int,
) -> None:
    """Cut a window of `rows` by `columns` from each frame of the samples from `low` to `high`.

    A sample's window has its top and left in `corners`. Outside the image, edge pixels repeat:

        image   a b c d      left = -2      window   a a a b
    """
    source, target, stride = data(images), data(windows), columns * pixel
    for sample in range(low, high):
        top = load(data(corners) + 16 * sample, np.int64)
        left = min(max(load(data(corners) + 16 * sample + 8, np.int64), 1 - columns), width - 1)
        first, end = max(-left, 0), min(width - left, columns)  # the columns inside the image
        for frame in range(sample * frames, (sample + 1) * frames):
            image = source + (frame * height * width + left + first) * pixel
            window = target + frame * rows * stride
            for y in range(rows):
                row = image + min(max(top + y, 0), height - 1) * width * pixel
                copy(window + y * stride + first * pixel, row, (end - first) * pixel)
            _repeat_pixel(window, rows, stride, pixel, first, 0, first)
            _repeat_pixel(window, rows, stride, pixel, end - 1, end, columns)


@kernel
def scale_bytes(images: Object, scaled: Object, low: int, high: int) -> None:
    """scaled[i] = images[i] / 255 as float32, for i from `low` to `high`."""
    source, target = data(images), data(scaled)
    for i in range(low, high):
        store(target + 4 * i, np.float32(load(source + i, np.uint8)) / np.float32(255))
