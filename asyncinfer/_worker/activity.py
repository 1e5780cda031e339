"""Records what the worker is doing and waiting for, as samples in shared memory.

The host reads the samples to explain to the user why a program is slow.
"""

from .._scheduling import Crowding, Policy, TaskPhase
from .._transport import counters, threads
from .answers import Answers
from .runs import Run, Runs

_SAMPLE_MS = 45.0
_SPARE_CORES = 0.5
"""A machine with fewer idle cores than this is reported as full."""


class Activity:
    def __init__(
        self, policy: Policy, answers: Answers, shared: counters.Counters, host_pid: int
    ) -> None:
        self._policy, self._answers, self._shared, self._host_pid = (
            policy,
            answers,
            shared,
            host_pid,
        )
        self._ended_runs = self._missed_deadlines = 0
        self._began_ms = self._gap_wait_ms = self._budget_wait_ms = 0.0
        self._computed_ms = shared.cells[counters.COMPUTE_MS]
        self._waited: tuple[int, float | None] = 0, None
        """The render thread, and how long it had waited for a core at the last sample."""

    def held_back(self, length_ms: float) -> None:
        """Record that the policy held a ready job back for `length_ms`, and for which reason."""
        if self._policy.allowance_ms <= 0:
            self._budget_wait_ms += length_ms
        else:
            self._gap_wait_ms += length_ms

    def sample(self, now: float, crowding: Crowding, runs: Runs) -> None:
        if now < self._began_ms + _SAMPLE_MS:
            return
        policy, computed_ms = self._policy, self._shared.cells[counters.COMPUTE_MS]
        usage = crowding.usage
        running = [run for run in policy.running if isinstance(run, Run)]
        running_jobs = sum(len(run.work.jobs) for run in running)
        busy_models = {run.model_number for run in running}
        stalled = {
            task.phase: task.model_number
            for task in policy.queue
            if task.model_number not in busy_models
        }
        sample = counters.Sample[float](
            began_ms=self._began_ms or now,
            ended_ms=now,
            core_wait_ms=self._core_wait_ms(),
            gap_wait_ms=self._gap_wait_ms,
            budget_wait_ms=self._budget_wait_ms,
            compute_ms=computed_ms - self._computed_ms,
            runs=len(policy.long_priorities),
            ended_runs=runs.ended - self._ended_runs,
            missed_deadlines=runs.missed_deadlines - self._missed_deadlines,
            running_jobs=running_jobs,
            waiting_jobs=max(0, len(self._answers.owed) - running_jobs),
            overlaps=policy.mode(now) != "gaps only",
            unloaded_model=stalled.get(TaskPhase.BLOCKED, 0),
            outranked_model=stalled.get(TaskPhase.READY, 0) if running else 0,
            our_cores=usage.spare - usage.idle,
            others_cores=max(0.0, usage.others),
            is_full=crowding.starves_idle_work or usage.idle < _SPARE_CORES,
        )
        self._shared.add_sample(sample)
        self._ended_runs, self._missed_deadlines = runs.ended, runs.missed_deadlines
        self._began_ms, self._computed_ms = now, computed_ms
        self._gap_wait_ms = self._budget_wait_ms = 0.0

    def _core_wait_ms(self) -> float:
        thread = int(self._shared.cells[counters.RENDER_THREAD])
        total_ms = threads.waited_ms(self._host_pid, thread) if thread else None
        (earlier_thread, earlier_ms), self._waited = self._waited, (thread, total_ms)
        if thread != earlier_thread or total_ms is None or earlier_ms is None:
            return 0.0
        return total_ms - earlier_ms
