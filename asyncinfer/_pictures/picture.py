"""`Picture`: a camera frame, a screenshot or a crop of one, as a model's input.

The work has three steps. `Picture` checks the pixels and the options. When a job is submitted,
`Copied.of` copies the region's bytes into a block of memory. Once the model's inputs are known,
`Copied.fitted_to` describes the tensor that `resizing.render` is to make from that block.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._vocabulary.errors import InputError, LimitError, UsageError
from .._vocabulary.limits import MAX_TENSOR_BYTES
from .._vocabulary.messages import Block, Levels, Packed, Stored, StoredYuv, Tile, Tiles
from .._vocabulary.plan import TensorSpec
from . import pixels as reading
from .fitting import Align, Fit, ImageInput, Layout, Placement, Rectangle
from .frames import PackedFrame
from .images import Upright
from .recipe import Order, Recipe, one_of, recipe_of
from .yuv import Matrix, YuvFrame, YuvOrder

_ORDERS = get_args(Order) + get_args(YuvOrder)


class Picture:
    """Pixels and how to fit them to a model. Pass a picture wherever an input array is accepted.

    A list of pictures is a batch. Making one copies nothing: the call that takes it copies the
    region, and the worker does the rest. The model gets `(pixel * scale - mean) / std`, in the
    size, layout and type that it declares, and `Job.to_source` maps its coordinates back.

    A PIL image is decoded here if it has not been yet, and `InputError` says why if it cannot be.
    A photograph or a video frame is turned upright as its metadata says, and all coordinates count
    in the upright picture.

    Args:
        pixels: uint8, height by width, with 1, 3 or 4 channels: an array of any strides, a PIL
            or Qt image, a PyAV frame, a pygame surface or view, or a DLPack tensor. YUV is one
            array, as OpenCV lays it out, or a tuple of planes.
        fit: "stretch", "letterbox" (with bars of `pad`, a pixel value) or "crop".
        align: "center", or "corner" to put the bars, or what is cropped, to the right and below.
        order: How an array stores its colours: "rgb", "bgr" (as OpenCV does), or the YUV formats
            "nv12", "nv21", "i420", "yuyv" and "uyvy". PyAV and Qt say this themselves.
        matrix: For YUV: "bt601", "bt709" or "bt2020". The default is a PyAV frame's own, and
            otherwise BT.601.
        full_range: For YUV: whether black is 0 and not 16. The default is a PyAV frame's own, and
            otherwise False.
        channels: The model's order of colours. A model of one channel gets luma.
        mean: One number or one per channel, in the model's order; `std` and `pad` likewise.
        pad: Also shows through an image's transparent parts, unless the model takes alpha.
        region: x, y, width and height, from the top left. Its edges are rounded to pixels, and
            it is always at least one pixel wide and high.
        size: The input's width and height, if the model does not fix them.
        layout: "nchw" or "nhwc", if the input's shape does not show which axis holds the colours.
    """

    __slots__ = ("_order", "_pixels", "_recipe", "_region")

    def __init__(
        self,
        pixels: Any,
        *,
        fit: Fit,
        scale: ArrayLike,
        order: Order | YuvOrder = "rgb",
        matrix: Matrix | None = None,
        full_range: bool | None = None,
        align: Align = "center",
        channels: Order = "rgb",
        mean: ArrayLike = 0,
        std: ArrayLike = 1,
        pad: ArrayLike = 0,
        region: ArrayLike | None = None,
        size: Sequence[int] | None = None,
        layout: Layout | None = None,
    ) -> None:
        if type(order) is not str or order not in _ORDERS:
            one_of("order", order, _ORDERS)
            order = _ORDERS[_ORDERS.index(order)]
        self._recipe = recipe_of(fit, scale, mean, std, pad, channels, size, layout, align)
        self._pixels, width, height = reading.checked(pixels, order)
        self._order: str = self._pixels.order if type(self._pixels) is PackedFrame else order
        self._region = _within(region, width, height)
        if matrix is not None or full_range is not None:
            _set_colours(self._pixels, matrix, full_range)

    def __repr__(self) -> str:
        return f"<asyncinfer.Picture of {tuple(self._region)}, fit={self._recipe.fit!r}>"

    @property
    def nbytes(self) -> int:
        """An upper bound on the bytes that a job holds for this picture."""
        return 4 * self._region.width * self._region.height


class PictureCopy(NamedTuple):
    """One picture's region, which has been copied to `offset` in a block."""

    recipe: Recipe
    region: Rectangle
    offset: int
    stored: Stored | StoredYuv
    order: str = "rgb"
    has_alpha: bool = False
    """If there is a fourth channel, it is known to be alpha."""


