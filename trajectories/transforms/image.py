"""Crops, shifts and scaling of images, under any leading axes.

The helpers at the end see every array as `(samples, frames, height, width, channels)`.
"""

import contextlib
import functools
import math
import reprlib
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._util import checks
from .._util.arrays import Array, indexable, is_tensor, library, like
from .._util.parts import OwnsGenerator, built_in
from .._util.trees import children, label, leaves
from ..kernels import threads
from ..kernels.images import copy_windows, scale_bytes
from ..ragged import Ragged, for_each_step
from ..traces.storage.memory import empty
from ..traces.storage.schema import twin_path
from . import naming
from .base import FRESH, TRAINING, ArrayTransform, Origin, Transform, check_fields
from .naming import MISSING, Names
from .values import dtype_of

Per = Literal["sample", "array", "step"]

_MOST = 2**31  # pixels along an axis
_CHANNELS = 4  # so short an axis, beside two longer ones, is no height or width


def _offsets_axes(origin: Origin) -> int:
    """How many axes `OffsetSampler` gave the array: one or none."""
    mask = naming.offsets_mask(origin.batch, origin.path)
    return 0 if mask is MISSING else np.ndim(mask) - 1


def _has_steps(array: Array, origin: Origin, image_axes: int) -> bool:
    """Whether axis 1 counts steps, rather than a stack's frames or channels."""
    traces = children(origin.batch)
    if isinstance(traces.get("valid"), dict):
        return _offsets_axes(origin) == 1
    marks = (traces[name] for name in ("step_key", "terminated", "valid") if name in traces)
    places = getattr(next(marks, None), "shape", ())
    # A sequence's trace that comes only `once` has fewer axes than a twin that does not.
    twins = (naming.find(traces, x) for x in (origin.named, twin_path(origin.named)))
    least = max(2 + image_axes, *(getattr(twin, "ndim", 0) for twin in twins))
    return tuple(places) == tuple(array.shape[:2]) and array.ndim >= least


def _check_image(transform: Transform, array: Array, origin: Origin, channels_last: bool) -> None:
    lead = ["batch"] if origin.batched else []
    if _offsets_axes(origin):
        lead.append("offsets")
    if array.ndim < len(lead) + 2 + channels_last or 0 in array.shape[-2 - channels_last :]:
        axes = [*lead, "...", "height, width, channels" if channels_last else "height, width"]
        raise ValueError(
            f"{type(transform).__name__} takes images of shape ({', '.join(axes)}), but trace "
            f"{label(origin.path)} is {dtype_of(array)} of shape {tuple(array.shape)}. "
            "Pick the images with names=."
        )


def _check_channels(option: str, last: bool, array: Array, origin: Origin) -> None:
    """Refuse images whose channels seem to be at the other end than `option` says."""
    if array.ndim - origin.batched - _offsets_axes(origin) >= 3:
        shape = tuple(array.shape)
        other, *rest = shape[-3:] if last else shape[:-4:-1]
        if other <= _CHANNELS < min(rest):
            raise ValueError(
                f"trace {label(origin.path)} of shape {shape} seems to have its channels "
                f"{'first' if last else 'last'}, and they would be taken for pixels. "
                f"Pass {option}={not last}."
            )


@built_in
class ScaleImage(ArrayTransform):
    """Turns uint8 images into float32 in [0, 1]. Put it after `ToDevice`: bytes cross faster.

    Args:
        to_channels_first: also move `(..., height, width, channels)` to `(..., channels,
            height, width)`, as torch's convolutions take.
    """

    def __init__(
        self, *, to_channels_first: bool = False, names: Names = None, out_names: Names = None
    ) -> None:
        super().__init__(names=names, out_names=out_names)
        self._to_channels_first = checks.flag("to_channels_first", to_channels_first)

    def _change(self, array: Array, origin: Origin) -> Array:
        _check_image(self, array, origin, self._to_channels_first)
        if dtype_of(array) != "uint8":
            raise TypeError(
                f"ScaleImage takes uint8 images, but trace {label(origin.path)} is "
                f"{dtype_of(array)} of shape {tuple(array.shape)}."
            )
        if self._to_channels_first:
            _check_channels("to_channels_first", True, array, origin)
            array = library(array).moveaxis(array, -1, -3)
        if is_tensor(array):
            return array.contiguous().float().div_(255)
        scaled = empty(array.shape, np.dtype(np.float32))
        fill = functools.partial(scale_bytes, array.ravel(), scaled.reshape(-1))
        threads.share(fill, scaled.size, scaled.nbytes)
        return scaled


