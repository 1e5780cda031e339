"""The ledger: the host's record of every model, stream and job, kept as a state machine.

An event is a call to one of the ledger's methods, made through `Connection.apply`, which holds the
lock. The ledger does no I/O. It only queues messages for the worker in `outbox` and signals in
`wakeups`, and the connection sends and sets those after the event.

    a job       UNCHECKED ──> CHECKED ──> SENT ──> WITHDRAWN ──> ENDED
                    └────────────┴─────────┴─────────────────────^

    a stream    FRESH ──> BEGUN ──> RUNNING ──> LOST        A reset starts a FRESH epoch.
                  └─────────┴──────────┴─────────┴──> CLOSED

An epoch is the life of a stream from one reset to the next. A hold stands for the outputs of a job
that stay in the worker, and a claim is a reference that keeps one of those outputs alive.

Ctrl-C can interrupt an event at any point. So each event takes effect in a single assignment, to a
job's phase, a stream's epoch or an error. The rest of the state is derived from those, and `repair`
derives it again. That may send a message twice, so the worker ignores one that it has had before.

An event that is refused raises before it changes anything.
"""

from collections import deque
from collections.abc import Iterable
from itertools import count
from typing import Any
from weakref import ref

from ..._vocabulary import messages, now_ms
from ..._vocabulary.errors import (
    REPLACED,
    ClosedError,
    Error,
    InputError,
    JobCancelled,
    JobDropped,
    StateLostError,
    caused_by,
)
from ..._vocabulary.records import Phase, Status
from ..diagnosis.timeline import Recorder
from ..language.states import ReplyState
from ..loops.signals import Signal
from ..values.converter import Converter
from ..values.holding import Watches
from ..values.inputs import Inputs
from . import unpolled
from .limits import Limits
from .states import (
    BEGUN,
    CHECKED,
    CLOSED,
    ENDED,
    FRESH,
    LOST,
    RUNNING,
    SENT,
    UNCHECKED,
    WITHDRAWN,
    Ending,
    Epoch,
    JobPhase,
    JobState,
    ModelState,
    StreamState,
)

_MOST_SENT = 16
"""How many jobs a stream that keeps the newest may have in the worker at once.

They pile up only while the worker is too busy to read its messages and drop the replaced ones.
"""
_OUTCOMES: dict[type, Ending] = {
    JobDropped: "dropped",
    JobCancelled: "cancelled",
    ClosedError: "cancelled",
}
_UNWANTED = JobCancelled("the reply's conversation was reset or dropped")
_RESET = JobCancelled("the stream was reset")


