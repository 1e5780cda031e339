"""Passes the host's requests about jobs (submit, cancel, end a stream) to the right source.

A source looks after one kind of job: single jobs and batches, a stream, a language model's replies,
or copies of held tensors. Every job first goes through `Chains`, where it waits for any inputs that
other jobs have yet to compute.
"""

from .._vocabulary.errors import Error, JobCancelled
from .._vocabulary.messages import NO_MODEL, Submit
from .answers import Answers
from .chains import Chains
from .holds import Holds
from .language.conversations import Conversations
from .models import LoadedModel
from .runs import Runs
from .sources import Batches, StreamSource
from .transfers import Transfers

_CANCELLED = JobCancelled("the job was cancelled")


class Jobs:
    def __init__(
        self,
        runs: Runs,
        answers: Answers,
        conversations: Conversations,
        holds: Holds,
        transfers: Transfers,
    ) -> None:
        self.conversations, self.chains = conversations, Chains(holds, runs, answers, self._start)
        self._runs, self._answers, self._transfers = runs, answers, transfers
        self._batches, self._streams = Batches(runs, answers), dict[int, StreamSource]()
        self._last_job = 0

    def submit(self, job: Submit, model: LoadedModel | None) -> None:
        if job.job > self._last_job:
            self._last_job = job.job
            self.chains.add(job, model)

    def cancel(self, job: int) -> None:
        if owed := self._answers.owed.get(job):
            owed.cancel(owed.job, _CANCELLED)

    def end_stream(self, number: int) -> None:
        self.chains.end_stream(number, _CANCELLED)
        if stream := self._streams.pop(number, None):
            stream.close(_CANCELLED)

    def unload(self, model: LoadedModel, error: Error) -> None:
        # Cancel the newest jobs first. Otherwise cancelling one job could start the next in line.
        for job, cancel, _ in reversed(list(self._answers.owed.values())):
            if job.model == model.load.model and job.job in self._answers.owed:
                cancel(job, error)
                if job.job in self._answers.owed:  # A later `Cancel` must not hide the cause.
                    self._answers.expect(job, lambda *_: None)
        for run in self._runs.of(model):
            self._runs.withdraw(run, error)
        self._streams = {n: s for n, s in self._streams.items() if s.model is not model}
        self.conversations.unload(model)

    def _start(self, job: Submit, model: LoadedModel | None) -> None:
        if job.model == NO_MODEL:
            self._transfers.add(job)
        elif model is None:
            self._answers.give_without_run(job, _CANCELLED)
        elif place := job.in_stream:
            if place.stream not in self._streams:
                stream = StreamSource(model, place, self._runs, self._answers)
                self._streams[place.stream] = stream
            self._streams[place.stream].push(job, place.replaces)
        elif job.generate:
            self.conversations.add(model, job)
        else:
            self._batches.add(model, job)
