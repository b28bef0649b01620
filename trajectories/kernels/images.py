"""Cutting windows out of images."""

from typing import Annotated

import numba
import numpy as np
from numpy.typing import NDArray

from .extending import move, prefetch
from .jit import entry

Images = Annotated[NDArray[np.uint8], numba.types.Array(numba.uint8, 5, "C", readonly=True)]
Windows = Annotated[NDArray[np.uint8], numba.uint8[:, :, :, :, ::1]]
Corners = Annotated[NDArray[np.int64], numba.int64[:, ::1]]


@entry
def copy_windows(images: Images, windows: Windows, corners: Corners, low: int, high: int) -> None:
    """Fill the windows of the samples from `low` to `high`.

    The axes are samples, frames, height, width and a pixel's bytes. A sample's window has its top
    and left in `corners`, and overlaps the image. Outside the image, edge pixels repeat:

        image   a b c d      left = -2      window   a a a b
    """
    _, frames, height, width, pixel = images.shape
    rows, columns = windows.shape[2:4]
    source, target = images.reshape(-1), windows.reshape(-1)
    for sample in range(low, high):
        top, left = corners[sample, 0], corners[sample, 1]
        first, end = max(-left, 0), min(width - left, columns)  # the columns inside the image
        for frame in range(sample * frames, (sample + 1) * frames):
            for y in range(rows):
                row = frame * height + min(max(top + y, 0), height - 1)
                to, at = (frame * rows + y) * columns + first, row * width + left + first
                move(target, to * pixel, source, at * pixel, (end - first) * pixel)
                prefetch(source, (at + height * width) * pixel)  # the same row of the next frame
                prefetch(target, (to + rows * columns) * pixel)
        lines = windows[sample].reshape(frames * rows, columns * pixel)
        for byte in range(first * pixel - 1, -1, -1):
            for y in range(len(lines)):
                lines[y, byte] = lines[y, byte + pixel]
        for byte in range(end * pixel, columns * pixel):
            for y in range(len(lines)):
                lines[y, byte] = lines[y, byte - pixel]
