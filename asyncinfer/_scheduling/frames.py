"""The host's rhythm, learnt from its frame marks.

Only the intervals from one beginning to the next are trusted. The time between a frame's two marks
may hold a wait for vsync, and rendering goes on after the second.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from .._vocabulary.limits import STOPPED_MS

WAKE_MS = 0.25
"""How late a sleeping thread may wake."""

_WINDOW = 15
_QUIET_FRAMES = 3
_SWAP_CHAIN = 2
"""So many frames after a pause may find a free buffer, and not wait for the display."""
_LATE = 1.25
_DRIFT = 1.05
_LOOKS = 16
"""How often in a period to look for a mark that is overdue."""


class Mark(NamedTuple):
    begins: bool
    at_ms: float
    process_ms: float = 0.0
    """The processor time that the host has used so far. Only a frame's beginning has it."""
    thread_ms: float = 0.0
    """The same for the render thread alone."""


class Rhythm(NamedTuple):
    """Enough to follow the marks by, on another thread."""

    period_ms: float
    frame_ms: float
    """The least time between a frame's marks."""
    tail_ms: float

    def phase(self, began_ms: float, ended_ms: float | None, now_ms: float) -> tuple[bool, float]:
        """Whether the host rests now, and when to ask again."""
        closes_ms = began_ms + self.period_ms - WAKE_MS
        overdue_ms = now_ms + (now_ms - closes_ms) / 4
        if ended_ms is None:
            return False, max(began_ms + self.frame_ms + self.tail_ms, overdue_ms)
        if now_ms + WAKE_MS >= closes_ms or ended_ms + self.tail_ms + WAKE_MS >= closes_ms:
            return False, max(closes_ms + WAKE_MS + self.frame_ms + self.tail_ms, overdue_ms)
        opens_ms = ended_ms + self.tail_ms
        return (False, opens_ms) if now_ms < opens_ms else (True, closes_ms)


