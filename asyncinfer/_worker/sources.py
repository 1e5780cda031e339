"""Where runs come from. Each source says what is to run next, once its last run has ended."""

from collections.abc import Callable
from typing import Any

from .._vocabulary.errors import Error
from .._vocabulary.messages import Submit
from .._vocabulary.plan import Shape
from .models import Model
from .runs import Run, rows_of
from .tickets import Results, Unbatchable, private

Outcome = Results | Exception


class Source:
    """A single job."""

    def outputs(self, model: Model) -> list[str]:
        """Those that go back to the host."""
        return model.outputs

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        """The runs that follow this one. Jobs of its own that they carry are not answered yet."""
        return []


class Batch(Source):
    """Jobs of like shapes, which share a run if they come before it starts.

    An output may be as long as the batch by chance. So its shape must not depend on the numbers,
    and until that has been seen to follow the rows, the first of such jobs runs alone to compare.
    """

    def __init__(self, run: Run, ahead: "Batch | None") -> None:
        self.run, self._rows = run, rows_of(run.jobs[0])
        self._lone: Batch | None = None
        self._shapes: dict[str, Shape] = {}
        if run.model.is_per_row is None:
            lone = ahead._lone if ahead else None
            self._lone = lone if lone and lone._lone else self

    @staticmethod
    def key(model: Model, job: Submit) -> Any:
        """What jobs must agree on to share a run; None if this one cannot."""
        may_share = model.load.max_batch and model.is_per_row is not False
        if not may_share or job.deadline_ms is not None or not rows_of(job):
            return None
        return job.model, job.priority, *[(n, p[0], p[1][1:]) for n, p in job.feeds.items()]

    def join(self, job: Submit) -> bool:
        run, rows = self.run, self._rows + rows_of(job)
        if run.has_started or self._lone is self or rows > (run.model.load.max_batch or 0):
            return False
        run.jobs.append(job)
        self._rows, run.is_priced = rows, False
        return True

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        """One bad request must not fail its neighbours."""
        if isinstance(outcome, Unbatchable) and outcome.is_certain:
            run.model.is_per_row = False
        if isinstance(outcome, list | Error) or len(run.jobs) == 1 or run.model.is_unloaded:
            return []
        return [Run(run.model, job) for job in run.jobs if job.job not in run.cancelled]

    def accepts(self, results: Results) -> bool:
        """Whether the results of the run that has just ended are their jobs' own."""
        model, lone = self.run.model, self._lone
        self._shapes = {name: packed[1] for name, packed in results[0].items()}
        if len(results) == 1 or model.is_per_row is not None:
            return len(results) == 1 or bool(model.is_per_row)
        assert lone is not None
        if not lone._shapes or lone._rows == self._rows:
            lone._lone = None  # It shows nothing, so the next job takes its part.
            return False
        expected = {name: (lone._rows, *shape[1:]) for name, shape in self._shapes.items()}
        model.is_per_row = lone._shapes == expected
        return model.is_per_row


class Stream(Source):
    """One run at a time, with the newest input waiting behind it, and state passed on."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.waiting: Submit | None = None
        self.waited_from_ms = 0.0
        self.routes: dict[str, str] = {}
        self.state: dict[str, Any] = {}

    def outputs(self, model: Model) -> list[str]:
        if not self.routes or model.load.outputs:
            return model.outputs
        return [name for name in model.outputs if name not in self.routes] or model.outputs

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        # A stream that has been reset meanwhile holds another state.
        if self.state is run.state and isinstance(outcome, list):
            self.state = {to: private(run.values[name]) for name, to in self.routes.items()}
        job, self.waiting = self.waiting, None
        self.run = None
        return [self.start(run.model, job)] if job else []

    def start(self, model: Model, job: Submit) -> Run:
        self.run = run = Run(model, job)
        run.state, run.waited_from_ms = self.state, self.waited_from_ms
        return run


class WarmUp(Source):
    """A job of the worker's own, so that a GPU compiles its kernels between frames."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def outputs(self, model: Model) -> list[str]:
        return []

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        self._then()
        return []
