"""The base of the CPU's and the GPU's scheduling policies, with the rules that they share.

These terms are used throughout the folder:

- A task is one pass through a model. It runs either uncut, or in short pieces called slices.
- A grant is permission for one task to run, uncut or for some number of slices.
- A gap is the time from the end of one frame's work to the beginning of the next frame.
- The level says whether inference overlaps the frames or keeps to the gaps. See `backoff.py`.
- The floor is the small share of the time that inference gets even when there are no gaps.
- The allowance is what is left of the user's `budget_ms` in the current frame.

The worker asks three questions in turn. `next_task` says whose turn it is, `forms_for` says how
that task would best be run, and `grant` says how much of it may run now. While inference overlaps
the frames, a grant does not wait for a gap. Otherwise slices are granted if they will end before
the next frame begins, or if the floor is due.

Methods that report events change a policy's state. Methods that ask questions never do.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from .._vocabulary.limits import FLOOR, QUICK_MS, STOPPED_MS
from .._vocabulary.records import Mode
from .backoff import GAP, LATE_GAP, OVERLAP, Ladder
from .frames import WAKE_MS, FrameClock, Mark
from .queue import Queue, Task, TaskPhase

GRANT_MS = 8.0
"""The most time granted at once for slices, so that the policy is asked again within a frame."""
_REPEATS_MS = 50.0
"""The most time granted at once to a task that repeats uncut, such as a language model's reply.

It is long because asking the policy costs a millisecond after a run has emptied the CPU's caches.
"""
_TINY_SHARE = 0.02  # The share of a frame period that all tiny jobs together may take.
_LEAST_GAP_SHARE = 0.25
"""At least this share of the time after the end mark counts as a gap, whatever the CPU usage.

