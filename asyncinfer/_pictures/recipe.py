"""The preprocessing options that `Picture` and `Capture` share, and their arithmetic.

A `Recipe` holds the options once they have been checked. For a given model it yields `Levels`: a
gain, a bias and a padding value for each channel, which `normalise` applies.
"""

import functools
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.errors import UsageError
from .._vocabulary.messages import Levels
from .fitting import Align, Fit, Layout, Rectangle

Order = Literal["rgb", "bgr"]
LUMA = 0.299, 0.587, 0.114


class Recipe(NamedTuple):
    """The model gets `(pixel * scale - mean) / std`, where a pixel runs from 0 to 255."""

    fit: Fit
    scale: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad: tuple[float, ...]
    channels: Order
    size: tuple[int, int] | None
    layout: Layout | None
    align: Align

    def levels(self, count: int) -> Levels:
        """Reduce the options to a gain, a bias and a padding value for each of `count` channels."""

        def each(name: str) -> NDArray[np.float64]:
            if len(numbers := getattr(self, name)) not in (1, count):
                raise UsageError(f"{name} has {len(numbers)} values, for {count} channels")
            return np.resize(numbers, count)

        scale, mean, std, pad = map(each, ("scale", "mean", "std", "pad"))
        gain, bias, bars = (tuple(numbers.tolist()) for numbers in (scale / std, -mean / std, pad))
        return Levels(gain, bias, bars, places_of(self.channels)[:count] if count > 1 else ())


def recipe_of(*options: Any) -> Recipe:
    """Check a caller's options, given in the order of `Recipe`'s fields, and return the recipe."""
    try:
        return _checked_with_cache(*options)
    # Lists and arrays are not hashable, so they cannot use the cache.
    except TypeError:
        return _checked(*options)


def places_of(order: str) -> tuple[int, ...]:
    """The indices of red, green, blue and alpha in a pixel of this order.

    The permutation is its own inverse, so it also says which colour each index holds.
    """
    return (2, 1, 0, 3) if order == "bgr" else (0, 1, 2, 3)


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise UsageError(f"{name} must be one of {allowed}, not {value!r}")


def normalise(
    pixels: Sequence[NDArray[Any]], content: Rectangle, levels: Levels, planes: NDArray[Any]
) -> None:
    """Write normalised pixels into `planes`, a model's input, and pad around `content`.

    `pixels` has one plane for each of the model's channels, already resized to the size of
    `content`.
    """
    x, y, width, height = content
    for plane, read, gain, bias, pad in zip(
        planes, pixels, levels.gain, levels.bias, levels.pad, strict=True
    ):
        for bar in (plane[:y], plane[y + height :], plane[:, :x], plane[:, x + width :]):
            if bar.size:
                bar[...] = cast(np.array(pad * gain + bias), plane.dtype)
        inside = plane[y : y + height, x : x + width]
        # Multiplying is several times as fast as the lookup table below.
        if plane.dtype == np.float32:
            np.multiply(read, np.float32(gain), inside)
            if bias:
                inside += np.float32(bias)
        elif read.dtype == np.uint8:
            inside[...] = cast(np.arange(256) * gain + bias, plane.dtype)[read]
        else:
            inside[...] = cast(read * gain + bias, plane.dtype)


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert to `dtype`. For an integer type, round the values and clip them to its range."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.nextafter(np.iinfo(dtype).max + 1.0, 0)
        values = np.rint(np.nan_to_num(values.astype(np.float64))).clip(low, high)
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False)


def _checked(
    fit: Any,
    scale: Any,
    mean: Any,
    std: Any,
    pad: Any,
    channels: Any,
    size: Any,
    layout: Any,
    align: Any,
) -> Recipe:
    one_of("fit", fit, get_args(Fit))
    one_of("align", align, get_args(Align))
    one_of("channels", channels, get_args(Order))
    one_of("layout", layout, (None, *get_args(Layout)))
    scale, mean = _numbers("scale", scale), _numbers("mean", mean)
    if not all(spread := _numbers("std", std)):
        raise UsageError(f"std must not be 0, but is {std!r}")
    size = None if size is None else _size(size)
    return Recipe(fit, scale, mean, spread, _numbers("pad", pad), channels, size, layout, align)


_checked_with_cache = functools.lru_cache(64)(_checked)


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    numbers = np.asarray(value, object).ravel()
    is_real = all(isinstance(number, Real) for number in numbers)
    if not is_real or not all(abs(number) < sys.float_info.max for number in numbers):
        raise UsageError(f"{name} must be a number, or one for each channel, not {value!r}")
    return tuple(map(float, numbers))


def _size(size: Any) -> tuple[int, int]:
    try:
        width, height = map(int, size)
        if min(width, height) > 0 and (width, height) == tuple(size):
            return width, height
    except TypeError, ValueError, OverflowError:
        pass
    raise UsageError(f"size must be the model's (width, height), in whole pixels, not {size!r}")
