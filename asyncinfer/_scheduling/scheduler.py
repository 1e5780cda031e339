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
from .crowding import Crowding
from .frames import FrameClock
from .governor import Governors, Level
from .queue import Queue, Task

FLOOR = 0.05
"""The share of the time that inference gets when frames leave none."""

_WIDE_LOAD, _WIDE_SPARE_MS = 0.6, 4.0
"""Wide overlap can cost a frame a scheduler tick, and gains little beside a busy host. So it is
tried only below this load, and if even the heavy frames have that much to spare."""

_SLACK_MS, _STARVED_MS, _MAX_ARREARS_MS = 2.0, 10.0, 5000.0
_TINY_SHARE = 0.02  # Of a period, for all tiny jobs together.
_MAX_IN_FLIGHT_MS = 8.0
_WHOLE_AFTER_MS = 5000.0
_CUTS_COST = 1.1  # About how much faster a model runs uncut.
_WAKE_MS = 0.3
_CHORE_GAP_MS = 1.5
_CHORE_FLOOR = 0.3  # With no gaps, a lesser share would keep a first result away for minutes.


class Grant(NamedTuple):
    task: Task
    slices: int
    form: Form
    polite: bool
    """Run at the lowest priority, so that the host pre-empts it."""

    @property
    def usual_ms(self) -> float:
        """What its slices take on all threads. Ask before the task moves on."""
        return sum(self.task.costs.wide_ms[self.task.next : self.task.next + self.slices])


