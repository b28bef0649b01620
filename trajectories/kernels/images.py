"""Cutting windows out of images, scaling their bytes, and rearranging their colours."""

from typing import Annotated

import numba
import numpy as np
from numpy.typing import NDArray

from .extending import move, prefetch
from .jit import entry
from .tables import Bytes, ReadOnlyBytes, Singles
from .values import CACHE_LINE, copy

Images = Annotated[NDArray[np.uint8], numba.types.Array(numba.uint8, 5, "C", readonly=True)]
Crops = Annotated[NDArray[np.uint8], numba.uint8[:, :, :, :, ::1]]
Corners = Annotated[NDArray[np.int64], numba.int64[:, ::1]]

_AHEAD = 1 << 14  # bytes of the next frame that are fetched while this one's edges are filled


@entry
def copy_windows(images: Images, windows: Crops, corners: Corners, low: int, high: int) -> None:
    """Fill the windows of the samples from `low` to `high`. They may be the images themselves.

    The axes are samples, frames, height, width and a pixel's bytes. A sample's window has its top
    and left in `corners`, and overlaps the image. Outside the image, edge pixels repeat:

        image   a b c d      left = -2      window   a a a b
    """
    _, frames, height, width, pixel = images.shape
    rows, line, image_line = windows.shape[2], windows.shape[3] * pixel, width * pixel
    source, target = images.reshape(-1), windows.reshape(-1)
    image = np.empty(height * image_line, np.uint8)
    for frame in range(low * frames, high * frames):
        top, left = corners[frame // frames, 0], corners[frame // frames, 1] * pixel
        upper, lower = max(-top, 0), min(height - top, rows)  # the rows inside the image
        first, end = max(-left, 0), min(image_line - left, line)  # and those bytes of each
        window, corner = frame * rows * line, top * image_line + left
        move(image, 0, source, frame * len(image), len(image))
        for offset in range(0, min(len(image), _AHEAD), CACHE_LINE):
            prefetch(source, (frame + 1) * len(image) + offset)
        if line == image_line:  # one run, whose bytes between the rows are overwritten next
            begin, stop = upper * line + first, (lower - 1) * line + end
            move(target, window + begin, image, corner + begin, stop - begin)
        else:
            for y in range(upper, lower):
                at = corner + y * image_line + first
                copy(target, window + y * line + first, image, at, end - first)
        for byte in range(window + first - 1, window - 1, -1):
            for y in range(upper, lower):
                target[np.uint64(byte + y * line)] = target[np.uint64(byte + y * line + pixel)]
        for byte in range(window + end, window + line):
            for y in range(upper, lower):
                target[np.uint64(byte + y * line)] = target[np.uint64(byte + y * line - pixel)]
        for y in range(upper):
            move(target, window + y * line, target, window + upper * line, line)
        for y in range(lower, rows):
            move(target, window + y * line, target, window + (lower - 1) * line, line)


@entry
def scale_bytes(pixels: ReadOnlyBytes, scaled: Singles, low: int, high: int) -> None:
    for i in range(np.uint64(low), np.uint64(high)):
        scaled[i] = np.float32(pixels[i]) / np.float32(255)


@entry
def to_planes(pixels: ReadOnlyBytes, planes: Bytes) -> None:
    """Three colours, from side by side in each pixel to a plane for each."""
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
