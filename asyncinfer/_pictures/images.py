"""Reading a PIL image: decoding it, finding which way is up, and taking a region of it.

Nothing here imports Pillow, so a program that passes only arrays never pays for that.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.errors import InputError
from .fitting import Rectangle
from .orientation import Orientation

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION_TAG = 0x0112
_NEAREST = 0
"""The value of `Image.Resampling.NEAREST`."""


_ORIENTATIONS = {
    2: Orientation(flips_x=True),
    3: Orientation(flips_x=True, flips_y=True),
    4: Orientation(flips_y=True),
    5: Orientation(swaps_axes=True),
    6: Orientation(swaps_axes=True, flips_x=True),
    7: Orientation(swaps_axes=True, flips_x=True, flips_y=True),
    8: Orientation(swaps_axes=True, flips_y=True),
}
"""By EXIF orientation. Any other value means upright, as it does to `ImageOps.exif_transpose`."""


class Upright:
    """A PIL image as a viewer shows it. Making one decodes the image, but copies nothing."""

    def __init__(self, image: Image) -> None:
        # Decoding comes first, because a PNG may keep its EXIF data after its pixels, and because
        # Pillow turns a TIFF as it decodes it, and then drops the tag.
        decode(image)
        self._image, self._orientation = image, _orientation_of(image)
        self.width, self.height = self._orientation.size(*image.size)

    def read(self, region: Rectangle) -> NDArray[np.uint8]:
        """Gives the region as rows of grey, RGB or, if the image has transparency, RGBA.

        The rows are a turned view of the stored pixels, so turning them costs the caller nothing.
        """
        x, y, width, height = self._orientation.stored(region, self.width, self.height)
        with _naming_the_cause(part := self._image):  # It may have been closed since.
            if (width, height) != part.size:
                # This is `crop`, less its check for decompression bombs, which refuses a large
                # region even of an image that is already in memory.
                part = part.resize((width, height), _NEAREST, (x, y, x + width, y + height))
            rows = np.asarray(_in_a_plain_mode(part)).reshape(height, width, -1)
        return self._orientation.upright(rows)


def decode(image: Image) -> None:
    """Read the image's pixels from its file, unless Pillow has done so. Raises `InputError`."""
    with _naming_the_cause(image):
        image.load()


def _orientation_of(image: Image) -> Orientation:
    try:
        return _ORIENTATIONS.get(image.getexif().get(_ORIENTATION_TAG, 1), Orientation())
    except Exception:  # Damaged metadata is no reason to refuse pixels that are sound.
        return Orientation()


def _in_a_plain_mode(image: Image) -> Image:
    if image.mode == "La":  # Pillow converts this mode to no other.
        image = image.convert("LA")
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
    return image if image.mode == mode else image.convert(mode)


@contextlib.contextmanager
def _naming_the_cause(image: Image) -> Iterator[None]:
    """Pillow's decoders raise errors of many types, and they all become `InputError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        # When the image's file has been closed, Pillow raises an error that does not say so.
        if isinstance(error, AssertionError | AttributeError) and getattr(image, "fp", 0) is None:
            cause = "its file was closed before its pixels were read; call load() while it is open"
        name = getattr(image, "filename", None)
        source = f" from {name!r}" if name else ""
        raise InputError(f"the PIL image{source} cannot be read: {cause}") from error
