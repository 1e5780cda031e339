"""Turns the frame clock, the governor and the queue into one decision at a time.

The first of these that applies decides:

1. With no frames, or a host that is waiting for the job, run at once and at full speed.
2. Once `budget_ms` is spent, wait for the next frame.
3. A job too small to matter runs at once.
4. If inference has had less than its floor, run one slice at normal priority, after a frame ends.
5. In a gap, run the slices that will end before the next frame. One that no gap could hold starts
   at the top of one.
6. Outside a gap, run at low priority if the governor allows overlap, and otherwise wait.
"""

import math
from typing import NamedTuple

from .._vocabulary.records import Mode
from .costs import Form
from .frames import STOPPED_MS, FrameClock
from .governor import Governor, Level
from .queue import Queue, Task

FLOOR = 0.05
"""The share of the time that inference gets when frames leave none."""

_FLOOR_DEBT_MS = 50.0
_FLOOR_SLACK_MS = 2.0
_TINY_SHARE = 0.02  # Of a period, for all tiny jobs together.
_MAX_IN_FLIGHT_MS = 8.0
_WHOLE_AFTER_MS = 5000.0


class Grant(NamedTuple):
    task: Task
    count: int
    form: Form
    polite: bool
    """Run at the lowest priority, so that the host pre-empts it."""


class Wait(NamedTuple):
    until_ms: float
    """Or until something happens: a frame ends, a job comes."""


