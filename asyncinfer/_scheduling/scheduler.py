"""The policy: which task runs, in what form, and for how long.

The system already pre-empts work at idle priority, so on the CPU the cheapest way comes first: the
whole model, all the time. If that makes frames late, inference first does without the render
thread's core, and only then keeps to the gaps between frames, in slices. A GPU has no priorities,
so there it starts in the gaps, and always runs slices.

Events change the scheduler's state. Questions never do.
"""

import enum
import math
from typing import NamedTuple

from .._vocabulary.limits import FLOOR, QUICK_MS, STOPPED_MS
from .._vocabulary.records import Mode
from .backoff import Backoff
from .frames import WAKE_MS, FrameClock
from .queue import Queue, Task

_GRANT_MS = 8.0
"""The most slices granted at once, so that the policy is asked again within a frame."""
_REPEATS_MS = 50.0
"""Or of uncut runs in a row. Asking costs a millisecond, once they have emptied the caches."""
_TINY_SHARE = 0.02  # Of a period, for all tiny jobs together.
_LEAST_GAP = 0.25
"""Of the time after the end mark. A host with busy threads of its own would seem to leave none."""
_REMEMBERED_MS = 5000.0
"""How long contention between tasks, and starvation by other programs, are taken to last."""
_SECOND_MS = 1000.0
_GPU_DEBT = 8


class Level(enum.IntEnum):
    """How much of a frame inference uses."""

    LATE_GAP = 0
    """The second half of each gap, in case rendering goes on longer than can be seen."""
    GAP = 1
    OVERLAP = 2
    BORROW = 3
    """And the render thread's core too, while that thread rests."""


class Form(NamedTuple):
    sliced: bool
    background: bool
    """At idle priority, on threads that do not spin."""


class Grant(NamedTuple):
    task: Task
    form: Form
    slices: int
    began_ms: float
    until_ms: float
    """No slice but the first may start that would end later."""
    level: Level | None
    """None if it was granted with no regard to frames."""
    is_tiny: bool = False


