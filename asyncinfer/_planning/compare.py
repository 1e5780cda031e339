"""Comparing the answers of two runs.

On the CPU, a rewritten model must match the original bit for bit. On a GPU, the two may differ by
rounding errors.
"""

import ctypes
import math
from typing import Any

import numpy as np

from .._devices.stage import OrtValue, to_host


def same(expected: Any, actual: Any, *, exact: bool) -> bool:
    if exact and type(expected) is OrtValue and type(actual) is OrtValue:
        # Compare the raw bytes, because numpy cannot hold every element type.
        return bool(expected.shape() == actual.shape()) and _bytes(expected) == _bytes(actual)
    expected, actual = to_host(expected), to_host(actual)
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(
            same(a, b, exact=exact) for a, b in zip(expected, actual, strict=True)
        )
    if not isinstance(expected, np.ndarray):
        return repr(expected) == repr(actual)
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    if exact:
        return bool(expected.tobytes() == actual.tobytes())
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-3
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(expected, actual, tolerance, tolerance * scale, equal_nan=True)


def _bytes(value: Any) -> memoryview:
    size = value.tensor_size_in_bytes()
    data = (ctypes.c_char * size).from_address(value.data_ptr()) if size else b""
    return memoryview(data).cast("B").cast("Q" if size and size % 8 == 0 else "B")


def relative_error(expected: Any, actual: Any) -> float:
    """Return the Euclidean norm of the difference, divided by the norm of `expected`.

    Elements where `expected` is not finite are ignored. The result is infinite if the shapes
    differ, or if any other element of `actual` is not finite.
    """
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    if (
        expected.shape != actual.shape
        or not np.isfinite(actual[kept := np.isfinite(expected)]).all()
    ):
        return math.inf
    difference, size = np.linalg.norm(actual[kept] - expected[kept]), np.linalg.norm(expected[kept])
    return float(difference / size) if size else math.inf if difference else 0.0