class _Spatial(ArrayTransform):
    """Works on the last two axes, or with `channels_last` on the two before the last."""

    _per: Per = "sample"

    def __init__(self, channels_last: bool, names: Names, out_names: Names) -> None:
        super().__init__(names=names, out_names=out_names)
        self._channels_last = checks.flag("channels_last", channels_last)

    def _change(self, array: Array, origin: Origin) -> Array:
        _check_image(self, array, origin, self._channels_last)
        _check_channels("channels_last", self._channels_last, array, origin)
        split = array.ndim - 2 - self._channels_last
        shape = array.shape
        lead, size, channels = shape[:split], shape[split : split + 2], shape[split + 2 :]
        outer = 1
        if self._per == "step" and origin.offsets is not None:
            origin = origin._replace(offsets=None)
        elif self._per == "step" and _has_steps(array, origin, 2 + self._channels_last):
            outer = 2
        samples, frames = math.prod(lead[:outer]), math.prod(lead[outer:])
        images = array.reshape(samples, frames, *size, math.prod(channels))
        images = self._move(images, origin)
        if origin.named not in self._paths:
            self._check_among_images(array, origin)
        images = images.contiguous() if is_tensor(images) else np.ascontiguousarray(images)
        return images.reshape(*lead, *images.shape[2:4], *channels)

    def _move(self, images: Array, origin: Origin) -> Array:
        raise NotImplementedError

    def _check_among_images(self, array: Array, origin: Origin) -> None:
        """Refuse a part of a nested trace that has fewer axes than another, and another size."""
        depth = min(len(path) for path in self._paths if origin.named[: len(path)] == path)
        size = slice(-3, -1) if self._channels_last else slice(-2, None)
        parts = [part for _, part in leaves(naming.find(origin.batch, origin.path[:depth]))]
        shapes = [np.shape(part.values if isinstance(part, Ragged) else part) for part in parts]
        larger = [shape[size] for shape in shapes if len(shape) > array.ndim]
        if larger and array.shape[size] not in larger:
            raise ValueError(
                f"trace {label(origin.path)} of shape {tuple(array.shape)} has fewer axes than the "
                "images beside it, so it may be stacked vectors. Pick the images with names=."
            )


