"""Runs, and the list of all those that have not ended.

A run is one `Work` (a pass through a model) that is waiting its turn or under way. A source, which
looks after one kind of job, adds the run and is called back with its outcome. In between, the run
goes to a lane (the threads that compute) in one or more steps, and keeps its tensors from one step
to the next.
"""

import math
from collections.abc import Callable

from .._devices import Device
from .._scheduling import Policy, Task, TaskPhase
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.errors import Error, JobDropped
from .._vocabulary.messages import Submit, Tiles
from .lanes import Execution
from .models import LoadedModel, Program
from .sessions import Sessions
from .work import Product, Tensors, Work

Outcome = Product | Exception

TOO_LATE = JobDropped("the job could no longer meet its deadline")


class Run(Task):
    """Some work and its progress, in the form that the policy schedules.

    Only the controller's thread reads or writes a run. `TaskPhase` explains its phases.
    """

    program: Program | None = None
    wants_plan = False
    """No plan suits the run's input shapes, so a new one should be made."""
    asked_on = ""
    """The name of the device for which a plan has been requested with this run's inputs."""
    staged_on: Device | None = None
    """The GPU to which the inputs in `tensors` have been uploaded."""
    sessions: Sessions | None = None
    execution: Execution | None = None
    """The step that a lane is computing, if any. The lane owns the run's tensors meanwhile."""
    verdict: Error | None = None
    """The error that a withdrawn run will end with, once its lane has let go of it."""
    was_slowed = False
    """The run has had to share the cores, or to do without its helper threads."""
    started_ms = cost_ms = copy_ms = 0.0
    running_ms = preempted_ms = 0.0
    """The time that its steps have taken, and the part of that in which they had no core."""
    waking_ms = 0.0
    """How long its steps have waited for a core before they could begin."""
    slices_run = 0

    def __init__(self, work: Work, on_end: Callable[[Run, Outcome], None], flow: int) -> None:
        load, job, cost = work.model.load, work.jobs[0], work.model.cost(shapes := work.shapes())
        deadline_ms = job.deadline_ms or math.inf
        super().__init__(load.model, flow, cost, load.slice_ms, job.priority, deadline_ms)
        self.model, self.work, self.shapes, self.on_end = work.model, work, shapes, on_end
        self.must_slice, self.repeats = not load.slice_ms, work.repeats
        self.has_pictures, self.tensors = _has_pictures(job), Tensors({}, {})

    @property
    def is_exclusive(self) -> bool:
        """Whether the model's jobs must take turns instead of running side by side.

        A seeded model must draw its random numbers in order. And the first batch of a model is
        checked against the job before it, so that job must finish first.
        """
        model = self.model
        return model.is_seeded or bool(model.load.max_batch and model.is_per_row is None)

    @property
    def has_started(self) -> bool:
        return bool(self.started_ms) or self.phase not in (TaskPhase.READY, TaskPhase.BLOCKED)

    def change(self, work: Work) -> None:
        """Replace the work of a run that has not started, keeping its place in the queue.

        This is how a job of the same priority joins a batch, or replaces a stream's waiting job.
        """
        self.work, self.shapes, self.phase = work, work.shapes(), TaskPhase.READY
        had_pictures = self.has_pictures and len(work.jobs) > 1
        self.cost = self.model.cost(self.shapes)
        self.has_pictures = had_pictures or _has_pictures(work.jobs[-1])
        self.tensors, self.staged_on = Tensors({}, {}), None

    def choose_plan(self) -> None:
        model, program = self.model, self.work.program
        self.pipelines, self.wants_plan = model.device.in_flight > 1, False
        is_a_slice = self.cost.most_ms <= self.slice_ms and not model.is_always_cut
        if is_a_slice and model.programs and not self.must_slice:
            program = None
        elif program not in model.programs:
            program, wants_better = model.choose(self.shapes)
            self.wants_plan = wants_better and not self.work.program
        self.follow(program)

    def follow(self, program: Program | None) -> None:
        """Use this plan whenever the run is computed in slices."""
        self.program = program
        self.slices = program.costs(self.shapes, self.cost) if program and program.graphs else None

    def use(self, sessions: Sessions | None) -> None:
        """Keep these sessions, and no others, from being destroyed."""
        if self.sessions:
            self.sessions.users, self.sessions.used_ms = self.sessions.users - 1, now_ms()
        if sessions:
            sessions.users += 1
        self.sessions = sessions

    def rewind(self, arena: Arena) -> None:
        """Discard the run's progress, so that it would start again from its first slice."""
        for packed in self.tensors.assembled.values():
            tensors.free(packed, arena)
        self.tensors, self.staged_on, self.next, self.cost_ms = Tensors({}, {}), None, 0, 0.0
        self.use(None)


class Runs:
    """Every run that has not ended."""

    def __init__(self, policy: Policy, arena: Arena) -> None:
        self.ended = self.missed_deadlines = 0
        self._policy, self._arena, self._all = policy, arena, dict[Run, None]()
        self._holding: dict[int, Run] = {}
        """The runs whose outputs will stay in the worker as held tensors, by job number."""

    def of(self, model: LoadedModel) -> list[Run]:
        return [run for run in self._all if run.model is model]

    def add(self, work: Work, on_end: Callable[[Run, Outcome], None], flow: int = 0) -> Run:
        """Queue some work. `on_end` will be called with its outcome.

        A flow is a series of runs that get one share of the time. By default each model is one
        flow.
        """
        run = Run(work, on_end, flow or work.model.load.model)
        self._all[run] = None
        if work.jobs[0].hold:
            self._holding[work.jobs[0].job] = run
        self._policy.add(run, now_ms())
        return run

    def set_priority(self, job: int, priority: int) -> None:
        """Change the priority of a job with held outputs, for the sake of jobs that need them."""
        if (run := self._holding.get(job)) and run.priority != priority and not run.verdict:
            self._policy.set_priority(run, priority)

    def unblock(self) -> None:
        """Let every blocked run try again, because a model, a plan or a session may have come."""
        for run in self._all:
            if run.phase is TaskPhase.BLOCKED:
                run.phase = TaskPhase.READY

    def withdraw(self, run: Run, error: Error) -> None:
        """End a run now, or as soon as its lane has let go of the host's memory."""
        if run.phase in (TaskPhase.READY, TaskPhase.BLOCKED):
            self.end(run, error)
        elif run.phase is not TaskPhase.ENDED:
            run.verdict = error
            self._policy.withdraw(run)
            if run.execution:
                run.execution.abort()

    def end(self, run: Run, outcome: Outcome) -> None:
        del self._all[run]
        self._holding.pop(run.work.jobs[0].job, None)
        run.phase, self.ended = TaskPhase.ENDED, self.ended + 1
        self.missed_deadlines += outcome is TOO_LATE
        run.rewind(self._arena)
        run.on_end(run, outcome)
        # Leave the queue only after `on_end` has added any next run. The flow is then never empty,
        # so the queue keeps its record of the time that the flow has used.
        self._policy.queue.discard(run)

    def reject(self, outcome: Outcome) -> None:
        """Free results that will not be sent."""
        for outputs in outcome.results if isinstance(outcome, Product) else ():
            for packed in outputs.values():
                tensors.free(packed, self._arena)


def _has_pictures(job: Submit) -> bool:
    return any(type(packed.data) is Tiles for packed in job.feeds.values())
