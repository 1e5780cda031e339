"""Decides whether inference on the CPU is to blame for a late frame.

Games have hitches of their own, and holding inference back does not cure those. Inference can delay
a frame in two measurable ways. The render thread may have to wait for a core, which Linux counts.
Or the render thread may run more slowly, because it shares caches and memory with inference. That
slowdown is measured by comparing with frames that inference did not overlap.

A frame that would have been late without either delay is the game's own fault. A frame that those
delays explain counts as harm. Any other late frame, such as one whose graphics driver was slow,
counts only if late frames are frequent, or if inference is already known to do harm.
"""

import math
from collections import deque
from statistics import median

from .frames import WAKE_MS, FrameClock, Mark

_NEAR_FRAMES = 15
"""Frames with and without inference are compared only if at most this many frames apart."""
_ASSUMED_SLOWDOWN = 2.0
"""How many times slower inference is assumed to make the render thread.

This applies until the slowdown is measured, and is the minimum while inference is under suspicion.
"""
_TRIAL_FRAMES = 3
"""If a level that has done harm resumes, a late frame within this many frames is blamed on it."""
_FREQUENT_COUNT, _FREQUENT_WINDOW = 4, 30
"""Late frames are frequent if there are four among the last 30."""
_LEAST_DELAY_MS = 1.0


class Blame:
    def __init__(self) -> None:
        self._work_with: deque[float] = deque(maxlen=_NEAR_FRAMES)
        self._work_without: deque[float] = deque(maxlen=4)
        self._control_frame, self._slowdown = -math.inf, _ASSUMED_SLOWDOWN
        self._late_frames: deque[int] = deque(maxlen=_FREQUENT_COUNT)
        self._thread_ms = 0.0
        self._delays: deque[tuple[float, float]] = deque(maxlen=32)
        """Times, each with how long the render thread had by then waited for a core."""

    def note_delay(self, at_ms: float, total_ms: float) -> None:
        """Record how long, in total, the render thread had waited for a core by `at_ms`."""
        self._delays.append((at_ms, total_ms))

    def judge(
        self, frames: FrameClock, mark: Mark, late: bool | None, overlapped: bool, has_harmed: bool
    ) -> bool | None:
        """Take in the frame that `mark` closes, and say whether it counts as late."""
        thread_ms, self._thread_ms = mark.thread_ms - self._thread_ms, mark.thread_ms
        if late is None:
            return None
        # If the marks enclose the wait for the display, the time between them says nothing.
        is_enclosed = frames.usual_span_ms >= frames.shortest_period_ms - 2 * WAKE_MS > thread_ms
        span_ms = 0.0 if is_enclosed else frames.span_ms
        work_ms = max(thread_ms, span_ms)
        (self._work_with if overlapped else self._work_without).append(work_ms)
        if not overlapped:
            self._control_frame = frames.count
            self._work_with.clear()
        elif frames.count <= self._control_frame + _NEAR_FRAMES:
            usual_ms = max(1e-3, median(self._work_without))
            self._slowdown = max(1.0, median(self._work_with) / usual_ms)
        if not late:
            return False
        if has_harmed and frames.count <= self._control_frame + _TRIAL_FRAMES:
            return True

        self._late_frames.append(frames.count)
        is_frequent = (
            sum(frames.count - n < _FREQUENT_WINDOW for n in self._late_frames) == _FREQUENT_COUNT
        )
        is_suspect = is_frequent or has_harmed
        waited_ms = self._unusual_delay_ms(mark.at_ms - frames.interval_ms)
        slowdown = max(self._slowdown, _ASSUMED_SLOWDOWN * is_suspect) if overlapped else 1.0
        own_ms = max(thread_ms, span_ms - waited_ms) / slowdown
        if own_ms > frames.period_ms:
            return False
        slack_ms = frames.period_ms - max(own_ms, frames.busy_ms / slowdown)
        is_explained = max(waited_ms, work_ms - own_ms) >= max(_LEAST_DELAY_MS, slack_ms / 2)
        return is_explained or is_suspect

    def _unusual_delay_ms(self, since_ms: float) -> float:
        """How much longer than usual the render thread has waited for a core since `since_ms`.

        The usual wait is subtracted, because a graphics driver's threads cause some in every frame.
        """
        earlier = [reading for reading in self._delays if reading[0] <= since_ms]
        if not earlier:
            return 0.0
        (first_ms, first), (then_ms, then), (now_ms, now) = (
            earlier[0],
            earlier[-1],
            self._delays[-1],
        )
        usual_rate = (then - first) / max(1.0, then_ms - first_ms)
        return max(0.0, now - then - usual_rate * (now_ms - then_ms))
