"""The scheduling policy for a GPU, which has one queue and no priorities.

Nothing can pre-empt work that a GPU has been handed. So models always run in slices, tasks take
turns, and inference starts out in the gaps between frames. Overlapping the frames is only tried now
and then. `policy.py` defines the terms used here.
"""

import math

from .backoff import LATE_GAP, Ladder
from .frames import Mark
from .policy import Form, Grant, Policy
from .queue import Task, TaskPhase

_FIRST_DEBT = 8
"""The overlap level starts as if it had made this many frames late, and so with a long pause."""


class GpuPolicy(Policy):
    def __init__(
        self, in_flight: int, fps: float | None = None, budget_ms: float | None = None
    ) -> None:
        """`in_flight` is how many grants (permissions to run) the device can have queued."""
        super().__init__(Ladder(overlap_levels=1, debt=_FIRST_DEBT), fps, budget_ms)
        self._in_flight, self._free_at_ms = in_flight, -math.inf

    def started(self, grant: Grant) -> None:
        super().started(grant)
        task = grant.task
        cost_ms, end = task.cost.most_ms, task.next + grant.slices
        if slices := grant.form.sliced and task.slices:
            cost_ms = sum(slices.usual_ms[task.next : end])
        self._free_at_ms = max(self._free_at_ms, grant.began_ms) + cost_ms
        if task.pipelines and (not slices or end == len(slices)):
            task.phase = TaskPhase.LAUNCHED

    def finished(self, grant: Grant, took_ms: float, now_ms: float) -> None:
        super().finished(grant, took_ms, now_ms)
        if not self.running:
            self._free_at_ms = -math.inf

    def next_task(self, now_ms: float) -> Task | None:
        for task in self.queue:
            if task.phase is TaskPhase.READY:
                return None if any(self.waits_for(task, other) for other in self.running) else task
            if task.phase in (TaskPhase.STAGING, TaskPhase.RUNNING):
                return None
        return None

    def forms_for(self, task: Task, now_ms: float) -> list[Form]:
        return [Form(sliced=True, background=False)]

    def grant(self, task: Task, form: Form, now_ms: float) -> Grant | None:
        if len(self.running) >= self._in_flight:
            return None
        grant = self.grant_by_frames(task, form, now_ms, max(now_ms, self._free_at_ms))
        if grant and grant.level == LATE_GAP:
            # The host's drawing may still be ahead in the GPU's queue, and only the end of a slice
            # shows that it has finished. So grant one slice at a time.
            return None if self.running else grant._replace(slices=1, until_ms=now_ms)
        return grant

    def drawing_ms(self, mark: Mark) -> float:
        """Only the render thread counts, as the host's other threads do not compete for the GPU."""
        return mark.thread_ms

    def counts_as_harm(self, mark: Mark, late: bool | None, used: int | None) -> bool | None:
        """A wait for the GPU leaves no trace on the CPU, so every late frame counts."""
        return late