class Scheduler:
    def __init__(
        self, *, fps: float | None = None, budget_ms: float | None = None, on_gpu: bool = False
    ) -> None:
        self.frames = FrameClock(fps)
        self.queue = Queue()
        self.render_tail_ms: float | None = None
        """How long rendering outlasts a frame's end mark, where that has been measured."""
        self._governor = Governor(on_gpu)
        self._on_gpu = on_gpu
        self._budget_ms = budget_ms or math.inf
        self._allowance_ms = self._budget_ms
        self._owed_ms = 0.0
        self._decided_ms: float | None = None
        self._tiny_ms = 0.0
        self._gap_used = False
        self._used: Level | None = None
        self._current: Level | None = None
        self._excused = False
        self._hurried: Task | None = None

    def mode(self, now_ms: float) -> Mode:
        if not self.frames.is_running(now_ms):
            return "no frames"
        return "gaps only" if self._governor.level is Level.GAPS else "overlap"

    def mark(self, begins: bool, at_ms: float) -> None:
        if not begins:
            self.frames.end(at_ms)
            self._gap_used = False
            return
        self._hurried = None  # The host has stopped waiting.
        late = self.frames.begin(at_ms, disturbed=self._used is not None)
        if late is not None and not self._excused:
            self._governor.judge(late, self._used)
        self._used, self._excused, self._tiny_ms = self._current, False, 0.0
        self._allowance_ms = min(self._budget_ms, self._allowance_ms + self._budget_ms)

    def hurry(self, task: Task) -> None:
        task.hurried, self._hurried = True, task

    def remove(self, task: Task) -> None:
        self.queue.discard(task)
        if task is self._hurried:
            self._hurried = None

    def decide(self, now_ms: float) -> Grant | Wait:
        frames = self.frames
        if not self.queue:
            self._decided_ms = None
            return Wait(math.inf)
        task = self.queue.first()
        if self._hurried or not frames.is_running(now_ms):
            self._decided_ms, self._excused = None, True
            # Frames that have only paused would find a whole run in their way.
            if task.may_run_whole and not task.next and now_ms - frames.marked_ms > _WHOLE_AFTER_MS:
                return Grant(task, len(task.costs), Form.WHOLE, False)
            return self._grant(task, Form.WIDE, _MAX_IN_FLIGHT_MS, polite=False)

        if self._decided_ms is not None:
            earned_ms = FLOOR * (now_ms - self._decided_ms)
            self._owed_ms = min(_FLOOR_DEBT_MS, self._owed_ms + earned_ms)
        self._decided_ms = now_ms
        next_mark = Wait(frames.marked_ms + STOPPED_MS)
        if self._allowance_ms <= 0:
            return next_mark
        if self._tiny_ms + (whole_ms := task.remaining_ms) <= frames.period_ms * _TINY_SHARE:
            self._tiny_ms += whole_ms
            return self._grant(task, Form.WIDE, whole_ms, polite=not self._is_owed(whole_ms))
        cost_ms = task.costs.of(Form.WIDE, task.next)
        if self._is_owed(cost_ms) and not self._gap_used:
            return self._use(Level.GAPS, self._grant(task, Form.WIDE, 0, polite=False))
        if frames.wants_quiet:
            return next_mark

        level = self._governor.level
        opens_ms, closes_ms = self._gap()
        room_ms = min(closes_ms - now_ms, self._allowance_ms, _MAX_IN_FLIGHT_MS)
        if level is Level.WIDE:
            return self._use(level, self._grant(task, Form.WIDE, room_ms))
        if opens_ms <= now_ms and now_ms + cost_ms <= closes_ms:
            return self._use(Level.GAPS, self._grant(task, Form.WIDE, room_ms))
        if level is Level.NARROW:
            narrow = task.costs.narrow_ms[task.next] is not None
            return self._use(level, self._grant(task, Form.NARROW if narrow else Form.WIDE, 0))
        if frames.is_open or self._gap_used:
            return next_mark
        if now_ms < opens_ms:
            return Wait(opens_ms)
        if cost_ms > closes_ms - opens_ms > 0 and now_ms < (opens_ms + closes_ms) / 2:
            return self._use(Level.GAPS, self._grant(task, Form.WIDE, 0))
        return next_mark

    def finished(self, grant: Grant, took_ms: float | None) -> None:
        """Report a grant as run, or as failed, after the marks that came during it."""
        task, count, form, _ = grant
        level, self._current = self._current, None
        if took_ms is None:
            return
        # A slice that was pre-empted held the processor no longer than it usually does.
        usual_ms = sum(task.costs.wide_ms[task.next : task.next + count])
        if form is not Form.WHOLE and (level is not Level.WIDE or not self.frames.is_open):
            task.costs.learn(form, task.next, count, took_ms)
        task.next += count
        self.queue.charge(task, took_ms)
        if self._decided_ms is not None:
            self._allowance_ms -= took_ms
            self._owed_ms = max(-_FLOOR_SLACK_MS, self._owed_ms - min(took_ms, usual_ms))

    def chore_may_run(self, now_ms: float) -> bool:
        """Whether background work that can be paused at any moment, such as planning, may run."""
        frames = self.frames
        if not frames.is_running(now_ms) or self._hurried:
            return True
        if self.queue and frames.count % 2:
            return False  # Models that are running keep every other frame.
        opens_ms, closes_ms = self._gap()
        if frames.wants_quiet:
            return False
        if self._governor.level is Level.WIDE:
            self._used = Level.WIDE
            return True
        in_gap = opens_ms <= now_ms < closes_ms - 1
        return in_gap or 0 <= now_ms - frames.end_ms < frames.period_ms * FLOOR * (
            closes_ms - opens_ms < 2
        )

    def chore_ended(self) -> None:
        self._governor.forgive()

    def _gap(self) -> tuple[float, float]:
        frames = self.frames
        if frames.is_open:
            return math.inf, frames.next_begin_ms
        closes_ms = frames.next_begin_ms
        delay_ms = max(0, closes_ms - frames.end_ms) * self._governor.delay_share
        if self.render_tail_ms is not None:
            delay_ms = self.render_tail_ms
        return frames.end_ms + delay_ms, closes_ms

    def _is_owed(self, cost_ms: float) -> bool:
        return self._owed_ms >= min(cost_ms + _FLOOR_SLACK_MS, _FLOOR_DEBT_MS)

    def _use(self, level: Level, grant: Grant) -> Grant:
        self._gap_used = True
        self._current = level
        self._used = max(level, self._used or level)
        return grant

    def _grant(self, task: Task, form: Form, room_ms: float, polite: bool = True) -> Grant:
        """A GPU is handed all the slices that fit at once; a CPU can be asked again for free."""
        count = 1
        if self._on_gpu:
            costs_ms = task.costs.wide_ms
            room_ms -= costs_ms[task.next]
            while task.next + count < len(costs_ms) and costs_ms[task.next + count] <= room_ms:
                room_ms -= costs_ms[task.next + count]
                count += 1
        return Grant(task, count, form, polite and not self._on_gpu)
