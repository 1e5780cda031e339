"""From copied pictures to the tensor that the model takes, with Pillow.

The filter averages whole blocks of pixels, as many as fit into one of the model's, and is bilinear
over those. `Capture`'s shader does the same.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._vocabulary.messages import Packed, Tile, Tiles
from .fitting import Rectangle, planes_of
from .recipe import LUMA, normalise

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
        rgba = [bands[place] for place in tile.places]
        rgba.append(np.broadcast_to(np.uint8(255), rgba[0].shape))
        if tile.levels.colours or len(bands) == 1:
            pixels = [rgba[colour] for colour in tile.levels.colours or [0]]
        else:
            pixels = [np.dstack(rgba[:3]) @ np.array(LUMA, np.float32)]
        normalise(pixels, content, tile.levels, planes_of(row, tiles.planes, tiles.is_planar))
    return tensor


def _opened(tile: Tile, data: NDArray[np.uint8]) -> Image.Image:
    stored = data[tile.offset : tile.offset + math.prod(tile.shape)].reshape(tile.shape)
    if tile.is_planar:
        image = Image.merge(_MODES[len(stored)], list(map(Image.fromarray, stored)))
    else:
        height, width, channels = tile.shape
        mode = _MODES[channels]
        image = Image.frombuffer(mode, (width, height), stored, "raw", mode, 0, 1)
    if tile.is_mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if tile.is_transposed:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    x, y, width, height = tile.area
    return image if (width, height) == image.size else image.crop((x, y, x + width, y + height))
