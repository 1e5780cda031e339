"""The scheduling policy for the CPU, which mostly lets the operating system share out the cores.

`policy.py` defines grant, gap and level. The rules here are:

- Jobs run side by side, uncut. One model runs several at once while there are cores for them.
- With as many runs as cores, each run is solo: it does without its session's helper threads.
- A short job, such as a voice detector's, runs at once and at normal priority.
- A long job of higher priority gets the cores. The other jobs wait, and run in slices for a while
  so that they can make way for the next urgent job.
- While the host draws frames, inference has idle priority. If it still makes frames late, it gives
  up cores one level at a time, and only then keeps to the gaps between frames.
- When other programs leave no time for idle priority, each model runs as one ordinary thread.
"""

import math

from .._vocabulary.machine import Machine
from .backoff import GAP, OVERLAP, Ladder
from .blame import Blame
from .crowding import Crowding
from .frames import Mark
from .policy import GRANT_MS, Form, Grant, Policy
from .queue import Task, TaskPhase

_SHORT_MS = 2.0
_SHORT_SHARE, _SHORT_BURST_MS = 0.2, 8.0
"""Short jobs of one kind go ahead of others for this share of the time, and this long at once."""
_SMALL_MS = 100.0
"""Jobs of one model run side by side only if they take at most this long.

A longer job keeps many threads busy by itself, and takes much memory.
"""
_URGENT_EXPECTED_MS = 5000.0
"""For this long after a job of higher priority, the policy expects another."""
_MOST_LOST_MS = 500.0
"""A run that has taken longer than this is not abandoned for an urgent job."""
_TRIAL_MS, _RETRY_MS = 20.0, 1000.0
"""How long and how often a job of unknown cost is tried beside one of higher priority."""
_USEFUL_SHARE = 0.2
"""A helper thread slows a run down if it gets less of a core than this."""
_DRIVER_SHARE = 0.1
"""A host that works on after its end mark for more than this share of a period is taken to have a
second busy thread, such as a graphics driver's.
"""
RESERVED_RUNS = 8
"""How many runs are allowed beyond `most_runs`.

They are for short and urgent jobs, and for cancelled jobs that are still finishing a long node.
"""


