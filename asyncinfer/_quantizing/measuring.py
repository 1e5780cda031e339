"""Measuring how far a quantised model's outputs are from the original's, and its speed-up.

An error is measured on a limited set of samples, so it comes with a margin: the distance to the top
of its 95% confidence interval.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._planning.compare import relative_error
from .._vocabulary import now_ms
from .._vocabulary.plan import Feeds
from .channels import WHOLE, Group, groups_of

_SCORES, _NO_SCORES = "logit|score|prob|class|softmax", "embed|hidden|pool|feature|box"
# The 97.5th percentile of Student's t, by degrees of freedom. It is nearly linear in their
# reciprocal, so other values are interpolated that way.
_STUDENT_T = {math.inf: 1.96, 10: 2.228, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}
_BATCHES, _RESAMPLES = 10, 100
_TIMING_MS, _LEAST_PAIRS = 3000.0, 7


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    margin: float
    """The distance from `error` to the top of its 95% confidence interval."""
    worst: float
    """The largest error on any one sample."""
    agreement: float | None
    """How often the top class is the same, for an output that looks like classes' scores."""
    part: str | None
    """Which channels `error` and `margin` are for, if they are not for the whole output."""

    @property
    def reach(self) -> float:
        """The top of the error's confidence interval, which must stay within the bound."""
        return self.error + self.margin


def margin_of(values: NDArray[Any]) -> float:
    """Return half the width of the 95% confidence interval for the mean of `values`."""
    t = np.interp(
        1 / (len(values) - 1), [1 / freedom for freedom in _STUDENT_T], list(_STUDENT_T.values())
    )
    return float(t * values.std(ddof=1) / len(values) ** 0.5)


class Distance:
    """The error of one group of an output's channels, over all samples.

    For floats, it is the Euclidean norm of the difference divided by that of the expected values.
    For other types, it is the share of elements that differ.
    """

    def __init__(
        self, expected: Sequence[Any], actual: Sequence[Any], group: Group = WHOLE
    ) -> None:
        squares = [_squares(*pair, group) for pair in zip(expected, actual, strict=True)]
        self._wrong, self._whole = wrong, whole = np.array(squares).T
        self._is_float = expected[0].dtype.kind == "f"
        self._power = 0.5 if self._is_float else 1.0
        self._ratio = _ratio(wrong.sum(), whole.sum())
        self.value = float(self._ratio**self._power)

    def worst(self) -> float:
        return float(max(map(_ratio, self._wrong, self._whole, strict=True)) ** self._power)

    def margin(self) -> float:
        """Return the distance from `value` to the top of its 95% confidence interval."""
        wrong, whole, ratio = self._wrong, self._whole, self._ratio
        if not whole.any() or math.isinf(ratio):
            return 0.0
        excess = (wrong - ratio * whole) / whole.mean()
        if self._is_float:
            # Cap the bootstrap's margin at the case where every sample is like the worst one.
            least = min(_bootstrap_margin(wrong, whole), excess.max())
        else:
            # The rule of three: if none of n elements differ, the true rate may still be 3 / n.
            least = 3 / whole.sum()
        spread = max(least, margin_of(excess) if len(whole) > 1 else 0.0)
        return float((ratio + spread) ** self._power - self.value)


def compare(name: str, expected: Sequence[Any], actual: Sequence[Any]) -> OutputError:
    """Return one output's error, for its worst group of channels.

    At least one array in `expected` must have elements.
    """
    pairs, agreement = list(zip(expected, actual, strict=True)), None
    distances = {group: Distance(expected, actual, group) for group in groups_of(expected)}
    margins = {group: distance.margin() for group, distance in distances.items()}
    group = max(distances, key=lambda group: distances[group].value + margins[group])
    error = distances[group].value
    worst = max(distance.worst() for distance in distances.values())
    first = next(own for own in expected if own.size)
    could_be = first.dtype.kind == "f" and first.ndim and first.shape[-1] > 1 and error < math.inf
    is_row = first.ndim == 2 and not re.search(_NO_SCORES, name.lower())
    if could_be and (is_row or re.search(_SCORES, name.lower())):
        same = [np.ravel(own.argmax(-1) == other.argmax(-1)) for own, other in pairs if own.size]
        agreement = float(np.concatenate(same).mean())
    part = None
    if group.axis is not None:
        part = (
            f"{len(group.channels)} of the {first.shape[group.axis]} channels of axis {group.axis}"
        )
    return OutputError(name, error, margins[group], worst, agreement, part)


def speed_up(before: Any, after: Any, samples: Sequence[Feeds]) -> tuple[float, float]:
    """Return the median speed-up of `after`, and the median milliseconds that `before` takes.

    The two sessions take turns, so that changes in the machine's load affect both alike.
    """

    def took_ms(session: Any) -> float:
        began_ms = now_ms()
        session.run(None, samples[len(pairs) % len(samples)])
        return now_ms() - began_ms

    pairs: list[tuple[float, float]] = []
    until_ms = now_ms() + _TIMING_MS
    while len(pairs) < _LEAST_PAIRS or (now_ms() < until_ms and len(pairs) < 200):
        pairs.append((took_ms(before), took_ms(after)))
    return median(slow / quick for slow, quick in pairs), median(slow for slow, _ in pairs)


def _bootstrap_margin(wrong: NDArray[Any], whole: NDArray[Any]) -> float:
    """Return the upper margin of `wrong.sum() / whole.sum()`, by the bootstrap-t method.

    A few samples may carry most of the error, as near a classifier's decision boundary. The margin
    from Student's t alone is then too small about one time in four.
    """

    def estimate(wrong: NDArray[Any], whole: NDArray[Any]) -> tuple[Any, Any]:
        ratio = wrong.sum(1) / whole.sum(1)
        return ratio, (wrong - ratio[:, None] * whole).std(1) / whole.mean(1)

    dice, count = np.random.default_rng(0), len(whole)
    batches = (dice.integers(count, size=(_RESAMPLES, count)) for _ in range(_BATCHES))
    with np.errstate(all="ignore"):  # A resample may have no spread.
        (ratio,), (spread,) = estimate(wrong[None], whole[None])
        ratios, spreads = np.hstack([estimate(wrong[rows], whole[rows]) for rows in batches])
        pivots = np.nan_to_num((ratio - ratios) / spreads)
        return float(np.quantile(pivots, 0.975, method="lower") * spread)


def _ratio(wrong: float, whole: float) -> float:
    return wrong / whole if whole else math.inf if wrong else 0.0


def _squares(expected: Any, actual: Any, group: Group) -> tuple[float, float]:
    """Return one sample's squared error, and the sum of the squares of its expected values.

    For types other than float, return how many elements differ and how many there are.
    """
    if expected.shape != actual.shape:
        return math.inf, 1.0
    expected, actual = group.of(expected), group.of(actual)
    if expected.dtype.kind != "f":
        return float((expected != actual).sum()), expected.size
    whole = float(np.square(expected[np.isfinite(expected)], dtype=np.float64).sum())
    if not whole:
        differs = (expected != actual) & ~(np.isnan(expected) & np.isnan(actual))
        wrong = float(np.square(actual[differs] - expected[differs], dtype=np.float64).sum())
        return math.inf if math.isnan(wrong) else wrong, 0.0
    return relative_error(expected, actual) ** 2 * whole, whole
