"""The host's rhythm, learnt from its frame marks.

Only the intervals from one beginning to the next are trusted. The time between a frame's two marks
may hold a wait for vsync, and rendering goes on after the second.
"""

from collections import deque
from statistics import median

from .load import Load

STOPPED_MS = 250.0
"""Frames have stopped when no mark has come for this long."""

_WINDOW = 15
_QUIET_FRAMES = 5
_DRIFT = 1.05
_LOOK_MS = 0.2


class FrameClock:
    def __init__(self, fps: float | None, cores: int) -> None:
        self.count = 0
        self.late_count = 0
        self.period_ms = self._shortest_ms = 1000 / fps if fps else 0.0
        self.begin_ms = self.end_ms = self.marked_ms = float("-inf")
        self.is_open = False
        self.wants_quiet = not fps
        """The period is in doubt, and only frames without inference can settle it."""
        self._intervals: deque[float] = deque(maxlen=_WINDOW)
        self._quiet: list[float] = []
        self._jitter_ms = 0.0
        self._stops = 0
        self._cpu_ms = self._interval_ms = 0.0
        self._marked = deque([0.0], maxlen=7)
        self.load = Load(cores)

    def is_running(self, now_ms: float) -> bool:
        # A loop that stops after every frame has none worth protecting.
        return now_ms - self.marked_ms < STOPPED_MS and self._stops < 3

    @property
    def next_begin_ms(self) -> float:
        """The earliest that the next frame is likely to begin."""
        return self.begin_ms + self.period_ms - self._jitter_ms

    def next_look_ms(self, now_ms: float) -> float:
        """When to look for the next mark. The host does not call, since that would cost it time."""
        # Frames may come faster than the rate that is protected.
        following_ms = min(self.next_begin_ms, self.begin_ms + self._interval_ms)
        expected_ms = self.begin_ms + min(self._marked) if self.is_open else following_ms
        patience_ms = max(_LOOK_MS, (now_ms - expected_ms) / 10)
        return min(max(expected_ms, now_ms + patience_ms), self.marked_ms + STOPPED_MS)

    def end(self, at_ms: float, cpu_ms: float) -> None:
        """`cpu_ms` is 0 where it was not read."""
        if cpu_ms and at_ms > self.begin_ms:
            self.load.learn_width((cpu_ms - self._cpu_ms) / (at_ms - self.begin_ms))
        self._marked.append(at_ms - self.begin_ms)
        self.end_ms = self.marked_ms = at_ms
        self.is_open = False

    def begin(self, at_ms: float, cpu_ms: float, *, disturbed: bool) -> bool | None:
        """Say whether the frame that this closes was late; None if that cannot be told."""
        interval_ms, resumed = at_ms - self.begin_ms, at_ms - self.marked_ms >= STOPPED_MS
        self._stops = self._stops + 1 if interval_ms >= 0.9 * STOPPED_MS else 0
        used_ms = cpu_ms - self._cpu_ms
        self.begin_ms = self.marked_ms = at_ms
        self._cpu_ms, self.is_open = cpu_ms, True
        self.count += 1
        if resumed or interval_ms <= 0:
            return None
        self._interval_ms = interval_ms
        self.load.weigh(self._marked[-1], used_ms, self.period_ms)
        if self.wants_quiet:
            if not disturbed:
                self._settle(interval_ms)
            return None
        late = interval_ms > self.period_ms * 1.12 + 2 * self._jitter_ms
        self.late_count += late
        self._intervals.append(interval_ms)
        if len(self._intervals) == _WINDOW:
            usual_ms = median(self._intervals)
            # A loop that has slowed may have done so because of us. That must not become normal.
            if usual_ms > self.period_ms * _DRIFT + self._jitter_ms:
                self.wants_quiet = late = True
            else:
                faster = usual_ms < self.period_ms or not disturbed
                self._adopt(self._intervals, usual_ms if faster else self.period_ms)
        return late

    def _settle(self, interval_ms: float) -> None:
        self._quiet.append(interval_ms)
        if len(self._quiet) == _QUIET_FRAMES:
            self._adopt(self._quiet, median(self._quiet))
            self._quiet, self.wants_quiet = [], False
            self._intervals.clear()

    def _adopt(self, intervals: deque[float] | list[float], period_ms: float) -> None:
        centre_ms = median(intervals)
        # Running medians wander, and keeping only their lows would ratchet the period down.
        if self.wants_quiet or abs(period_ms - self.period_ms) > self.period_ms * 0.02:
            self.period_ms = max(self._shortest_ms, period_ms)
        self._jitter_ms = 2 * median(abs(interval - centre_ms) for interval in intervals)
