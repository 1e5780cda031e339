"""YUV frames, as cameras and video decoders give them: their formats, and taking a region of one.

A frame has a brightness sample (Y, or luma) for each pixel, and two colour samples (U and V, or
chroma) that neighbouring pixels may share. A format says how those lie in one to three planes of
bytes. The caller only copies the bytes of its region, and the worker makes RGB of them.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.errors import InputError
from .._vocabulary.messages import StoredYuv
from .fitting import Rectangle
from .orientation import Orientation

Bytes = NDArray[np.uint8]
YuvOrder = Literal["nv12", "nv21", "i420", "yuyv", "uyvy"]
Matrix = Literal["bt601", "bt709", "bt2020"]

_RED_AND_BLUE = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "fcc": (0.30, 0.11),
    "smpte240m": (0.212, 0.087),
}
"""The shares of red and of blue in luma, which are all that tells the standards apart."""
_PIXELS_AT_ONCE = 1 << 15


class Component(NamedTuple):
    """Y, U or V. Its plane is read as little-endian words, and each word holds one sample."""

    plane: int
    word_bytes: int = 1
    shift: int = 0
    """How far to shift the word right to bring the sample's top eight bits into its low byte."""


class YuvFormat(NamedTuple):
    components: tuple[Component, Component, Component]
    across: int = 2
    down: int = 2
    """A block of `across` by `down` pixels shares one U sample and one V sample."""
    bits: int = 8

    def sharing(self) -> Iterator[tuple[Component, int, int]]:
        """Each component, with the number of pixels across and down that share one sample."""
        yield self.components[0], 1, 1
        for component in self.components[1:]:
            yield component, self.across, self.down


_PLANAR = Component(0), Component(1), Component(2)
FORMATS = {
    "i420": YuvFormat(_PLANAR),
    "i422": YuvFormat(_PLANAR, down=1),
    "i444": YuvFormat(_PLANAR, across=1, down=1),
    "nv12": YuvFormat((Component(0), Component(1, 2), Component(1, 2, 8))),
    "nv21": YuvFormat((Component(0), Component(1, 2, 8), Component(1, 2))),
    "yuyv": YuvFormat((Component(0, 2), Component(0, 4, 8), Component(0, 4, 24)), down=1),
    "uyvy": YuvFormat((Component(0, 2, 8), Component(0, 4), Component(0, 4, 16)), down=1),
    "i010": YuvFormat((Component(0, 2, 2), Component(1, 2, 2), Component(2, 2, 2)), bits=10),
    "p010": YuvFormat((Component(0, 2, 8), Component(1, 4, 8), Component(1, 4, 24)), bits=10),
}


