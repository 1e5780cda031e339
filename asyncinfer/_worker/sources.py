"""The sources for single jobs, batches and streams. Those for replies are in `language`.

A source looks after one kind of job. It describes a pass through the model as `Work`, queues that
as a run, takes the outcome and answers its jobs. So the rest of the worker need not know which kind
of job a run serves.
"""

from collections import OrderedDict, deque
from typing import Any

from .._devices.device import explain
from .._devices.stage import shape_of
from .._vocabulary.errors import REPLACED, Error, InputError
from .._vocabulary.messages import InStream, Resident, Submit
from .._vocabulary.plan import Feeds, Shape
from .answers import Answers
from .models import LoadedModel
from .runs import Outcome, Run, Runs
from .state import Guess, guesses
from .work import Product, Unbatchable, Work, rows_of


def run_alone(model: LoadedModel, job: Submit, runs: Runs, answers: Answers) -> None:
    run = runs.add(Work(model, (job,), keeps=job.hold.outputs if job.hold else ()), answers.give)
    answers.expect(job, lambda _, error: runs.withdraw(run, error))


class Batches:
    """Jobs of like shapes share a run if they come before it starts."""

    def __init__(self, runs: Runs, answers: Answers) -> None:
        self.runs, self.answers = runs, answers
        self.latest: dict[Any, Batch] = {}
        """The newest batch for each key: the model, priority and input layout that jobs share."""

    def add(self, model: LoadedModel, job: Submit) -> None:
        may_share = model.load.max_batch and model.is_per_row is not False and not job.hold
        may_share = may_share and Resident not in [type(p.data) for p in job.feeds.values()]
        if not may_share or job.deadline_ms is not None or not rows_of(job):
            run_alone(model, job, self.runs, self.answers)
            return
        key = job.model, job.priority, *[(n, p.dtype, p.shape[1:]) for n, p in job.feeds.items()]
        if not (batch := self.latest.get(key)) or not batch.join(job):
            batch = self.latest[key] = Batch(Work(model, (job,), rows=rows_of(job)), key, self)
        self.answers.expect(job, batch.cancel)


class Batch:
    """Jobs whose inputs are stacked along the first axis, and computed in one run.

    Splitting the outputs among the jobs is right only if each has a row for each row of input. One
    run cannot show that, because an output may be as long as the batch by chance. So until it is
    known for a model, one job (`_lone`) runs alone, and its output shapes are compared with a
    batch's. If the check fails, the batch's jobs are run again one by one.
    """

    def __init__(self, work: Work, key: Any, all_batches: Batches) -> None:
        self._run = all_batches.runs.add(work, self._take)
        self._key, self._all = key, all_batches
        self._cancelled: dict[int, Error] = {}
        self._lone: Batch | None = None
        self._shapes: dict[str, Shape] = {}
        if work.model.is_per_row is None:
            lone = ahead._lone if (ahead := all_batches.latest.get(key)) else None
            self._lone = lone if lone and lone._lone else self

    @property
    def _rows(self) -> int:
        return self._run.work.rows

    def join(self, job: Submit) -> bool:
        run, rows = self._run, self._rows + rows_of(job)
        if run.has_started or self._lone is self or rows > (run.model.load.max_batch or 0):
            return False
        run.change(Work(run.model, (*run.work.jobs, job), rows=rows))
        return True

    def cancel(self, job: Submit, error: Error) -> None:
        self._cancelled[job.job] = error
        if len(self._cancelled) == len(self._run.work.jobs):
            self._all.runs.withdraw(self._run, error)

    def _take(self, run: Run, outcome: Outcome) -> None:
        runs, answers = self._all.runs, self._all.answers
        if self._all.latest.get(self._key) is self:
            del self._all.latest[self._key]
        if isinstance(outcome, Unbatchable):
            run.model.is_per_row = False
        is_final = (
            self._accepts(outcome) if type(outcome) is Product else isinstance(outcome, Error)
        )
        if is_final or len(run.work.jobs) == 1:
            answers.give(run, outcome)
            return
        runs.reject(outcome)
        for job in run.work.jobs:  # One bad request must not fail its neighbours.
            if error := self._cancelled.get(job.job):
                answers.give_without_run(job, error)
            else:
                run_alone(run.model, job, runs, answers)

    def _accepts(self, product: Product) -> bool:
        """Return whether the results were split correctly, so each job may be sent its part."""
        model, lone, results = self._run.model, self._lone, product.results
        self._shapes = {name: packed.shape for name, packed in results[0].items()}
        if len(results) == 1 or model.is_per_row is not None:
            return len(results) == 1 or bool(model.is_per_row)
        assert lone is not None
        if not lone._shapes or lone._rows == self._rows:
            # The lone job failed, or had as many rows as this batch, so comparing them proves
            # nothing. The next new batch will be a lone job in its place.
            lone._lone = None
            return False
        expected = {name: (lone._rows, *shape[1:]) for name, shape in self._shapes.items()}
        model.is_per_row = lone._shapes == expected
        return model.is_per_row


