"""Learns the timing of the host's frames: their period, their length, and which were late.

The host, which is the application's process, writes a mark when a frame begins and another when it
ends. The period is learnt only from the intervals between beginnings. The time between a frame's
two marks is less reliable: it may include a wait for vsync, and rendering may go on after the end
mark. That remaining work is called the frame's tail.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from .._vocabulary.limits import STOPPED_MS

WAKE_MS = 0.25
"""How late a sleeping thread may wake."""

_WINDOW_FRAMES = 15
"""How many recent frames the medians are taken over."""
_QUIET_FRAMES = 3
"""How many frames without inference it takes to measure the period."""
_SWAP_CHAIN_FRAMES = 2
"""How many frames are not used to measure the period when the loop starts or resumes.

They may find a free buffer in the swap chain, and so not wait for the display.
"""
_LATE_FACTOR = 1.25
"""A frame is late if it takes this many periods, plus an allowance for jitter."""
_DRIFT = 1.05
"""The usual interval must differ from the period by this factor to count as a change."""
_LOOKS_PER_PERIOD = 16
"""How often in a period to look for a mark that is overdue."""


class Mark(NamedTuple):
    """The host's note that a frame begins or ends."""

    begins: bool
    at_ms: float
    process_ms: float = 0.0
    """The processor time that the host has used so far. Only a frame's beginning has it."""
    thread_ms: float = 0.0
    """The same for the render thread alone."""


class Rhythm(NamedTuple):
    """A snapshot of the frame timing, from which another thread can predict the gaps."""

    period_ms: float
    frame_ms: float
    """The least time between a frame's marks."""
    tail_ms: float

    def phase(self, began_ms: float, ended_ms: float | None, now_ms: float) -> tuple[bool, float]:
        """Whether the host is in the gap between two frames now, and when to ask again."""
        closes_ms = began_ms + self.period_ms - WAKE_MS
        overdue_ms = now_ms + (now_ms - closes_ms) / 4
        if ended_ms is None:
            return False, max(began_ms + self.frame_ms + self.tail_ms, overdue_ms)
        if now_ms + WAKE_MS >= closes_ms or ended_ms + self.tail_ms + WAKE_MS >= closes_ms:
            return False, max(closes_ms + WAKE_MS + self.frame_ms + self.tail_ms, overdue_ms)
        opens_ms = ended_ms + self.tail_ms
        return (False, opens_ms) if now_ms < opens_ms else (True, closes_ms)


