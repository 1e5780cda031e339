"""Reading PyAV's video frames and Qt's images in place, without importing either package.

Common formats become numpy views of the object's own memory. PyAV or Qt converts any other format
first.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.errors import InputError
from .orientation import Orientation
from .yuv import YuvFrame, plane_shapes

_YUV_FORMATS = {
    "yuv420p": "i420", "yuvj420p": "i420", "yuv422p": "i422", "yuvj422p": "i422",
    "yuv444p": "i444", "yuvj444p": "i444", "nv12": "nv12", "nv21": "nv21", "yuyv422": "yuyv",
    "uyvy422": "uyvy", "yuv420p10le": "i010", "p010le": "p010",
}  # fmt: skip
"""Maps FFmpeg's names of pixel formats to the keys of `yuv.FORMATS`."""
_MATRICES = {
    0: "bt601", 1: "bt709", 2: "bt601", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m",
    9: "bt2020",
}  # fmt: skip
"""The colour matrix for each value of FFmpeg's `AVColorSpace`.

A YUV frame with 0 or 2 does not name its matrix, and FFmpeg then assumes BT.601.
"""
_FULL_RANGE = 2
"""FFmpeg's `AVCOL_RANGE_JPEG`."""

_PACKED_FORMATS = {
    "rgb24": ("rgb", 3, 3), "bgr24": ("bgr", 3, 3), "rgba": ("rgb", 4, 4), "bgra": ("bgr", 4, 4),
    "rgb0": ("rgb", 4, 3), "bgr0": ("bgr", 4, 3),
    "Format_RGB888": ("rgb", 3, 3), "Format_BGR888": ("bgr", 3, 3),
    "Format_RGBA8888": ("rgb", 4, 4), "Format_ARGB32": ("bgr", 4, 4),
    "Format_RGBX8888": ("rgb", 4, 3), "Format_RGB32": ("bgr", 4, 3),
    "Format_Grayscale8": ("rgb", 1, 1),
}  # fmt: skip
"""The order of the colours in memory, the bytes of a pixel, and how many of those are channels."""


class PackedFrame(NamedTuple):
    """A frame of grey, RGB or BGR pixels. A fourth channel is known to be alpha."""

    rows: NDArray[np.uint8]
    order: str
    owner: Any
    """Whatever keeps the memory of `rows` alive."""


def from_pyav(frame: Any) -> YuvFrame | PackedFrame:
    if not hasattr(frame, "color_range"):
        raise InputError(f"a picture from PyAV is a VideoFrame, not {type(frame).__name__}")
    if not frame.width or not frame.height:
        raise InputError(f"the picture is empty: its size is {frame.width}x{frame.height}")
    name, orientation = frame.format.name, _orientation_of(frame)
    full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
    matrix = _MATRICES.get(frame.colorspace)
    if name not in _YUV_FORMATS and name not in _PACKED_FORMATS:
        parts = frame.format.components
        is_yuv = any(part.is_chroma for part in parts) and not any(p.is_alpha for p in parts)
        try:
            frame = frame.reformat(format="yuv444p" if is_yuv else "rgba")
        except Exception as error:
            raise InputError(f"PyAV cannot convert this {name} frame: {error}") from error
        name, full_range = frame.format.name, frame.color_range == _FULL_RANGE
    if name in _YUV_FORMATS:
        format, size = _YUV_FORMATS[name], (frame.width, frame.height)
        planes = [
            _rows(plane, plane.line_size, *shape)
            for plane, shape in zip(frame.planes, plane_shapes(format, *size), strict=True)
        ]
        return YuvFrame(planes, format, *orientation.size(*size), matrix, full_range, orientation)
    plane = frame.planes[0]
    rows, order = _packed(plane, plane.line_size, frame.width, frame.height, name)
    return PackedFrame(orientation.upright(rows), order, frame)


def from_qt(given: Any) -> PackedFrame:
    """Takes a `QImage` of PySide6 or PyQt6, or a `QPixmap`."""
    image = given.toImage() if hasattr(given, "toImage") else given
    if not hasattr(image, "constBits"):
        raise InputError(f"a picture from Qt is a QImage or a QPixmap, not {type(given).__name__}")
    if image.isNull():
        raise InputError(f"the picture is empty: the {type(given).__name__} is null")
    if (format := image.format()).name not in _PACKED_FORMATS:
        format = format.Format_ARGB32 if image.hasAlphaChannel() else format.Format_RGB32
    # Even if nothing is converted, this gives a second handle on the pixels. Qt then keeps them
    # alive for us, whatever the caller does to its own handle.
    image = image.convertToFormat(format)
    bits = image.constBits()
    if hasattr(bits, "setsize"):  # PyQt gives a bare pointer.
        bits.setsize(image.sizeInBytes())
    rows, order = _packed(bits, image.bytesPerLine(), image.width(), image.height(), format.name)
    return PackedFrame(rows, order, (given, image))


def _orientation_of(frame: Any) -> Orientation:
    """Read how a frame is to be rotated or mirrored from its display matrix, which phones set."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Orientation()
    # The stored pixel (x, y) is shown at (a * x + c * y, b * x + d * y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def _packed(
    memory: Any, stride: int, width: int, height: int, format: str
) -> tuple[NDArray[np.uint8], str]:
    order, pixel_bytes, channels = _PACKED_FORMATS[format]
    rows = _rows(memory, stride, height, width * pixel_bytes)
    return rows.reshape(height, width, pixel_bytes)[..., :channels], order


def _rows(memory: Any, stride: int, count: int, length: int) -> NDArray[np.uint8]:
    """View `memory` as `count` rows of `length` bytes.

    Rows may be padded, and FFmpeg's `vflip` filter leaves them with a negative stride.
    """
    first = max(0, -stride * (count - 1))
    return np.ndarray((count, length), np.uint8, memory, first, (stride, 1))