class Scheduler:
    def __init__(
        self,
        *,
        fps: float | None = None,
        budget_ms: float | None = None,
        on_gpu: bool = False,
        slots: int = 1,
        borrows: bool = False,
    ) -> None:
        """`slots` is how many grants can run at once; `borrows`, whether they need every core."""
        self.frames = FrameClock(fps)
        self.queue = Queue()
        self.running: dict[Task, Grant] = {}
        self.gpu_tail_ms = 0.0
        """How long the GPU goes on drawing after a frame's end mark, where that is measured."""
        self.is_hurried = False
        """The host is waiting for a job, so there is no frame to spare."""
        self._on_gpu, self._slots = on_gpu, slots
        self._allowance_ms = self._budget_ms = budget_ms or math.inf
        self._backoffs = {Level.BORROW: Backoff()} if borrows else {}
        self._backoffs |= {Level.OVERLAP: Backoff(_GPU_DEBT * on_gpu), Level.GAP: Backoff()}
        self._contended_until_ms = self._starved_until_ms = self._harmed_ms = -math.inf
        self._floor_due_ms = self._gpu_free_ms = -math.inf
        self._is_planning = False
        self._overlap_level = Level.OVERLAP
        # What has happened since the frame began.
        self._used: Level | None = None
        self._tiny_ms = 0.0
        self._gap_is_used = self._is_excused = False

    # Events.

    def mark(self, begins: bool, at_ms: float, cpu_ms: float = 0.0) -> None:
        """`cpu_ms` is the processor time that the host has used up to a beginning."""
        if not begins:
            self.frames.end(at_ms)
            self._gap_is_used = False
            return
        late = self.frames.begin(at_ms, cpu_ms, disturbed=self._used is not None)
        if late is not None and not self._is_excused:
            self._judge(late, at_ms)
        self._used, self._tiny_ms, self._is_excused, self.is_hurried = None, 0.0, False, False
        self._allowance_ms = min(self._budget_ms, self._allowance_ms + self._budget_ms)
        for grant in self.running.values():
            self._note_use(grant)
        self.planning(self._is_planning, at_ms)

    def hurry(self) -> None:
        self.is_hurried = self._is_excused = True

    def add(self, task: Task, now_ms: float) -> None:
        if not self.queue:  # Time with nothing to run earns nothing.
            self._floor_due_ms = max(self._floor_due_ms, now_ms + 2 * self.frames.period_ms)
        self.queue.add(task)

    def started(self, grant: Grant) -> None:
        task = grant.task
        if not grant.is_tiny:
            others = (other for other in self.queue if not other.is_blocked)
            if any(self._contends(task, other) for other in others):
                self._contended_until_ms = grant.began_ms + _REMEMBERED_MS
        self.running[task] = grant
        self._tiny_ms += task.cost.most_ms if grant.is_tiny else 0.0
        self._gap_is_used |= not grant.is_tiny
        self._note_use(grant)
        if self._on_gpu:
            cost_ms, end = task.cost.most_ms, task.next + grant.slices
            if slices := grant.form.sliced and task.slices:
                cost_ms = sum(slices.usual_ms[task.next : end])
            self._gpu_free_ms = max(self._gpu_free_ms, grant.began_ms) + cost_ms
            task.is_launched = task.pipelines and (not slices or end == len(slices))

    def finished(self, grant: Grant, took_ms: float, now_ms: float) -> None:
        """Report a grant as over, however it ended, after the marks that came during it."""
        del self.running[grant.task]
        grant.task.is_launched = False
        if not self.running:
            self._gpu_free_ms = -math.inf
        grant.task.cost.tried_ms = now_ms
        self.queue.charge(grant.task, took_ms)
        if grant.form.background and now_ms < self._starved_until_ms:
            return  # It hardly ran.
        if grant.level is not None or (grant.is_tiny and self.frames.is_running(now_ms)):
            self._allowance_ms -= took_ms
            # A turn that is due may wait a period for a gap, and loses nothing by that.
            since_ms = max(self._floor_due_ms, grant.began_ms - self.frames.period_ms)
            earned_ms = since_ms + took_ms / FLOOR
            self._floor_due_ms = min(earned_ms, now_ms + max(STOPPED_MS, took_ms / FLOOR))

    def planning(self, is_running: bool, now_ms: float) -> None:
        self._is_planning = is_running
        if is_running:
            self._use(self._level(now_ms))

    def steered(self, now_ms: float) -> None:
        """`may_borrow` has been acted on. Frames up to now ran on the answer before."""
        self._overlap_level = max(Level.OVERLAP, self._level(now_ms))
        for grant in self.running.values():
            self._note_use(grant)

    def starved(self, now_ms: float) -> None:
        """Other programs leave nothing for work at idle priority."""
        self._starved_until_ms = now_ms + _REMEMBERED_MS

    # Questions.

    def next_task(self) -> Task | None:
        """The task with the best claim, if it need not wait for one that is running."""
        for task in self.queue:
            grant = self.running.get(task)
            if task.is_staging:
                return None
            if task.is_blocked or task.is_launched or (grant and not grant.form.sliced):
                continue  # An uncut run cannot make way, so the next one runs beside it.
            if grant or any(self._is_behind(task, other) for other in self.running.values()):
                return None
            return task
        return None

    def forms_for(self, task: Task, now_ms: float) -> list[Form]:
        """The best form for the task, then those that will do until that one is ready."""
        has_frames, is_free = self.frames.is_running(now_ms), self._is_free(now_ms)
        if self._on_gpu or now_ms < self._starved_until_ms:
            lanes = [False]
        else:
            lanes = [True] if has_frames and not self._is_tiny(task, now_ms) else [False, True]
        is_long = task.cost.most_ms > task.slice_ms and not self._is_tiny(task, now_ms)
        is_bounded = not is_free and self._budget_ms < math.inf
        keeps_to_gaps = not is_free and self._level(now_ms) < Level.OVERLAP
        if self._on_gpu or task.must_slice or task.next or (is_long and is_bounded):
            cuts = [True]
        elif is_long and (keeps_to_gaps or now_ms < self._contended_until_ms):
            cuts = [True, False]
        else:
            cuts = [False, True] if is_long else [False]
        return [Form(sliced, background) for sliced in cuts for background in lanes]

    def grant(self, task: Task, form: Form, now_ms: float) -> Grant | None:
        """What the task may run now, in a form that is ready. None is to wait."""

        def granted(level: Level | None, until_ms: float, is_tiny: bool = False) -> Grant:
            count = _fitting(task, until_ms - start_ms) if form.sliced else 1
            return Grant(task, form, count, now_ms, until_ms, level, is_tiny)

        frames, is_free = self.frames, self._is_free(now_ms)
        start_ms = max(now_ms, self._gpu_free_ms)
        if len(self.running) >= self._slots or (self._allowance_ms <= 0 and not is_free):
            return None
        if self._is_tiny(task, now_ms):
            return granted(None, now_ms + _GRANT_MS, is_tiny=True)
        most_ms = _REPEATS_MS if task.repeats and not form.sliced else _GRANT_MS
        if is_free:
            return granted(None, now_ms + most_ms)
        if self._keeps_quiet():
            return None
        level, limit_ms = self._level(now_ms), now_ms + min(most_ms, self._allowance_ms)
        if level >= Level.OVERLAP:
            return granted(level, limit_ms)

        opens_ms, closes_ms = self._window(level)
        cost_ms = (
            task.slices.usual_ms[task.next] if form.sliced and task.slices else task.cost.most_ms
        )
        if self._on_gpu and level is Level.LATE_GAP:
            # Drawing may still be ahead in its queue. Only the end of a slice shows that it is not.
            if self.running:
                return None
            limit_ms = now_ms
        if not frames.is_open and now_ms >= opens_ms:
            if start_ms + cost_ms <= closes_ms:
                return granted(level, min(limit_ms, closes_ms))
            at_the_top = not self._gap_is_used and now_ms < (opens_ms + closes_ms) / 2
            if at_the_top and form.sliced and level is Level.GAP:
                return granted(level, now_ms)  # No later gap would hold it any better.
        if start_ms == now_ms >= self._floor_due_ms + frames.is_open * frames.period_ms:
            return granted(Level.LATE_GAP, now_ms)
        return None

    def should_stop(self, grant: Grant, now_ms: float) -> bool:
        """Whether a task that repeats should end with its present run, ahead of its grant."""
        if not grant.task.repeats or self._is_free(now_ms):
            return False
        return grant.level is None or grant.level >= Level.OVERLAP > self._level(now_ms)

    def should_abandon(self, grant: Grant, now_ms: float) -> bool:
        """Whether to stop an uncut run, and start it again as the policy would now have it."""
        task, form = grant.task, grant.form
        if form.sliced:
            return False
        if form.background and now_ms < self._starved_until_ms:
            return True
        if task.slices and len(self.running) >= self._slots:
            waiting = self.next_task()
            if waiting and waiting.priority > task.priority:
                return True
        if self._is_free(now_ms) or now_ms < grant.until_ms:
            return False
        if grant.level is None and (not form.background or self._budget_ms < math.inf):
            return True
        is_harmful = grant.level is not Level.LATE_GAP and grant.began_ms < self._harmed_ms
        return is_harmful and task.slices is not None

    def hopeless(self, now_ms: float) -> list[Task]:
        """The tasks that would miss their deadline even if they ran from now on."""

        def needs_ms(task: Task) -> float:
            # A task that is dropped corrects no estimate, so one a second is given its chance.
            is_credible = now_ms < task.cost.tried_ms + _SECOND_MS and task not in self.running
            return task.remaining_ms * is_credible

        return [task for task in self.queue.timed if now_ms + needs_ms(task) > task.deadline_ms]

    def may_plan(self, now_ms: float, *, is_needed: bool) -> bool:
        """Whether the planner, which can be paused at any moment, may run."""
        is_computing = any(not grant.is_tiny for grant in self.running.values())
        if is_computing and not is_needed and now_ms % _SECOND_MS >= FLOOR * _SECOND_MS:
            return False
        if self._is_free(now_ms):
            return True
        frames, level = self.frames, self._level(now_ms)
        if self._keeps_quiet() or level >= Level.OVERLAP:
            return not self._keeps_quiet()
        if frames.shortest_period_ms - frames.busy_ms < 2 * FLOOR * frames.period_ms:
            # With the floor alone, a first result could be minutes away.
            return now_ms % _SECOND_MS < _LEAST_GAP * _SECOND_MS
        opens_ms, closes_ms = self._window(Level.GAP)
        return opens_ms <= now_ms < closes_ms - WAKE_MS

    def next_look_ms(self, now_ms: float, *, is_waiting: bool) -> float:
        """When an answer could next change with no event. `is_waiting` is for leave to run."""
        times_ms = [task.deadline_ms for task in self.queue.timed]
        frames, level = self.frames, self._level(now_ms)
        is_restricted = level < Level.OVERLAP or frames.wants_quiet or self._allowance_ms <= 0
        if is_waiting and is_restricted and frames.is_running(now_ms):
            opens_ms, closes_ms = self._window(level)
            floor_ms = self._floor_due_ms + frames.is_open * frames.period_ms
            times_ms += frames.next_look_ms(now_ms), opens_ms, floor_ms
            if self._is_planning:
                times_ms.append(closes_ms - WAKE_MS)
        return min((at_ms for at_ms in times_ms if at_ms > now_ms), default=math.inf)

    def mode(self, now_ms: float) -> Mode:
        if not self.frames.is_running(now_ms):
            return "no frames"
        return "overlap" if self._level(now_ms) >= Level.OVERLAP else "gaps only"

    def may_borrow(self, now_ms: float) -> bool:
        """Whether an executor may have the render thread's core while that thread rests."""
        is_allowed = self.is_hurried or self._level(now_ms) is not Level.OVERLAP
        return is_allowed and Level.BORROW in self._backoffs

    def _level(self, now_ms: float) -> Level:
        overlap, borrow = self._backoffs[Level.OVERLAP], self._backoffs.get(Level.BORROW)
        if overlap.is_paused or now_ms < self._starved_until_ms:
            return Level.LATE_GAP if self._backoffs[Level.GAP].is_paused else Level.GAP
        may_borrow = borrow and not borrow.is_paused and not overlap.has_harmed
        return Level.BORROW if may_borrow else Level.OVERLAP

    def _is_free(self, now_ms: float) -> bool:
        return self.is_hurried or not self.frames.is_running(now_ms)

    def _keeps_quiet(self) -> bool:
        """While an uncut run lasts there will be no quiet, and holding others back gains none."""
        return self.frames.wants_quiet and all(g.form.sliced for g in self.running.values())

    def _is_tiny(self, task: Task, now_ms: float) -> bool:
        """Too short to matter to a frame, or to be worth making way for."""
        has_frames = self.frames.is_running(now_ms)
        most_ms = self.frames.period_ms * _TINY_SHARE - self._tiny_ms if has_frames else QUICK_MS
        return task.cost.most_ms <= most_ms and not (
            task.must_slice or task.next or task.has_pictures or task.repeats
        )

    def _is_behind(self, task: Task, grant: Grant) -> bool:
        other = grant.task
        if other not in self.queue or task.outranks(other):
            return False  # One that has been cancelled may take long to leave its node.
        if other.is_launched:
            return task.priority < other.priority
        return grant.form.sliced or task.priority < other.priority or task.flow == other.flow

    def _contends(self, task: Task, other: Task) -> bool:
        if (task.flow, task.priority) != (other.flow, other.priority):
            return True
        return other in self.running

    def _window(self, level: Level) -> tuple[float, float]:
        frames = self.frames
        end_ms, closes_ms = frames.end_ms, frames.begin_ms + frames.shortest_period_ms
        if frames.is_open:
            return closes_ms, closes_ms
        tail_ms = min(frames.tail_ms, (1 - _LEAST_GAP) * (closes_ms - end_ms))
        opens_ms = end_ms + max(tail_ms, self.gpu_tail_ms * self._on_gpu)
        return opens_ms if level is Level.GAP else (opens_ms + closes_ms) / 2, closes_ms

    def _judge(self, late: bool, at_ms: float) -> None:
        used = self._used
        is_overlap = used is not None and used >= Level.OVERLAP
        if late and is_overlap and self._backoffs[Level.OVERLAP].is_paused:
            self._harmed_ms = at_ms  # What was left to finish has cost another frame.
        # A frame says nothing about the levels below the one that it ran at.
        for level, backoff in self._backoffs.items():
            backoff.judge(late=late, in_use=used is level, busy_ms=self.frames.busy_ms)
            if used is level:
                break

    def _note_use(self, grant: Grant) -> None:
        if grant.is_tiny:
            return
        is_unbounded = not grant.form.sliced and grant.task.cost.most_ms > self.frames.period_ms
        if grant.level is None or grant.level >= Level.OVERLAP or is_unbounded:
            self._use(self._overlap_level)
        else:
            self._use(grant.level)

    def _use(self, level: Level) -> None:
        self._used = level if self._used is None else max(level, self._used)


def _fitting(task: Task, spare_ms: float) -> int:
    """How many of the task's next slices fit, and at least one."""
    assert task.slices is not None
    count = 0
    for cost_ms in task.slices.usual_ms[task.next :]:
        if (spare_ms := spare_ms - cost_ms) < 0:
            break
        count += 1
    return max(1, count)