class _Cropping(_Spatial):
    def _set_size(self, height: int, width: int | None, pad: bool) -> None:
        self._height = checks.integer("height", height, most=_MOST)
        self._width = self._height if width is None else checks.integer("width", width, most=_MOST)
        self._pad = checks.flag("pad", pad)

    def _crop(self, images: Array, origin: Origin, top: int, left: int) -> Array:
        size, (height, width) = (self._height, self._width), images.shape[2:4]
        if not (self._pad or (0 <= top <= height - size[0] and 0 <= left <= width - size[1])):
            raise ValueError(
                f"a crop of {size} at {(top, left)} leaves the {(height, width)} images of trace "
                f"{label(origin.path)}. Check channels_last=, or pass pad=True to fill with zeros."
            )
        return _window(images, top, left, *size)

    def _move(self, images: Array, origin: Origin) -> Array:
        height, width = images.shape[2:4]
        return self._crop(images, origin, (height - self._height) // 2, (width - self._width) // 2)


@built_in
class Crop(_Cropping):
    """Cuts the same window out of every image.

    Args:
        height: of the window.
        width: of the window; by default, it is square.
        top: the window's first row.
        left: its first column.
        pad: fill with zeros where the window leaves the image, which is otherwise an error.
        channels_last: images are `(..., height, width, channels)`, not `(..., height, width)`.
            An axis of 4 or fewer beside two longer ones is taken for the channels, and is an error
            at the wrong end. Five or more grey frames need no `channels_last`, and no error
            says so.
    """

    def __init__(
        self,
        height: int,
        width: int | None = None,
        top: int = 0,
        left: int = 0,
        *,
        pad: bool = False,
        channels_last: bool = False,
        names: Names = None,
        out_names: Names = None,
    ) -> None:
        super().__init__(channels_last, names, out_names)
        self._set_size(height, width, pad)
        least = -_MOST if pad else 0
        self._top = checks.integer("top", top, least, _MOST)
        self._left = checks.integer("left", left, least, _MOST)

    def _move(self, images: Array, origin: Origin) -> Array:
        return self._crop(images, origin, self._top, self._left)


@built_in
class CenterCrop(_Cropping):
    """`Crop` in the middle. Of an odd margin, the extra pixel is cut from the bottom or right."""

    def __init__(
        self,
        height: int,
        width: int | None = None,
        *,
        pad: bool = False,
        channels_last: bool = False,
        names: Names = None,
        out_names: Names = None,
    ) -> None:
        super().__init__(channels_last, names, out_names)
        self._set_size(height, width, pad)


class _Random(_Spatial, OwnsGenerator):
    random = True

    def _set_draws(self, per: Per, seed: int | None) -> None:
        self._per = checks.choice("per", per, "sample", "array", "step")
        self._seed = checks.seed(seed)
        self.reseed_stream(np.random.SeedSequence(self._seed))

    def state_dict(self) -> Any:
        return {key: str(word) for key, word in self._stream_state()["state"].items()}

    def load_state_dict(self, state: Any) -> None:
        check_fields(f"the state of {type(self).__name__}", state, "state", "inc")
        if not all(isinstance(x, str) and x.isdecimal() for x in state.values()):
            raise TypeError(f"a random stream is strings of digits, but got {reprlib.repr(state)}.")
        words = {key: checks.integer(key, int(x), 0, 2**128 - 1) for key, x in state.items()}
        self._generator.bit_generator.state = self._stream_state() | {"state": words}

    def _draw_windows(
        self, images: Array, origin: Origin, height: int, width: int, margin: int = 0
    ) -> Array:
        """A window of each sample's images, anywhere within them and a margin of edge pixels."""
        count = len(images) if origin.offsets is None else len(origin.offsets) - 1
        draw = count if self._per == "sample" else (count, origin.path)
        if draw not in origin.shared:
            origin.shared[draw] = self._generator.random((count, 2))
        rows, columns = (size + 2 * margin for size in images.shape[2:4])
        places = rows - height + 1, columns - width + 1
        corners = (origin.shared[draw] * places).astype(np.int64) - margin
        pixels = _on_host(images)
        if pixels is None:
            key = draw, places, images.device  # `x` and `next_x` need one copy to the device
            if key not in origin.shared:
                origin.shared[key] = like(corners, images)
            corners = origin.shared[key]
        if origin.offsets is not None:
            corners = for_each_step(corners, origin.offsets, len(images))
        if pixels is None:
            return _tensor_windows(images, corners, height, width)
        # Frames move as fast as memory does, so it pays to move them where they lie.
        in_place = origin.mode is FRESH and self._out_names is None and len(self._paths) == 1
        windows = _array_windows(pixels, corners, (height, width), in_place)
        return library(images).from_numpy(windows) if is_tensor(images) else windows


@built_in
class RandomCrop(_Random, _Cropping):
    """`Crop` at a random place, each equally likely. Live observations get `CenterCrop`.

    With `pad=True`, an image smaller than the window lies anywhere in it.

    `per="step"` finds an axis of steps by the batch's `step_key`, `terminated` or `valid`. A bare
    array has none, and gets one draw a sample. If `x` and `next_x` both come `once` from a
    sequence, and stack as many frames as it has places, they look like steps: use "array" then.

    Args:
        per: what has a place of its own. "sample": each row of axis 0. "array": also each named
            array. "step": also each step of those. A stack's frames always share one.
        seed: of this transform's own random stream.
    """

    def __init__(
        self,
        height: int,
        width: int | None = None,
        *,
        pad: bool = False,
        channels_last: bool = False,
        per: Per = "sample",
        seed: int | None = None,
        names: Names = None,
        out_names: Names = None,
    ) -> None:
        super().__init__(channels_last, names, out_names)
        self._set_size(height, width, pad)
        self._set_draws(per, seed)

    def _move(self, images: Array, origin: Origin) -> Array:
        height, width = images.shape[2:4]
        rows, columns = max(self._height - height, 0), max(self._width - width, 0)
        if origin.mode > TRAINING or ((rows or columns) and not self._pad):  # the latter raises
            return super()._move(images, origin)
        images = _window(images, -rows, -columns, height + 2 * rows, width + 2 * columns)
        return self._draw_windows(images, origin, self._height, self._width)


@built_in
class RandomShift(_Random):
    """DrQ's augmentation: moves each sample's images by up to `max_shift` pixels each way.

    Edge pixels are repeated into the gap. Shifts are drawn as `RandomCrop` draws its places, and
    live observations are not moved. A `max_shift` as large as the height or width is refused.
    """

    def __init__(
        self,
        max_shift: int = 4,
        *,
        channels_last: bool = False,
        per: Per = "sample",
        seed: int | None = None,
        names: Names = None,
        out_names: Names = None,
    ) -> None:
        super().__init__(channels_last, names, out_names)
        self._max_shift = checks.integer("max_shift", max_shift, least=0, most=_MOST)
        self._set_draws(per, seed)

    def _move(self, images: Array, origin: Origin) -> Array:
        pad, (height, width) = self._max_shift, images.shape[2:4]
        if pad >= min(height, width):
            raise ValueError(
                f"max_shift={pad} could move the {(height, width)} images of trace "
                f"{label(origin.path)} out of view. If they are stacked vectors, pick the images "
                "with names=."
            )
        if origin.mode > TRAINING:
            return images
        return self._draw_windows(images, origin, height, width, pad)


def _window(images: Array, top: int, left: int, height: int, width: int) -> Array:
    """The same window of all images, with zeros where it leaves them."""
    row, column = max(top, 0), max(left, 0)
    inside = images[:, :, row : max(top + height, 0), column : max(left + width, 0)]
    shape = (*images.shape[:2], height, width, images.shape[4])
    if tuple(inside.shape) == shape:
        return inside
    window = images.new_zeros(shape) if is_tensor(images) else np.zeros(shape, images.dtype)
    window[:, :, row - top :, column - left :][:, :, : inside.shape[2], : inside.shape[3]] = inside
    return window


def _on_host(images: Array) -> NDArray[Any] | None:
    """The images as an array that shares their memory, if a kernel may stand in for torch."""
    if not is_tensor(images):
        return images
    torch = library(images)
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if type(images) is torch.Tensor and images.is_cpu and not recorded:
        with contextlib.suppress(TypeError, RuntimeError):  # as with bfloat16 or a gradient
            if torch.autograd.forward_ad.unpack_dual(images).tangent is None:
                return images.numpy()
    return None


def _array_windows(images: Array, corners: Array, size: tuple[int, int], in_place: bool) -> Array:
    """The window at `corners[i]` of each `images[i]`, with edge pixels where it leaves them."""
    if images.dtype.hasobject:
        raise TypeError(f"images must be numbers, but got an array of {images.dtype}.")
    images, shape = np.ascontiguousarray(images), (*images.shape[:2], *size, images.shape[4])
    windows = images if in_place and shape == images.shape else empty(shape, images.dtype)
    fill = functools.partial(copy_windows, images.view(np.uint8), windows.view(np.uint8), corners)
    threads.share(fill, len(windows), windows.nbytes)
    return windows


def _tensor_windows(images: Any, corners: Any, height: int, width: int) -> Array:
    """The same in torch: each sample's rows, and then its columns."""
    torch, windows = library(images), indexable(images)
    for axis, size in (2, height), (3, width):
        places = corners[:, axis - 2, None] + torch.arange(size, device=images.device)
        places = places.clamp(0, images.shape[axis] - 1).reshape(len(images), 1, size, 1, 1)
        shape = (*windows.shape[:axis], size, *windows.shape[axis + 1 :])
        windows = windows.gather(axis, places.movedim(2, axis).expand(shape))
    return windows if windows.dtype == images.dtype else windows.view(images.dtype)
