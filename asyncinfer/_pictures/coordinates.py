"""The way back from a model's image to its source: for points, and for masks and other pictures."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._vocabulary.errors import UsageError
from .fitting import Layout, Placement, Rectangle

_MOST_STRETCH = 4
"""An output whose proportions differ from the input's by more than this is no picture of it."""


def to_source(placements: Sequence[Placement], coordinates: ArrayLike) -> NDArray[np.float64]:
    """With several placements, the first axis of `coordinates` runs over them."""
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
        raise UsageError(f"the last axis must hold x, y pairs, but the shape is {points.shape}")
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
    """Gives a view of the output's cells that no bar touches, and the source pixels under them."""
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


def _stretch(height: int, width: int, size: tuple[int, int]) -> float:
    """The factor by which these proportions differ from those of the model's image."""
    ratio = width * size[1] / (height * size[0]) if height and width else math.inf
    return max(ratio, 1 / ratio)


def _axis_of_rows(shape: tuple[int, ...], size: tuple[int, int], layout: Layout | None) -> int:
    """Rows and columns are the neighbouring axes that best keep the proportions of the input."""
    axes = {"nchw": len(shape) - 2, "nhwc": len(shape) - 3}
    stretches = {
        axis: _stretch(shape[axis], shape[axis + 1], size)
        for name, axis in axes.items()
        if axis >= 0 and layout in (None, name)
    }
    least = min(stretches.values(), default=math.inf)
    if least == math.inf or (least > _MOST_STRETCH and not layout):
        raise UsageError(
            f"an output of shape {shape} is no picture of the model's {size[0]}x{size[1]} input; "
            "for points and boxes use job.to_source"
        )
    best = [axis for axis, stretch in stretches.items() if stretch == least]
    if len(best) > 1:
        raise UsageError(f"which axis of {shape} holds channels? Give layout='nchw' or 'nhwc'")
    return best[0]


def _is_a_picture(shape: tuple[int, ...], size: tuple[int, int]) -> bool:
    """A row may hold all the landmarks of a face, so a long last axis alone proves nothing."""
    for sides in (shape[-2:], shape[-3:-1]):
        if len(sides) == 2:
            is_in_proportion = _stretch(sides[0], sides[1], size) < 1.05
            least = 9 if sides[::-1] == size else 40 if is_in_proportion else 128
            # A grid of points has two numbers in each cell, and a picture has any other count.
            if min(sides) >= least and (sides == shape[-2:] or shape[-1] != 2):
                return True
    return False
