"""A host loop and a worker on a virtual clock, with the real scheduler between them."""

import math
import random

from asyncinfer._scheduling import Costs, Form, Scheduler, Task, Wait
from asyncinfer._transport.board import FRAMES_PER_END_READING

STEP_MS = 0.1


class SimulatedJob(Task):
    def __init__(self, costs, true_ms, **options):
        super().__init__(options.pop("flow", 0), costs, **options)
        self.true_ms = true_ms
        self.frames_used, self.starts_ms, self.grants = [], [], []
        self.ended_in = self.dropped_in = None


class SimulatedLoop:
    """Each frame works, marks its end, draws on for `tail_ms`, and waits for a refresh.

    While a slice runs, the frame's work and tail take `slowdown[form]` times as long.
    """

    def __init__(self, hz=62.5, work_ms=12.0, *, tail_ms=0.0, tail_is_seen=True, slowdown=(3, 3),
                 jitter_ms=0.0, vsync="after", hitches=0.0, threads=1, **options):  # fmt: skip
        self.scheduler = Scheduler(**options)
        self.period_ms, self.work_ms, self.tail_ms = 1000 / hz, work_ms, tail_ms
        self.slowdown = dict(zip((Form.NARROW, Form.WIDE), slowdown, strict=True))
        self.jitter_ms, self.vsync, self.hitches = jitter_ms, vsync, hitches
        self.now_ms, self.frame, self.late, self.computed_ms = 0.0, -8, [], 0.0
        self.threads = threads
        self.cost_factor = self.polite_factor = 1
        self._tail_is_seen, self._cpu_ms, self._due_ms = tail_is_seen, 0.0, 0.0
        self._dice, self._running, self._endless = random.Random(1), None, None
        self._asleep_until_ms, self.looks = 0.0, 0
        self.run(8)  # As the model loads, the period is learnt.
        self.late.clear()

    def submit(self, costs_ms, costs=None, **options):
        costs = costs or Costs(costs_ms, [2 * cost for cost in costs_ms])
        job = SimulatedJob(costs, list(costs_ms), **options)
        self.scheduler.queue.add(job)
        self._asleep_until_ms = 0.0
        return job

    def saturate(self, costs_ms=(1.0,) * 20):
        self._endless = costs_ms, self.submit(costs_ms).costs

    def run(self, frames):
        """Gives the share of the frames that were late, and of the time that went to inference."""
        began_ms, computed_ms, late = self.now_ms, self.computed_ms, len(self.late)
        for _ in range(frames):
            self._frame()
        share = (self.computed_ms - computed_ms) / (self.now_ms - began_ms)
        return (len(self.late) - late) / frames, share

    def pause(self, ms):
        self._idle_until(self.now_ms + ms)
        self._due_ms = self.now_ms

    def _frame(self):
        self.scheduler.mark(True, self.now_ms, self._cpu_ms)
        self._work(
            self.work_ms + self.period_ms * (self._dice.random() < self.hitches), self.threads
        )
        if self.vsync == "inside":
            self._wait_for_refresh()
        is_read = (self.frame + 8) % FRAMES_PER_END_READING == 0
        self.scheduler.mark(False, self.now_ms, self._cpu_ms * is_read)
        self._work(self.tail_ms, self._tail_is_seen)
        if self.vsync == "after":
            self._wait_for_refresh()
        self.frame += 1

    def _wait_for_refresh(self):
        refreshes = math.ceil((self.now_ms - self._due_ms) / self.period_ms - 1e-6)
        if refreshes > 1:
            self.late.append(self.frame)
        self._due_ms += refreshes * self.period_ms
        self._idle_until(self._due_ms + self._dice.uniform(0, self.jitter_ms))

    def _work(self, ms, threads_seen):
        self._cpu_ms += ms * threads_seen
        while ms > 1e-6:
            grant = self._step()
            ms -= STEP_MS / (self.slowdown.get(grant.form, 3) if grant else 1)

    def _idle_until(self, until_ms):
        while self.now_ms < until_ms - 1e-6:
            self._step()

    def _step(self):
        scheduler = self.scheduler
        if self._running is None and self.now_ms >= self._asleep_until_ms - 1e-6:
            self.looks += 1
            for job in scheduler.queue.hopeless(self.now_ms):
                job.dropped_in = self.frame
                scheduler.remove(job)
            if isinstance(grant := scheduler.decide(self.now_ms), Wait):
                self._asleep_until_ms = grant.until_ms
            else:
                job = grant.task
                job.frames_used += [self.frame] * grant.slices
                job.starts_ms.append(self.now_ms)
                job.grants.append(grant)
                cost_ms = sum(job.true_ms[job.next : job.next + grant.slices]) * self.cost_factor
                factor = (1 + (grant.form is Form.NARROW)) * (
                    self.polite_factor if grant.polite else 1
                )
                self._running = grant, self.now_ms, cost_ms, cost_ms * factor
        self.now_ms = round(self.now_ms + STEP_MS, 6)
        if self._running is None:
            return None
        grant, began_ms, cost_ms, took_ms = self._running
        if self.now_ms >= began_ms + took_ms - 1e-6:
            self._running, self.computed_ms = None, self.computed_ms + cost_ms
            scheduler.finished(grant, took_ms)
            if grant.task.next == len(grant.task.costs):
                grant.task.ended_in = self.frame
                scheduler.remove(grant.task)
                if self._endless and grant.task.costs is self._endless[1]:
                    self.submit(*self._endless)
        return grant
