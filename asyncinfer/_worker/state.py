"""Guesses the shapes of the zeros that a stream's state starts from.

A model may leave an axis of its state open, with no fixed size. Such an axis either matches an axis
of the input, as a batch does, or grows from empty, as a cache does. Few models say which. So
guesses are tried in turn until the outputs confirm one: the first kind of axis comes out as long as
it went in, and the second kind comes out longer.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._vocabulary.limits import MAX_TENSOR_BYTES
from .._vocabulary.plan import Shape, TensorSpec

_MOST_GUESSES = 16


class Zeros(NamedTuple):
    """Describes an array of zeros. The array may be large, so it is made off the controller."""

    shape: Shape
    dtype: str


class Guess(NamedTuple):
    zeros: dict[str, Zeros]
    open_axes: list[tuple[str, int]]

    def is_borne_out(self, following: Mapping[str, Shape]) -> bool:
        """Return whether `following`, the state's shapes after one run, confirms this guess."""
        for name, axis in self.open_axes:
            before, after = self.zeros[name].shape, following[name]
            if len(after) != len(before) or not after[axis] or before[axis] not in (0, after[axis]):
                return False
        return True


def guesses(
    specs: Collection[TensorSpec], wanted: Collection[str], given: Mapping[str, Shape]
) -> Iterator[Guess]:
    """Yield at least one guess at zeros for the `wanted` inputs, from the `given` shapes.

    An input is left out if it has a default value, is not numeric, or has an unknown rank.
    """
    axes = [
        (label, size)
        for spec in specs
        for label, size in zip(spec.shape or (), given.get(spec.name, ()), strict=False)
    ]
    known: dict[Any, int] = {label: size for label, size in axes if isinstance(label, str)}
    leading = [shape[0] for shape in given.values() if len(shape) > 1][:1]
    sizes = dict.fromkeys([*leading, 1, *(size for label, size in axes if type(label) is not int)])
    shapes = {spec: spec.shape for spec in specs if spec.name in wanted and _can_be_zeros(spec)}
    # Exporters often give one axis a different name in each tensor. So open axes are taken to be
    # the same if they have the same position in tensors of the same rank.
    groups = {
        (spec.name, axis): (len(shape or ()), axis)
        for spec, shape in shapes.items()
        for axis, label in enumerate(shape or ())
        if type(label) is not int and label not in known
    }
    kinds = sorted(set(groups.values()))
    first, *others = sizes
    choices = [(0, first, *others) if index else (first, 0, *others) for index in range(len(kinds))]
    for choice in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        chosen = {place: choice[kinds.index(kind)] for place, kind in groups.items()}
        zeros = {}
        for spec, shape in shapes.items():
            filled: Any = [
                chosen.get((spec.name, i), known.get(n, n)) for i, n in enumerate(shape or ())
            ]
            zeros[spec.name] = Zeros(tuple(filled), spec.dtype)
        largest = max(
            (math.prod(z.shape) * np.dtype(z.dtype).itemsize for z in zeros.values()), default=0
        )
        yield Guess(zeros if largest <= MAX_TENSOR_BYTES else {}, list(groups))


def _can_be_zeros(spec: TensorSpec) -> bool:
    is_numeric = (
        spec.type.startswith("tensor") and spec.dtype != "str" and spec.dtype in np.sctypeDict
    )
    return is_numeric and spec.shape is not None and not spec.optional
