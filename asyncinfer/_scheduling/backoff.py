"""Decides how much of each frame inference may use, and backs off when frames become late.

The choices form a ladder of levels. A gap is the time from the end of one frame's work to the
beginning of the next frame. At the lowest level inference has the second half of each gap, and at
the next it has whole gaps. The levels above those overlap the frames, on more and more cores.
Inference runs at the highest level that is not paused.

Each level has an account, and a late frame adds one debt to the account of the level in use. From
the second debt on, each debt pauses the level for twice as many frames as the one before. Debts
also expire at the tolerated rate of late frames, so the pauses grow until the level makes frames
late at just that rate.

The pauses also serve as a control group. A frame that is late while a level is not in use shows
that frames are late anyway, so it pays off some of that level's debt. The frame counts behind this
comparison fade within seconds, so only recent frames are compared.
"""

import math

LATE_GAP, GAP, OVERLAP = range(3)
"""The lowest three levels: the second half of each gap, whole gaps, and the gentlest overlap.

`LATE_GAP` helps when rendering goes on into the gap in a way that cannot be measured.
"""

_TOLERATED_SHARE = 0.004
"""The share of all frames that may be late because of inference."""
_PAUSE_GROWTH = 2
_FADE = 1 - 1 / 128
"""The frame counts are multiplied by this in each frame, so that old frames stop mattering."""
_BENEFIT_OF_DOUBT = 2
"""A late frame in the control group pays off this many times its fair share of debt.

With only the fair share, chance would keep a game with hitches of its own paused half the time.
"""
_MOST_CREDIT = 6
"""How far below zero a debt may go."""
_LIGHTER = 0.85
"""A debt is forgotten once the host's work per frame falls below this share of what it was."""


class Backoff:
    """The account of one level: its debt in late frames, and how many frames its pause has left."""

    def __init__(self, debt: float = 0.0) -> None:
        self._debt = debt
        self._pause_frames = _PAUSE_GROWTH**debt if debt else 0.0
        self._frames_in_use = self._frames_not_in_use = 0.0
        self._late_in_a_row = 0
        self._lightest_ms = math.inf

    @property
    def is_paused(self) -> bool:
        return self._pause_frames >= 1

    @property
    def has_harmed(self) -> bool:
        return self._debt > 1

    def judge(self, *, late: bool, in_use: bool, busy_ms: float) -> None:
        """Take in one frame. `busy_ms` is how long the host's frames usually take at present."""
        self._frames_in_use = self._frames_in_use * _FADE + in_use
        self._frames_not_in_use = self._frames_not_in_use * _FADE + (not in_use)
        self._debt -= math.copysign(min(_TOLERATED_SHARE, abs(self._debt)), self._debt)
        self._pause_frames -= not in_use
        self._late_in_a_row = self._late_in_a_row + 1 if late and not in_use else 0
        if late and in_use:
            self._debt = min(self._debt + 1, math.log(2 / _TOLERATED_SHARE, _PAUSE_GROWTH))
            self._lightest_ms = min(self._lightest_ms, busy_ms)
            if self.has_harmed:
                self._pause_frames = _PAUSE_GROWTH**self._debt
        elif 0 < self._late_in_a_row <= 2:
            # A long run of late frames, as when a game loads a scene, pays nothing off. It says
            # nothing about ordinary frames.
            paid = min(
                _BENEFIT_OF_DOUBT * self._frames_in_use / self._frames_not_in_use,
                self._debt + _MOST_CREDIT,
            )
            self._debt -= paid
            self._pause_frames /= _PAUSE_GROWTH**paid
        if self._debt <= 0:
            self._lightest_ms = math.inf
        elif busy_ms < _LIGHTER * self._lightest_ms < math.inf:
            # The host's frames are now lighter than those that were harmed, so start afresh.
            self._debt = self._pause_frames = 0.0


class Ladder:
    """Keeps an account for each level but the lowest, and chooses the level to run at."""

    def __init__(self, overlap_levels: int, debt: float = 0.0) -> None:
        """Each level that overlaps starts with `debt`."""
        levels = range(GAP, OVERLAP + overlap_levels)
        self._accounts = {level: Backoff(debt * (level >= OVERLAP)) for level in levels}
        self.level = self._choose()

    def has_harmed(self, used: int | None) -> bool:
        """Whether the gentlest overlap level, or `used` if higher, has lately made frames late."""
        return any(self._accounts[level].has_harmed for level in (OVERLAP, max(OVERLAP, used or 0)))

    def judge(self, *, late: bool, used: int | None, busy_ms: float) -> None:
        """Record one frame, in which inference ran at the level `used`, or not at all if None.

        The accounts of higher levels are updated too, as the frame is a control for them. The frame
        says nothing about lower levels.
        """
        for level, account in self._accounts.items():
            if used is None or level >= used:
                account.judge(late=late, in_use=level == used, busy_ms=busy_ms)
        self.level = self._choose()

    def _choose(self) -> int:
        accounts, level = self._accounts, OVERLAP
        if accounts[OVERLAP].is_paused:
            return LATE_GAP if accounts[GAP].is_paused else GAP
        # There is no point in trying a level while a gentler one does harm.
        while level + 1 in accounts:
            if accounts[level].has_harmed or accounts[level + 1].is_paused:
                break
            level += 1
        return level