Otherwise a host with busy threads of its own would seem to leave no gap.
"""
_SECOND_MS = 1000.0


class Form(NamedTuple):
    """How a task is run: in slices or uncut, and at which priority."""

    sliced: bool
    background: bool
    """Whether the run has idle priority, so that any other thread that wakes finds a core.

    All threads of a run have the same priority, since the caller spins while it waits for the rest.
    """
    always_spins: bool = False
    """Whether the helper threads spin between nodes even at idle priority, which is faster."""


class Grant(NamedTuple):
    """Permission for one task to run now, in one form."""

    task: Task
    form: Form
    slices: int
    began_ms: float
    until_ms: float
    """After the first slice, a slice may start only if it is expected to end by this time."""
    level: int | None
    """The level that the grant was given at, or None if frames were not taken into account."""
    is_short: bool = False
    """Whether the run is too short to matter to a frame or to another job."""


class Policy(ABC):
    def __init__(self, ladder: Ladder, fps: float | None, budget_ms: float | None) -> None:
        self.frames = FrameClock(fps)
        self.queue = Queue()
        self.running: dict[Task, Grant] = {}
        self.long_priorities: list[int] = []
        """The priorities, in rising order, of the tasks in phase RUNNING that are not short."""
        self.gpu_tail_ms = 0.0
        """How long the GPU goes on drawing after a frame's end mark, where that is measured."""
        self.is_hurried = False
        """Whether the render thread is waiting for a job, so that holding back helps no frame."""
        self.ladder = ladder
        self.allowance_ms = self.budget_ms = budget_ms or math.inf
        self._floor_due_ms = self._harmed_ms = -math.inf
        self._is_planning = False
        self._steered_level = OVERLAP
        # What has happened since the frame began.
        self._used_level: int | None = None
        self._tiny_ms = 0.0
        self._gap_is_used = self._frame_is_excused = False

    # Events.

    def mark(self, mark: Mark) -> None:
        if not mark.begins:
            self.frames.end(mark.at_ms)
            self._gap_is_used = False
            return
        used = self._used_level
        late = self.frames.begin(mark.at_ms, self.drawing_ms(mark), disturbed=used is not None)
        overlapped = used is not None and used >= OVERLAP
        counts = self.counts_as_harm(mark, late, used)
        if counts is not None and not self._frame_is_excused:
            if counts and overlapped and self.ladder.level < OVERLAP:
                # The ladder has backed off, but a run that was left to finish has made another
                # frame late. `should_abandon` stops such runs.
                self._harmed_ms = mark.at_ms
            self.ladder.judge(late=counts, used=used, busy_ms=self.frames.busy_ms)
        self._used_level, self._tiny_ms = None, 0.0
        self._frame_is_excused = self.is_hurried = False
        self.allowance_ms = min(self.budget_ms, self.allowance_ms + self.budget_ms)
        for grant in self.running.values():
            self._note_use(grant)
        self.planning(self._is_planning)

    def withdraw(self, task: Task) -> None:
        """Take a cancelled task off the queue. It may stay in `running` until its node ends."""
        task.phase = TaskPhase.LEAVING
        self.queue.discard(task)
        self._update_long_priorities()

    def set_priority(self, task: Task, priority: int) -> None:
        self.queue.discard(task)
        task.priority = priority
        self.queue.add(task)
        self._update_long_priorities()

    def hurry(self) -> None:
        """Report that the render thread waits for a job. This frame is not blamed on inference."""
        self.is_hurried = self._frame_is_excused = True

    def add(self, task: Task, now_ms: float) -> None:
        if not self.queue:  # Time with nothing to run does not count towards the floor.
            self._floor_due_ms = max(self._floor_due_ms, now_ms + 2 * self.frames.period_ms)
        self.queue.add(task)

    def started(self, grant: Grant) -> None:
        self.running[grant.task], grant.task.phase = grant, TaskPhase.RUNNING
        self._tiny_ms += grant.task.cost.most_ms * grant.is_short
        self._gap_is_used |= not grant.is_short
        self._note_use(grant)
        self._update_long_priorities()

    def finished(self, grant: Grant, took_ms: float, now_ms: float) -> None:
        """Report a grant as over, however it ended, after the marks that came during it."""
        task = grant.task
        del self.running[task]
        self._update_long_priorities()
        if task.phase is not TaskPhase.LEAVING:
            task.phase = TaskPhase.READY
        task.cost.tried_ms = now_ms
        self.queue.charge(task, took_ms)
        if grant.level is not None or (grant.is_short and self.frames.is_running(now_ms)):
            self.allowance_ms -= took_ms
            # Put off the floor's next turn in proportion to the time just used. A turn may have
            # waited up to a period for a gap, and that wait is not held against it.
            since_ms = max(self._floor_due_ms, grant.began_ms - self.frames.period_ms)
            earned_ms = since_ms + took_ms / FLOOR
            self._floor_due_ms = min(earned_ms, now_ms + max(STOPPED_MS, took_ms / FLOOR))

    def planning(self, is_running: bool) -> None:
        """Report whether the planner is running, since it can make frames late as jobs can."""
        self._is_planning = is_running
        if is_running:
            self._use(self.level)

    def steered(self) -> None:
        """Report that the threads have been moved to the cores of the current level.

        Until then, frames are charged to the previous level, whose cores were still in use.
        """
        self._steered_level = max(OVERLAP, self.level)
        for grant in self.running.values():
            self._note_use(grant)

    # What each kind of device decides for itself.

    @abstractmethod
    def next_task(self, now_ms: float) -> Task | None:
        """The task with the best claim, if it need not wait for one that is running."""

    @abstractmethod
    def forms_for(self, task: Task, now_ms: float) -> list[Form]:
        """The forms for the task: the best first, then those that will do until it is ready."""

    @abstractmethod
    def grant(self, task: Task, form: Form, now_ms: float) -> Grant | None:
        """What the task may run now, in a form that is ready. None means that it must wait."""

    @abstractmethod
    def drawing_ms(self, mark: Mark) -> float:
        """The host's processor time so far, counting only work that competes with this device."""

    @abstractmethod
    def counts_as_harm(self, mark: Mark, late: bool | None, used: int | None) -> bool | None:
        """Whether the frame that just ended counts against the level `used`.

        None leaves the frame out of the ladder's accounts altogether.
        """

    # Questions.

    @property
    def level(self) -> int:
        return self.ladder.level

    def mode(self, now_ms: float) -> Mode:
        if not self.frames.is_running(now_ms):
            return "no frames"
        return "overlap" if self.level >= OVERLAP else "gaps only"

    def is_free(self, now_ms: float) -> bool:
        """Whether inference may ignore frames, because none come or the host waits for a job."""
        return self.is_hurried or not self.frames.is_running(now_ms)

    def prefers_idle(self, now_ms: float) -> bool:
        """Whether long work on the CPU belongs at idle priority."""
        return self.frames.is_running(now_ms)

    def keeps_quiet(self) -> bool:
        """Whether inference should pause so that the frame period can be measured.

        An uncut run cannot be paused, so holding other work back during one would gain nothing.
        """
        return self.frames.wants_quiet and all(g.form.sliced for g in self.running.values())

    def is_tiny(self, task: Task, now_ms: float) -> bool:
        """Whether the task is so short that it may run in the middle of a frame."""
        has_frames = self.frames.is_running(now_ms)
        most_ms = self.frames.period_ms * _TINY_SHARE - self._tiny_ms if has_frames else QUICK_MS
        return task.cost.most_ms <= most_ms and task.is_one_run

    def should_stop(self, grant: Grant, now_ms: float) -> bool:
        """Whether a grant should end early, with the slice or the token that is under way."""
        task = grant.task
        if not grant.form.sliced and not task.repeats:
            return False
        if any(other.outranks(task) and not g.is_short for other, g in self.running.items()):
            return True
        if not task.repeats or self.is_free(now_ms):
            return False
        return grant.level is None or grant.level >= OVERLAP > self.level

    def should_abandon(self, grant: Grant, now_ms: float) -> bool:
        """Whether to stop an uncut run and start it again in the form that now suits it."""
        if grant.form.sliced or self.is_free(now_ms) or now_ms < grant.until_ms:
            return False
        if grant.level is None and (not grant.form.background or self.budget_ms < math.inf):
            return True  # The run began before the frames did, or was wrongly expected to be short.
        is_harmful = grant.level != LATE_GAP and grant.began_ms < self._harmed_ms
        return is_harmful and grant.task.slices is not None

    def is_solo(self, grant: Grant, now_ms: float) -> bool:
        """Whether an uncut run should do without its session's helper threads."""
        return False

    def hopeless(self, now_ms: float) -> list[Task]:
        """The tasks that would miss their deadline even if they ran from now on."""

        def needs_ms(task: Task) -> float:
            # A dropped task never corrects its cost estimate. So an estimate that has not been
            # tested for a second is ignored, which lets a task try.
            is_credible = now_ms < task.cost.tried_ms + _SECOND_MS and task not in self.running
            return task.remaining_ms * is_credible

        return [task for task in self.queue.timed if now_ms + needs_ms(task) > task.deadline_ms]

    def may_plan(self, now_ms: float, *, is_needed: bool) -> bool:
        """Whether the planner, which can be paused at any moment, may run."""
        is_computing = any(not grant.is_short for grant in self.running.values())
        if is_computing and not is_needed and now_ms % _SECOND_MS >= FLOOR * _SECOND_MS:
            return False
        if self.is_free(now_ms):
            return True
        if self.keeps_quiet() or self.level >= OVERLAP:
            return not self.keeps_quiet()
        frames = self.frames
        if frames.shortest_period_ms - frames.busy_ms < 2 * FLOOR * frames.period_ms:
            # The gaps are too small to plan in. With only the floor's share, a first result could
            # be minutes away, so the planner gets a quarter of each second.
            return now_ms % _SECOND_MS < _LEAST_GAP_SHARE * _SECOND_MS
        opens_ms, closes_ms = self._gap(GAP)
        return opens_ms <= now_ms < closes_ms - WAKE_MS

    def next_look_ms(self, now_ms: float, *, is_waiting: bool) -> float:
        """The next time at which the policy's answers could change without any event.

        `is_waiting` says that some work is waiting for permission to run.
        """
        times_ms = [task.deadline_ms for task in self.queue.timed]
        frames, level = self.frames, self.level
        is_restricted = level < OVERLAP or frames.wants_quiet or self.allowance_ms <= 0
        if is_waiting and is_restricted and frames.is_running(now_ms):
            opens_ms, closes_ms = self._gap(level)
            floor_ms = self._floor_due_ms + frames.is_open * frames.period_ms
            times_ms += frames.next_look_ms(now_ms), opens_ms, floor_ms
            if self._is_planning:
                times_ms.append(closes_ms - WAKE_MS)
        return min((at_ms for at_ms in times_ms if at_ms > now_ms), default=math.inf)

    # Helpers from which the two policies build their answers.

    def waits_for(self, task: Task, other: Task) -> bool:
        """Whether a task must wait for a running one, where they take turns."""
        if other.phase is TaskPhase.LEAVING or task.outranks(other):
            # A cancelled task is not waited for, since its current node may take long to end.
            return False
        if task.priority < other.priority or other.phase is TaskPhase.LAUNCHED:
            return task.priority < other.priority
        return self.running[other].form.sliced or task.flow == other.flow

    def grant_by_frames(
        self, task: Task, form: Form, now_ms: float, start_ms: float
    ) -> Grant | None:
        """What the budget and the frames allow, for work that would begin at `start_ms`."""

        def granted(level: int | None, until_ms: float, is_short: bool = False) -> Grant:
            count = task.slices_within(until_ms - start_ms) if form.sliced else 1
            return Grant(task, form, count, now_ms, until_ms, level, is_short)

        frames, level, is_free = self.frames, self.level, self.is_free(now_ms)
        if self.allowance_ms <= 0 and not is_free:
            return None
        if self.is_tiny(task, now_ms):
            return granted(None, now_ms + GRANT_MS, is_short=True)
        most_ms = _REPEATS_MS if task.repeats and not form.sliced else GRANT_MS
        if is_free:
            return granted(None, now_ms + most_ms)
        if self.keeps_quiet():
            return None
        limit_ms = now_ms + min(most_ms, self.allowance_ms)
        if level >= OVERLAP:
            return granted(level, limit_ms)

        opens_ms, closes_ms = self._gap(level)
        slices = task.slices if form.sliced else None
        cost_ms = slices.usual_ms[task.next] if slices else task.cost.most_ms
        if not frames.is_open and now_ms >= opens_ms:
            if start_ms + cost_ms <= closes_ms:
                return granted(level, min(limit_ms, closes_ms))
            at_the_top = not self._gap_is_used and now_ms < (opens_ms + closes_ms) / 2
            if at_the_top and form.sliced and level == GAP:
                # The slice does not fit, but this gap is still unused and in its first half. No
                # later gap would hold the slice any better.
                return granted(level, now_ms)
        if start_ms == now_ms >= self._floor_due_ms + frames.is_open * frames.period_ms:
            return granted(LATE_GAP, now_ms)
        return None

    def _update_long_priorities(self) -> None:
        tasks = (task for task, grant in self.running.items() if not grant.is_short)
        self.long_priorities = sorted(t.priority for t in tasks if t.phase is TaskPhase.RUNNING)

    def _gap(self, level: int) -> tuple[float, float]:
        """When the present gap opens and closes. It is empty while a frame is open."""
        frames = self.frames
        end_ms, closes_ms = frames.end_ms, frames.begin_ms + frames.shortest_period_ms
        if frames.is_open:
            return closes_ms, closes_ms
        tail_ms = min(frames.tail_ms, (1 - _LEAST_GAP_SHARE) * (closes_ms - end_ms))
        opens_ms = end_ms + max(tail_ms, self.gpu_tail_ms)
        return opens_ms if level == GAP else (opens_ms + closes_ms) / 2, closes_ms

    def _note_use(self, grant: Grant) -> None:
        if not grant.is_short:
            is_unbounded = not grant.form.sliced and grant.task.cost.most_ms > self.frames.period_ms
            level = OVERLAP if grant.level is None or is_unbounded else grant.level
            self._use(self._steered_level if level >= OVERLAP else level)

    def _use(self, level: int) -> None:
        self._used_level = max(level, self._used_level or LATE_GAP)