class StreamSource:
    """Runs a stream's jobs in order, one at a time, and carries state from each to the next.

    `routes` maps each output that is state to the input that takes it in the next job.
    """

    def __init__(self, model: LoadedModel, first: InStream, runs: Runs, answers: Answers) -> None:
        self.model, self._routes = model, first.routes
        self._state: Feeds = first.initial or {}
        self._runs, self._answers = runs, answers
        self._run: Run | None = None
        self._waiting: OrderedDict[int, Submit] = OrderedDict()
        self._guesses: deque[Guess] = deque()
        """The guesses at the initial state's sizes that remain. The first is being tried."""
        self._cause = ""

    def push(self, job: Submit, replaces: int | None) -> None:
        self._answers.expect(job, self.cancel)
        if replaces and replaces in self._waiting:
            self.cancel(self._waiting[replaces], REPLACED)
        self._waiting[job.job] = job
        if (run := self._run) is None:
            self._start_next()
        elif (first := run.work.jobs[0]).job == replaces and not run.has_started:
            if job.deadline_ms is None and first.deadline_ms is None:
                self._answers.give_without_run(first, REPLACED)
                run.change(self._next_work())
            # The run cannot be reused, because its place in the queue depends on its deadline.
            else:
                self._runs.end(run, REPLACED)

    def cancel(self, job: Submit, error: Error) -> None:
        if self._waiting.pop(job.job, None):
            self._answers.give_without_run(job, error)
        elif (run := self._run) and run.work.jobs[0] is job:
            # Start the next job now, because the cancelled run stops only when its current node
            # ends.
            self._start_next()
            self._runs.withdraw(run, error)

    def close(self, error: Error) -> None:
        for job in list(self._waiting.values()):
            self.cancel(job, error)

    def _take(self, run: Run, outcome: Outcome) -> None:
        if run is self._run:
            if self._guesses and (guess_error := self._wrong_guess_error(outcome)):
                self._runs.reject(outcome)
                self._guesses.popleft()
                if self._guesses:
                    self._run = self._runs.add(self._work(run.work.jobs[0]), self._take)
                    return
                outcome = guess_error
            if isinstance(outcome, Product):
                self._state = {to: outcome.kept[name] for name, to in self._routes.items()}
            self._start_next()
        self._answers.give(run, outcome)

    def _wrong_guess_error(self, outcome: Outcome) -> Error | None:
        """Check the present guess against a run's outcome. Returns None if the outcome stands.

        Otherwise returns the error that the job ends with if no other guess is left.
        """
        guess, unset = self._guesses[0], self._unset()
        if isinstance(outcome, Product):
            shapes = {to: shape_of(outcome.kept[name]) for name, to in self._routes.items()}
            if guess.is_borne_out(shapes):
                return None
        elif isinstance(outcome, Error):
            return None
        else:
            self._cause = self._cause or f" ({explain(outcome)})"
        optional = {spec.name for spec in self.model.inputs if spec.optional}
        if not guess.open_axes and optional.union(guess.zeros).issuperset(unset):
            return None
        return InputError(
            f"the first job fails with zeros of each likely size for the state {unset}"
            f"{self._cause}; if its own inputs are right, give its value in the first push"
        )

    def _start_next(self) -> None:
        self._run = self._runs.add(self._next_work(), self._take) if self._waiting else None

    def _next_work(self) -> Work:
        _, job = self._waiting.popitem(last=False)
        self._guesses, self._cause = deque(), ""
        if unset := self._unset():
            shapes = {name: packed.shape for name, packed in job.feeds.items()}
            shapes |= {name: shape_of(value) for name, value in self._state.items()}
            self._guesses.extend(guesses(self.model.inputs, unset, shapes))
        return self._work(job)

    def _work(self, job: Submit) -> Work:
        state = self._state | self._guesses[0].zeros if self._guesses else self._state
        return Work(self.model, (job,), state, self._routes)

    def _unset(self) -> list[str]:
        return [name for name in self._routes.values() if name not in self._state]