class CpuPolicy(Policy):
    def __init__(
        self,
        machine: Machine,
        threads: int,
        most_runs: int,
        fps: float | None = None,
        budget_ms: float | None = None,
    ) -> None:
        """`threads` is the number of threads in each session. `most_runs` limits parallel runs."""
        self._machine, self._threads, self._most_runs = machine, threads, most_runs
        self._cores, self._can_lend = machine.usable, machine.is_small and machine.can_pin
        most = max(1, self._cores - 1)
        counts = sorted({max(1, most // 4), max(1, most // 2), most})
        self._cores_by_level = [*[most] * OVERLAP, *counts, *[most] * self._can_lend]
        super().__init__(Ladder(len(counts) + self._can_lend), fps, budget_ms)
        self.crowding, self.blame = Crowding(self._cores), Blame()
        self._urgent_priority, self._urgent_until_ms = 0, -math.inf
        self._contended_since_ms = math.inf
        self._trials: set[Task] = set()
        self._short_model, self._short_until_ms = 0, -math.inf

    # Events.

    def started(self, grant: Grant) -> None:
        super().started(grant)
        task = grant.task
        if self._is_preempted(grant):
            self._trials.add(task)
        if grant.is_short:
            self._short_model, self._short_until_ms = task.model_number, grant.began_ms + 1000
            if self._is_within_share(task, grant.began_ms):
                since_ms = max(task.cost.rested_ms, grant.began_ms)
                task.cost.rested_ms = since_ms + task.cost.most_ms / _SHORT_SHARE
        elif task.cost.least_ms > _SHORT_MS or task.repeats:
            self._expect_more(task.priority, grant.began_ms)

    def finished(self, grant: Grant, took_ms: float, now_ms: float) -> None:
        self._trials.discard(grant.task)
        if grant.task.cost.most_ms > _SHORT_MS and took_ms > GRANT_MS and not grant.is_short:
            self._expect_more(grant.task.priority, now_ms)
        # A starved run got almost no CPU, so it is not charged to the budget.
        was_starved = grant.form.background and self.crowding.starves_idle_work
        super().finished(grant, 0.0 if was_starved else took_ms, now_ms)

    def counts_as_harm(self, mark: Mark, late: bool | None, used: int | None) -> bool | None:
        overlapped = used is not None and used >= OVERLAP
        counts = self.blame.judge(self.frames, mark, late, overlapped, self.ladder.has_harmed(used))
        return None if self.crowding.by_others else counts

    def drawing_ms(self, mark: Mark) -> float:
        """All of the host's threads count, since a graphics driver's threads need cores too."""
        return mark.process_ms

    # Who runs, and how.

    @property
    def level(self) -> int:
        if self.crowding.by_others:
            return OVERLAP
        return min(GAP, self.ladder.level) if self.crowding.by_host else self.ladder.level

    def prefers_idle(self, now_ms: float) -> bool:
        return super().prefers_idle(now_ms) and not self.crowding.starves_idle_work

    def keeps_quiet(self) -> bool:
        """Do not pause to measure a known period while other programs crowd the machine.

        Frames then slow down with or without inference, so a pause would show nothing.
        """
        return super().keeps_quiet() and not (self.crowding.by_others and self.frames.period_ms)

    def next_task(self, now_ms: float) -> Task | None:
        best: Task | None = None
        waiting_models = set()
        for task in self.queue:
            if task.phase is not TaskPhase.READY or self._would_delay_a_deadline(task):
                continue
            if self._goes_ahead(task, now_ms):
                is_behind = best and best.model_number == task.model_number and best.outranks(task)
                return best if is_behind else task
            if not best and task.model_number not in waiting_models:
                best = task if self._may_join(task, now_ms) else None
                waiting_models.add(task.model_number)
        return best

    def forms_for(self, task: Task, now_ms: float) -> list[Form]:
        is_short = self._goes_ahead(task, now_ms) or self.is_tiny(task, now_ms)
        if self.crowding.starves_idle_work:
            idle_choices = [False]
        else:
            idle_choices = (
                [True] if self.frames.is_running(now_ms) and not is_short else [False, True]
            )
            runs, cores = len(self.long_priorities) + 1, self._usable_cores(now_ms)
            is_urgent = any(priority < task.priority for priority in self.long_priorities[:1])
            if runs < cores < runs * self._threads and not (is_short or is_urgent):
                # There would be more threads than cores, so prefer idle priority, where threads do
                # not spin.
                idle_choices.sort(reverse=True)
        is_long = task.cost.most_ms > task.slice_ms and not is_short
        is_free = self.is_free(now_ms)
        # A language model's reply can make way after any token, so it needs no slices.
        makes_way = self._is_outranked(task, now_ms) and not task.repeats
        if task.must_slice or task.next or (is_long and not is_free and self.budget_ms < math.inf):
            sliced_choices = [True]
        elif is_long and (makes_way or (not is_free and self.level < OVERLAP)):
            sliced_choices = [True, False]
        else:
            sliced_choices = [False, True] if is_long else [False]
        forms = [
            Form(sliced, background) for sliced in sliced_choices for background in idle_choices
        ]
        expects_short = now_ms < self._short_until_ms and task.model_number != self._short_model
        if (
            idle_choices == [False, True]
            and not is_short
            and not sliced_choices[0]
            and self._threads > 1
        ):
            spinning = Form(False, True, always_spins=True)
            if expects_short:
                # Another model's short jobs keep coming. Threads that spin at normal priority would
                # keep those jobs waiting for a core.
                return [spinning, *sorted(forms, key=lambda f: (f.sliced, not f.background))]
            forms.append(spinning)
        return forms

    def grant(self, task: Task, form: Form, now_ms: float) -> Grant | None:
        if len(self.running) >= self._most_runs + RESERVED_RUNS:
            return None
        if self._goes_ahead(task, now_ms) and not form.sliced:
            return Grant(task, form, 1, now_ms, now_ms + GRANT_MS, None, is_short=True)
        return self.grant_by_frames(task, form, now_ms, now_ms)

    def should_stop(self, grant: Grant, now_ms: float) -> bool:
        return self._is_preempted(grant) or (
            grant.task.repeats and super().should_stop(grant, now_ms)
        )

    def should_abandon(self, grant: Grant, now_ms: float) -> bool:
        task = grant.task
        if grant.form.sliced:
            return False
        if grant.form.background and self.crowding.starves_idle_work:
            return True
        if grant.task in self._trials and self._is_preempted(grant):
            return now_ms >= grant.began_ms + _TRIAL_MS
        # Make way for a higher priority, but only if this run began before the contention. A run
        # that began uncut later had no slices ready, so it would only start over uncut.
        if task.slices and not task.repeats and grant.began_ms <= self._contended_since_ms:
            is_cheap = self._contended_since_ms - grant.began_ms < _MOST_LOST_MS
            if is_cheap and self._is_preempted(grant) and self._is_outranked(task, now_ms):
                return True
        if self.crowding.by_others and self.budget_ms == math.inf:
            return False  # The run would only restart in the same form.
        return super().should_abandon(grant, now_ms)

    def is_solo(self, grant: Grant, now_ms: float) -> bool:
        runs = len(self.long_priorities) + grant.is_short
        if self.crowding.by_others or self._is_preempted(grant):
            return True
        if not self.is_free(now_ms) and self.level >= OVERLAP:
            if not grant.form.background and not grant.is_short:
                # The run has normal priority, left over from a time when the machine was crowded.
                # Its helpers would spin while the host draws.
                return True
            if self._avoids_driver_thread:
                return True
            # Pinning cannot enforce the level's number of cores under a CPU quota, or on a system
            # without affinity. Limit the number of threads instead.
            machine = self._machine
            is_limited = machine.has_quota or (self.cores_allowed and not machine.can_pin)
            if is_limited and runs * self._threads > self._cores_by_level[self.level]:
                return True
            if grant.is_short:
                # A short run ends too soon to gain from the extra cores that are free in a gap.
                return runs >= min(self._usable_cores(now_ms), self._cores_by_level[self.level])
        return runs >= self._usable_cores(now_ms)

    # Which cores.

    @property
    def cores_allowed(self) -> int | None:
        """How many cores inference may use beside frames; None for all but the render thread's."""
        cores = self._cores_by_level[self.level]
        return cores if cores < self._cores - 1 else None

    @property
    def is_steered(self) -> bool:
        """Whether inference is kept off the render thread's core."""
        # A loop that waits for vsync between its marks shows no gaps in which to borrow its core.
        # That core would sit idle, so the threads are left free.
        has_no_gaps = self.may_borrow and self.frames.waits_in_frames
        return not (self.crowding.starves_idle_work or has_no_gaps or self._avoids_driver_thread)

    @property
    def _avoids_driver_thread(self) -> bool:
        """Whether to run as one unpinned thread, to stay out of a graphics driver's way.

        On two cores, the render thread takes one core and a busy driver thread takes the other. A
        single thread that is free to change cores then gets more done than two that are pinned.
        """
        has_driver = self.frames.rhythm.tail_ms > _DRIVER_SHARE * self.frames.period_ms
        return self._cores == 2 and self.may_borrow and self.level >= OVERLAP and has_driver

    @property
    def may_borrow(self) -> bool:
        """Whether one inference thread may use the render thread's core between frames."""
        is_top = self.level == len(self._cores_by_level) - 1
        return self._can_lend and (is_top or self.is_hurried or self.level < OVERLAP)

    def must_borrow(self, now_ms: float) -> bool:
        """Whether to force the borrowing thread onto the render thread's core.

        That frees another core for its helper threads, so a solo run does not need it.
        """
        grants = self.running.values()
        return any(g.form.background and not self.is_solo(g, now_ms) for g in grants)

    def _usable_cores(self, now_ms: float) -> int:
        """How many of inference's threads would each get a useful share of a core."""
        if self.frames.is_running(now_ms) and self.level < OVERLAP:
            return self._cores  # The host uses no cores during a gap.
        usage = self.crowding.usage
        if self.is_free(now_ms):  # However busy the host has been, it may be waiting now.
            allowed, spare = self._cores, len(self._machine.cpus) - usage.others
        else:
            allowed, spare = self._cores_by_level[self.level] + self.may_borrow, usage.spare
        return max(1, min(allowed, int(spare + 1 - _USEFUL_SHARE)))

    def _goes_ahead(self, task: Task, now_ms: float) -> bool:
        """Whether a task may skip the queue, as a short job whose kind is within its time share."""
        is_short = task.cost.most_ms <= _SHORT_MS and task.is_one_run
        if not is_short or not self._is_within_share(task, now_ms):
            return False
        for other, grant in self.running.items():
            if other.model_number == task.model_number and (grant.is_short or task.is_exclusive):
                return False
        if self.is_free(now_ms):
            return True
        is_unhindered = self.level >= OVERLAP and not self.keeps_quiet()
        return self.allowance_ms > 0 and (is_unhindered or self.is_tiny(task, now_ms))

    def _would_delay_a_deadline(self, task: Task) -> bool:
        """Whether its model has a more urgent job running, which cannot spare any threads."""
        return bool(self.queue.timed) and any(
            other.model_number == task.model_number
            and other.phase is TaskPhase.RUNNING
            and other.outranks(task)
            and grant.began_ms + other.cost.most_ms * max(2, self._threads) > other.deadline_ms
            for other, grant in self.running.items()
        )

    def _is_within_share(self, task: Task, now_ms: float) -> bool:
        """Whether short jobs like this one are still within their share of the time."""
        return task.cost.rested_ms <= now_ms + _SHORT_BURST_MS / _SHORT_SHARE

    def _may_join(self, task: Task, now_ms: float) -> bool:
        """Whether a task that does not go ahead may start beside those that are running."""
        others = [
            other
            for other, grant in self.running.items()
            if other.phase is TaskPhase.RUNNING
            and (not grant.is_short or other.model_number == task.model_number)
        ]
        is_free = self.is_free(now_ms)
        if not is_free and (self.level < OVERLAP or self.budget_ms < math.inf):
            # Slices must take the time that is expected of them, so each has the cores to itself.
            return not any(self.waits_for(task, other) for other in others)
        if any(other.priority > task.priority for other in others):
            # A task of unknown cost may turn out to be short, and only a trial can show that.
            is_untried = not task.cost.is_known and now_ms >= task.cost.tried_ms + _RETRY_MS
            return is_untried and all(other.priority > task.priority for other in others)
        rivals = [other for other in others if not task.outranks(other)]
        siblings = [other for other in rivals if other.model_number == task.model_number]
        if not siblings:
            return len(rivals) < self._most_runs
        # A job of unknown cost is taken to be like those that are running.
        if task.is_exclusive or not all(map(_is_small, [task] if task.cost.is_known else siblings)):
            return False
        cores = self._cores
        if not is_free:
            cores = min(self._usable_cores(now_ms), self._cores_by_level[self.level])
        return len(rivals) < min(cores, self._most_runs)

    def _is_preempted(self, grant: Grant) -> bool:
        """Whether the grant should make way for a long task of higher priority that is running."""
        priorities = self.long_priorities
        return bool(priorities) and not grant.is_short and priorities[-1] > grant.task.priority

    def _is_outranked(self, task: Task, now_ms: float) -> bool:
        """Whether long jobs of a higher priority have been coming."""
        return task.priority < self._urgent_priority and now_ms < self._urgent_until_ms

    def _expect_more(self, priority: int, now_ms: float) -> None:
        """Note that a long job of this priority ran, so lower priorities prepare to make way."""
        has_lapsed = now_ms >= self._urgent_until_ms
        if has_lapsed or priority > self._urgent_priority:
            self._urgent_priority, self._contended_since_ms = priority, now_ms
        if priority == self._urgent_priority:
            self._urgent_until_ms = now_ms + _URGENT_EXPECTED_MS


def _is_small(task: Task) -> bool:
    """Whether the task is small enough to run beside others of its model.

    After a solo run `least_ms` is only a guess, so `most_ms` is checked too.
    """
    return task.cost.least_ms <= _SMALL_MS and task.cost.most_ms <= 4 * _SMALL_MS
