"""Runs one slice of a plan, and makes up inputs to try a model with.

The planner's checks and the worker's jobs both use `run_slice`, so what is checked is what runs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.plan import Shape, Signature, Slice
from .stage import Stage, to_host

Allocate = Callable[[str, np.dtype[Any], Shape], NDArray[Any]]
FILLS = 1, 0
"""The values to fill made-up integer inputs with, tried in turn.

0 is the fallback, since 1 may be out of range for an input that is an index.
"""


def run_slice(
    stage: Stage, part: Slice, values: dict[str, Any], options: Any, allocate: Allocate
) -> list[Any]:
    """Run one slice, adding its outputs to `values` and removing those that are no longer needed.

    Gives the removed values. Keep them until the device has finished, as a GPU may still read them.
    """
    stage.run(values, options)
    for name, output, shape, axis, start in part.pieces:
        band = to_host(values[name])
        size, axis = shape[axis], axis % band.ndim
        if output not in values:
            shape = (*band.shape[:axis], size, *band.shape[axis + 1 :])
            values[output] = allocate(output, band.dtype, shape)
        values[output][(slice(None),) * axis + (slice(start, start + band.shape[axis]),)] = band
    return [values.pop(name, None) for name in part.frees]


def made_up_feeds(signature: Signature, shapes: dict[str, Shape], fill: int) -> dict[str, Any]:
    """Random floats, and `fill` for integers, which are likely to be indices or masks."""
    feeds = {}
    for spec in signature.inputs:
        if spec.name in shapes:
            shape, dtype = shapes[spec.name], np.dtype(spec.dtype)
            if dtype.kind == "f":
                feeds[spec.name] = np.asarray(np.random.default_rng(0).random(shape), dtype)
            else:
                feeds[spec.name] = np.full(shape, fill, dtype)
    return feeds
