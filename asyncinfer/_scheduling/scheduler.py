"""Turns the frame clock, the governor and the queue into one decision at a time.

The first of these that applies decides:

1. With no frames, or a host that is waiting for the job, run at once and at full speed.
2. Once `budget_ms` is spent, wait for the next frame.
3. A job too small to matter runs at once.
4. While the period is being learnt, wait.
5. If inference has had less than its floor, run a slice where the gap would open. If the polite
   lane is being starved, run it at normal priority.
6. In a gap, run the slices that will end before the next frame.
7. If the governor allows overlap, run anyway; uncut, once it has long been harmless.
8. A slice that no gap could hold starts at the top of one. Any other waits for the next.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .._vocabulary.records import Mode
from .costs import Form
from .frames import STOPPED_MS, FrameClock
from .governor import Governor, Level
from .queue import Queue, Task

FLOOR = 0.05
"""The share of the time that inference gets when frames leave none."""

_SLACK_MS, _STARVED_MS, _MAX_ARREARS_MS = 2.0, 10.0, 5000.0
_TINY_SHARE = 0.02  # Of a period, for all tiny jobs together.
_MAX_IN_FLIGHT_MS = 8.0
_WHOLE_AFTER_MS = 5000.0
_WAKE_MS = 0.3
_CHORE_GAP_MS = 1.5
_CHORE_FLOOR = 0.3  # With no gaps, a lesser share would keep a first result away for minutes.


class Grant(NamedTuple):
    task: Task
    slices: int
    form: Form
    polite: bool
    """Run at the lowest priority, so that the host pre-empts it."""


class Wait(NamedTuple):
    until_ms: float
    """Or until something happens: a frame ends, a job comes."""


@dataclass
class _Frame:
    """What inference did between one beginning and the next."""

    used: Level | None = None
    progress_ms: float = 0.0
    tiny_ms: float = 0.0
    ran_dry: bool = False
    """Its progress says nothing of the level: work ran out, or came in one lump."""
    is_excused: bool = False


class Scheduler:
    def __init__(
        self,
        *,
        fps: float | None = None,
        budget_ms: float | None = None,
        cores: int = 1,
        on_gpu: bool = False,
    ) -> None:
        self.frames = FrameClock(fps)
        self.queue = Queue()
        self.gpu_tail_ms = 0.0
        """How long the GPU goes on drawing after a frame's end mark, where that is measured."""
        self._governor = Governor(on_gpu=on_gpu)
        self._cores, self._on_gpu = cores, on_gpu
        self._allowance_ms = self._budget_ms = budget_ms or math.inf
        self._owed_ms = 0.0
        self._decided_ms: float | None = None
        self._hurried: Task | None = None
        self._running: Level | None = None
        self._frame = _Frame()
        self._gap_is_used = self._is_whole = False
        self._floor_ms = 0.0

    def mode(self, now_ms: float) -> Mode:
        if not self.frames.is_running(now_ms):
            return "no frames"
        return "overlap" if self._governor.level > Level.GAP else "gaps only"

    def mark(self, begins: bool, at_ms: float, cpu_ms: float = 0.0) -> None:
        """`cpu_ms` is the processor time that the host has used so far, on all its threads."""
        if not begins:
            self.frames.end(at_ms, cpu_ms)
            self._gap_is_used, self._floor_ms = False, 0.0
            return
        frame, self._frame = self._frame, _Frame(self._running, ran_dry=self._is_whole)
        late = self.frames.begin(at_ms, cpu_ms, disturbed=frame.used is not None)
        if late is not None and not frame.is_excused:
            busy_ms = self.frames.work_ms + self.frames.tail_cpu_ms / self._cores
            load = 0.0 if self._on_gpu else busy_ms / self.frames.period_ms
            self._governor.judge(
                late, frame.used, None if frame.ran_dry else frame.progress_ms, load
            )
        self._hurried = None  # The host has stopped waiting.
        self._allowance_ms = min(self._budget_ms, self._allowance_ms + self._budget_ms)

    def hurry(self, task: Task) -> None:
        task.hurried, self._hurried = True, task

    def remove(self, task: Task) -> bool:
        """Say whether the host was still waiting for the task."""
        self.queue.discard(task)
        was_awaited = task is self._hurried
        if was_awaited:
            self._hurried = None
        return was_awaited

    def decide(self, now_ms: float) -> Grant | Wait:
        frames, frame = self.frames, self._frame
        self._running, self._is_whole = None, False
        if not self.queue:
            self._decided_ms, frame.ran_dry = None, True
            return Wait(math.inf)
        task = self.queue.first()
        if self._hurried or not frames.is_running(now_ms):
            self._decided_ms, frame.is_excused = None, True
            # Frames that have only paused would find a whole run in their way.
            if task.may_run_whole and not task.next and now_ms - frames.marked_ms > _WHOLE_AFTER_MS:
                return self._grant(task, None, Form.WHOLE, math.inf, polite=False)
            return self._grant(task, None, Form.WIDE, _MAX_IN_FLIGHT_MS, polite=False)

        if self._decided_ms is not None:
            self._owed_ms += FLOOR * min(now_ms - self._decided_ms, _MAX_ARREARS_MS)
        self._decided_ms = now_ms
        next_mark = Wait(frames.marked_ms + STOPPED_MS)
        if self._allowance_ms <= 0:
            self._owed_ms = 0.0  # The budget outranks the floor.
            return next_mark
        cost_ms = task.costs.wide_ms[task.next]
        polite = self._owed_ms < cost_ms + _STARVED_MS
        tiny_ms = frames.period_ms * _TINY_SHARE - frame.tiny_ms
        if cost_ms <= tiny_ms and task.remaining_ms <= tiny_ms:
            frame.tiny_ms += cost_ms
            return self._grant(task, None, Form.WIDE, tiny_ms, polite=False)
        if frames.wants_quiet:
            return next_mark

        level = self._governor.level
        opens_ms, closes_ms = self._gap()
        room_ms = min(closes_ms - now_ms, self._allowance_ms, _MAX_IN_FLIGHT_MS)
        in_gap = opens_ms <= now_ms and not frames.is_open
        is_owed = not polite or self._owed_ms >= cost_ms + _SLACK_MS
        if is_owed and self._floor_ms < 2 * FLOOR * frames.period_ms:
            if now_ms >= opens_ms:
                self._floor_ms += cost_ms
                return self._grant(task, Level.LATE_GAP, Form.WIDE, room_ms, polite)
            if level <= Level.GAP or not polite:
                return Wait(opens_ms)
        if not polite:
            return next_mark
        if level is Level.WIDE:
            if self._may_overlap_whole(task):
                return self._grant(task, level, Form.WHOLE, math.inf)
            return self._grant(task, level, Form.WIDE, room_ms)
        if level is Level.NARROW:
            wide = in_gap and now_ms + cost_ms + _WAKE_MS <= closes_ms
            narrow = not wide and task.costs.narrow_ms[task.next] is not None
            return self._grant(task, level, Form.NARROW if narrow else Form.WIDE, 0)
        if in_gap and now_ms + cost_ms <= closes_ms:
            return self._grant(task, level, Form.WIDE, room_ms)
        if frames.is_open:
            return next_mark
        if not in_gap:
            return Wait(opens_ms)
        at_the_top = not self._gap_is_used and now_ms <= (opens_ms + closes_ms) / 2
        if at_the_top and cost_ms > closes_ms - opens_ms - _WAKE_MS >= frames.period_ms * FLOOR:
            return self._grant(task, level, Form.WIDE, 0)
        return next_mark

    def finished(self, grant: Grant, took_ms: float | None) -> None:
        """Report a grant as run, or as failed, after the marks that came during it."""
        task, count, form, _ = grant
        if took_ms is None:
            return
        usual_ms = sum(task.costs.wide_ms[task.next : task.next + count])
        # Wide slices that meet frames wait for the host, which says nothing of their cost in a gap.
        if form is not Form.WHOLE and self._running is not Level.WIDE:
            task.costs.learn(form, task.next, count, took_ms)
        task.next += count
        self.queue.charge(task, took_ms)
        if self._decided_ms is not None:
            self._frame.progress_ms += usual_ms
            self._allowance_ms -= took_ms
            self._owed_ms = max(-_SLACK_MS, self._owed_ms - min(took_ms, usual_ms))

    def regrets(self, grant: Grant, began_ms: float, now_ms: float) -> bool:
        """Whether a whole run had better be abandoned, and done again in slices."""
        if grant.form is not Form.WHOLE or not self.frames.is_running(now_ms) or self._hurried:
            return False
        is_starved = now_ms - began_ms > grant.task.remaining_ms / FLOOR / 2
        return not grant.polite or is_starved or self._governor.level < Level.NARROW

    def chore_may_run(self, now_ms: float) -> bool:
        """Whether background work that can be paused at any moment, such as planning, may run."""
        frames = self.frames
        if not frames.is_running(now_ms) or self._hurried:
            return True
        if frames.wants_quiet or (self.queue and frames.count % 2):
            return False  # Models that are running keep every other frame.
        opens_ms, closes_ms = self._gap()
        if closes_ms - opens_ms >= max(_CHORE_GAP_MS, frames.period_ms * 2 * FLOOR):
            return not frames.is_open and opens_ms <= now_ms < closes_ms - _WAKE_MS
        if self._governor.level > Level.GAP:
            self._frame.used, self._frame.ran_dry = self._governor.level, True
            return True
        return 0 <= now_ms - frames.end_ms < frames.period_ms * _CHORE_FLOOR

    def chore_ended(self) -> None:
        self._governor.forget()

    def _may_overlap_whole(self, task: Task) -> bool:
        """While frames have room to spare, cuts only cost time."""
        unbounded = self._budget_ms == math.inf and not self._on_gpu
        fresh = task.may_run_whole and not task.next
        return unbounded and fresh and self._governor.trusts_overlap

    def _gap(self) -> tuple[float, float]:
        frames = self.frames
        # What the host's threads still had to do after the end mark, spread over the cores.
        tail_ms = max(frames.tail_cpu_ms / self._cores, self.gpu_tail_ms * self._on_gpu)
        opens_ms, closes_ms = (
            frames.end_ms + min(tail_ms, frames.period_ms * 0.9),
            frames.next_begin_ms,
        )
        if self._governor.level is Level.LATE_GAP and not frames.is_open:
            opens_ms += max(0.0, closes_ms - opens_ms) / 2
        return opens_ms, closes_ms

    def _grant(
        self, task: Task, level: Level | None, form: Form, room_ms: float, polite: bool = True
    ) -> Grant:
        """A GPU is handed all the slices that fit at once; a CPU can be asked again for free."""
        if level is not None:
            self._running, self._gap_is_used = level, True
            self._frame.used = max(level, self._frame.used or level)
        count = 1
        if form is Form.WHOLE:
            count = len(task.costs)
            self._is_whole = self._frame.ran_dry = True
        elif self._on_gpu:
            costs_ms = task.costs.wide_ms
            room_ms -= costs_ms[task.next]
            while task.next + count < len(costs_ms) and costs_ms[task.next + count] <= room_ms:
                room_ms -= costs_ms[task.next + count]
                count += 1
        return Grant(task, count, form, polite and not self._on_gpu)