class Ledger:
    def __init__(self, max_pending: int, max_pending_bytes: int, recorder: Recorder) -> None:
        self.outbox: list[messages.Message] = []
        self.wakeups: deque[Signal] = deque()
        self.has_backlog = False
        """Whether the maintenance thread must be woken, to convert inputs or write a model file."""
        self.error: Error | None = None
        """Why the runtime takes no more work."""
        self.device: str | None = None
        self.unused_gpus: list[str] = []
        self.models: dict[int, ModelState] = {}
        self.sent: dict[int, JobState] = {}
        """The jobs that the worker has been sent and has not answered, by number."""
        self.unwatched = 0
        """How many of the sent jobs are not watched, so that the supervisor must read answers.

        A job is watched if the event loop that awaits it also reads the socket.
        """
        self.limits = Limits(max_pending, max_pending_bytes, self.wakeups)
        self.counts: dict[Ending, int] = {"done": 0, "dropped": 0, "cancelled": 0, "failed": 0}
        self.next_number = count(1).__next__
        self._jobs: dict[JobState, None] = {}
        """Every job that has not reached ENDED. The dict serves as an ordered set."""
        self.watches = Watches()
        self._to_review: deque[JobState] = deque()
        """Jobs that may have become ready to send, or unwanted."""
        self._recorder = recorder

    def check(self, model: ModelState | None = None, stream: StreamState | None = None) -> None:
        """Raise a copy of the error that has ended the runtime, the model or the stream, if any."""
        if error := self._ending_error(model, stream.epoch if stream else None):
            raise type(error)(*error.args)

    def post(self, message: messages.Message) -> None:
        self.outbox.append(message)

    # Jobs.

    def submit(self, job: JobState, has_had_its_turn: bool = False) -> None:
        """Take a job that is in no stream. `has_had_its_turn` skips the limits on pending work."""
        self.check(job.model)
        if not has_had_its_turn:
            self.limits.check(job.inputs.nbytes)
        self._admit(job)
        if job.phase is CHECKED:
            self._offer(job)

    def end(self, job: JobState, error: Error) -> bool:
        """End the job with `error`, and say whether it was still pending."""
        if job.phase >= WITHDRAWN or job not in self._jobs:
            return False
        self._withdraw(job, error)
        if job.stream:
            self._advance(job.stream)
        return True

    def cancel(self, job: JobState) -> bool:
        may_have_advanced_state = job.stream and job.stream.routes and job.phase is SENT
        if self.error or may_have_advanced_state:
            return False
        return self.end(job, JobCancelled("the job was cancelled"))

    def on_end(self, job: JobState, callback: Any) -> bool:
        """Add a done-callback. If the job has ended, give True, and the caller must call it."""
        if job.phase < WITHDRAWN:
            job.callbacks += ([callback],)
        return job.phase >= WITHDRAWN

    def answered(self, answer: messages.Ended, value: Any, at_ms: float) -> None:
        """Take the worker's answer to a job. `value` is the unpacked result or the error."""
        job = self.sent[answer.job]
        if job.phase is SENT:
            job.answer, job.ended_ms = answer, at_ms
        self._take_back(job, value)
        if job.stream and job.stream.epoch.unsent:
            self._advance(job.stream)

    def unchecked(self, model: ModelState, converter: Converter) -> list[JobState]:
        """Give the model's jobs whose inputs the maintenance thread has yet to convert.

        Once there are none, the model gets its converter, and callers convert their own inputs.
        """
        jobs = [job for job in self._jobs if job.phase is UNCHECKED and job.model is model]
        if not jobs:
            model.converter, model.has_unchecked = converter, False
        return jobs

    def converted(self, job: JobState, inputs: Inputs) -> None:
        if job.phase is UNCHECKED:
            job.inputs = inputs
            job.phase = CHECKED
            if job.stream:
                self._advance(job.stream)
            else:
                self._offer(job)

    def review(self) -> None:
        """Send the jobs that were waiting for others, and end the replies that nobody wants.

        The connection calls this after each event. It also tells the worker of dropped claims.
        """
        while self._to_review:
            job = self._to_review.popleft()
            if job.phase >= WITHDRAWN or job not in self._jobs:
                continue
            if isinstance(job, ReplyState) and not job.is_wanted:
                self._withdraw(job, _UNWANTED)
            elif job.stream:
                self._advance(job.stream)
            elif job.phase is CHECKED:
                self._offer(job)
        if self.watches.dropped:
            self.watches.report(self.post)

    # Streams.

    def add_stream(self, stream: StreamState) -> None:
        self.check(stream.model)
        stream.model.streams[stream] = None

    def push(self, job: JobState, initial: Inputs | None, taken_in: Epoch | None) -> None:
        """Add a job to its stream. `initial` has the values that the stream's state starts with.

        `taken_in` is the epoch in which the input was captured, if that was before this call. The
        job is refused if the stream has been reset since.
        """
        stream = job.stream
        assert stream is not None
        job.epoch = epoch = stream.epoch
        self.check(job.model, stream)
        if taken_in and taken_in is not epoch:
            raise JobCancelled(*_RESET.args)
        if initial and epoch.phase is not FRESH:
            raise InputError(
                f"{list(stream.routes.values())} come from the stream's state, which only the "
                "first push may set; call reset() to start again"
            )
        if stream.keep == "all" or not epoch.unsent:
            self.limits.check(job.inputs.nbytes)
        if stream.keep == "all":
            unpolled.make_way(stream, self.limits)
        if epoch.phase is FRESH:
            epoch.initial, epoch.phase = initial, BEGUN
        self._admit(job)
        self._file_in_stream(job, epoch)
        self._advance(stream)

    def converted_initial(self, epoch: Epoch, initial: Inputs | None) -> None:
        """Store a stream's converted initial state.

        None means that the values did not fit the model, so a later push may bring others.
        """
        epoch.initial = initial
        if initial is None and epoch.phase is BEGUN:
            epoch.phase = FRESH

    def take(self, stream: StreamState) -> tuple[JobState, Any] | None:
        """The next job for `poll`, with its handle."""
        if result := unpolled.take(stream):
            return result
        self.check(stream.model, stream)
        return None

    def watch(self, stream: StreamState) -> JobState | None:
        """Prepare for a wait on `stream.changed`, and give the pending job to wait for, if any.

        The signal is left set only if `take` would give a result or raise at once.
        """
        epoch = stream.epoch
        stream.changed.is_set = stream.has_result or bool(self._ending_error(stream.model, epoch))
        pending = [*epoch.sent, *epoch.unsent]
        return pending[0 if stream.keep == "all" else -1] if pending else None

    def reset(self, stream: StreamState, following: Epoch | None = None) -> None:
        """Start a new epoch, and cancel the pending jobs of the old one."""
        if (old := stream.epoch).phase is not CLOSED:
            following = following or Epoch(self.next_number())
            if stream.keep == "all":
                following.results = old.results
            stream.epoch = following
            self.post(messages.EndStream(old.number))
            self._end_doomed([*old.sent, *old.unsent])
            if stream.keep == "newest":
                old.results.clear()
            self.wakeups.append(stream.changed)

    def close_stream(self, stream: StreamState) -> None:
        last = Epoch(0)
        last.phase, last.error = CLOSED, ClosedError("the stream is closed")
        self.reset(stream, last)
        stream.model.streams.pop(stream, None)

    # Conversations.

    def submit_reply(self, reply: ReplyState) -> None:
        self.limits.check(reply.inputs.nbytes)
        generate = reply.prepare()
        self._admit(reply)
        if generate and self._may_go(reply):
            self._send_reply(reply, generate)

    def release(self, replies: Iterable[ReplyState], user: ref[object]) -> None:
        """Note that `user`, a reply's handle or a conversation, no longer wants these replies.

        The next `review` cancels those that nobody else wants.
        """
        for reply in replies:
            reply.owners.discard(user)
            reply.forks.discard(user)
            self._to_review.append(reply)

    def drop_cache(self, reply: ReplyState) -> None:
        self.post(messages.DropCache(reply.number))

    # Models.

    def add(self, model: ModelState) -> None:
        self.check()
        self.models[model.load.model] = model
        self._request_load(model)

    def written(self, model: ModelState) -> bool:
        """Note that a model given as bytes has been written to its file.

        Gives True if the worker will load the file, and later remove it. Otherwise the caller must
        remove it.
        """
        model.content = None
        if not model.error:
            self._request_load(model)
        return not model.error

    def awaited(self, model: ModelState) -> None:
        """Tell the worker that a caller waits for the model to be ready.

        Until a caller does, the worker lets planning take only a little time from jobs.
        """
        self.check(model)
        if not model.is_awaited:
            model.is_awaited = True
            self.post(messages.Await(model.load.model))

    def converted_example(self, model: ModelState, example: Inputs) -> None:
        if not model.error:
            model.example = example
            self._send_example(model)

    def retire(self, model: ModelState, error: Error) -> None:
        """Remove a model that was unloaded or has failed, and end its jobs with the error."""
        if model.load.model not in self.models:
            return
        model.error = error = model.error or error
        phase: Phase = "unloaded" if isinstance(error, ClosedError) else "failed"
        model.status = Status(phase, model.status.progress, model.status.spent_ms, error)
        model.content = model.example = None
        self.post(messages.Unload(model.load.model))
        self._end_doomed(self._jobs)
        self.wakeups += model.settled, *(stream.changed for stream in model.streams)
        self.models.pop(model.load.model, None)

    # The worker.

    def hear(self, message: Any) -> None:
        """Act on a message from the worker, other than the answer to a job or a question."""
        model = self.models.get(getattr(message, "model", 0))
        match message:
            case messages.Tokens(number, position, ids):
                if isinstance(reply := self.sent.get(number), ReplyState):
                    reply.hear(position, ids)
                    self.wakeups.append(reply.changed)
            case messages.Started(device, unused_gpus):
                self.device, self.unused_gpus = device, unused_gpus
            case messages.Broken(error):
                self.shut(error)
            case messages.Traced(spans):
                self._recorder.extend(spans)
            case messages.Opened(_, signature, load) if model:
                model.load = load
                model.gives_array = len(signature.outputs) == 1 and not model.load.outputs
                model.signature, self.has_backlog = signature, True
                self._send_example(model)
                self._to_review += self._jobs
            case messages.Planned(_, plan, device) if model:
                model.plan, model.device = plan, device
            case messages.Progress(_, phase, progress, spent_ms, is_planning) if model:
                self._progress(model, Status(phase, progress, spent_ms, None, is_planning))
            case messages.Refused(_, error) if model:
                self.retire(model, error)

    def lose_worker(self, error: Error) -> None:
        """Fail the jobs that a dead worker had, and queue the models and jobs for the next one."""
        streams = [stream for model in self.models.values() for stream in model.streams]
        for stream in streams:
            if stream.routes and stream.epoch.phase is RUNNING:
                self._lose_state(stream, error)
        self._end_doomed(self._jobs)
        self._abandon(error)
        self.outbox.clear()
        for model in self.models.values():
            self._request_load(model)
        for stream in streams:
            self._advance(stream)
        self._to_review += self._jobs

    def shut(self, error: Error) -> None:
        """End every model and job, and refuse all further work with `error`."""
        self.error = error = self.error or error
        for model in list(self.models.values()):
            self.retire(model, error)
        self._abandon(error)
        self.limits.close()

    def repair(self) -> None:
        """Rebuild all state that is derived from phases and errors, after an interrupted event."""
        jobs = list(self._jobs)
        self.sent = {job.number: job for job in jobs if job.request}
        self.unwatched = sum(not job.is_watched for job in self.sent.values())
        self.limits.jobs = sum(job.phase < WITHDRAWN for job in jobs)
        self.limits.bytes = sum(job.inputs.nbytes for job in jobs)
        for job in sorted(jobs, key=lambda job: job.number):
            if job.request and job.phase is CHECKED:
                job.phase = SENT
            if job.request:
                self.post(job.request)
        for job in jobs:
            self._sync_with_phase(job)
        self._end_doomed(jobs)
        for model in list(self.models.values()):
            model.has_unchecked = True
            if model.error:
                self.retire(model, model.error)
            else:
                self._request_load(model)
            for stream in list(model.streams):
                if stream.epoch.phase is BEGUN and not stream.epoch.unsent:
                    stream.epoch.phase = FRESH
                self._advance(stream)
                self.wakeups.append(stream.changed)
        if self.error:
            self.shut(self.error)
        self._to_review += self._jobs
        self.has_backlog = True
        self.limits.offer()

    def _admit(self, job: JobState) -> None:
        initial = job.epoch and job.epoch.initial
        if job.inputs.feeds is not None and not (initial and initial.feeds is None):
            job.phase = CHECKED
        self._jobs[job] = None
        self.limits.jobs += 1
        self.limits.bytes += job.inputs.nbytes
        if job.phase is UNCHECKED and job.model.signature:
            self.has_backlog = job.model.has_unchecked = True

    def _advance(self, stream: StreamState) -> None:
        """Send as many of the stream's unsent jobs as may go now.

        For a stream that keeps the newest, this is the only place where a newer input replaces an
        older one.
        """
        epoch, keeps_all = stream.epoch, stream.keep == "all"
        while epoch.unsent and not self._ending_error(stream.model, epoch):
            job = next(iter(epoch.unsent))
            if not keeps_all and job.is_replaceable and len(epoch.unsent) > 1:
                self._settle(job, REPLACED, ENDED)
            elif job.phase is UNCHECKED or (not keeps_all and len(epoch.sent) >= _MOST_SENT):
                return
            elif not self._may_go(job):
                if job.phase is not ENDED:
                    return
            else:  # Only the worker knows whether the previous job has started.
                last = None if keeps_all else next(reversed(epoch.sent), None)
                self._send_in_stream(
                    job, stream, last.number if last and last.is_replaceable else 0
                )

    def _send_in_stream(self, job: JobState, stream: StreamState, replaces: int) -> None:
        epoch = stream.epoch
        initial = epoch.initial.feeds if epoch.initial else None
        if not epoch.sent:
            stream.pace.started(now_ms())
        copy = job.device_copy = stream.make_device_copy() if stream.make_device_copy else None
        mirror = messages.Mirror(copy.output, copy.buffer) if copy else None
        epoch.phase = RUNNING
        self._send(job, messages.InStream(epoch.number, replaces, stream.routes, initial, mirror))
        epoch.sent[job] = None
        del epoch.unsent[job]

    def _offer(self, job: JobState) -> None:
        """Send a checked job that is in no stream, unless it must wait."""
        if not isinstance(job, ReplyState):
            if self._may_go(job):
                self._send(job, None)
            return
        try:
            if (generate := job.prepare()) and self._may_go(job):
                self._send_reply(job, generate)
        except Error as error:
            self._settle(job, error.with_traceback(None), ENDED)

    def _may_go(self, job: JobState) -> bool:
        """Whether the jobs that make this job's held inputs have all been sent.

        If one has yet to be sent, this job is reviewed again when it is. If one ended without a
        result, this job is ended too.
        """
        initial = job.epoch and job.epoch.initial
        for claim in (*job.inputs.claims, *initial.claims) if initial else job.inputs.claims:
            if error := claim.hold.error:
                if job.stream and initial and claim in initial.claims:
                    self._lose_state(job.stream, error)
                    self._end_doomed(job.stream.epoch.unsent)
                else:
                    self._settle(job, error, ENDED)
                return False
            if claim.hold.outputs is None:
                claim.hold.dependants[job] = None
                return False
        return True

    def _send_reply(self, reply: ReplyState, generate: messages.Generate) -> None:
        self._send(reply, None, generate)
        reply.unlink()

    def _send(
        self,
        job: JobState,
        in_stream: messages.InStream | None,
        generate: messages.Generate | None = None,
    ) -> None:
        feeds, model = job.inputs.feeds, job.model.load.model
        assert feeds is not None
        if self.watches.dropped:  # Free unwanted held tensors first: this job may need the room.
            self.watches.report(self.post)
        job.number = number = self.next_number()
        holding = messages.Holding(job.hold.number, job.model.output_names) if job.hold else None
        job.request = messages.Submit(
            number, model, feeds, job.priority, job.deadline_ms, in_stream, generate, holding
        )
        job.phase = SENT
        self.sent[number] = job
        self.unwatched += not job.is_watched
        self.outbox.append(job.request)
        if holding or job.inputs.claims:
            self._sync_holds(job)

    def _sync_holds(self, job: JobState) -> None:
        """Drop the claims of a job that has been sent or has ended, and update its own hold.

        The jobs that wait to use its outputs are queued for review.
        """
        job.inputs.claims = ()
        if job.inputs.feeds is None:
            job.inputs.kept = None  # The snapshot of unconverted inputs may contain claims too.
        if hold := job.hold:
            if job.phase >= WITHDRAWN and job.outcome != "done":
                hold.error = caused_by(job.value, job.model.load.label)
            if job.request and job.request.hold:
                hold.outputs = job.request.hold.outputs
                if (message := hold.keep_only()).outputs != hold.outputs:
                    self.post(message)
            self._to_review += hold.dependants
            hold.dependants = {}

    def _withdraw(self, job: JobState, error: Error) -> None:
        """End a job for its caller. A sent job stays WITHDRAWN until the worker lets go of it."""
        self._settle(job, error, WITHDRAWN if job.phase is SENT else ENDED)

    def _take_back(self, job: JobState, value: Any) -> None:
        """End a job that the worker has let go of. A withdrawn job keeps its earlier error."""
        if job.phase is SENT:
            self._settle(job, value, ENDED)
        else:
            job.phase = ENDED
            self._sync_with_phase(job)

    def _settle(self, job: JobState, value: Any, phase: JobPhase) -> None:
        """Record the job's result or error, and move the job to `phase`."""
        job.outcome = _OUTCOMES.get(type(value), "failed") if isinstance(value, Error) else "done"
        job.value = value
        job.phase = phase
        self.counts[job.outcome] += 1
        self.limits.jobs -= 1
        if self._recorder.is_on:
            name = f"{job.outcome} job" + (f" of frame {job.frame}" * (job.frame is not None))
            self._recorder.note(f"jobs of {job.model.load.track}", name, job.began_ms, now_ms())
        self._sync_with_phase(job)

    def _sync_with_phase(self, job: JobState) -> None:
        """Bring the rest of the state into line with the job's phase.

        `repair` calls this again, so a second call must do no harm.
        """
        if job.epoch is not None:
            self._file_in_stream(job, job.epoch)
        if job.phase >= SENT and (job.hold or job.inputs.claims or job.inputs.feeds is None):
            self._sync_holds(job)
        if job.phase < WITHDRAWN:
            return
        self.wakeups.append(job)
        job.keeps_alive = None
        if isinstance(job, ReplyState):
            # Review the replies that waited for this one first. They may now wait for the reply
            # ahead of it, which is then still wanted.
            self._to_review += *job.behind, *filter(None, [job.ahead])
            job.leave()
        if job.phase is WITHDRAWN:
            self.post(messages.Cancel(job.number))
        elif job in self._jobs:
            if self.sent.pop(job.number, None):
                self.unwatched -= not job.is_watched
            self.limits.bytes -= job.inputs.nbytes
            del self._jobs[job]
            job.epoch = job.request = None
        self.limits.offer()

    def _file_in_stream(self, job: JobState, epoch: Epoch) -> None:
        """Put the job into those of the epoch's collections that match its phase."""
        stream = job.stream
        assert stream is not None
        if job.phase < SENT:
            epoch.unsent[job] = None
        else:
            epoch.unsent.pop(job, None)
        if job.phase is SENT:
            epoch.sent[job] = None
        if stream.keep == "all" and job.handle:
            unpolled.queue(epoch, job)
            job.handle = None
        if job.phase < WITHDRAWN:
            return
        epoch.sent.pop(job, None)
        if job.outcome == "done" and job.answer:
            epoch.initial = None  # The worker now has a later state than the initial one.
            stream.pace.finished(job.answer.started_ms, job.answer.finished_ms)
        if stream.keep == "all" and not job.is_set:
            unpolled.weigh(stream, job)
        if job.handle and job.outcome in ("done", "failed"):
            unpolled.keep_newest(epoch, job)
        job.handle = None
        if stream.has_result:
            self.wakeups.append(stream.changed)

    def _lose_state(self, stream: StreamState, cause: Error) -> None:
        stream.epoch.phase = LOST
        stream.epoch.error = StateLostError(
            f"the stream's state was lost because {cause}; call reset() to start again"
        )
        self.wakeups.append(stream.changed)

    def _ending_error(self, model: ModelState | None, epoch: Epoch | None) -> Error | None:
        """The error that has ended the runtime, the model or the epoch, if any."""
        return self.error or (model.error if model else None) or (epoch.error if epoch else None)

    def _end_doomed(self, jobs: Iterable[JobState]) -> None:
        """End each of these jobs whose runtime, model or epoch has ended."""
        for job in [job for job in jobs if job.phase < WITHDRAWN]:
            error = self._ending_error(job.model, job.epoch)
            if job.stream and job.epoch is not job.stream.epoch:
                error = error or job.stream.epoch.error or _RESET
            if error:
                self._withdraw(job, error)

    def _abandon(self, error: Error) -> None:
        """End every sent job, because no worker is left to answer."""
        for job in list(self.sent.values()):
            self._take_back(job, error)

    def _request_load(self, model: ModelState) -> None:
        """Ask the worker to load the model, unless its file has yet to be written."""
        if model.content is not None:
            self.has_backlog = True
            return
        self.post(model.load)
        if model.is_awaited:
            self.post(messages.Await(model.load.model))

    def _send_example(self, model: ModelState) -> None:
        if model.example and model.example.feeds is not None:
            self.post(messages.Example(model.load.model, model.example.feeds))

    def _progress(self, model: ModelState, status: Status) -> None:
        phase, model.status = model.status.phase, status
        if phase not in (status.phase, "ready"):
            began_ms, model.phase_began_ms = model.phase_began_ms, now_ms()
            self._recorder.note(model.load.track, phase, began_ms, model.phase_began_ms)
        if status.phase == "ready":
            self.wakeups.append(model.settled)
