"""Which way is up, for a photograph or a video frame that is stored on its side or mirrored."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from .fitting import Rectangle


class Orientation(NamedTuple):
    """The steps that make stored pixels upright, in the order that they are taken."""

    swaps_axes: bool = False
    flips_x: bool = False
    flips_y: bool = False

    def size(self, width: int, height: int) -> tuple[int, int]:
        """Turns a stored size into the upright one, or an upright size into the stored one."""
        return (height, width) if self.swaps_axes else (width, height)

    def stored(self, region: Rectangle, width: int, height: int) -> Rectangle:
        """Where a region of an upright picture of this size lies among the stored pixels."""
        x, y, wide, tall = region
        if self.flips_x:
            x = width - x - wide
        if self.flips_y:
            y = height - y - tall
        return Rectangle(y, x, tall, wide) if self.swaps_axes else Rectangle(x, y, wide, tall)

    def upright(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Gives a turned view of stored rows, which copies nothing."""
        if self.swaps_axes:
            rows = rows.swapaxes(0, 1)
        return rows[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1]
