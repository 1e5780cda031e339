"""Starts the runs that the scheduling policy allows, and reports back how they went.

A run is one queued pass through a model. The policy gives a run a grant, which is permission to
compute for a while in a certain `Form`: whole or in slices, at normal or idle priority. The
launcher finds the ORT sessions for that form, and hands the granted part of the run, a `Step`, to a
lane: a pool of threads that do the computing.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from .._devices.helpers import Helpers
from .._scheduling import Form, Grant, Policy, TaskPhase
from .._transport import counters
from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.errors import InferenceError
from .._vocabulary.limits import QUICK_MS
from .._vocabulary.plan import Feeds
from .executors import Executors, attempt
from .lanes import Execution, GpuLane, Step
from .loader import Loader
from .runs import Run, Runs
from .sessions import Key, SessionStore
from .tracer import Tracer
from .work import Memory, Product, Tensors


class Lanes(NamedTuple):
    """The CPU lanes (for short jobs, at normal priority, at idle priority) and the GPU lane."""

    short: Executors
    normal: Executors
    idle: Executors
    gpu: GpuLane


class Launcher:
    """Part of the controller, and called only on its thread."""

    def __init__(
        self,
        policy: Policy,
        runs: Runs,
        loaders: Mapping[int, Loader],
        sessions: SessionStore,
        lanes: Lanes,
        memory: tuple[Memory, Arena],
        shared: counters.Counters,
        tracer: Tracer,
    ) -> None:
        self.under_way: dict[Run, Execution] = {}
        self.is_holding = False
        """A job is ready, and is held back for the sake of frames."""
        self._policy, self._runs, self._loaders = policy, runs, loaders
        self._sessions, self._lanes, (self._memory, self._arena) = sessions, lanes, memory
        self._cells, self._tracer = shared.cells, tracer

    def launch(self, now: float) -> bool:
        """Start every run that the policy allows.

        Returns True if the controller computed a tiny job itself. Launching stops there so that new
        messages can be read, and the caller should then call again without waiting.
        """
        policy, self.is_holding = self._policy, False
        while run := policy.next_task(now):
            assert isinstance(run, Run)
            try:
                form = self._prepare(run, now)
            except InferenceError as error:
                self._runs.end(run, error)
                continue
            if form is None:
                run.phase = TaskPhase.BLOCKED
            elif run.model.device.is_gpu and not run.next and run.staged_on != run.model.device:
                self._stage(run, now)
            elif (grant := policy.grant(run, form, now)) is None:
                self.is_holding = not self.under_way
                break
            elif self._start(run, grant):
                return True
        return False

    def review(self, now: float) -> None:
        """Stop or abort the steps under way that the policy no longer allows."""
        for run, execution in self.under_way.items():
            grant = self._policy.running[run]
            if self._policy.should_stop(grant, now):
                execution.stop()
            # A seeded model that started again would skip some of its random numbers.
            may_repeat = run.model.entry is not None and not run.model.is_seeded
            if may_repeat and self._policy.should_abandon(grant, now):
                execution.abort()
        self._share_helpers(now)

    def record(self, run: Run, execution: Execution) -> None:
        """Take in the slices that a lane has finished so far."""
        step = execution.step
        while execution.stretches:
            first, count, began_ms, ended_ms, cost_ms = execution.stretches.popleft()
            took_ms = cost_ms if step.device.is_gpu else ended_ms - began_ms
            run.running_ms, run.cost_ms = run.running_ms + took_ms, run.cost_ms + cost_ms
            run.slices_run += count
            self._cells[counters.SLICES] += count
            self._cells[counters.COMPUTE_MS] += cost_ms
            if step.plan and run.slices:
                run.slices.learn(first, count, cost_ms)
            self._tracer.ran(step, first, began_ms, ended_ms)

    def _share_helpers(self, now: float) -> None:
        """Decide for each session whether its helper threads work or rest.

        All the runs of a session share its helpers, so the run of highest priority decides.
        """
        votes: dict[Helpers, tuple[int, bool]] = {}
        for run, execution in self.under_way.items():
            if not execution.step.plan and (helpers := execution.step.stages[0].helpers):
                vote = run.priority, self._policy.is_solo(self._policy.running[run], now)
                votes[helpers] = max(vote, votes.get(helpers, vote))
                run.was_slowed |= vote[1] or len(self._policy.long_priorities) > 1
        for helpers, (_, is_solo) in votes.items():
            helpers.rest(is_solo)

    def _prepare(self, run: Run, now: float) -> Form | None:
        """Return the best form whose sessions are ready, or None if the run must wait.

        If the sessions of the policy's preferred form are missing, this starts to have them made.
        """
        model, store = run.model, self._sessions
        if model.entry is None:
            return None
        loader = self._loaders[run.model_number]
        if not run.next:
            run.choose_plan()
            cold = run.program if model.device.is_gpu and not run.work.program else None
            # A plan's first run on a GPU is slow. So warm a new plan up apart from the job, and run
            # the job by an earlier plan that is already warm.
            if cold and not cold.is_warm and (warm := model.stand_in(run.shapes)):
                loader.warm(cold)
                run.follow(warm)
        forms = self._policy.forms_for(run, now)
        if forms[0].sliced and run.wants_plan:
            loader.hurry(run.priority)
        is_sliced_only = all(form.sliced for form in forms)
        if not run.slices:
            if is_sliced_only and self._awaits_plan(run, loader, now):
                return None
            forms = [form._replace(sliced=False) for form in forms]
        keys = {f: Key(model, run.program if f.sliced else None, *f[1:]) for f in forms}
        ready = next(((f, s) for f, key in keys.items() if (s := store.find(key))), None)
        if run.next and not ready and run.program not in model.programs:
            run.rewind(self._arena)  # Its plan has been replaced, or its files have gone.
            return self._prepare(run, now)
        # A run that must wait releases its sessions. Otherwise they could not be evicted, and other
        # runs might wait for room for theirs.
        run.use(ready[1] if ready else None)
        if not ready or ready[0] != forms[0]:
            if not forms[0].sliced or run.program in model.programs:
                is_vital = is_sliced_only or not (forms[0].sliced or forms[0].always_spins)
                store.prepare(keys[forms[0]], insist=is_vital)
            if not ready and not is_sliced_only:
                store.prepare(Key(model, None, forms[0].background), insist=True)
        return ready and ready[0]

    def _awaits_plan(self, run: Run, loader: Loader, now: float) -> bool:
        """Return whether a run that should be sliced must wait for a plan, and ask for one.

        Such a run goes uncut only if no plan can be made.
        """
        if run.program or loader.has_failed(now):
            return False
        loader.give_way_to(run.shapes)
        if not loader.is_busy and run.asked_on != run.model.device.name:
            run.asked_on = run.model.device.name
            loader.plan(run.shapes, functools.partial(run.work.planner_feeds, self._memory), None)
        return loader.is_busy

    def _stage(self, run: Run, now: float) -> None:
        def on_staged(values: Feeds | Exception) -> None:
            if failure := run.verdict or (values if isinstance(values, Exception) else None):
                self._runs.end(run, failure)
            elif not isinstance(values, Exception):
                run.phase, run.tensors, run.staged_on = TaskPhase.READY, Tensors(values, {}), device
                if run.has_pictures:
                    run.running_ms += now_ms() - now
                    self._tracer.note("resize pictures", now, now_ms())

        run.phase, device = TaskPhase.STAGING, run.model.device
        self._lanes.gpu.stage(run.work, self._memory, on_staged)

    def _start(self, run: Run, grant: Grant) -> bool:
        """Hand the granted step to a lane. Returns True if the controller computed it instead."""
        model, lanes, plan, usual_ms = run.model, self._lanes, None, [0.0]
        assert run.sessions is not None
        if run.staged_on not in (None, model.device):
            run.tensors, run.staged_on = Tensors({}, {}), None  # Its model has left the GPU.
        if grant.form.sliced and run.program and run.slices:
            plan, usual_ms = run.program.plan, run.slices.usual_ms[run.next :][: grant.slices]
        copies_feeds = run.wants_plan and self._loaders[run.model_number].may_replan(grant.began_ms)
        step = Step(
            run.work, model.device, tuple(run.sessions.stages), plan, run.next, usual_ms,
            grant.until_ms, run.work.outputs(), copies_feeds,
        )  # fmt: skip
        run.execution = execution = Execution(step, run.tensors, self._memory, self._arena)
        self.under_way[run] = execution
        self._policy.started(grant)
        if grant.is_short:  # It may be over before the next review.
            self._share_helpers(grant.began_ms)
        compute = functools.partial(execution.compute, run.has_pictures)
        finish = functools.partial(self._finish, run, run.running_ms)
        if model.device.is_gpu:
            lanes.gpu.launch(execution, finish)
        elif grant.form.background or not grant.is_short:
            (lanes.idle if grant.form.background else lanes.normal).launch(compute, finish)
        elif model.is_steady and not model.is_always_cut and run.cost.most_ms <= QUICK_MS:
            finish(attempt(compute))  # Two hops between threads would take longer than the job.
            return True
        else:
            lanes.short.launch(compute, finish)
        return False

    def _finish(self, run: Run, earlier_ms: float, outcome: Product | Exception | None) -> None:
        """Record the times of a step that has ended, and end or restart its run if need be."""
        execution, grant, now = self.under_way.pop(run), self._policy.running[run], now_ms()
        step, began_ms, prepared_ms = execution.step, execution.began_ms, execution.prepared_ms
        self.record(run, execution)
        run.execution, run.tensors, run.next = None, execution.tensors, execution.next
        if not step.device.is_gpu:
            run.preempted_ms += execution.core_wait_ms
            run.waking_ms += max(0.0, began_ms - grant.began_ms)
        if not run.started_ms or prepared_ms:
            run.started_ms = began_ms
        run.running_ms += max(0.0, prepared_ms - began_ms)
        if run.has_pictures and prepared_ms:
            self._tracer.note("resize pictures", began_ms, prepared_ms)
        if isinstance(outcome, Exception) and not execution.laps:
            since_ms = max(began_ms, prepared_ms, execution.computed_ms)
            run.running_ms += now - since_ms
            self._tracer.ran(step, run.next, since_ms, now, is_finished=False)
        copies, step.device.host_copies = step.device.host_copies, 0
        self._cells[counters.HOST_COPIES] += copies
        if isinstance(outcome, Product):
            speedup = self._sessions.threads if run.was_slowed else 1
            run.cost.learn(run.cost_ms / execution.laps, speedup)
        elif execution.is_aborted and grant.is_short and not run.verdict:
            # The job was taken for short but had to be aborted, so correct its estimate.
            run.cost.learn(run.running_ms - earlier_ms)
        self._policy.finished(grant, run.running_ms - earlier_ms, now)
        if isinstance(outcome, Product):
            self._succeed(run, execution, outcome, now)
        elif run.verdict:
            self._runs.end(run, run.verdict)
        elif execution.is_aborted:
            run.rewind(self._arena)
        elif outcome is not None:
            self._runs.end(run, outcome)

    def _succeed(self, run: Run, execution: Execution, product: Product, now: float) -> None:
        model, feeds = run.model, execution.planner_feeds
        model.has_state |= bool(run.work.state) and not run.work.program
        if run.program and model.device.is_gpu:
            model.note_warm(run.program)
        run.copy_ms = now - execution.computed_ms
        self._tracer.note("copy results", execution.computed_ms, now)
        loader = self._loaders.get(run.model_number)
        if feeds is not None and loader and loader.may_replan(now) and model.entry:
            program, wants_better = model.choose(run.shapes)
            if wants_better:
                # If a plan was made for these shapes and still fits badly, its timings were wrong.
                # The planner is then given the cost that real jobs have had.
                is_wrong = program is not None and program.is_for(run.shapes)
                loader.plan(run.shapes, lambda: feeds, run.cost.least_ms if is_wrong else None)
        self._runs.end(run, product)