class FrameClock:
    """Takes in the marks, and keeps the current estimates of the frame timing."""

    def __init__(self, fps: float | None) -> None:
        self.count = 0
        self.period_ms = self._given_ms = 1000 / fps if fps else 0.0
        self.begin_ms = self.end_ms = self.marked_ms = -math.inf
        self.is_open = False
        self.wants_quiet = not fps
        """Whether inference should pause, so that the period can be measured without it."""
        self.busy_ms = 0.0
        """How long the host's own work in a frame usually takes."""
        self.tail_ms = 0.0
        """How much of `busy_ms` comes after the end mark, judging by the processor time used."""
        self.span_ms = self.usual_span_ms = 0.0
        """The time between a frame's two marks, for the latest frame and as a median."""
        self.interval_ms = 0.0
        """The time between the beginnings of the last two frames."""
        self._intervals: deque[float] = deque(maxlen=_WINDOW_FRAMES)
        self._spans: deque[float] = deque(maxlen=_WINDOW_FRAMES)
        self._used: deque[float] = deque(maxlen=_WINDOW_FRAMES)
        self._quiet_intervals: list[float] = []
        self._jitter_ms = self._cpu_ms = self._used_ms = 0.0
        self._stops_in_a_row = self._resumed_at = 0
        self._slowed_at = self._remeasure_at = math.inf

    def is_running(self, now_ms: float) -> bool:
        # A loop that stops after every frame has none worth protecting.
        return now_ms - self.marked_ms < STOPPED_MS and self._stops_in_a_row < 3

    @property
    def shortest_period_ms(self) -> float:
        """How soon after one frame the next may begin."""
        return self.period_ms - self._jitter_ms

    @property
    def rhythm(self) -> Rhythm:
        # If the host's work fills at most half the period, the frame can afford to be slowed, so
        # inference need not wait for the tail.
        tail_ms = self.tail_ms if 2 * self.busy_ms > self.shortest_period_ms else 0.0
        return Rhythm(self.shortest_period_ms, min(self._spans, default=0.0), tail_ms)

    @property
    def waits_in_frames(self) -> bool:
        """Whether the marks span the whole period although the host is idle for part of it.

        This happens when the buffer swap, which waits for vsync, lies between the marks.
        """
        return self._used_ms < self.shortest_period_ms - 2 * WAKE_MS <= self.busy_ms

    def next_look_ms(self, now_ms: float) -> float:
        """When to check shared memory for the next end mark.

        The worker has to poll, because sending a message for each mark would cost the host time.
        """
        # Frames may come faster than the `fps` that the user asked to protect.
        begin_ms = self.begin_ms + (not self.is_open) * min(self.period_ms, self.interval_ms)
        expected_ms = begin_ms + self.rhythm.frame_ms
        patience_ms = max(
            (self.period_ms or _LOOKS_PER_PERIOD) / _LOOKS_PER_PERIOD, (now_ms - expected_ms) / 4
        )
        return max(expected_ms, now_ms + patience_ms)

    def end(self, at_ms: float) -> None:
        self.span_ms = at_ms - self.begin_ms
        self._spans.append(self.span_ms)
        self.end_ms = self.marked_ms = at_ms
        self.is_open = False

    def begin(self, at_ms: float, cpu_ms: float, *, disturbed: bool) -> bool | None:
        """Record the beginning of a frame, and say whether the previous frame was late.

        None means that this cannot be told. `disturbed` says that inference ran in that frame.
        """
        interval_ms, resumed = at_ms - self.begin_ms, at_ms - self.marked_ms >= STOPPED_MS
        self._stops_in_a_row = self._stops_in_a_row + 1 if interval_ms >= 0.9 * STOPPED_MS else 0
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
        if (
            self.wants_quiet
            and not disturbed
            and self.count > self._resumed_at + _SWAP_CHAIN_FRAMES
        ):
            self._measure_period(interval_ms)
        elif self.period_ms and not self.wants_quiet and self._has_slowed(interval_ms, disturbed):
            self.wants_quiet = True
            return True
        if not self.period_ms:
            return None
        late = interval_ms > self.period_ms * _LATE_FACTOR + 2 * self._jitter_ms
        # A much quicker frame shows that a slow spell is over, unless the frame is only catching up
        # after a late one.
        is_quick = (
            interval_ms * _LATE_FACTOR**2 < self.period_ms and before_ms < self.period_ms * _DRIFT
        )
        if is_quick and self._remeasure_at < math.inf:
            self._adopt(interval_ms)
            self._intervals.clear()
        elif self.count >= self._remeasure_at:
            # Measure the period again. The host may have recovered from its slow spell, and
            # inference may now be all that keeps it slow.
            self._remeasure_at += self.count - self._slowed_at
            self.wants_quiet = True
        return late

    def _has_slowed(self, interval_ms: float, disturbed: bool) -> bool:
        """Record an interval, and say whether the loop now usually runs slower than the period.

        A longer period is not simply adopted, because inference may be the cause. Otherwise this
        also updates the estimates of the period and the jitter.
        """
        self._intervals.append(interval_ms)
        if len(self._intervals) < _WINDOW_FRAMES:
            return False
        usual_ms = median(self._intervals)
        if usual_ms > self.period_ms * _DRIFT + self._jitter_ms:
            return True
        # While inference runs, accept only a clearly shorter period. A running median wanders, and
        # accepting each of its dips would ratchet the period down.
        if not disturbed or usual_ms * _DRIFT < self.period_ms:
            self._adopt(usual_ms)
        on_time_ms = [ms for ms in self._intervals if ms < usual_ms * _LATE_FACTOR]
        self._jitter_ms = 2 * median([abs(ms - usual_ms) for ms in on_time_ms])
        return False

    def _measure_period(self, interval_ms: float) -> None:
        self._quiet_intervals.append(interval_ms)
        if len(self._quiet_intervals) == _QUIET_FRAMES:
            self._adopt(median(self._quiet_intervals))
            self._quiet_intervals, self.wants_quiet = [], False
            self._intervals.clear()

    def _adopt(self, period_ms: float) -> None:
        period_ms = max(self._given_ms, period_ms)
        if period_ms > self.period_ms * _LATE_FACTOR > 0:
            self._slowed_at, self._remeasure_at = self.count, self.count + _WINDOW_FRAMES
        elif period_ms * _LATE_FACTOR < self.period_ms:
            self._remeasure_at = math.inf
        self.period_ms = period_ms
