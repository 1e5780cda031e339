"""Whether a way of running inference makes frames late, and how long to do without it.

It keeps an account of late frames. One that comes while the way is in use is a debt, and from the
second on each starts a pause, twice as long as the last. Time pays debts off at the
tolerated rate, so the pauses grow until the way costs just that much, and no further.

The pauses are also the control group. A frame that is late without the way shows that frames are
late anyway, and pays for as many frames with it as it stands for. Both counts fade within seconds,
so only frames that lie close together are compared.
"""

import math

_TOLERATED = 0.004
"""The share of all frames that may be late because of inference."""
_GROWTH = 2
_FADE = 1 - 1 / 128
_BENEFIT_OF_DOUBT = 2
"""Chance alone would otherwise keep a game with hitches of its own in pauses for half the time."""
_MOST_CREDIT = 6
_LIGHTER = 0.85


class Backoff:
    def __init__(self, debt: float = 0.0) -> None:
        self._debt = debt
        self._pause = _GROWTH**debt if debt else 0.0
        self._with = self._without = 0.0
        self._late_in_a_row = 0
        self._lightest_ms = math.inf

    @property
    def is_paused(self) -> bool:
        return self._pause >= 1

    @property
    def has_harmed(self) -> bool:
        return self._debt > 1

    def judge(self, *, late: bool, in_use: bool, busy_ms: float) -> None:
        """Take in one frame. `busy_ms` is how long the host's frames usually take at present."""
        self._with = self._with * _FADE + in_use
        self._without = self._without * _FADE + (not in_use)
        self._debt -= math.copysign(min(_TOLERATED, abs(self._debt)), self._debt)
        self._pause -= not in_use
        self._late_in_a_row = self._late_in_a_row + 1 if late and not in_use else 0
        if late and in_use:
            self._debt = min(self._debt + 1, math.log(2 / _TOLERATED, _GROWTH))
            self._lightest_ms = min(self._lightest_ms, busy_ms)
            if self.has_harmed:
                self._pause = _GROWTH**self._debt
        elif 0 < self._late_in_a_row <= 2:  # A longer spell says nothing about ordinary frames.
            paid = min(_BENEFIT_OF_DOUBT * self._with / self._without, self._debt + _MOST_CREDIT)
            self._debt -= paid
            self._pause /= _GROWTH**paid
        if self._debt <= 0:
            self._lightest_ms = math.inf
        elif busy_ms < _LIGHTER * self._lightest_ms < math.inf:
            self._debt = self._pause = 0.0  # The scene that was harmed has gone.
