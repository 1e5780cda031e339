"""Predicting when a stream will next be free, from how long its last jobs took.

`Stream.wants_input` uses this, so that callers do not copy inputs that would only be replaced.
"""

from collections import deque

_EARLY_SHARE = 0.05
"""The share of its usual time by which a job may end early, and still find the next one waiting."""


class Pace:
    def __init__(self) -> None:
        self._took_ms: deque[float] = deque(maxlen=3)
        self._usual_ms = self._busy_since_ms = 0.0

    def started(self, at_ms: float) -> None:
        self._busy_since_ms = at_ms

    def finished(self, started_ms: float, finished_ms: float) -> None:
        self._took_ms.append(finished_ms - started_ms)
        # Take the shortest recent time, to err on the early side. An input that comes early only
        # waits a little, but one that comes late leaves the worker idle.
        self._usual_ms, self._busy_since_ms = min(self._took_ms), finished_ms

    def is_stale(self, age_ms: float, period_ms: float) -> bool:
        """Whether an input has waited so long that a newer one is worth its copy."""
        return (
            self._usual_ms > 0 and age_ms > self._lead_ms(period_ms) + _EARLY_SHARE * self._usual_ms
        )

    def is_free_soon(
        self, now_ms: float, period_ms: float, is_busy: bool, delay_ms: float | None, ahead: int
    ) -> bool:
        """Whether the stream will be free about when an input that is taken now arrives.

        The input needs `delay_ms` to arrive, and `ahead` other inputs are already on their way.
        """
        usual_ms = self._usual_ms
        if not usual_ms:  # No job has finished, so there is no telling when one will.
            return not (is_busy or ahead)
        left_ms = max(0.0, self._busy_since_ms + usual_ms - now_ms) * is_busy
        delay_ms = _EARLY_SHARE * usual_ms if delay_ms is None else delay_ms
        return left_ms + ahead * usual_ms <= delay_ms + self._lead_ms(period_ms)

    def _lead_ms(self, period_ms: float) -> float:
        """How early to ask for an input. With frames, the next chance is a whole period away."""
        return period_ms or _EARLY_SHARE * self._usual_ms
