"""Moving and scaling the pixels of contiguous images."""

import numpy as np

from .native.jit import inline, kernel
from .native.objects import data_of
from .native.raw import CACHE_LINE, copy, load, prefetch_line, store
from .native.structs import Contiguous
from .native.vectors import memmove, numbers

_AHEAD = 1 << 14  # bytes of the next frame that are fetched while this one's edges are filled


@inline
def _repeat_pixel(
    row: int, rows: int, stride: int, pixel: int, x: int, low: int, high: int
) -> None:
    """In each of `rows`, copy the pixel in column `x` to the columns from `low` to `high`."""
    for column in range(low, high):
        source, gap = row + x * pixel, (column - x) * pixel
        if pixel == 1:
            for y in range(rows):
                store(source + y * stride + gap, load(source + y * stride, np.uint8))
        else:
            for y in range(rows):
                copy(source + y * stride + gap, source + y * stride, pixel)


@inline
def _overlap(corner: int, window: int, image: int) -> tuple[int, int, int]:
    """Along one axis: the corner, and the first and the end of the window's part in the image."""
    corner = min(max(corner, 1 - window), image - 1)
    return corner, max(-corner, 0), min(image - corner, window)


@kernel
def copy_windows(
    images: Contiguous,
    windows: Contiguous,
    corners: Contiguous,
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

    Windows of the images' own size may be written over them.
    """
    source, target, places = data_of(images), data_of(windows), numbers(data_of(corners), np.int64)
    stride, line = columns * pixel, width * pixel
    for sample in range(low, high):
        top, first_row, end_row = _overlap(places[2 * sample], rows, height)
        left, first, end = _overlap(places[2 * sample + 1], columns, width)
        count, size = end_row - first_row, (end - first) * pixel
        for frame in range(sample * frames, (sample + 1) * frames):
            inside = source + (frame * height + top + first_row) * line + (left + first) * pixel
            window = target + frame * rows * stride
            row = window + first_row * stride
            if stride == line:  # one run, whose pixels between the rows are overwritten next
                memmove(row + first * pixel, inside, (count - 1) * stride + size)
            else:
                for y in range(count):
                    copy(row + y * stride + first * pixel, inside + y * line, size)
            for offset in range(0, min(height * line, _AHEAD), CACHE_LINE):
                prefetch_line(source + (frame + 1) * height * line + offset)
            _repeat_pixel(row, count, stride, pixel, first, 0, first)
            _repeat_pixel(row, count, stride, pixel, end - 1, end, columns)
            _repeat_pixel(window, 1, 0, stride, first_row, 0, first_row)  # a row as one pixel
            _repeat_pixel(window, 1, 0, stride, end_row - 1, end_row, rows)


@kernel
def scale_bytes(images: Contiguous, scaled: Contiguous, low: int, high: int) -> None:
    """scaled[i] = images[i] / 255 as float32, for i from `low` to `high`."""
    source, target = numbers(data_of(images), np.uint8), numbers(data_of(scaled), np.float32)
    for i in range(low, high):
        target[i] = np.float32(source[i]) / np.float32(255)
