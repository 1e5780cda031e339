"""Mapping a model's results back to the source picture.

The model saw a resized image, perhaps cropped or with letterbox bars, as a `Placement` records.
`to_source` undoes that for points and boxes. `unpad` does so for outputs that are grids of cells,
such as masks and depth maps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._vocabulary.errors import UsageError
from .fitting import Layout, Placement, Rectangle

_MOST_CORNERS = 4
_MIN_MASK_SIDE = 48
"""The least width at which a grid that is the model's image scaled down is taken for a mask."""
_MIN_PICTURE_SIDE = 256
"""A grid with both sides this long is taken for a picture, whatever its proportions."""


def to_source(placements: Sequence[Placement], coordinates: ArrayLike) -> NDArray[np.float64]:
    """Convert x, y pairs from the model's pixels to the source's.

    With several placements, the first axis of `coordinates` runs over them.
    """
    try:
        points, count = np.asarray(coordinates, np.float64), len(placements)
    except (TypeError, ValueError) as error:
        raise UsageError(f"coordinates must be one array of numbers: {error}") from None
    if not points.size and count == 1:
        return points
    if np.asarray(coordinates).dtype == bool or _is_a_picture(points.shape, placements[0].size):
        raise UsageError(
            f"an array of shape {points.shape} looks like a mask or a picture, so use job.unpad; "
            "if it does hold points, give it a last axis of x and y"
        )
    if not points.ndim or points.shape[-1] % 2:
        raise UsageError(
            f"the last axis must hold x, y pairs, but the shape is {points.shape}; "
            "for a mask or a picture, use job.unpad"
        )
    if count > 1 and (points.ndim < 2 or len(points) != count):
        raise UsageError(
            f"the first axis must run over {count} pictures, but the shape is {points.shape}"
        )
    rectangles = np.array([(each.area, each.content) for each in placements], np.float64)
    areas, contents = rectangles.transpose(1, 0, 2)[:, :, None]
    pairs = points.reshape(count, points.size // count // 2, 2) - contents[..., :2]
    pairs = pairs * areas[..., 2:] / contents[..., 2:] + areas[..., :2]
    return np.asarray(pairs.reshape(points.shape), np.float64)


def unpad(
    placement: Placement, output: NDArray[Any], layout: Layout | None
) -> tuple[NDArray[Any], Rectangle]:
    """Cut the letterbox bars off an output.

    Returns a view of the cells that no bar touches, and the rectangle of the source that they show.
    """
    axis = _axis_of_rows(output.shape, placement.size, layout)
    (height, width), (area, content, size) = output.shape[axis : axis + 2], placement
    columns, x, wide = _cells(width, size[0], content.x, content.width, area.width)
    rows, y, tall = _cells(height, size[1], content.y, content.height, area.height)
    view = output[(slice(None),) * axis + (rows, columns)]
    return view, Rectangle(area.x + x, area.y + y, wide, tall)


def _cells(count: int, side: int, start: int, length: int, source: int) -> tuple[slice, int, int]:
    """Along one axis: the cells within the content, and the start and length of what they show.

    The model's image is `side` pixels long, and the output divides it into `count` cells. The
    content has `length` of those pixels from `start` on, and shows `source` pixels of the source.
    """
    first, stop = -(-start * count // side), (start + length) * count // side
    if stop <= first:  # The content is thinner than a cell, so give the cell at its middle.
        first = (2 * start + length) * count // (2 * side)
        stop = first + 1
    low, high = (round((cell * side / count - start) * source / length) for cell in (first, stop))
    low = min(max(low, 0), source - 1)
    return slice(first, stop), low, max(1, min(high, source) - low)


def _is_in_proportion(height: int, width: int, size: tuple[int, int]) -> bool:
    """Whether a grid has the proportions of the model's image, to within a cell on each side."""
    return min(height, width) > 0 and abs(width * size[1] - height * size[0]) < sum(size)


def _axis_of_rows(shape: tuple[int, ...], size: tuple[int, int], layout: Layout | None) -> int:
    """Find the axis of an output that runs over rows. The axis after it runs over columns.

    Unless `layout` says where they are, these are the two axes that have the input's proportions.
    """
    first, last = len(shape) - 2, len(shape) - 3
    if layout:
        axes = [last if layout == "nhwc" and last >= 0 else first]
    else:
        axes = [
            a for a in (first, last) if a >= 0 and _is_in_proportion(shape[a], shape[a + 1], size)
        ]
        if axes == [last] and shape[-1] == shape[-2]:
            axes.append(first)  # It may as well be a square map, whose channels fit by chance.
    if len(axes) > 1:
        raise UsageError(f"which axis of {shape} holds channels? Give layout='nchw' or 'nhwc'")
    if not axes or axes[0] < 0 or not all(shape[axes[0] :][:2]):
        raise UsageError(
            f"no two axes of {shape} have the proportions of the model's {size[0]}x{size[1]} "
            "input. Reshape a transformer's tokens to rows and columns, give layout='nchw' or "
            "'nhwc' for a picture of other proportions, or use job.to_source for points and boxes"
        )
    return axes[0]


def _is_a_picture(shape: tuple[int, ...], size: tuple[int, int]) -> bool:
    """Whether an array given to `to_source` looks like a mask or a picture instead of points.

    Doubtful shapes count as points, since one long row may hold all the landmarks of a hand or a
    face.
    """
    if len(shape) < 2 or shape[-1] <= _MOST_CORNERS * 2:
        return False
    height, width = shape[-2:]
    is_strided = size[0] % width == 0 and height * size[0] == width * size[1]
    # With fewer than four axes, a small square may be points that happen to be square, such as 34
    # people with 34 coordinates each.
    is_large = len(shape) > 3 or width >= _MIN_MASK_SIDE or width == size[0]
    return (is_strided and is_large) or min(height, width) >= _MIN_PICTURE_SIDE
