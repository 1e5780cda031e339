"""Viewing the many kinds of picture as rows of bytes, and copying a region of one quickly.

The copy is made on the caller's thread, so it keeps the order in which the bytes lie in memory. A
`Stored` record describes that order, and any mirroring or transposing is left to `resizing`.
"""

import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .._vocabulary.errors import InputError
from .._vocabulary.messages import Stored, StoredYuv
from . import yuv
from .fitting import CHANNEL_COUNTS, Rectangle
from .frames import PackedFrame, from_pyav, from_qt
from .images import Upright

Bytes = NDArray[np.uint8]


def is_from(library: str, value: Any) -> bool:
    """Whether the class of `value`, or a base of it, is from `library`. This imports nothing."""
    return library in sys.modules and any(
        kind.__module__.partition(".")[0] == library for kind in type(value).__mro__
    )


def checked(pixels: Any, order: str) -> tuple[Any, int, int]:
    """Check a picture. Returns it in a form that `as_stored` takes, with its width and height."""
    if type(pixels) is not np.ndarray:
        if is_from("av", pixels):
            return _with_size(from_pyav(pixels))
        if is_from("PySide6", pixels) or is_from("PyQt6", pixels):
            return _with_size(from_qt(pixels))
    if order in yuv.FORMATS:
        planes = pixels if isinstance(pixels, tuple | list) and pixels else [pixels]
        return _with_size(yuv.from_arrays([_as_bytes(plane) for plane in planes], order))
    if type(pixels) is tuple and len({np.shape(plane) for plane in pixels}) > 1:
        raise InputError("these look like the planes of a YUV frame; give order='i420' or 'nv12'")
    if type(pixels) is not np.ndarray and is_from("PIL", pixels):
        image = Upright(pixels)
        if pixels.mode == "F" or pixels.mode.startswith("I"):
            raise _not_bytes(f"a PIL image of mode {pixels.mode}")
        if not pixels.width or not pixels.height:
            raise InputError(f"the picture is empty: its size is {pixels.size}")
        return image, image.width, image.height
    height, width, _ = (rows := _as_rows(pixels)).shape
    # Keep the original object unless it is an array, since a view would keep a pygame surface
    # locked.
    return rows if type(pixels) is np.ndarray else pixels, width, height


def as_stored(pixels: Any, region: Rectangle) -> tuple[Bytes | list[Bytes], Stored | StoredYuv]:
    """Gives the region's bytes in the order of their memory, and how they make up the picture.

    numpy copies many times as fast along whole rows as from pixel to pixel.
    """
    x, y, width, height = region
    if type(pixels) is np.ndarray:
        rows = pixels[y : y + height, x : x + width]
    elif type(pixels) is yuv.YuvFrame:
        return pixels.read(region)
    elif type(pixels) is Upright:
        rows = pixels.read(region)
    else:
        whole = pixels.rows if type(pixels) is PackedFrame else _as_rows(pixels)
        rows = whole[y : y + height, x : x + width]
    (down, across, step), channels = rows.strides, rows.shape[2]
    if across == channels and step == 1:
        return rows, Stored(rows.shape, channels)
    if is_transposed := abs(down) < abs(across):
        rows, across = rows.swapaxes(0, 1), down
    if is_mirrored := across < 0:
        rows, across = rows[:, ::-1], -across
    if channels > 1 and abs(step) > across:
        planes = rows.transpose(2, 0, 1)
        return planes, Stored(planes.shape, channels, True, is_mirrored, is_transposed)
    if is_reversed := step < 0:
        rows, step = rows[..., ::-1], -step
    height, width, _ = shape = rows.shape
    # Three colours in four bytes are copied as whole rows, padding included. Each row stops one
    # byte short, because the byte after the last pixel may lie outside the buffer.
    if (channels, across, step) == (3, 4, 1):
        shape, rows = (
            (height, width, 4),
            as_strided(rows, (height, 4 * width - 1), (rows.strides[0], 1)),
        )
    return rows, Stored(shape, channels, False, is_mirrored, is_transposed, is_reversed)


def copy(data: Bytes | list[Bytes], target: Bytes) -> int:
    """Copy the bytes that `as_stored` returned into `target`, and return the size of `target`."""
    if isinstance(data, list):
        start = 0
        for plane in data:
            np.ndarray(plane.shape, np.uint8, target, start)[...] = plane
            start += plane.size
    elif data.ndim == 3:
        target[...] = data
    else:
        target.reshape(len(data), -1)[:, :-1] = data
    return target.size


def _with_size(frame: yuv.YuvFrame | PackedFrame) -> tuple[Any, int, int]:
    if isinstance(frame, PackedFrame):
        return frame, frame.rows.shape[1], frame.rows.shape[0]
    return frame, frame.width, frame.height


def _as_bytes(pixels: Any) -> Bytes:
    array = pixels if type(pixels) is np.ndarray else _as_array(pixels)
    if array.dtype.kind not in "biuf":
        raise InputError(
            "a picture is an array, a PIL or Qt image, a PyAV frame or a pygame surface, "
            f"not {type(pixels).__name__}"
        )
    if array.dtype != np.uint8:
        raise _not_bytes(array.dtype.name)
    if not array.size:
        raise InputError(f"the picture is empty: its shape is {array.shape}")
    return array


def _as_rows(pixels: Any) -> Bytes:
    array = _as_bytes(pixels)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS and len(array) in CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in CHANNEL_COUNTS:
        hint = "; a batch is a list of pictures" * (array.ndim == 4)
        hint += "; for a camera's YUYV, give order='yuyv'" * (array.shape[2:] == (2,))
        raise InputError(
            f"a picture is height by width, with 1, 3 or 4 channels, not {array.shape}{hint}"
        )
    # pygame's views have x first, unless the caller has turned them already.
    if abs(array.strides[0]) < abs(array.strides[1]) and _is_pygames(array):
        if min(array.strides[:2]) < 0:
            raise InputError(
                "this view of a pygame surface may be flipped or rotated; pass a copy() of it "
                "with its rows first"
            )
        return array.swapaxes(0, 1)
    return array


def _as_array(pixels: Any) -> NDArray[Any]:
    try:
        if is_from("pygame", pixels) and hasattr(pixels, "get_view"):
            if pixels.get_bytesize() > 2:
                return np.asarray(pixels.get_view("3")).swapaxes(0, 1)
            colours = sys.modules["pygame"].image.tobytes(pixels, "RGB")
            return np.frombuffer(colours, np.uint8).reshape(pixels.get_height(), -1, 3)
        if hasattr(pixels, "__dlpack__") and not isinstance(pixels, np.ndarray):
            return np.from_dlpack(pixels)
        return np.asarray(memoryview(pixels) if type(pixels) is bytes else pixels)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            f"the pixels of a {type(pixels).__name__} cannot be read from this process's memory: "
            f"{error}"
        ) from None


def _is_pygames(owner: Any) -> bool:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return is_from("pygame", owner)


def _not_bytes(what: str) -> InputError:
    return InputError(
        f"a picture's pixels are uint8, from 0 to 255, and not {what}, whose range cannot be "
        "known; scale and convert them first"
    )