class Copied:
    """The pixels of one input's pictures, copied into one block that `owner` keeps alive."""

    def __init__(self, block: Block, owner: NDArray[np.uint8], copies: list[PictureCopy]) -> None:
        self._block, self.owner, self._copies = block, owner, copies

    @classmethod
    def of(
        cls, pictures: Sequence[Picture], allocate: Callable[[int], tuple[Block, NDArray[np.uint8]]]
    ) -> Copied:
        if not all(isinstance(picture, Picture) for picture in pictures):
            raise InputError("a batch is all pictures, or has none")
        sources = [reading.as_stored(picture._pixels, picture._region) for picture in pictures]
        block, owner = allocate(sum([math.prod(stored.shape) for _, stored in sources]))
        copies, offset = [], 0
        for picture, (data, stored) in zip(pictures, sources, strict=True):
            # The fourth byte of an array or a pygame surface is often just padding, so it counts as
            # transparency only in images from PIL, PyAV and Qt.
            colours = picture._order, type(picture._pixels) in (Upright, PackedFrame)
            copies.append(PictureCopy(picture._recipe, picture._region, offset, stored, *colours))
            offset += reading.copy(data, np.ndarray(stored.shape, np.uint8, owner, offset))
        return cls(block, owner, copies)

    def fitted_to(self, spec: TensorSpec) -> tuple[Packed, list[Placement]]:
        """Describe the tensor to make for the input `spec`, and where each picture lands in it."""
        tiles, placements, first, last = [], [], None, None
        for recipe, region, offset, stored, order, has_alpha in self._copies:
            if recipe is not last:
                image, levels = _target(spec, last := recipe, len(self._copies))
                if image != (first := first or image):
                    raise InputError(f"the pictures for {spec} differ in their size= or layout=")
            placements.append(placement := Placement.fit(region, image, recipe.fit, recipe.align))
            (x, y, width, height), content, _ = placement
            area = x - region.x, y - region.y, width, height
            tiles.append(Tile(offset, stored, order, area, content, levels, has_alpha))
        data = Tiles(self._block, image.planes, image.is_planar, tiles)
        return Packed(image.dtype.str, image.shape, data), placements


def as_batch(value: Any) -> Sequence[Picture] | None:
    if isinstance(value, Picture):
        return [value]
    is_batch = isinstance(value, list | tuple) and value and isinstance(value[0], Picture)
    return value if is_batch else None


@functools.lru_cache(256)
def _target(spec: TensorSpec, recipe: Recipe, count: int) -> tuple[ImageInput, Levels]:
    try:
        image = ImageInput.of(spec, recipe.size, recipe.layout, count)
        levels = recipe.levels(image.channels)
    except UsageError as error:
        raise InputError(*error.args) from None
    if (nbytes := math.prod(image.shape) * image.dtype.itemsize) > MAX_TENSOR_BYTES:
        raise LimitError(
            f"{image.shape} is {nbytes:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}"
        )
    return image, levels


def _set_colours(pixels: Any, matrix: Matrix | None, full_range: bool | None) -> None:
    one_of("matrix", matrix, (None, *get_args(Matrix)))
    if not isinstance(full_range, bool | np.bool | None):
        raise UsageError(f"full_range must be True or False, not {full_range!r}")
    if type(pixels) is not YuvFrame:
        raise UsageError(
            "matrix= and full_range= describe YUV, but these pixels are read as RGB, RGBA or grey; "
            f"for an array, give order= one of {get_args(YuvOrder)}"
        )
    pixels.matrix = str(matrix) if matrix else pixels.matrix
    pixels.full_range = pixels.full_range if full_range is None else bool(full_range)


def _within(region: Any, width: int, height: int) -> Rectangle:
    """Round `region` to whole pixels, and check that it lies within a picture of this size."""
    if region is None:
        return Rectangle(0, 0, width, height)
    try:
        x, y, wide, tall = map(float, region)
        left, top, right, bottom = round(x), round(y), round(x + wide), round(y + tall)
    except TypeError, ValueError, OverflowError:
        raise InputError(f"region is (x, y, width, height), in pixels, not {region!r}") from None
    # A detector's boxes may be inside out or thinner than a pixel, and each still needs a result.
    if right <= left:
        left, right = _span(x, x + wide, width)
    if bottom <= top:
        top, bottom = _span(y, y + tall, height)
    if min(left, top) < 0 or right > width or bottom > height:
        raise InputError(
            f"the region {(left, top, right - left, bottom - top)} reaches outside a picture of "
            f"{width}x{height}; it is (x, y, width, height), so clip a box and subtract its corners"
        )
    return Rectangle(left, top, right - left, bottom - top)


def _span(one: float, other: float, length: int) -> tuple[int, int]:
    """The whole pixels between two edges or, if there are none, the pixel nearest to them."""
    start, stop = sorted((round(one), round(other)))
    if start == stop and 0 <= start <= length:
        start = min(max(math.floor((one + other) / 2), 0), length - 1)
        stop = start + 1
    return start, stop