@functools.lru_cache(64)
def plane_shapes(format: str, width: int, height: int) -> tuple[tuple[int, int], ...]:
    """The rows of each plane, and the bytes in a row, for a frame of this size."""
    # Where components share a plane, the last one sets its shape. That is a chroma component, which
    # rounds an odd size up to whole samples.
    shapes = {
        component.plane: (-(-height // down), -(-width // across) * component.word_bytes)
        for component, across, down in FORMATS[format].sharing()
    }
    return tuple(shapes.values())


@dataclass(slots=True)
class YuvFrame:
    """Views of a frame's planes, as rows of bytes. `width` and `height` are the upright ones."""

    planes: Sequence[Bytes]
    format: str
    width: int
    height: int
    matrix: str | None = "bt601"
    """The colour matrix, or None if the frame names one that is not supported."""
    full_range: bool = False
    orientation: Orientation = Orientation()  # noqa: RUF009 (a tuple is safe to share)

    def read(self, region: Rectangle) -> tuple[list[Bytes], StoredYuv]:
        """Gives the part of each plane that the region needs, and how the worker is to read it."""
        if self.matrix is None:
            raise InputError(
                "this frame's colour matrix is not supported; if it is mislabelled, give matrix="
            )
        size, colours = (self.width, self.height), (self.matrix, self.full_range)
        parts, stored = _parts(region, size, self.format, colours, self.orientation)
        return [plane[part] for plane, part in zip(self.planes, parts, strict=True)], stored


@functools.lru_cache(64)  # Every frame of a video gives the same answer.
def _parts(
    region: Rectangle,
    size: tuple[int, int],
    name: str,
    colours: tuple[str, bool],
    orientation: Orientation,
) -> tuple[list[tuple[slice, slice]], StoredYuv]:
    """Return the rows and bytes of each plane that cover `region`, and how to read their copy."""
    format, (x, y, width, height) = FORMATS[name], orientation.stored(region, *size)
    # A part begins where a chroma sample does, which may be a pixel before the region.
    inside = Rectangle(x % format.across, y % format.down, width, height)
    starts = plane_shapes(name, x - inside.x, y - inside.y)
    stops = plane_shapes(name, x + width, y + height)
    parts, nbytes = [], 0
    for (top, left), (bottom, right) in zip(starts, stops, strict=True):
        parts.append((slice(top, bottom), slice(left, right)))
        nbytes += (bottom - top) * (right - left)
    return parts, StoredYuv((nbytes,), name, inside, *colours, orientation)


def from_arrays(arrays: Sequence[Bytes], order: str) -> YuvFrame:
    """Takes a whole frame as one array, laid out as OpenCV and PyAV do, or one for each plane."""
    first = arrays[0]
    if order in ("yuyv", "uyvy"):
        if len(arrays) > 1 or first.shape[2:] != (2,) or first.shape[1] % 2:
            raise _wrong_layout(arrays, order)
        height, width, _ = first.shape
        return YuvFrame([first.reshape(height, -1)], order, width, height)
    if first.ndim != 2 and first.shape[2:] != (1,):
        raise _wrong_layout(arrays, order)
    planes = [array.reshape(len(array), -1) if array.ndim == 3 else array for array in arrays]
    height, width = planes[0].shape
    if len(planes) == 1:
        if height % 3 or width % 2:
            raise _wrong_layout(arrays, order)
        height = height * 2 // 3
        luma, chroma = planes[0][:height], planes[0][height:]
        halves = chroma.reshape(2, height // 2, width // 2) if order == "i420" else [chroma]
        planes = [luma, *halves]
    elif tuple(plane.shape for plane in planes) != plane_shapes(order, width, height):
        raise _wrong_layout(arrays, order)
    return YuvFrame(planes, order, width, height)


def samples_of(stored: StoredYuv, data: Bytes, area: Rectangle) -> Iterator[tuple[Bytes, int, int]]:
    """From the copied bytes, gives the samples of Y, U and V that touch `area`, at 8 bits.

    Each comes with the number of pixels, across and down, that share one sample.
    """
    format, (x, y, width, height) = FORMATS[stored.format], stored.region
    planes, offset = [], 0
    for shape in plane_shapes(stored.format, x + width, y + height):
        planes.append(np.ndarray(shape, np.uint8, data, offset))
        offset += planes[-1].size
    for (plane, word_bytes, shift), across, down in format.sharing():
        rows = slice(area.y // down, -(-(area.y + area.height) // down))
        columns = slice(area.x // across, -(-(area.x + area.width) // across))
        # Narrowing whole words is several times as fast as picking every other byte.
        words: NDArray[Any] = planes[plane].view(f"<u{word_bytes}")[rows, columns]
        yield np.ascontiguousarray(words >> shift if shift else words, np.uint8), across, down


def to_rgb(stored: StoredYuv, planes: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """Gives red, green and blue, from 0 to 255, for planes of Y, U and V of one size."""
    matrix = _matrix(stored.matrix, stored.full_range, FORMATS[stored.format].bits)
    rgb = np.empty((3, *planes[0].shape), np.float32)
    # A few rows at a time stay in the processor's cache, and need no large scratch arrays.
    step = max(1, _PIXELS_AT_ONCE // rgb.shape[2])
    for start in range(0, rgb.shape[1], step):
        rows = slice(start, start + step)
        y, u, v = (plane[rows].astype(np.float32, copy=False) for plane in planes)
        y = y * matrix[0, 0]
        for colour, (_, of_u, of_v, constant) in zip(rgb[:, rows], matrix, strict=True):
            np.add(y, constant, colour)
            if of_u:
                colour += of_u * u
            if of_v:
                colour += of_v * v
            colour.clip(0, 255, colour)
    return rgb


@functools.cache
def _matrix(standard: str, full_range: bool, bits: int) -> NDArray[np.float32]:
    """For each of red, green and blue: the weights of Y, U and V, and a constant."""
    red, blue = _RED_AND_BLUE[standard]
    green, u, v = 1 - red - blue, 2 * (1 - blue), 2 * (1 - red)
    weights = np.array([[1, 0, v], [1, -u * blue / green, -v * red / green], [1, u, 0]])
    # Limited range puts black at 16 and white at 235, and chroma between 16 and 240.
    white = (2**bits - 1) / 2 ** (bits - 8)
    weights *= 255 / (white if full_range else np.array([219, 224, 224]))
    # Samples of more than 8 bits were rounded down, so they are this much too low on average.
    lost = (1 - 2.0 ** (8 - bits)) / 2
    zero = np.array([0 if full_range else 16, 128, 128]) - lost
    return np.column_stack([weights, -weights @ zero]).astype(np.float32)


def _wrong_layout(arrays: Sequence[Bytes], order: str) -> InputError:
    if order in ("yuyv", "uyvy"):
        expected = "one array of shape (height, width, 2), with an even width"
    else:
        chroma = (
            "U and V, each of shape (height / 2, width / 2)"
            if order == "i420"
            else "the interleaved chroma, of shape (height / 2, width / 2, 2)"
        )
        expected = (
            "one array of shape (height * 3 / 2, width), with an even height and width; or a tuple "
            f"of planes: Y, of shape (height, width), then {chroma}, with halves rounded up"
        )
    given = " and ".join(str(array.shape) for array in arrays)
    return InputError(f"{order.upper()} pixels cannot have the shape {given}. They are {expected}")
