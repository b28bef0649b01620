"""Camera frames as JPEG."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util import checks
from ..._util.extras import needs
from ..._util.parts import built_in
from ..._util.trees import label
from ...errors import SchemaError
from ...kernels import images
from .coded import Coded
from .column import ColumnSetup
from .schema import Kind, Leaf

_LONGEST_SIDE = 65_500  # that the format allows


@built_in
class JPEG(Kind):
    """Stores pictures with loss: `CircularTraces(..., compressed={"state": JPEG()})`.

    The trace is uint8, of shape `(H, W)` or with 1 or 3 channels first or last. Each frame is
    encoded once, and always reads the same. It needs the `jpeg` extra.

    Args:
        quality: from 1 to 100. Colours have half the resolution of brightness.
    """

    def __init__(self, quality: int = 90) -> None:
        self._quality = checks.integer("quality", quality, most=100)

    @property
    def quality(self) -> int:
        """As given."""
        return self._quality

    def make_column(self, leaf: Leaf, setup: ColumnSetup) -> Coded:
        return _Pictures(leaf, setup, self._quality)


class _Pictures(Coded):
    def __init__(self, leaf: Leaf, setup: ColumnSetup, quality: int) -> None:
        super().__init__(leaf, setup)
        shape = leaf.trace.shape + (1,) * (len(leaf.trace.shape) == 2)
        is_first = shape[-1:] not in [(1,), (3,)]
        self._pixels = shape[1:] + shape[:1] if is_first else shape  # as the library has them
        is_picture = len(shape) == 3 and self._pixels[2] in (1, 3) and max(shape) <= _LONGEST_SIDE
        if leaf.trace.dtype != np.uint8 or not is_picture:
            raise SchemaError(
                f"trace {label(leaf.path)} is {leaf.trace}, but JPEG takes uint8 of shape (H, W), "
                f"or with 1 or 3 channels first or last, and sides of up to {_LONGEST_SIDE:,}. "
                "Name only the pictures, such as compressed={('state', 'wrist'): JPEG()}."
            )
        with needs("jpeg"):
            import simplejpeg
        colours = self._pixels[2] == 3
        self._library, self._quality, self._planar = simplejpeg, quality, is_first and colours
        self._space, self._subsampling = ("RGB", "420") if colours else ("GRAY", "Gray")

    def compress(self, frame: NDArray[Any]) -> bytes:
        pixels = frame.reshape(-1)
        if self._planar:
            images.to_pixels(pixels, pixels := np.empty_like(pixels))
        return self._library.encode_jpeg(
            pixels.reshape(self._pixels),
            self._quality,
            self._space,
            self._subsampling,
            fastdct=False,
        )

    def expand(self, code: Any, frame: NDArray[Any]) -> None:
        if (size := self._library.decode_jpeg_header(code)[:2]) != self._pixels[:2]:
            raise ValueError(f"it has a height and width of {size}, not {self._pixels[:2]}.")
        pixels = np.empty(frame.size, np.uint8) if self._planar else frame.reshape(-1)
        self._library.decode_jpeg(
            code, self._space, fastdct=False, fastupsample=False, buffer=pixels
        )
        if self._planar:
            images.to_planes(pixels, frame.reshape(-1))
