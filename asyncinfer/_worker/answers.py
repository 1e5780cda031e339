"""Tracks the jobs that have not been answered yet, and sends their answers to the host.

Every job gets exactly one `Ended` message, so all answers go through this file. A run is one queued
pass through a model, and may serve several jobs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._devices.device import explain
from .._scheduling import Policy
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import Error, InferenceError
from .._vocabulary.messages import Submit
from .._vocabulary.plan import Feeds
from .runs import Outcome, Run
from .work import Product


class Owed(NamedTuple):
    """A job that has not been answered yet."""

    job: Submit
    cancel: Callable[[Submit, Error], None]
    """Asks the job's source to end the job with an error, unless it is about to end anyway."""
    gap_wait_ms: float
    """The value of `Answers.gap_wait_ms` when the job was registered."""


class Answers:
    on_hold: Callable[[Submit, Feeds | Error], Error | None]
    """Called when a job whose outputs stay in the worker ends, with those outputs or its error.

    Returns the error that the job must end with, if any: the outputs may exceed the memory limit.
    """

    def __init__(self, tell: Callable[[messages.Message], None], policy: Policy) -> None:
        self.owed: dict[int, Owed] = {}
        self.awaited: int | None = None
        """The job that the host's render thread is waiting for."""
        self.gap_wait_ms = 0.0
        """The total time for which jobs have been held back for the sake of frames."""
        self.tell, self._policy = tell, policy

    def expect(self, job: Submit, cancel: Callable[[Submit, Error], None]) -> None:
        self.owed[job.job] = Owed(job, cancel, self.gap_wait_ms)

    def give(self, run: Run, outcome: Outcome) -> None:
        """Answer all the jobs of a run that has ended."""
        for index, job in enumerate(run.work.jobs):
            self._give_after(run, job, outcome, index)

    def give_one(self, job: Submit, run: Run | None, error: Exception | None) -> None:
        """Answer a job that has no outputs. `run` is the last run that served the job, if any."""
        if run:
            self._give_after(run, job, error or Product([{}]), 0)
        else:
            assert error is None or isinstance(error, Error)
            self.give_without_run(job, error)

    def give_without_run(self, job: Submit, outcome: Product | Error | None) -> None:
        self._send(job, Product([{}]) if outcome is None else outcome, 0)

    def _give_after(self, run: Run, job: Submit, outcome: Outcome, index: int) -> None:
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            outcome = InferenceError(f"{run.model.load.label} failed: {explain(outcome)}")
        waited_ms = self.gap_wait_ms - self.owed[job.job].gap_wait_ms
        preempted_ms = min(run.preempted_ms, run.running_ms)
        core_wait_ms, compute_ms = run.waking_ms + preempted_ms, run.running_ms - preempted_ms
        timing = run.started_ms, now_ms(), waited_ms, core_wait_ms, compute_ms, run.copy_ms
        self._send(job, outcome, index, *timing, run.slices_run, len(run.work.jobs))

    def _send(self, job: Submit, outcome: Product | Error, index: int, *timing: Any) -> None:
        if job.hold:
            kept = outcome if isinstance(outcome, Error) else outcome.kept
            outcome = self.on_hold(job, kept) or outcome
        self.owed.pop(job.job, None)
        if isinstance(outcome, Error):
            self.tell(messages.Ended(job.job, {}, outcome, *timing))
        else:
            self.tell(messages.Ended(job.job, outcome.results[index], None, *timing))
        if job.job == self.awaited:
            self._policy.is_hurried = False
