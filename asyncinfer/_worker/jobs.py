"""Every job from its `Submit` to its one `Ended`: streams, batches, cancellation and parking."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._devices.device import explain
from .._scheduling import Scheduler
from .._transport import tensors
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import Error, InferenceError, JobCancelled, JobDropped
from .._vocabulary.messages import Packed, Submit
from .._vocabulary.plan import Shapes
from .loader import Loader
from .models import Model
from .runs import Run, rows_of

Outcome = list[dict[str, Packed]] | Exception
"""How a run ended: each job's outputs, or why there are none."""

_NO_TIMING = (0.0, 0.0, 0.0, 0.0, 0.0, 0, 0)
_REPLACED = JobDropped("a newer input took this job's place before it started")
_CANCELLED = JobCancelled("the job was cancelled")


@dataclass
class _Stream:
    run: Run | None = None
    waiting: tuple[Submit, float] | None = None
    routes: dict[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)


class Jobs:
    """Used under the worker's lock."""

    def __init__(self, channel: Channel, arena: Arena, scheduler: Scheduler) -> None:
        self.loaders: dict[int, Loader] = {}
        self.running: Run | None = None
        self.gap_wait_ms = 0.0
        """Time that jobs have been held back for frames, ever."""
        self._channel, self._arena, self._scheduler = channel, arena, scheduler
        self._runs: dict[int, Run] = {}
        self._streams: dict[int, _Stream] = {}
        self._stream_of: dict[int, _Stream] = {}
        self._parked: dict[Run, None] = {}
        self._open_batches: dict[Any, Run] = {}
        self._batch_keys: dict[Run, Any] = {}
        self._grown: set[Run] = set()
        self._priorities: set[int] = set()
        self._has_deadlines = False
        self._warm_ups = 0

    def __bool__(self) -> bool:
        return bool(self._runs)

    def submit(self, job: Submit) -> None:
        if job.model not in self.loaders:
            self._answer(job.job, _CANCELLED)
            return
        if len(self._priorities) < 2:
            self._priorities.add(job.priority)
        self._has_deadlines |= job.deadline_ms is not None
        if job.stream:
            self._push(job)
        elif not self._join_batch(job):
            self._admit(Run(self.loaders[job.model].model, job))

    def reprice_batches(self) -> None:
        """Call after a burst of `submit`s, so that a batch is priced once and not once a job."""
        while self._grown:
            run = self._grown.pop()
            if run.jobs[0].job in self._runs:
                self._choose_program(run)

    def set_state(self, message: messages.SetState) -> None:
        stream = self._streams.setdefault(message.stream, _Stream())
        feeds = {n: tensors.unpack(p, self._channel.peer_memory) for n, p in message.feeds.items()}
        stream.routes, stream.state = message.routes, feeds

    def end_stream(self, stream: int) -> None:
        self._streams.pop(stream, None)

    def warm(self, model: Model, feeds: dict[str, Any], then: Callable[[], None]) -> None:
        """Run a job of the worker's own, so that a GPU compiles its kernels between frames."""
        self._warm_ups += 1
        packed = {name: tensors.by_value(value) for name, value in feeds.items()}
        run = Run(model, Submit(-self._warm_ups, model.load.model, packed, 0, None, 0, None))
        run.on_end = then
        self._admit(run)

    def hurry(self, job: int) -> None:
        stream = self._stream_of.get(job)
        if run := self._runs.get(job) or (stream and stream.run):
            self._scheduler.hurry(run)
            if run.model.entry is not None:
                self._unpark(run)

    def cancel(self, job: int) -> bool:
        """Say whether the run that is under way is now of use to nobody."""
        if stream := self._stream_of.pop(job, None):
            stream.waiting = None
            self._answer(job, _CANCELLED)
        elif run := self._runs.get(job):
            run.cancelled.add(job)
            if len(run.cancelled) == len(run.jobs):
                if run is self.running:
                    return True
                self.end(run, _CANCELLED)
        return False

    def unload(self, model: Model, error: Error) -> bool:
        """End the model's jobs, and say whether one of them is under way."""
        del self.loaders[model.load.model]
        model.is_unloaded = True
        for job, stream in list(self._stream_of.items()):
            if stream.run and stream.run.model is model:
                self.cancel(job)
        for run in dict.fromkeys(run for run in self._runs.values() if run.model is model):
            if run is not self.running:
                self.end(run, error)
        return self.running is not None and self.running.model is model

    def device_buffers(self) -> set[messages.DeviceBuffer]:
        """The host's CUDA memory that unfinished jobs read or write."""
        jobs = [job for run in self._runs.values() for job in run.jobs]
        jobs += [stream.waiting[0] for stream in self._stream_of.values() if stream.waiting]
        places = [packed[2] for job in jobs for packed in job.feeds.values()]
        places += [job.mirror[1] for job in jobs if job.mirror]
        return {place for place in places if type(place) is messages.DeviceBuffer}

    def drop_hopeless(self, now: float) -> None:
        if self._has_deadlines:
            late = [r for r in self._parked if r.deadline_ms is not None and r.deadline_ms < now]
            for run in (*late, *self._scheduler.queue.hopeless(now)):
                assert isinstance(run, Run)
                self.end(run, JobDropped("the job could no longer meet its deadline"))

    def is_ready_for(self, run: Run, whole: bool) -> bool:
        """Make the last checks before a first slice. If it says no, decide again."""
        unplanned_ok = run.is_unplannable or (run.hurried and run.model.load.slice_ms > 0)
        if run.model.entry is None or not (whole or run.program or unplanned_ok):
            self._park(run)
            return False
        if whole and not self._may_run_whole(run.model):
            run.may_run_whole = False
            return False
        self._close_batch(run)
        return True

    def restart(self, run: Run) -> None:
        """The model's files have gone. Once they are rebuilt, run from the start."""
        run.release(self._arena)
        run.next = 0
        self._park(run)
        if run.model.entry is not None and not run.model.entry.exists():
            self.loaders[run.flow].open()
        else:
            self.model_changed(run.model, None)

    def model_changed(self, model: Model, unplannable: Shapes | None) -> None:
        """A plan has come, or could not be made: look again at the jobs that have not started."""
        for run in dict.fromkeys(self._runs.values()):
            if run.model is model and run.values is None and model.entry is not None:
                run.is_unplannable |= run.shapes == unplannable
                self._choose_program(run)
                self._unpark(run)

    def complete(self, run: Run) -> list[dict[str, Packed]]:
        """Copy out the results. This may be called without the lock."""
        stream = self._streams.get(run.jobs[0].stream)
        names = run.model.outputs
        if stream and stream.routes and not run.model.load.outputs:
            names = [name for name in names if name not in stream.routes] or names
        return run.results(names, self._arena)

    def end(self, run: Run, outcome: Outcome, copy_ms: float = 0) -> None:
        was_awaited = self._scheduler.remove(run)
        self._parked.pop(run, None)
        self._close_batch(run)
        values, stream = run.values, self._streams.get(run.jobs[0].stream)
        # A stream that has been reset meanwhile holds another state.
        if stream and stream.state is run.state and isinstance(outcome, list) and values:
            stream.state = {to: _kept(values[name]) for name, to in stream.routes.items()}
        run.release(self._arena)
        for job in run.jobs:
            del self._runs[job.job]
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            if len(run.jobs) > len(run.cancelled) and len(run.jobs) > 1:
                self._run_singly(run)
                return
            outcome = InferenceError(f"{run.model.load.label} failed: {explain(outcome)}")
        waited_ms = self.gap_wait_ms - run.waited_from_ms
        timing = (
            run.started_ms,
            now_ms(),
            waited_ms,
            run.compute_ms,
            copy_ms,
            run.slices,
            len(run.jobs),
        )
        for index, job in enumerate(run.jobs):
            result = outcome[index] if isinstance(outcome, list) else outcome
            if job.job >= 0:
                self._channel.post(messages.Ended(job.job, result, timing))
            elif isinstance(result, dict):
                for packed in filter(tensors.is_shared, result.values()):
                    self._arena.free(packed[2])
        if run.on_end and not run.model.is_unloaded:
            run.on_end()
        if stream and stream.run is run:
            self._advance_stream(stream, was_awaited)

    def _push(self, job: Submit) -> None:
        stream = self._streams.setdefault(job.stream, _Stream())
        run = stream.run
        if run is None:
            stream.waiting = job, self.gap_wait_ms
            self._advance_stream(stream, False)
        elif run.values is None and run.deadline_ms is None and job.deadline_ms is None:
            # The newer input takes over the older one's place in the queue.
            self._answer(run.jobs[0].job, _REPLACED)
            self._runs[job.job] = self._runs.pop(run.jobs[0].job)
            run.jobs, run.state, run.waited_from_ms = [job], stream.state, self.gap_wait_ms
            self._choose_program(run)
        else:
            if stream.waiting:
                del self._stream_of[stream.waiting[0].job]
                self._answer(stream.waiting[0].job, _REPLACED)
            stream.waiting, self._stream_of[job.job] = (job, self.gap_wait_ms), stream
            if run.values is None:
                self.end(run, _REPLACED)

    def _advance_stream(self, stream: _Stream, hurried: bool) -> None:
        waiting, stream.waiting, stream.run = stream.waiting, None, None
        if waiting is not None:
            job, waited_from_ms = waiting
            self._stream_of.pop(job.job, None)
            run = stream.run = Run(self.loaders[job.model].model, job)
            run.state = stream.state
            self._admit(run)
            run.waited_from_ms = waited_from_ms
            if hurried:
                self._scheduler.hurry(run)

    def _join_batch(self, job: Submit) -> bool:
        model = self.loaders[job.model].model
        limit = model.load.max_batch
        if not limit or job.deadline_ms is not None or not (rows := rows_of(job)):
            return False
        key = job.model, job.priority, *[(n, p[0], p[1][1:]) for n, p in job.feeds.items()]
        run = self._open_batches.get(key)
        if run is not None and run.rows + rows <= limit:
            run.jobs.append(job)
            run.rows += rows
            self._grown.add(run)
            self._runs[job.job] = run
            return True
        if run is not None:
            self._close_batch(run)
        run = self._open_batches[key] = Run(model, job)
        run.rows, self._batch_keys[run] = rows, key
        self._admit(run)
        return True

    def _close_batch(self, run: Run) -> None:
        if run in self._batch_keys:
            del self._open_batches[self._batch_keys.pop(run)]

    def _run_singly(self, batch: Run) -> None:
        """One bad request must not fail its neighbours."""
        for job in batch.jobs:
            if job.job in batch.cancelled or batch.model.is_unloaded:
                self._answer(job.job, _CANCELLED)
            else:
                self._admit(Run(batch.model, job))

    def _admit(self, run: Run) -> None:
        self._runs[run.jobs[0].job] = run
        run.waited_from_ms = self.gap_wait_ms
        self._choose_program(run)
        self._scheduler.queue.add(run)

    def _park(self, run: Run) -> None:
        """Set a run aside until its model has a plan for it."""
        self._scheduler.queue.discard(run)
        self._parked[run] = None

    def _unpark(self, run: Run) -> None:
        if run in self._parked:
            del self._parked[run]
            self._scheduler.queue.add(run)

    def _choose_program(self, run: Run) -> None:
        model = run.model
        if model.entry is None:
            return
        shapes = run.shapes
        program, wants_better = model.choose(shapes)
        run.assign(program, shapes)
        run.is_unplannable |= model.is_unplannable
        run.may_run_whole = self._may_run_whole(model)
        if wants_better and not model.is_planning and not run.is_unplannable:
            self.loaders[run.flow].plan_for(run.feeds(self._channel.peer_memory, None))

    def _may_run_whole(self, model: Model) -> bool:
        """Nothing is in use that could want to come between two slices."""
        alone = len(self.loaders) == 1 and len(self._priorities) < 2 and not self._has_deadlines
        return alone and model.load.slice_ms > 0

    def _answer(self, job: int, error: Error) -> None:
        self._channel.post(messages.Ended(job, error, _NO_TIMING))


def _kept(value: Any) -> Any:
    """State outlives its job, so it must not lie in memory that is about to be reused."""
    return value.copy() if type(value) is np.ndarray else value
