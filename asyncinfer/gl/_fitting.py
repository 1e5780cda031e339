"""The arithmetic of a capture: what the model's image input is, and how a source fits into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._vocabulary.errors import UsageError
from .._vocabulary.plan import Shape, TensorSpec
from ._source import Rectangle

Fit = Literal["stretch", "letterbox", "crop"]
Layout = Literal["nchw", "nhwc"]

CHANNEL_COUNTS = 1, 3, 4


class ImageInput(NamedTuple):
    name: str
    dtype: np.dtype[np.generic]
    shape: Shape
    width: int
    height: int
    channels: int
    is_planar: bool

    @classmethod
    def read(
        cls,
        specs: Sequence[TensorSpec],
        name: str | None,
        size: Sequence[int] | None,
        layout: Layout | None,
    ) -> "ImageInput":
        if name is None:
            images = [s for s in specs if not s.optional and len(s.shape or ()) > 1]
            found = [spec for spec in images if len(spec.shape or ()) in (3, 4)] or images
        else:
            found = [spec for spec in specs if spec.name == name]
        if len(found) != 1 or len(found[0].shape or ()) < 2:
            listing = ", ".join(map(str, specs))
            raise UsageError(f"name one image with input=; the model takes {listing}")
        spec = found[0]
        sizes = [size if isinstance(size, int) else None for size in spec.shape or ()]
        if is_plane := len(sizes) == 2:
            sizes, layout = [1, *sizes], "nchw"
        axes = _image_axes(spec, sizes)
        first, middle, last = (sizes[axis] for axis in axes)
        # [1, 3, 1, H, W] may as well be three grey frames.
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
        filled = dict(zip(axes, own, strict=True))
        shape = tuple(filled.get(axis, 1) for axis in range(is_plane, len(sizes)))
        return cls(spec.name, np.dtype(spec.dtype), shape, width, height, channels, is_planar)


def _image_axes(spec: TensorSpec, sizes: list[int | None]) -> tuple[int, ...]:
    """The last three axes that leave only ones of length 1, such as batch and time."""
    after_batch = range(len(sizes) > 3, len(sizes))
    for axes in reversed(list(combinations(after_batch, 3))):
        if all(size in (1, None) for axis, size in enumerate(sizes) if axis not in axes):
            return axes
    raise UsageError(f"{spec} is not one image of 1, 3 or 4 channels")


@dataclass
class Placement:
    """Where a source lands in the model's image. Everything is counted from the top left."""

    content: Rectangle
    """The model pixels that show the source; the rest is padding."""
    corner: tuple[float, float]
    stride: tuple[float, float]
    """Surface pixels per model pixel."""
    frame: int | None = None
    gpu_wait_ms: float = 0.0

    @classmethod
    def fit(cls, region: Rectangle, image: ImageInput, fit: Fit) -> "Placement":
        x, y, wide, tall = map(float, region)
        width, height = image.width, image.height
        if fit == "letterbox":
            stride = max(wide / width, tall / height)
            width, height = max(1, round(wide / stride)), max(1, round(tall / stride))
        elif fit == "crop":
            stride = min(wide / width, tall / height)
            x, y = x + (wide - width * stride) / 2, y + (tall - height * stride) / 2
            wide, tall = width * stride, height * stride
        content = Rectangle((image.width - width) // 2, (image.height - height) // 2, width, height)
        return cls(content, (x, y), (wide / width, tall / height))

    def to_source(self, coordinates: ArrayLike) -> NDArray[np.float64]:
        points = np.asarray(coordinates, np.float64)
        if not points.ndim or points.shape[-1] % 2:
            raise UsageError(f"the last axis must hold x, y pairs, but the shape is {points.shape}")
        pairs = (points.reshape(-1, 2) - self.content[:2]) * self.stride + self.corner
        return np.asarray(pairs.reshape(points.shape), np.float64)
