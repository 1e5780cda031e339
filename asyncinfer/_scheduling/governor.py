"""How much of a frame inference may use, learnt from which frames come late.

The levels form a ladder. A late frame steps down, and the level is retried after a pause that
doubles while retries keep failing at once. But frames are also late for reasons of their own, so a
level is blamed, and barred for longer, only as far as its record is worse than those below it.
"""

import enum
import math
from dataclasses import dataclass

_MEMORY_FRAMES = 1200
_TOLERATED = 0.002
"""The share of all frames that finding the right level may cost."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 2048
_QUICK_FAILURE = 12
_RUNG_FRAMES = 3
_COINCIDENCE = 0.1
"""Two late frames are put down to a level if chance would less often bring them so close."""
_SAMPLE_FRAMES, _RESAMPLE_FRAMES = 24, 900
_TRUST_FRAMES = 30
_LOADS = 7


class Level(enum.IntEnum):
    LATE_GAP = 0
    """The second half of each gap, in case rendering goes on longer than can be seen."""
    GAP = 1
    NARROW = 2
    """Also during frames, on some of the cores."""
    WIDE = 3
    """Also during frames, on all of them."""


@dataclass
class _Record:
    frames: float = 0.0
    late: float = 0.0
    streak: int = 0
    pause: int = _SHORTEST_PAUSE
    retry_at: int = 0
    progress_ms: float = 0.0
    """How much inference a frame at this level gets done."""
    samples: int = 0
    sampled_at: int = 0


class Governor:
    def __init__(self, *, on_gpu: bool) -> None:
        # A GPU has no width to choose, and no priority to shield frames, so it is slow to overlap.
        self._ladder = [level for level in Level if not (on_gpu and level is Level.NARROW)]
        self._patience = 240 if on_gpu else 8
        self.forget()

    def forget(self) -> None:
        """The load that the record was made under has gone."""
        self.level = Level.GAP
        self._frame = 0
        self._records = {level: _Record() for level in self._ladder}
        for level in self._ladder[2:]:
            self._records[level].retry_at = self._patience

    @property
    def trusts_overlap(self) -> bool:
        """Wide overlap is the best level, and has done no harm for a while."""
        record = self._records[Level.WIDE]
        proven = record.samples >= _SAMPLE_FRAMES and record.streak >= _TRUST_FRAMES
        return self.level is Level.WIDE and proven

    def judge(
        self, late: bool, used: Level | None, progress_ms: float | None, may_widen: bool
    ) -> None:
        """Take in one frame. `progress_ms` is None if inference ran out of work during it."""
        self._frame += 1
        for record in self._records.values():
            record.frames *= 1 - 1 / _MEMORY_FRAMES
            record.late *= 1 - 1 / _MEMORY_FRAMES
        record = self._records[used or Level.LATE_GAP]
        record.frames += 1
        record.late += late
        record.streak += 1
        if late and used:
            if record.streak * self._chance(used) < _COINCIDENCE:
                self._step_down(used)
            record.streak = 0
        elif progress_ms is not None:
            record = self._records[self.level]
            record.samples += 1
            record.sampled_at = self._frame
            record.progress_ms += (progress_ms - record.progress_ms) / min(record.samples, 60)
        self.level = self._choose(may_widen)

    def _step_down(self, level: Level) -> None:
        record = self._records[level]
        repeated = record.streak < _QUICK_FAILURE and self._excess(level) > 0
        record.pause = min(_LONGEST_PAUSE, record.pause * 2) if repeated else _SHORTEST_PAUSE
        record.retry_at = self._frame + record.pause
        if level is Level.WIDE and (narrow := self._records.get(Level.NARROW)):
            narrow.retry_at = max(narrow.retry_at, self._frame + _SHORTEST_PAUSE)
            record.retry_at += 2 * _SHORTEST_PAUSE  # Time enough to see a load that has risen.

    def _choose(self, may_widen: bool) -> Level:
        allowed = Level.LATE_GAP
        budget = _TOLERATED * sum(record.frames for record in self._records.values())
        for level in self._ladder[1:]:
            budget -= max(0.0, self._excess(level))
            record = self._records[level]
            if budget < 0:
                record.retry_at = max(record.retry_at, self._frame + 1)
            if self._frame < record.retry_at or (level is Level.WIDE and not may_widen):
                break
            allowed = level
            if self._frame < record.retry_at + _RUNG_FRAMES:
                break  # Stand on each rung before trying the next.
        if allowed is not Level.WIDE or Level.NARROW not in self._records:
            return allowed
        # Both widths are harmless. Wide can still be slower, if its threads wait for the host's.
        widths = {level: self._records[level] for level in (Level.NARROW, Level.WIDE)}
        for level, record in widths.items():
            if self._frame - record.sampled_at > _RESAMPLE_FRAMES:
                record.samples, record.sampled_at = 0, self._frame
            if record.samples < _SAMPLE_FRAMES:
                return level
        return max(widths, key=lambda level: widths[level].progress_ms)

    def _below(self, level: Level) -> tuple[float, float]:
        """The late frames at the levels below, and all their frames, at least one."""
        below = [record for at, record in self._records.items() if at < level]
        return sum(r.late for r in below), max(1.0, sum(r.frames for r in below))

    def _chance(self, level: Level) -> float:
        """How often frames are late at the levels below, at the least."""
        late, frames = self._below(level)
        return max(0.0, late - math.sqrt(late)) / frames

    def _excess(self, level: Level) -> float:
        """Late frames at `level` beyond what the levels below predict, less one standard error."""
        own, (late_below, frames_below) = self._records[level], self._below(level)
        weight = own.frames / frames_below
        # A short record with no late frame does not show that there are none.
        return own.late - weight * late_below - math.sqrt(own.late + weight**2 * (late_below + 1))


class Governors:
    """One for each degree of load, since what harms a heavy frame says nothing of a light one."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._all = [Governor(on_gpu=on_gpu) for _ in range(_LOADS + 1)]
        self._index = 0
        self.current = self._all[0]

    def follow(self, load: float) -> None:
        """`load` is the share of a period for which the host is usually busy."""
        position = min(1.0, load) * _LOADS
        if abs(position - self._index) > 0.75:  # More than half, so as not to flit between two.
            self._index = round(position)
            self.current = self._all[self._index]

    def forget(self) -> None:
        for governor in self._all:
            governor.forget()
