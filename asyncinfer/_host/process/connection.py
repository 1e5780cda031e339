"""The host's link to the worker: the socket, and the lock around the ledger.

The ledger is the state machine that records every model, stream and job. A call to one of its
methods is an event, and goes through `Connection.apply`, which then sends the messages and wakes
the waiters. The lock is never held across a wait or a large copy.

The supervisor thread normally reads the worker's answers. But an event loop that awaits a job may
read the socket itself, which saves a hop between threads. Such a job is called watched. While every
sent job is watched, the supervisor leaves the reading to the loop.
"""

import functools
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from ..._transport import counters, system
from ..._transport.channel import Bell, Channel
from ..._transport.locks import RealLock
from ..._transport.memory import Arena
from ..._vocabulary import messages, now_ms
from ..._vocabulary.errors import Error, UsageError
from ..diagnosis.lateness import Lateness
from ..diagnosis.timeline import Recorder
from ..loops.callbacks import Callbacks
from ..loops.signals import Loop, current_task
from ..state.ledger import Ledger
from ..state.states import SENT, WITHDRAWN, JobState
from ..values import results
from ..values.holding import Claim, Hold

if TYPE_CHECKING:
    from concurrent.futures import Future


_LEASE_MS = 100.0
"""How long after a watched job is submitted the supervisor may leave the reading to its loop."""
# Read only this many messages at a time, so that a burst holds up neither a loop nor the lock.
_ANSWERS_PER_TURN = 24
_LONG_CALL_MS = 1.0
"""A call that holds the render thread for longer than this is recorded for `explain`."""