class FrameClock:
    def __init__(self, fps: float | None) -> None:
        self.count = 0
        self.period_ms = self._given_ms = 1000 / fps if fps else 0.0
        self.begin_ms = self.end_ms = self.marked_ms = -math.inf
        self.is_open = False
        self.wants_quiet = not fps
        """The period is in doubt, and only frames without inference can settle it."""
        self.busy_ms = 0.0
        """How long the host's own work in a frame usually takes."""
        self.tail_ms = 0.0
        """How much of that comes after the end mark, going by the processor time that it uses."""
        self.span_ms = self.usual_span_ms = 0.0
        """The time between a frame's two marks: of the latest frame, and as a rule."""
        self.interval_ms = 0.0
        """From the beginning of the frame before to that of the latest."""
        self._intervals: deque[float] = deque(maxlen=_WINDOW)
        self._spans: deque[float] = deque(maxlen=_WINDOW)
        self._used: deque[float] = deque(maxlen=_WINDOW)
        self._quiet: list[float] = []
        self._jitter_ms = self._cpu_ms = self._used_ms = 0.0
        self._stops = self._resumed_at = 0
        self._slowed_at = self._doubt_at = math.inf

    def is_running(self, now_ms: float) -> bool:
        # A loop that stops after every frame has none worth protecting.
        return now_ms - self.marked_ms < STOPPED_MS and self._stops < 3

    @property
    def shortest_period_ms(self) -> float:
        """How soon after one frame the next may begin."""
        return self.period_ms - self._jitter_ms

    @property
    def rhythm(self) -> Rhythm:
        # A frame that could take twice as long need not have its tail waited out.
        tail_ms = self.tail_ms if 2 * self.busy_ms > self.shortest_period_ms else 0.0
        return Rhythm(self.shortest_period_ms, min(self._spans, default=0.0), tail_ms)

    @property
    def waits_in_frames(self) -> bool:
        """The marks leave no gaps, yet the host rests, as when its swap lies between them."""
        return self._used_ms < self.shortest_period_ms - 2 * WAKE_MS <= self.busy_ms

    def next_look_ms(self, now_ms: float) -> float:
        """When the next end mark may be there. The host does not call, as that costs it time."""
        # Frames may come faster than the rate that is protected.
        begin_ms = self.begin_ms + (not self.is_open) * min(self.period_ms, self.interval_ms)
        expected_ms = begin_ms + self.rhythm.frame_ms
        patience_ms = max((self.period_ms or _LOOKS) / _LOOKS, (now_ms - expected_ms) / 4)
        return max(expected_ms, now_ms + patience_ms)

    def end(self, at_ms: float) -> None:
        self.span_ms = at_ms - self.begin_ms
        self._spans.append(self.span_ms)
        self.end_ms = self.marked_ms = at_ms
        self.is_open = False

    def begin(self, at_ms: float, cpu_ms: float, *, disturbed: bool) -> bool | None:
        """Say whether the frame that this closes was late; None if that cannot be told."""
        interval_ms, resumed = at_ms - self.begin_ms, at_ms - self.marked_ms >= STOPPED_MS
        self._stops = self._stops + 1 if interval_ms >= 0.9 * STOPPED_MS else 0
        used_ms, self._cpu_ms = cpu_ms - self._cpu_ms, cpu_ms
        self.begin_ms = self.marked_ms = at_ms
        self.is_open = True
        self.count += 1
        if resumed:
            self._resumed_at = self.count
        if resumed or interval_ms <= 0:
            return None
        before_ms, self.interval_ms = self.interval_ms, interval_ms
        self._used.append(used_ms)
        self.usual_span_ms, self._used_ms = median(self._spans or [0.0]), median(self._used)
        self.busy_ms = max(self.usual_span_ms, self._used_ms)
        self.tail_ms = self.busy_ms - self.usual_span_ms
        if self.wants_quiet and not disturbed and self.count > self._resumed_at + _SWAP_CHAIN:
            self._settle(interval_ms)
        elif self.period_ms and not self.wants_quiet and self._has_slowed(interval_ms, disturbed):
            self.wants_quiet = True
            return True
        if not self.period_ms:
            return None
        late = interval_ms > self.period_ms * _LATE + 2 * self._jitter_ms
        # A far quicker frame that is not catching up with a late one shows that a spell is over.
        is_quick = interval_ms * _LATE**2 < self.period_ms and before_ms < self.period_ms * _DRIFT
        if is_quick and self._doubt_at < math.inf:
            self._adopt(interval_ms)
            self._intervals.clear()
        elif self.count >= self._doubt_at:
            # The host may have recovered, with inference now all that keeps it slow.
            self._doubt_at += self.count - self._slowed_at
            self.wants_quiet = True
        return late

    def _has_slowed(self, interval_ms: float, disturbed: bool) -> bool:
        """A loop that has slowed may have done so because of us. That must not become normal."""
        self._intervals.append(interval_ms)
        if len(self._intervals) < _WINDOW:
            return False
        usual_ms = median(self._intervals)
        if usual_ms > self.period_ms * _DRIFT + self._jitter_ms:
            return True
        # Running medians wander, and keeping only their lows would ratchet the period down.
        if not disturbed or usual_ms * _DRIFT < self.period_ms:
            self._adopt(usual_ms)
        on_time_ms = [ms for ms in self._intervals if ms < usual_ms * _LATE]
        self._jitter_ms = 2 * median([abs(ms - usual_ms) for ms in on_time_ms])
        return False

    def _settle(self, interval_ms: float) -> None:
        self._quiet.append(interval_ms)
        if len(self._quiet) == _QUIET_FRAMES:
            self._adopt(median(self._quiet))
            self._quiet, self.wants_quiet = [], False
            self._intervals.clear()

    def _adopt(self, period_ms: float) -> None:
        period_ms = max(self._given_ms, period_ms)
        if period_ms > self.period_ms * _LATE > 0:
            self._slowed_at, self._doubt_at = self.count, self.count + _WINDOW
        elif period_ms * _LATE < self.period_ms:
            self._doubt_at = math.inf
        self.period_ms = period_ms
