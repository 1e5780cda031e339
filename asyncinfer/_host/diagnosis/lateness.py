"""Counting the frames that a player would feel.

The scheduler has its own idea of a late frame, which forgives a loop that is uneven or has slowed
down, since holding inference back would not help there. This count forgives nothing. It is made
from the ring of frame marks when somebody asks, so it adds nothing to the cost of a mark.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._transport.counters import KEPT_FRAMES, Counters
from ..._transport.locks import RealLock

READABLE_FRAMES = KEPT_FRAMES * 3 // 4
"""How many recent frames are safe to read. Older ones may be overwritten during the read."""

_LATE = 1.25
_NEVER_FELT_MS = 12.0
"""A loop with no frame cap has no period to miss, so its frames are late only beyond this."""
_LEAST_FRAMES, _CONTEXT_FRAMES = 8, 600
"""The fewest and the most frames from which a period is learnt."""
_LONGEST_BLOCK = 128


class Beat(NamedTuple):
    """The loop's frame period, and the interval beyond which a frame counts as late."""

    period_ms: float
    late_ms: float
    """A frame is late if the next one begins more than this after it."""

    @classmethod
    def of(cls, intervals_ms: NDArray[np.float64], fps: float | None) -> Beat | None:
        """Take the period from `fps`, or else from the intervals. None if those are too few."""
        if fps:
            return cls(1000 / fps, _LATE * 1000 / fps)
        if len(intervals_ms) < _LEAST_FRAMES:
            return None
        # Most frames may be late, so the median is not always the period. If many of the quicker
        # frames take one and the same time, that is the display's or the frame cap's.
        ordered = np.sort(intervals_ms)
        low, quarter, middle = (float(ordered[len(ordered) // part]) for part in (10, 4, 2))
        period_ms = quarter if quarter < 1.05 * low else middle
        return cls(period_ms, max(_LATE * period_ms, _NEVER_FELT_MS))


class Lateness:
    """The running count of late frames, for `Runtime.statistics`. Any thread may use it."""

    def __init__(self, counters: Counters, fps: float | None) -> None:
        self._counters, self._fps, self._lock = counters, fps, RealLock()
        self._totals = 0, 0, 0.0
        """How many frames have been judged, how many of those were late, and the longest."""

    def keep_up(self) -> None:
        """Call it now and then, so that frames are counted before the ring forgets them."""
        if self._counters.written // 2 > self._totals[0] + _CONTEXT_FRAMES:
            self.count()

    def count(self) -> tuple[int, float]:
        """Gives the number of late frames so far, and the longest interval between frames."""
        with self._lock:
            judged, late, worst_ms = self._totals
            newest = (self._counters.written - 1) // 2  # Its interval is not over yet.
            judged = max(judged, newest - READABLE_FRAMES + _CONTEXT_FRAMES)
            while judged < newest:
                # Frames are judged in blocks, by the period of the frames before the block, so the
                # count is the same whenever it is asked for. The first blocks are short.
                length = min(_LONGEST_BLOCK, max(_LEAST_FRAMES, 1 << judged.bit_length() >> 1))
                start = judged - judged % length
                stop, known = min(newest, start + length), max(start, _LEAST_FRAMES)
                intervals_ms = self._intervals(judged, stop)
                worst_ms = max(worst_ms, float(intervals_ms.max()))
                before_ms = self._intervals(max(0, known - _CONTEXT_FRAMES), min(known, newest))
                if (beat := Beat.of(before_ms, self._fps)) is None:
                    break
                late += int(np.count_nonzero(intervals_ms > beat.late_ms))
                judged = stop
            self._totals = judged, late, worst_ms
            return late, worst_ms

    def _intervals(self, first: int, stop: int) -> NDArray[np.float64]:
        return np.diff(self._counters.frames(first, stop + 1)[:, 0])