class Connection:
    channel: Channel
    config: messages.Configure

    def __init__(
        self, max_pending: int, max_pending_bytes: int, timeline: bool, fps: float | None
    ) -> None:
        self.recorder = Recorder(timeline)
        self.ledger = Ledger(max_pending, max_pending_bytes, self.recorder)
        self.arena = Arena()
        memory, self.counters_block = self.arena.allocate(counters.BYTES)
        self.counters = counters.Counters(memory, self.counters_block)
        self.lateness = Lateness(self.counters, fps)
        self.long_calls: deque[tuple[float, float]] = deque(maxlen=1024)
        """When the render thread began and ended each wait for a job, or long copy of an input."""
        self.bell = Bell()
        """Wakes the supervisor."""
        self.callbacks = Callbacks()
        self.tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """Work for the maintenance thread. None only wakes it. Finalisers may safely put here."""
        self.frame: int | None = None
        self.drawer: tuple[int, Any] | None = None
        """The thread and task that last began a frame."""
        self.gl_path: str | None = None
        self.is_flushed = self.is_supervised = True
        self.is_forked = False
        self.lock = RealLock()
        self._is_applying = self._needs_repair = self._flush_is_due = False
        self._deferred: deque[tuple[Any, ...]] = deque()
        self._questions: dict[int, Future[bool]] | None = {}

    @property
    def period_ms(self) -> float:
        return self.counters.cells[counters.PERIOD_MS] if self.frame is not None else 0.0

    def note_call(self, began_ms: float, ended_ms: float) -> None:
        """Remember a call that held up the render thread, so that `explain` can blame it."""
        is_drawing = self.drawer and self.drawer[0] == threading.get_ident()
        if is_drawing and ended_ms > began_ms + _LONG_CALL_MS:
            self.long_calls.append((began_ms, ended_ms))

    def apply[T](self, event: Callable[..., T], *arguments: Any) -> T:
        """Call one of the ledger's methods under the lock, then send messages and wake waiters.

        A signal handler or a finaliser may call this in the middle of another event on the same
        thread. The nested event is then run after the outer one, and the nested call gives None.
        """
        with self.lock:
            if self._is_applying:
                self._deferred.append((event, *arguments))
                return cast(T, None)
            try:
                self._is_applying = True
                if self._needs_repair:
                    self.ledger.repair()
                self._needs_repair = True
                try:
                    result = event(*arguments)
                except Error:
                    self._conclude()
                    raise
                self._conclude()
            finally:
                self._is_applying = False
                if self._needs_repair or self._deferred:
                    # The next event repairs the ledger and runs the deferred ones. Wake the
                    # supervisor, so that there is sure to be a next event.
                    self.bell.ring()
            while self._deferred:
                with suppress(Error):
                    self.apply(*self._deferred.popleft())
            return result

    @property
    def is_held_here(self) -> bool:
        """Whether this thread is in the middle of an event, as a signal handler may be.

        If so it holds the lock, and must not wait for a thread that needs the lock.
        """
        with self.lock:
            return self._is_applying

    def tell(self, message: messages.Message) -> None:
        self.apply(self.ledger.post, message)

    def new_hold(self) -> Hold:
        """Make the record of one job's outputs that are to stay in the worker."""
        return Hold(self.ledger.next_number(), self.arena)

    def claim(self, hold: Hold, name: str | None) -> Claim:
        """Make a claim: a reference that keeps one output of `hold` alive in the worker."""
        review = functools.partial(self.apply, self.ledger.review)
        return self.ledger.watches.claim(hold, name, functools.partial(self.tasks.put, review))

    def submit_and_watch(self, job: JobState, loop: Loop) -> None:
        """Submit a job that a task will await. If possible, its loop will read the answer."""
        self.apply(self._submit_and_watch, job, loop)
        if self.drawer:
            self.before_waiting(job, blocking=False)

    def before_waiting(self, job: JobState, *, blocking: bool) -> None:
        """If this wait stops the drawing, tell the worker that it has no frames to protect."""
        if self.is_forked and job.phase < WITHDRAWN:
            self.ledger.check()
        thread, task = self.drawer or (None, None)
        if thread == threading.get_ident() and (blocking or task is current_task()):
            job.hurried_ms = now_ms()
            self.tell(messages.Hurry(job.number))

    def after_waiting(self, job: JobState) -> None:
        """Undo `before_waiting`. Call this however the wait ended."""
        if job.hurried_ms:
            self.long_calls.append((job.hurried_ms, now_ms()))
            job.hurried_ms = 0.0
            self.tell(messages.Hurry(None))

    def ask(self, kind: Callable[..., tuple[Any, ...]], *fields: Any) -> Future[bool]:
        """Send the worker a numbered question, and give a future for its answer.

        The future's result says whether the worker succeeded. It is False if the worker has gone.
        """
        from concurrent.futures import Future  # Slow to import, and only asyncinfer.gl asks.

        question: Future[bool] = Future()
        with self.lock:
            if self._questions is None:
                question.set_result(False)
            else:
                self._questions[number := self.ledger.next_number()] = question
                self.tell(kind(number, *fields))
        return question

    def read(self) -> bool:
        """Handle a few of the worker's messages. Gives False once the worker has hung up."""
        return self.apply(self._read)

    # The supervisor calls these.

    def connect(self, config: messages.Configure, loss: Error | None = None) -> socket.socket:
        """Make the socket pair for a new worker, and give the worker's end.

        Messages can be sent at once, before the worker has started. `loss` is the error that ended
        the previous worker, if there was one.
        """
        ours, theirs = system.socket_pair()

        def replace() -> None:
            if loss:
                self.channel.socket.close()
                self.ledger.lose_worker(loss)
                self._abandon_questions({})
            self.config = config
            self.ledger.outbox.insert(0, config)
            self.channel = Channel(ours, self.arena, self.ledger.outbox)
            self._released: deque[messages.Block] = deque()
            self._watcher: Loop | None = None
            self._last_watched_ms, self._flush_is_due = -_LEASE_MS, False

        self.apply(replace)
        return theirs

    def supervise(self) -> bool:
        """Send any queued messages, and say whether the supervisor should read the socket."""

        def decide() -> bool:
            self._flush_is_due = False
            loop_reads = not self.ledger.unwatched and now_ms() - self._last_watched_ms < _LEASE_MS
            self.is_supervised = not loop_reads
            return self.is_supervised

        return self.apply(decide)

    def close(self) -> None:
        with self.lock:
            self.channel.socket.close()
            self._abandon_questions(None)
        self.channel.peer_memory.clear()
        self.arena.close()

    def disown(self) -> None:
        """Make this connection refuse all work. A forked child calls this on its inherited copy."""
        self.lock = RealLock()  # The thread that held the old lock may not exist in the child.
        self.lateness = Lateness(self.counters, self.config.fps)  # It has a lock too.
        self._is_applying = self._needs_repair = False
        self.is_forked, self._questions = True, None
        self.ledger.error = UsageError(
            "this runtime belongs to the process that forked this one; make a new Runtime here. "
            "In a server, make it after the fork: with gunicorn, leave out --preload"
        )

    def _conclude(self) -> None:
        """Finish an event: send its messages, wake its waiters and queue its done-callbacks."""
        ledger = self.ledger
        ledger.review()
        if ledger.error:
            ledger.outbox.clear()
        elif not self._flush_is_due and (ledger.outbox or self._released or not self.is_flushed):
            self._flush()
        while ledger.wakeups:
            signal = ledger.wakeups[0]
            signal.set()
            if type(signal) is JobState and signal.callbacks:
                self.callbacks.post(signal.callbacks)
                signal.callbacks = ()
                self.bell.ring()
            ledger.wakeups.popleft()
        if ledger.has_backlog:
            self.tasks.put(None)
            ledger.has_backlog = False
        if ledger.unwatched and not self.is_supervised:
            self.bell.ring()
        self._needs_repair = False

    def _flush(self) -> None:
        if released := self._released:
            self.ledger.post(messages.Release([released.popleft() for _ in range(len(released))]))
        was_flushed, self.is_flushed = self.is_flushed, self.channel.flush()
        if was_flushed and not self.is_flushed:
            self.bell.ring()  # The supervisor sends the rest.

    def _submit_and_watch(self, job: JobState, loop: Loop) -> None:
        ledger = self.ledger
        if self.frame is None and job.inputs.feeds is not None and self._is_watching(loop):
            job.is_watched, self._last_watched_ms = True, job.copied_ms
            # The worker is busy with other jobs, so this one need not be sent at once. Put off the
            # write until the loop's other tasks have run, so that a burst of jobs shares one write.
            if ledger.sent and not ledger.unwatched and not self._flush_is_due:
                loop.soon(functools.partial(self.apply, self._allow_flush))
                self._flush_is_due = True
        ledger.submit(job, True)

    def _allow_flush(self) -> None:
        self._flush_is_due = False

    def _is_watching(self, loop: Loop) -> bool:
        """Whether `loop` reads the socket. If the worker has no jobs, first try to set that up."""
        if self._watcher is not loop and not self.ledger.sent and not self.ledger.error:
            channel = self.channel

            def on_readable() -> bool:
                return self._watcher is loop and channel is self.channel and self.read()

            if loop.watch(channel.socket, on_readable, channel.mail):
                self._watcher = loop
        return self._watcher is loop

    def _read(self) -> bool:
        channel, mail = self.channel, self.channel.mail
        try:
            if not mail:
                channel.read()
        except EOFError:
            self._last_watched_ms = -_LEASE_MS
            self.bell.ring()
            return False
        for _ in range(min(_ANSWERS_PER_TURN, len(mail))):
            # Remove the message only once it is handled, so that Ctrl-C cannot lose it.
            message = mail[0]
            if type(message) is messages.Ended:
                if self._is_put_off(message):
                    self.tasks.put(functools.partial(self._decode, message, channel))
                else:
                    self._answer(message, results.unpack(message, channel.peer_memory))
            elif type(message) is not messages.Replied:
                self.ledger.hear(message)
            elif self._questions and (question := self._questions.pop(message.number, None)):
                self.tasks.put(functools.partial(question.set_result, message.succeeded))
            mail.popleft()
        return True

    def _is_put_off(self, message: messages.Ended) -> bool:
        """Whether to leave this answer to the maintenance thread to unpack.

        That is so for a bulky answer, and for the answers behind it in the same stream, which must
        stay in order.
        """
        sent = self.ledger.sent
        stream = job.stream if (job := sent.get(message.job)) else None
        is_put_off = results.is_bulky(message) or (stream is not None and stream.put_off in sent)
        if is_put_off and stream:
            stream.put_off = message.job
        return is_put_off

    def _decode(self, message: messages.Ended, channel: Channel) -> None:
        if message.job in self.ledger.sent:
            self.apply(self._answer, message, results.unpack(message, channel.peer_memory))

    def _answer(self, message: messages.Ended, unpacked: results.Unpacked) -> None:
        if job := self.ledger.sent.get(message.job):
            value, borrowed = unpacked
            if job.phase is SENT and job.model.gives_array and not (message.error or job.hold):
                (value,) = value.values()
            self.ledger.answered(message, value, now_ms())
            # This comes last because an interrupted answer is handled again, and its memory must
            # not be given back to the worker twice.
            if borrowed:
                results.give_back_later(borrowed, self._released.append)

    def _abandon_questions(self, following: dict[int, Future[bool]] | None) -> None:
        """Answer every open question with False.

        If `following` is None, later ones get False too.
        """
        questions, self._questions = self._questions or {}, following
        for question in questions.values():
            self.tasks.put(functools.partial(question.set_result, False))
