"""Every job from its `Submit` to its one `Ended`."""

from collections.abc import Callable, Iterator
from typing import Any

from .._devices.device import explain
from .._scheduling import Scheduler
from .._transport import tensors
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import Error, InferenceError, JobCancelled, JobDropped
from .._vocabulary.messages import Submit
from .models import Model
from .runs import Run
from .sources import Batch, Outcome, Source, Stream, WarmUp
from .tickets import Unbatchable

_NO_TIMING = (0.0, 0.0, 0.0, 0.0, 0.0, 0, 0)
_REPLACED = JobDropped("a newer input took this job's place before it started")
_CANCELLED = JobCancelled("the job was cancelled")
_SINGLE = Source()


class Jobs:
    def __init__(
        self, channel: Channel, arena: Arena, scheduler: Scheduler, abort: Callable[[Run], None]
    ) -> None:
        """`abort` stops the executor that has a run."""
        self.sources: dict[Run, Source] = {}
        """Of every run that has not ended."""
        self.awaited: int | None = None
        """The job that the thread that draws is waiting for."""
        self.ended = 0
        self.gap_wait_ms = 0.0
        """Time that jobs have been held back for frames, ever."""
        self._channel, self._arena, self._scheduler, self._abort = channel, arena, scheduler, abort
        self._runs: dict[int, Run] = {}
        self._streams: dict[int, Stream] = {}
        self._batches: dict[Any, Batch] = {}

    def submit(self, job: Submit, model: Model | None) -> None:
        if model is None:
            self._answer(job, _CANCELLED)
        elif job.stream:
            self._push(job, model)
        elif (key := Batch.key(model, job)) is None:
            self._admit(Run(model, job), _SINGLE)
        elif (batch := self._batches.get(key)) and batch.join(job):
            self._runs[job.job] = batch.run
        else:
            batch = self._batches[key] = Batch(Run(model, job), batch)
            self._admit(batch.run, batch)

    def warm(self, model: Model, feeds: dict[str, Any], then: Callable[[], None]) -> None:
        packed = {name: tensors.by_value(value) for name, value in feeds.items()}
        run = Run(model, Submit(-model.load.model, model.load.model, packed, 0, None, 0, None))
        run.must_slice = True
        self._admit(run, WarmUp(then))

    def set_state(self, message: messages.SetState) -> None:
        stream, memory = self._stream(message.stream), self._channel.peer_memory
        stream.routes = message.routes
        stream.state = {name: tensors.unpack(p, memory) for name, p in message.feeds.items()}

    def end_stream(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            self._drop_waiting(stream, _CANCELLED)

    def cancel(self, job: int) -> None:
        if run := self._runs.get(job):
            run.cancelled.add(job)
            if len(run.cancelled) == len(run.jobs):
                self._cancel(run)
            return
        for stream in self._streams.values():
            if stream.waiting and stream.waiting.job == job:
                self._drop_waiting(stream, _CANCELLED)

    def unload(self, model: Model, error: Error) -> None:
        for stream in self._streams.values():
            if stream.run and stream.run.model is model:
                self._drop_waiting(stream, error)
        for run in list(self.runs_of(model)):
            self.withdraw(run, error)

    def withdraw(self, run: Run, error: Error) -> None:
        """End a run now, or as soon as its executor has let go of the host's memory."""
        if run in self._scheduler.running:
            run.verdict = error
            self._scheduler.queue.discard(run)
            self._abort(run)
        else:
            self.end(run, error)

    def runs_of(self, model: Model) -> Iterator[Run]:
        return (run for run in self.sources if run.model is model)

    def device_buffers(self) -> set[messages.DeviceBuffer]:
        """The host's CUDA memory that unfinished jobs read or write."""
        jobs = [job for run in self.sources for job in run.jobs]
        jobs += [stream.waiting for stream in self._streams.values() if stream.waiting]
        places = [packed[2] for job in jobs for packed in job.feeds.values()]
        places += [job.mirror[1] for job in jobs if job.mirror]
        return {place for place in places if type(place) is messages.DeviceBuffer}

    def end(self, run: Run, outcome: Outcome, copy_ms: float = 0) -> None:
        self._scheduler.queue.discard(run)
        source, self.ended = self.sources.pop(run), self.ended + 1
        if type(source) is Batch:
            self._batches = {key: b for key, b in self._batches.items() if b is not source}
            if isinstance(outcome, list) and not source.accepts(outcome):
                for packed in (packed for result in outcome for packed in result.values()):
                    if tensors.is_shared(packed):
                        self._arena.free(packed[2])
                outcome = Unbatchable(is_certain=False)
        following = source.after(run, outcome)
        run.rewind(self._arena)
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            outcome = InferenceError(f"{run.model.load.label} failed: {explain(outcome)}")
        waited_ms = self.gap_wait_ms - run.waited_from_ms
        times = run.started_ms, now_ms(), waited_ms, run.compute_ms, copy_ms
        timing = (*times, run.slices_run, len(run.jobs))
        for job in run.jobs:
            del self._runs[job.job]
        for successor in following:
            self._admit(successor, source if type(source) is Stream else _SINGLE)
        for index, job in enumerate(run.jobs):
            if job.job not in self._runs and type(source) is not WarmUp:
                self._answer(job, outcome[index] if isinstance(outcome, list) else outcome, timing)

    def _cancel(self, run: Run) -> None:
        """It may take long to leave its node, and its stream goes on without it."""
        if type(source := self.sources[run]) is Stream:
            self.sources[run] = _SINGLE
            for successor in source.after(run, _CANCELLED):
                self._admit(successor, source)
        self.withdraw(run, _CANCELLED)

    def _push(self, job: Submit, model: Model) -> None:
        stream = self._stream(job.stream)
        run, stream.waited_from_ms = stream.run, self.gap_wait_ms
        self._drop_waiting(stream, _REPLACED)
        if run is None:
            self._admit(stream.start(model, job), stream)
        elif not run.has_started and job.deadline_ms is None:
            # The newer input takes over the older one's place in the queue.
            self._answer(run.jobs[0], _REPLACED)
            self._runs[job.job] = self._runs.pop(run.jobs[0].job)
            run.jobs, run.state, run.waited_from_ms = [job], stream.state, self.gap_wait_ms
            run.is_priced = run.is_blocked = False
        else:
            stream.waiting = job
            if not run.has_started:
                self.end(run, _REPLACED)

    def _stream(self, number: int) -> Stream:
        return self._streams.get(number) or self._streams.setdefault(number, Stream())

    def _drop_waiting(self, stream: Stream, error: Error) -> None:
        job, stream.waiting = stream.waiting, None
        if job:
            self._answer(job, error)

    def _admit(self, run: Run, source: Source) -> None:
        self.sources[run], self._runs[run.jobs[0].job] = source, run
        if type(source) is not Stream:
            run.waited_from_ms = self.gap_wait_ms
        if run.jobs[0].deadline_ms is not None:
            run.price()  # Its place in the queue depends on its cost.
        self._scheduler.add(run, now_ms())

    def _answer(self, job: Submit, result: Any, timing: Any = _NO_TIMING) -> None:
        self._channel.post(messages.Ended(job.job, result, timing))
        if job.job == self.awaited:
            self._scheduler.is_hurried = False
