"""Estimates of how long jobs and slices take, learnt from their most recent runs.

A slice is one of the short pieces that a model is cut into. Inputs of similar shapes form a bucket,
and each bucket has its own estimates.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

_RECENT_RUNS = 3
"""How many runs an estimate is based on.

The median of three ignores one disturbed run, yet follows a real change after two runs.
"""


class Cost:
    """The range of times that a whole job takes. Until one has run, that is 0 to infinity."""

    def __init__(self) -> None:
        self.least_ms, self.most_ms = 0.0, math.inf
        self.tried_ms = -math.inf
        """When a job with this cost last ran, whether or not it ran to its end."""
        self.rested_ms = -math.inf
        """When short jobs with this cost will be back within their share of the time.

        Each one that goes ahead of other jobs moves this later, so that they cannot starve the
        others.
        """
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_RUNS)

    @property
    def is_known(self) -> bool:
        return bool(self._recent)

    def learn(self, took_ms: float, speedup: int = 1) -> None:
        """Record one run, which might have been `speedup` times as fast with all its helpers."""
        self._recent.append((took_ms / speedup, took_ms))
        least, most = zip(*self._recent, strict=True)
        self.least_ms, self.most_ms = min(least), max(most)


class SliceCosts:
    """The time that each slice of one plan takes. The first measurement replaces the guess."""

    def __init__(self, guesses_ms: Sequence[float]) -> None:
        self.usual_ms = list(guesses_ms)
        self.least_ms: dict[int, float] = {}
        """The shortest recent time of each slice, by index, once the slice has run three times."""
        self._recent: list[tuple[float, ...]] = [()] * len(guesses_ms)

    def __len__(self) -> int:
        return len(self.usual_ms)

    def learn(self, first: int, count: int, took_ms: float) -> None:
        """Record the time of `count` slices in a row, divided in proportion to their estimates."""
        shares = [max(1e-3, cost_ms) for cost_ms in self.usual_ms[first : first + count]]
        scale = took_ms / sum(shares)
        for index, share in enumerate(shares, first):
            recent = self._recent[index] = (*self._recent[index][1 - _RECENT_RUNS :], share * scale)
            self.usual_ms[index] = median_low(recent)
            if len(recent) == _RECENT_RUNS:
                self.least_ms[index] = min(recent)
