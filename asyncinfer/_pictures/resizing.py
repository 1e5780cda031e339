"""From copied pictures to the tensor that the model takes, with Pillow.

The filter averages whole blocks of pixels, as many as fit into one of the model's, and is bilinear
over those. `Capture`'s shader does the same.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._vocabulary.messages import Packed, Tile, Tiles
from .fitting import Rectangle, planes_of
from .recipe import LUMA, normalise, places_of

# In RGBA, Pillow would weigh colours by their alpha.
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}


def render(packed: Packed, data: NDArray[np.uint8]) -> NDArray[Any]:
    """`data` is the block that the pictures were copied to."""
    tiles = packed.data
    assert type(tiles) is Tiles
    tensor = np.empty(packed.shape, packed.dtype)
    for tile, row in zip(tiles.tiles, tensor.reshape(len(tiles.tiles), -1), strict=True):
        content = Rectangle(*tile.content)
        image = _opened(tile, data).resize(content[2:], Image.Resampling.BILINEAR, reducing_gap=1)
        bands = [np.asarray(band) for band in image.split()]
        rgba = [bands[place] for place in _places(tile)]
        rgba.append(np.broadcast_to(np.uint8(255), rgba[0].shape))
        if tile.levels.colours or len(bands) == 1:
            pixels = [rgba[colour] for colour in tile.levels.colours or [0]]
        else:
            pixels = [np.dstack(rgba[:3]) @ np.array(LUMA, np.float32)]
        normalise(pixels, content, tile.levels, planes_of(row, tiles.planes, tiles.is_planar))
    return tensor


def _places(tile: Tile) -> list[int]:
    """Which stored channel holds red, green, blue and, if any does, alpha."""
    channels = tile.stored.channels
    places = places_of(tile.order)[:channels] if channels > 1 else (0, 0, 0)
    return [channels - 1 - place if tile.stored.is_reversed else place for place in places]


def _opened(tile: Tile, data: NDArray[np.uint8]) -> Image.Image:
    stored = tile.stored
    pixels = np.ndarray(stored.shape, np.uint8, data, tile.offset)
    if stored.is_planar:
        image = Image.merge(_MODES[len(pixels)], list(map(Image.fromarray, pixels)))
    else:
        height, width, channels = stored.shape
        mode = _MODES[channels]
        image = Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
    if stored.is_mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if stored.is_transposed:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    x, y, width, height = tile.area
    return image if (width, height) == image.size else image.crop((x, y, x + width, y + height))
