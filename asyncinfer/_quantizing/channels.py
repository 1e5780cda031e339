"""Telling apart the channels of one output that are in different units.

A detector may put boxes, in pixels, and scores, from 0 to 1, in one output. Measured as a whole,
its error is only that of the boxes. Measuring each channel alone would be no better: a channel
that happens to be near zero would show a huge error that matters to nobody.

So the channels are sorted by size, and split only where the sizes drop sharply. Logits and
embeddings have sizes that run into each other, so they stay whole. Nothing says which axis holds
the channels, so every axis is tried.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_TELLING = 3
"""The fewest samples with values clear of zero from which an error can be estimated."""
_STEP, _SPAN = 3, 10
"""A group ends at a channel that is `_STEP` times smaller than the one before it, and `_SPAN`
times smaller than the group's largest."""
_NEARLY_ZERO = 0.05
"""Values under this count as zero, like the scores of a class that never appears."""


class Group(NamedTuple):
    """Some of the channels along one axis. With no axis, it is the whole output."""

    axis: int | None = None
    channels: tuple[int, ...] = ()

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self.axis is None else array.take(self.channels, self.axis)


WHOLE = Group()


def groups_of(answers: Sequence[NDArray[Any]]) -> list[Group]:
    """Return the groups of channels to measure separately in one output.

    `answers` holds the float model's value of that output for each sample.
    """
    if answers[0].dtype.kind != "f" or len({answer.ndim for answer in answers}) > 1:
        return [WHOLE]
    groups = []
    for axis in range(answers[0].ndim):
        # An axis whose length varies between samples counts things such as detections, so it cannot
        # hold the channels.
        lengths = {answer.shape[axis] for answer in answers}
        if len(lengths) == 1 and lengths.pop() > 1:
            groups += _split(answers, axis)
    return groups or [WHOLE]


def _split(answers: Sequence[NDArray[Any]], axis: int) -> list[Group]:
    """The groups along one axis, from the largest down, or none if the channels belong together."""
    others = tuple(other for other in range(answers[0].ndim) if other != axis)
    squares, peaks = np.zeros(answers[0].shape[axis]), []
    for answer in answers:
        values = np.where(np.isfinite(answer), np.abs(answer), 0)
        squares += np.square(values, dtype=np.float64).sum(others)
        peaks.append(values.max(others, initial=0))
    order = np.argsort(-squares)
    sizes, shows = np.sqrt(squares[order]), np.array(peaks)[:, order] >= _NEARLY_ZERO

    starts = [0]
    for start in np.flatnonzero(sizes[1:] * _STEP < sizes[:-1]) + 1:
        if sizes[start] * _SPAN < sizes[starts[-1]]:
            starts.append(int(start))
    # Channels that are nearly always zero stay in the group above them.
    cuts = [
        start
        for start, end in pairwise([*starts[1:], len(order)])
        if shows[:, start:end].any(axis=1).sum() >= LEAST_TELLING
    ]
    parts = np.split(order, cuts) if cuts else []
    return [Group(axis, tuple(sorted(part.tolist()))) for part in parts]
