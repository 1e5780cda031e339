"""The host's book of jobs and models, which sees to it that every job ends once and is counted.

State changes under `lock`, which is never held across a wait or a large copy. Callbacks run after
it is let go, in `conclude`.
"""

import itertools
import socket
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._transport import board, tensors
from .._transport.channel import Bell, Channel
from .._transport.memory import Arena, release_with
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import (
    ClosedError,
    Error,
    JobCancelled,
    JobDropped,
    UsageError,
)
from .._vocabulary.records import Span, Status
from .inputs import Feeds
from .job import Job, State
from .loops import Loop, Signal, current_task
from .model import Model
from .room import Room

if TYPE_CHECKING:
    from concurrent.futures import Future

_LEASE_MS = 100.0
_WAKES_PER_TURN = 24  # So that a large batch of answers does not hold up the event loop.
_MAX_SPANS = 500_000
_STATES: dict[type, State] = {
    JobDropped: "dropped",
    JobCancelled: "cancelled",
    ClosedError: "cancelled",
}


class Dispatcher:
    def __init__(self, max_pending: int, max_pending_bytes: int, timeline: bool) -> None:
        self.lock = threading.RLock()
        self.arena = Arena()
        memory, self.board_block = self.arena.allocate(board.BYTES)
        self.board = board.Board(memory, self.board_block)
        self.bell = Bell()
        self.next_number = itertools.count(1).__next__
        self.models: dict[int, Model] = {}
        self.sent: dict[int, Job] = {}
        """Jobs that the worker has yet to answer, whose inputs it may be reading."""
        self.counts: Counter[str] = Counter()
        self.submitted = 0
        self.room = Room(self, max_pending, max_pending_bytes)
        self.error: Error | None = None
        """Why the runtime takes no more work."""
        self.device: str | None = None
        self.gl_path: str | None = None
        self.frame: int | None = None
        self.drawer: tuple[int, Any] | None = None
        """The thread and task that last began a frame."""
        self.spans: deque[Span] | None = deque(maxlen=_MAX_SPANS) if timeline else None
        self.keeper_thread = 0
        self.keeper_listens = True
        self.is_flushed = True
        self._signals: deque[Signal] = deque()
        self.reading = threading.Lock()
        self._questions: dict[int, Future[bool]] = {}
        self._unheard = 0

    @property
    def period_ms(self) -> float:
        return self.board.cells[board.PERIOD_MS] if self.frame is not None else 0.0

    def note(self, track: str, name: str, start_ms: float, end_ms: float) -> None:
        if self.spans is not None:
            self.spans.append(Span(track, name, start_ms, end_ms))

    # The connection.

    def connect(self, config: messages.Configure) -> socket.socket:
        """Start a conversation that can be written to at once. Gives the worker's end."""
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, self.arena)
        self._released: deque[messages.Block] = deque()
        self.mail: deque[Any] = deque()
        self._listener: Loop | None = None
        self._lent_ms, self._flush_is_due = -_LEASE_MS, False
        self.post(config)
        for model in self.models.values():
            if model._content is None:
                self.introduce(model)
        return theirs

    def introduce(self, model: Model) -> None:
        self.post(model._load)
        if model._is_awaited:
            self.post(messages.Await(model._load.model))

    def post(self, message: tuple[Any, ...]) -> None:
        self.channel.post(message)

    def tell(self, message: tuple[Any, ...]) -> None:
        with self.lock:
            if not self.error:
                self.channel.post(message)
                self.flush()

    def ask(self, kind: Callable[..., tuple[Any, ...]], *fields: Any) -> "Future[bool]":
        """Send a numbered message. The answer is the worker's `Reply`; False if it has gone."""
        from concurrent.futures import Future  # Slow to import, and only asyncinfer.gl asks.

        question: Future[bool] = Future()
        with self.lock:
            if self.keeper_thread:
                self._questions[number := self.next_number()] = question
                self.tell(kind(number, *fields))
                return question
        question.set_result(False)
        return question

    def abandon_questions(self) -> None:
        while self._questions:
            self._questions.popitem()[1].set_result(False)

    def flush(self) -> None:
        with self.lock:
            self._flush_is_due = False
            if self._released:
                blocks = [self._released.popleft() for _ in range(len(self._released))]
                self.post(messages.Release(blocks))
            was_flushed, self.is_flushed = self.is_flushed, self.channel.flush()
            if was_flushed and not self.is_flushed:
                self.bell.ring()  # The keeper sends the rest.

    def is_lent(self) -> bool:
        """Whether an event loop is reading the answers, which saves each a hop between threads."""
        return not self._unheard and now_ms() - self._lent_ms < _LEASE_MS

    def pump(self, channel: Channel, most: int = sys.maxsize) -> bool:
        """Act on what the worker has said, and say whether it is still there."""
        if not self.reading.acquire(blocking=False):
            return True
        try:
            if channel is not self.channel:
                return False
            mail = self.mail
            if not mail:
                mail += channel.receive()
            ended_ms = now_ms()
            for _ in range(min(most, len(mail))):
                message = mail.popleft()
                if type(message) is messages.Ended:
                    self._end(message, ended_ms)
                else:
                    self._hear(message)
        except EOFError:
            self._lent_ms = -_LEASE_MS
            self.bell.ring()
            return False
        finally:
            self.reading.release()
        self.conclude()
        return True

    def receive_tensor(self, packed: messages.Packed) -> Any:
        """A large result is not copied: the caller borrows the worker's block until it lets go."""
        value = tensors.unpack(packed, self.channel.peer_memory)
        if tensors.is_shared(packed):
            release_with(value, self._released.append, packed[2])
        return value

    # Jobs.

    def submit(self, job: Job, loop: Loop | None) -> None:
        """Take a job in. `loop` is given when its task is about to await it."""
        with self.lock:
            model = job._model
            if self.error or model._error:
                model._check()
            if loop is None and job._stream is None:
                self.room.check(job._size)
            self.submitted += 1
            self.room.jobs += 1
            self.room.bytes += job._size
            job._is_counted = True
            if job._feeds is None:
                model._held[job] = None
                if job._stream is not None:
                    job._stream._admits(job)
            elif loop is not None and self.frame is None and self._listens(loop):
                job._is_heard, self._lent_ms = True, job._copied_ms
                self._send(job)
                # Behind other jobs there is no rush, and a burst of requests can share one write.
                if len(self.sent) == 1:
                    self.flush()
                elif not self._flush_is_due:
                    self._flush_is_due = True
                    loop.soon(self.flush)
                return
            else:
                self._send(job)
            if loop is not None:
                self.before_waiting(job, blocking=False)
        if job._feeds is None and model._reader is not None:
            model._send_held(model._reader)  # It opened while the inputs were being copied.
        self.conclude()

    def release(self, job: Job, feeds: Feeds) -> None:
        """Send a job that was held until its model had been read."""
        with self.lock:
            if job in job._model._held:
                del job._model._held[job]
                job._raw, (job._feeds, job._owners) = None, feeds
                self._send(job)
        self.conclude()

    def withdraw(self, job: Job, error: Error) -> bool:
        if self.error:
            return False  # Everything has ended, or this is a forked child.
        with self.lock:
            withdrawn = self.settle(job, error)
        self.conclude()
        return withdrawn

    def settle(self, job: Job, outcome: Any) -> bool:
        """End a job with its result or an error, unless it has ended already."""
        if job._state != "pending" or not job._is_counted:
            return False
        state = _STATES.get(type(outcome), "failed") if isinstance(outcome, Error) else "done"
        job._value, job._raw = outcome, None
        job._state = state
        self.counts[state] += 1
        self.room.jobs -= 1
        self._signals.append(job)
        if self.spans is not None:
            name = f"{state} job" + (f" of frame {job.frame}" if job.frame is not None else "")
            self.note(f"jobs of {job._model._load.track}", name, job._began_ms, now_ms())
        if job._number in self.sent:
            self.post(messages.Cancel(job._number))
        else:
            self.room.bytes -= job._size
            if not job._number:
                job._model._held.pop(job, None)
        if job._stream is not None:
            job._stream._on_end(job)
        self.room.offer()
        return True

    def before_waiting(self, job: Job, *, blocking: bool) -> None:
        if self.error and job._state == "pending":
            job._model._check()
        if blocking:
            self.refuse_on_keeper()
        thread, task = self.drawer or (None, None)
        if thread == threading.get_ident() and (blocking or task is current_task()):
            job._is_hurried = True
            self.tell(messages.Hurry(job._number))

    def after_waiting(self, job: Job) -> None:
        """However a wait ended, frames count again."""
        if job._is_hurried:
            job._is_hurried = False
            self.tell(messages.Hurry(None))

    def refuse_on_keeper(self) -> None:
        if threading.get_ident() == self.keeper_thread:
            raise UsageError("a done-callback cannot wait, since its thread is what ends waits")

    def signal(self, signal: Signal) -> None:
        self._signals.append(signal)

    def conclude(self) -> None:
        """Send what was posted, and wake whoever waits for what has happened."""
        if self.channel.has_posted() and not self.error:
            self.flush()
        while self._signals and not self.lock._is_owned():  # type: ignore[attr-defined]
            try:
                signal = self._signals.popleft()
            except IndexError:
                return
            signal._announce()

    def _listens(self, loop: Loop) -> bool:
        if self._listener is not loop and not self.sent:
            channel = self.channel

            def on_readable() -> bool:
                return self._listener is loop and self.pump(channel, _WAKES_PER_TURN)

            if loop.watch(channel.socket, on_readable, self.mail):
                self._listener = loop
        return self._listener is loop

    def _send(self, job: Job) -> None:
        stream, mirror = job._stream, None
        if stream is not None:
            if not stream._admits(job):
                return
            mirror = job._mirror and (job._mirror.output, job._mirror.buffer)
        assert job._feeds is not None
        job._number = number = self.next_number()
        self.sent[number] = job
        self.channel.post(
            messages.Submit(
                number,
                job._model._load.model,
                job._feeds,
                job._priority,
                job._deadline_ms,
                stream._number if stream else 0,
                mirror,
            )
        )
        if not job._is_heard:
            self._unheard += 1
            if not self.keeper_listens:
                self.bell.ring()

    def _end(self, message: messages.Ended, ended_ms: float) -> None:
        with self.lock:
            job = self.sent.pop(message.job, None)
            if job is None:
                return
            self._unheard -= not job._is_heard
            result = message.result
            outcome = job._model._unpack(result) if type(result) is dict else result
            if job._state == "pending":
                job._times, job._ended_ms = message.timing, ended_ms
                self.settle(job, outcome)
            else:
                self.room.bytes -= job._size
                self.room.offer()
            if (stream := job._stream) and stream._held and stream._held._feeds is not None:
                self._send(stream._held)

    # Models.

    def add(self, model: Model) -> None:
        with self.lock:
            model._check()
            self.models[model._load.model] = model
            if model._content is None:
                self.introduce(model)
            self._lent_ms = -_LEASE_MS
        self.bell.ring()  # The keeper sends it, or first writes the model's bytes to a file.

    def retire(self, model: Model, error: Error) -> None:
        if self.error:
            return
        with self.lock:
            if self.models.pop(model._load.model, None):
                self._retire(model, error)
                self.post(messages.Unload(model._load.model))
        self.conclude()

    def lose_worker(self, error: Error) -> None:
        """Fail what the worker held. Call under the lock, then `connect` or `shut`."""
        for model in self.models.values():
            for stream in model._streams.values():
                stream._lose_state(error)
                if stream._held and stream._held not in model._held:
                    self.settle(stream._held, error)
        sent, self.sent, self._unheard = self.sent, {}, 0
        for job in sent.values():
            if not self.settle(job, error):
                self.room.bytes -= job._size
        self.room.offer()

    def shut(self, error: Error) -> None:
        with self.lock:
            if not self.error:
                self.error = error
                for model in self.models.values():
                    self._retire(model, error)
                self.models.clear()
                self.lose_worker(error)
        self.bell.ring()
        self.conclude()

    def _retire(self, model: Model, error: Error) -> None:
        model._error = error
        closed = isinstance(error, ClosedError)
        status = model._status
        model._status = Status(
            "unloaded" if closed else "failed", status.progress, status.spent_ms, error
        )
        model._content = model._example = model._example_feeds = None
        held = [stream._held for stream in model._streams.values() if stream._held]
        for job in [*model._held, *held, *(j for j in self.sent.values() if j._model is model)]:
            self.settle(job, error)
        for stream in model._streams.values():
            self.signal(stream._changed)
            self.post(messages.EndStream(stream._number))
        self.signal(model._settled)

    def _hear(self, message: Any) -> None:
        model = self.models.get(getattr(message, "model", 0))
        match message:
            case messages.Started(device):
                self.device = device
            case messages.Broken(error):
                self.shut(error)
            case messages.Reply(number, succeeded) if question := self._questions.pop(number, None):
                question.set_result(succeeded)
            case messages.Traced(spans) if self.spans is not None:
                self.spans.extend(spans)
            case messages.Opened(_, signature, folder) if model:
                model._open(signature, folder)
            case messages.Planned(_, plan) if model:
                model._plan = plan
            case messages.Progress(_, phase, progress, spent_ms, is_planning) if model:
                model._progress(Status(phase, progress, spent_ms, None, is_planning))
            case messages.Refused(_, error) if model:
                self.retire(model, error)
