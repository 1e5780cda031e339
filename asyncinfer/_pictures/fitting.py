"""The geometry of fitting a source picture to a model.

`ImageInput` works out the size, channels and layout of a model's image input from its declared
shape. `Placement` says which part of the source is shown, and where it lands in that input.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.errors import UsageError
from .._vocabulary.plan import Shape, TensorSpec

Fit = Literal["stretch", "letterbox", "crop"]
Align = Literal["center", "corner"]
Layout = Literal["nchw", "nhwc"]

CHANNEL_COUNTS = 1, 3, 4


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def flipped(self, source_height: int) -> Rectangle:
        """The same rectangle, with y counted from the opposite edge of the source."""
        return Rectangle(self.x, source_height - self.y - self.height, self.width, self.height)


class ImageInput(NamedTuple):
    """A model's image input, with every size known. `is_planar` means channels first (NCHW)."""

    name: str
    dtype: np.dtype[np.generic]
    shape: Shape
    width: int
    height: int
    channels: int
    is_planar: bool

    @property
    def planes(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @classmethod
    def read(
        cls,
        specs: Sequence[TensorSpec],
        name: str | None,
        size: Sequence[int] | None,
        layout: Layout | None,
    ) -> ImageInput:
        """Describe the input called `name`, or else the only one that may be an image."""
        if name is None:
            images = [s for s in specs if not s.optional and len(s.shape or ()) > 1]
            found = [spec for spec in images if len(spec.shape or ()) in (3, 4)] or images
        else:
            found = [spec for spec in specs if spec.name == name]
        if len(found) != 1:
            listing = ", ".join(map(str, specs))
            raise UsageError(f"name one image with input=; the model takes {listing}")
        return cls.of(found[0], size, layout, 1)

    @classmethod
    def of(
        cls, spec: TensorSpec, size: Sequence[int] | None, layout: Layout | None, count: int
    ) -> ImageInput:
        """Describe `spec` as a batch of `count` images. `size` and `layout` fill its gaps."""
        declared = (None,) * 4 if spec.shape is None else spec.shape
        sizes = [size if isinstance(size, int) else None for size in declared]
        is_numeric = (
            spec.type.startswith("tensor")
            and np.dtype(np.sctypeDict.get(spec.dtype, str)).kind in "fiu"
        )
        if len(sizes) < 2 or not is_numeric:
            raise UsageError(f"{spec} is no image")
        if count > 1:
            if len(sizes) < 4 or sizes[0] not in (count, None):
                raise UsageError(f"{spec} cannot take a batch of {count}; give them one at a time")
            sizes[0] = None
        if is_plane := len(sizes) == 2:
            sizes, layout = [1, *sizes], "nchw"
        axes = _image_axes(spec, sizes)
        first, middle, last = (sizes[axis] for axis in axes)
        # A shape such as [1, 3, 1, H, W] could be one colour frame or three grey ones, so the
        # caller must give the layout.
        is_odd = axes[0] != len(sizes) - 3
        if layout is None and (is_odd or (first in CHANNEL_COUNTS) == (last in CHANNEL_COUNTS)):
            raise UsageError(f"which axis of {spec} holds colours? Give layout='nchw' or 'nhwc'")
        is_planar = layout == "nchw" if layout else first in CHANNEL_COUNTS
        channels, height, width = (first, middle, last) if is_planar else (last, first, middle)
        if size is not None and (width or size[0], height or size[1]) == tuple(size):
            width, height = map(int, size)
        elif size is not None:
            raise UsageError(f"size is {tuple(size)}, but the model takes {spec}")
        if not width or not height:
            raise UsageError(f"the model's {spec} has no fixed size; give size=(width, height)")
        channels = channels or 3
        if channels not in CHANNEL_COUNTS:
            raise UsageError(f"{spec} is not one image of 1, 3 or 4 channels")
        own = (channels, height, width) if is_planar else (height, width, channels)
        filled = {0: count} | dict(zip(axes, own, strict=True))
        shape = tuple(filled.get(axis, 1) for axis in range(is_plane, len(sizes)))
        return cls(spec.name, np.dtype(spec.dtype), shape, width, height, channels, is_planar)


def _image_axes(spec: TensorSpec, sizes: list[int | None]) -> tuple[int, ...]:
    """Find the three axes that hold the image, preferring later ones.

    Every other axis, such as batch or time, must have length 1 or be dynamic.
    """
    after_batch = range(len(sizes) > 3, len(sizes))
    for axes in reversed(list(combinations(after_batch, 3))):
        if all(size in (1, None) for axis, size in enumerate(sizes) if axis not in axes):
            return axes
    raise UsageError(f"{spec} is not one image of 1, 3 or 4 channels")


def planes_of(image: NDArray[Any], shape: tuple[int, int, int], is_planar: bool) -> NDArray[Any]:
    """View one image of a tensor with the axes channels, height and width, whatever its layout."""
    return image.reshape(shape) if is_planar else image.reshape(*shape[1:], -1).transpose(2, 0, 1)


class Placement(NamedTuple):
    """Where a source lands in the model's image. Everything is counted from the top left."""

    area: Rectangle
    """The source pixels that are shown."""
    content: Rectangle
    """The model pixels that show them; the rest is padding."""
    size: tuple[int, int]
    """The width and height of the model's image."""

    @classmethod
    def fit(cls, region: Rectangle, image: ImageInput, fit: Fit, align: Align) -> Placement:
        def before(spare: int) -> int:
            return spare // 2 if align == "center" else 0

        (x, y, wide, tall), width, height = region, image.width, image.height
        if fit == "letterbox":
            stride = max(wide / width, tall / height)
            width, height = max(1, round(wide / stride)), max(1, round(tall / stride))
        elif fit == "crop":
            stride = min(wide / width, tall / height)
            kept = max(1, round(width * stride)), max(1, round(height * stride))
            region = Rectangle(x + before(wide - kept[0]), y + before(tall - kept[1]), *kept)
        left, top = before(image.width - width), before(image.height - height)
        return cls(region, Rectangle(left, top, width, height), (image.width, image.height))