class Wait(NamedTuple):
    until_ms: float
    """Or until a job comes."""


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
        self.frames = FrameClock(fps, cores)
        self.queue = Queue()
        self.gpu_tail_ms = 0.0
        """How long the GPU goes on drawing after a frame's end mark, where that is measured."""
        self.crowding = Crowding()
        self._governors, self._on_gpu = Governors(on_gpu=on_gpu), on_gpu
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
        return "overlap" if self._level > Level.GAP else "gaps only"

    def mark(self, begins: bool, at_ms: float, cpu_ms: float = 0.0) -> None:
        """`cpu_ms` is the processor time that the host has used so far; 0 if unknown."""
        if not begins:
            self.frames.end(at_ms, cpu_ms)
            self._gap_is_used, self._floor_ms = False, 0.0
            return
        frame, self._frame = self._frame, _Frame(self._running, ran_dry=self._is_whole)
        late = self.frames.begin(at_ms, cpu_ms, disturbed=frame.used is not None)
        if late is not None and not frame.is_excused:
            self._judge(frame, late)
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
        return self._beside_frames(task, now_ms) or Wait(frames.next_look_ms(now_ms))

    def finished(self, grant: Grant, took_ms: float | None) -> None:
        """Report a grant as run, or as failed, after the marks that came during it."""
        task, count, form, _ = grant
        if took_ms is None:
            return
        usual_ms = grant.usual_ms
        # Wide slices that meet frames wait for the host, which says nothing of their cost in a gap.
        if form is not Form.WHOLE and self._running is not Level.WIDE:
            task.costs.learn(form, task.next, count, took_ms)
        task.next += count
        self.queue.charge(task, took_ms)
        if self._decided_ms is not None:
            could_be_whole = self._running is Level.WIDE and task.may_run_whole
            self._frame.progress_ms += usual_ms * (_CUTS_COST if could_be_whole else 1)
            self._allowance_ms -= took_ms
            self._owed_ms = max(-_SLACK_MS, self._owed_ms - min(took_ms, usual_ms))

    def watch(self, grant: Grant, began_ms: float, now_ms: float) -> bool:
        """Look at a run that is taking long. Say whether to abandon it, and redo it in slices."""
        is_starved = now_ms - began_ms > grant.usual_ms / FLOOR / 2 + 2 * self.frames.period_ms
        if grant.polite and is_starved:
            self.crowding.starved(began_ms, now_ms)
        if grant.form is not Form.WHOLE or not self.frames.is_running(now_ms) or self._hurried:
            return False
        return not grant.polite or is_starved or self._level < Level.NARROW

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
        if self._level > Level.GAP:
            self._frame.used, self._frame.ran_dry = self._level, True
            return True
        return 0 <= now_ms - frames.end_ms < frames.period_ms * _CHORE_FLOOR

    def chore_ended(self) -> None:
        self._governors.forget()

    @property
    def _level(self) -> Level:
        return self._governors.current.level

    def _judge(self, frame: _Frame, late: bool) -> None:
        frames = self.frames
        load = frames.load.busy_ms / frames.period_ms
        has_room = load < _WIDE_LOAD and frames.load.least_spare_ms >= _WIDE_SPARE_MS
        may_widen = self._on_gpu or (has_room and not self.crowding.holds(frames.begin_ms))
        progress_ms = None if frame.ran_dry else frame.progress_ms
        self._governors.current.judge(late, frame.used, progress_ms, may_widen)
        self._governors.follow(load)

    def _beside_frames(self, task: Task, now_ms: float) -> Grant | Wait | None:
        """None is to wait for the next mark."""
        frames, frame, level = self.frames, self._frame, self._level
        if self._allowance_ms <= 0:
            self._owed_ms = 0.0  # The budget outranks the floor.
            return None
        narrowest = Form.WIDE if task.costs.narrow_ms[task.next] is None else Form.NARROW
        widest = narrowest if self.crowding.holds(now_ms) else Form.WIDE
        cost_ms = task.costs.of(widest, task.next)
        tiny_ms = frames.period_ms * _TINY_SHARE - frame.tiny_ms
        if cost_ms <= tiny_ms and task.remaining_ms <= tiny_ms:
            frame.tiny_ms += cost_ms
            return self._grant(task, None, Form.WIDE, tiny_ms, polite=False)
        if frames.wants_quiet:
            return None

        opens_ms, closes_ms = self._gap()
        room_ms = min(closes_ms - now_ms, self._allowance_ms, _MAX_IN_FLIGHT_MS)
        in_gap = opens_ms <= now_ms and not frames.is_open
        polite = self._owed_ms < cost_ms + _STARVED_MS
        if self._owed_ms >= cost_ms + _SLACK_MS and self._floor_ms < 2 * FLOOR * frames.period_ms:
            if now_ms >= opens_ms:
                self._floor_ms += cost_ms
                return self._grant(task, Level.LATE_GAP, widest, room_ms, polite)
            if level <= Level.GAP or not polite:
                return Wait(opens_ms)
        if not polite:
            return None

        if level is Level.WIDE:
            return self._grant(
                task, level, Form.WHOLE if self._may_be_uncut(task) else widest, room_ms
            )
        if level is Level.NARROW:
            fits = in_gap and now_ms + cost_ms + _WAKE_MS <= closes_ms
            return self._grant(task, level, widest if fits else narrowest, 0)
        if not in_gap:
            return None if frames.is_open else Wait(opens_ms)
        if now_ms + cost_ms <= closes_ms:
            return self._grant(task, level, widest, room_ms)
        at_the_top = not self._gap_is_used and now_ms <= (opens_ms + closes_ms) / 2
        if at_the_top and cost_ms > closes_ms - opens_ms - _WAKE_MS >= frames.period_ms * FLOOR:
            return self._grant(task, level, widest, 0)
        return None

    def _may_be_uncut(self, task: Task) -> bool:
        """While frames have room to spare, cuts only cost time."""
        unbounded = self._budget_ms == math.inf and not self._on_gpu
        fresh = task.may_run_whole and not task.next
        return unbounded and fresh and self._governors.current.trusts_overlap

    def _gap(self) -> tuple[float, float]:
        frames = self.frames
        tail_ms = max(frames.load.tail_ms, self.gpu_tail_ms * self._on_gpu)
        opens_ms, closes_ms = (
            frames.end_ms + min(tail_ms, frames.period_ms * 0.9),
            frames.next_begin_ms,
        )
        if self._level is Level.LATE_GAP and not frames.is_open:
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
