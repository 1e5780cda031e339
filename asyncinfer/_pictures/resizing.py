"""Resizing copied pictures with Pillow, to make the tensor that the model takes.

The filter has two steps. It first averages blocks of source pixels, each as many whole pixels as
fit into one of the model's, and then interpolates bilinearly between the blocks. `Capture`'s shader
does the same. A YUV frame is resized plane by plane and only then converted to RGB, which leaves
far fewer pixels to convert.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._vocabulary.messages import Packed, Stored, StoredYuv, Tile, Tiles
from . import yuv
from .fitting import Rectangle, planes_of
from .orientation import Orientation
from .recipe import LUMA, normalise, places_of

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

# Four channels are opened as CMYK, because in RGBA Pillow would weigh the colours by their alpha.
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_LARGEST_BLOCK = 1 << 15
"""Pillow averages in fixed point, which makes a block of more pixels than this too dark."""


def render(packed: Packed, data: NDArray[np.uint8]) -> NDArray[Any]:
    """Make the tensor that `packed` describes, from the pictures copied into `data`."""
    tiles = packed.data
    assert type(tiles) is Tiles
    tensor = np.empty(packed.shape, packed.dtype)
    for tile, row in zip(tiles.tiles, tensor.reshape(len(tiles.tiles), -1), strict=True):
        content = Rectangle(*tile.content)
        planes = planes_of(row, tiles.planes, tiles.is_planar)
        normalise(_channels(tile, data), content, tile.levels, planes)
    return tensor


def _channels(tile: Tile, data: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """The resized picture, as one plane of pixel values for each of the model's channels."""
    levels, stored, shows_pad = tile.levels, tile.stored, False
    if isinstance(stored, StoredYuv):
        bands = _from_yuv(tile, stored, data)
        rgba = bands.copy()
    else:
        shows_pad = tile.has_alpha and stored.channels == 4 and len(levels.pad) < 4
        image = _opened(tile, stored, data, shows_pad)
        if shows_pad:
            # Weigh colours by alpha before resizing, so that hidden ones cannot tint the edges.
            image = image.convert("RGBa")
        _, _, width, height = tile.content
        bands = _bilinear(*_reduced(image, (0, 0, *image.size), width, height), width, height)
        rgba = [bands[place] for place in _places(tile.order, stored)]
    rgba.append(np.broadcast_to(np.uint8(255), rgba[0].shape))
    if levels.colours or len(bands) == 1:
        channels = [rgba[colour] for colour in levels.colours or [0]]
    else:
        channels = [np.dstack(rgba[:3]) @ np.array(LUMA, np.float32)]
    if shows_pad and rgba[3].min() < 255:
        clear = 1 - rgba[3] / np.float32(255)
        return [plane + clear * pad for plane, pad in zip(channels, levels.pad, strict=True)]
    return channels


def _from_yuv(tile: Tile, stored: StoredYuv, data: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Return resized planes of red, green and blue. They are turned upright last, when small."""
    orientation, region = Orientation(*stored.orientation), Rectangle(*stored.region)
    x, y, wide, tall = orientation.stored(Rectangle(*tile.area), *orientation.size(*region[2:]))
    area = Rectangle(region.x + x, region.y + y, wide, tall)
    (width, height), planes = orientation.size(*tile.content[2:]), []
    for samples, across, down in yuv.samples_of(stored, data[tile.offset :], area):
        # The area may begin or end in the middle of a chroma sample.
        left, top = area.x % across, area.y % down
        if across > 1 and min(wide // width, tall // height) in (0, 1, 3):
            # Blocks of 1 or 3 pixels would split chroma samples, by enough to show. Repeating the
            # samples first gives what FFmpeg and OpenCV do. In larger blocks it matters little.
            # Multiplying by 0x0101 puts a sample in both bytes of a word, which repeats it across.
            samples = (samples * np.uint16(0x0101)).view(np.uint8).repeat(down, 0)
            samples, left, top, across, down = samples[top:, left:][:tall, :wide], 0, 0, 1, 1
        box = left / across, top / down, (left + wide) / across, (top + tall) / down
        planes.append(_reduced(Image.fromarray(samples), box, width, height))
    rgb = yuv.to_rgb(stored, _blended(planes, (wide, tall), width, height))
    return [orientation.upright(plane) for plane in rgb]


def _blended(
    planes: list[tuple[Image.Image, Box]], source: tuple[int, int], width: int, height: int
) -> list[NDArray[Any]]:
    """The bilinear step for Y, U and V, which have been reduced from the size of `source`."""
    images, boxes = zip(*planes, strict=True)
    if set(boxes) == {(0, 0, width, height)}:
        return [np.asarray(image) for image in images]
    if set(boxes) == {(0, 0, *source)}:
        # They are still large, and Pillow blends three channels of bytes about as fast as one.
        return _bilinear(Image.merge("RGB", images), boxes[0], width, height)
    # Chroma has been rounded once, and the conversion doubles its errors, so go on in floats.
    images = images[0], *(image.convert("F") for image in images[1:])
    return [_bilinear(*plane, width, height)[0] for plane in zip(images, boxes, strict=True)]


def _bilinear(image: Image.Image, box: Box, width: int, height: int) -> list[NDArray[Any]]:
    image = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return [np.asarray(band) for band in image.split()]


def _reduced(image: Image.Image, box: Box, width: int, height: int) -> tuple[Image.Image, Box]:
    """Average whole blocks of pixels. Gives the smaller image, and where `box` lies in it."""
    while True:
        left, top, right, bottom = box
        across, down = max(1, int((right - left) / width)), max(1, int((bottom - top) / height))
        if across * down == 1:
            return image, box
        if across * down > _LARGEST_BLOCK:  # Average along the block's longer side first.
            step = min(max(across, down), _LARGEST_BLOCK)
            across, down = (step, 1) if across > down else (1, step)
        image = image.reduce((across, down))
        box = left / across, top / down, right / across, bottom / down


def _places(order: str, stored: Stored) -> list[int]:
    """Which stored channel holds red, green, blue and, if any does, alpha."""
    channels = stored.channels
    places = places_of(order)[:channels] if channels > 1 else (0, 0, 0)
    return [channels - 1 - place if stored.is_reversed else place for place in places]


def _opened(tile: Tile, stored: Stored, data: NDArray[np.uint8], as_rgba: bool) -> Image.Image:
    """Make an upright PIL image of the tile's area from the copied bytes."""
    pixels = np.ndarray(stored.shape, np.uint8, data, tile.offset)
    if stored.is_planar:
        image = Image.merge(_MODES[len(pixels)], list(map(Image.fromarray, pixels)))
    else:
        height, width, channels = stored.shape
        mode = "RGBA" if as_rgba else _MODES[channels]
        downwards = -1 if stored.is_bottom_up else 1
        image = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, downwards)
    if stored.is_mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if stored.is_transposed:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    x, y, width, height = tile.area
    if (width, height) == image.size:
        return image
    # `crop` would take a large area for a decompression bomb. Its limit is global, and this code
    # also runs in the caller's process, so the limit must stay as it is.
    part = Image.new(image.mode, (width, height), None)
    part.paste(image, (-x, -y))
    return part
