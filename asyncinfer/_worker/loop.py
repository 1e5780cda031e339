"""The worker's loop: read messages, ask the scheduler, run what it grants.

A thread cannot raise its priority again, and ORT's pools inherit the priority of the thread that
made them. So there are two lanes, one normal and one polite, and the loop moves to whichever the
next grant needs. A third thread, the steward, reads the mail while a run takes long.

One lock guards everything. It is let go only to compute and to wait.
"""

import math
import os
import queue
import select
import shutil
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from .._devices import Device
from .._planning.cache import Cache
from .._scheduling import Form, Grant, Scheduler, Wait
from .._transport import board, system, tensors
from .._transport.channel import Bell, Channel
from .._transport.memory import Arena
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import ClosedError, Error
from .._vocabulary.limits import QUICK_MS
from .._vocabulary.plan import Shapes
from .jobs import Jobs, Outcome
from .loader import Loader
from .models import EntryGone, Model
from .placement import Placement
from .planner_process import PlannerProcess
from .runs import Run
from .tracer import Tracer

_TICK_S = 0.05
_QUIET_MS = 1000.0


class Worker:
    def __init__(
        self, channel: Channel, arena: Arena, device: Device, config: messages.Configure
    ) -> None:
        assert config.threads
        self.cache = Cache(config, device.hardware, config.threads)
        self.planner = PlannerProcess(config, self._pace_planner)
        self._channel, self._arena, self._device, self._config = channel, arena, device, config
        self._threads = config.threads
        self._board = board.Board(channel.peer_memory[config.board[0]], config.board)
        self._scheduler = Scheduler(
            fps=config.fps,
            budget_ms=config.budget_ms,
            cores=system.usable_cores(),
            on_gpu=device.is_gpu,
        )
        self._jobs = Jobs(channel, arena, self._scheduler)
        self._lock = threading.Lock()
        self._turns = {polite: threading.Condition(self._lock) for polite in (False, True)}
        self._polite = False
        self._under_way: Grant | None = None
        self._is_regretted = False
        self._placement = Placement()
        self._polls, self._poll_until_ms = system.usable_cores() > 1, 0.0
        self._forgotten: list[messages.Forget] = []
        self._grant: Grant | None = None
        self._bell = Bell()
        self._duties: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._busy_ms = now_ms()
        self._tracer = Tracer() if config.timeline else None

    def serve(self, early: list[Any]) -> NoReturn:
        with self._lock:
            self.tell(messages.Started(self._device.name))
            self._handle(early)
        for duty in (self._steward, lambda: self._lane(polite=True)):
            threading.Thread(target=self._guarded, args=[duty], daemon=True).start()
        self._guarded(lambda: self._lane(polite=False))

    # What loaders call.

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock:
            yield
            self._channel.flush()
        self._bell.ring()

    def start_thread(self, duty: Callable[[], None]) -> None:
        # A thread inherits its maker's priority, so the polite lane must not be the maker.
        self._duties.put(duty)

    def tell(self, message: tuple[Any, ...]) -> None:
        self._channel.post(message)

    def changed(self, model: Model, *, unplannable: Shapes | None = None) -> None:
        self._scheduler.chore_ended()
        if not model.is_unloaded:
            self._jobs.model_changed(model, unplannable)

    def refuse(self, model: Model, error: Error) -> None:
        self.tell(messages.Refused(model.load.model, error))
        self._unload(model.load.model, error)

    def warm(self, model: Model, feeds: dict[str, Any], then: Callable[[], None]) -> None:
        if not model.is_unloaded:
            self._jobs.warm(model, feeds, then)

    # The loop.

    def _lane(self, polite: bool) -> None:
        if polite:
            system.lower_thread(idle=True)
            self._placement.adopt_lane(threading.get_native_id())
        with self._lock:
            while True:
                while self._polite is not polite:
                    self._turns[polite].wait()
                if self._grant is None:
                    self._decide()
                elif self._grant.polite is polite:
                    grant, self._grant = self._grant, None
                    self._run(grant)
                else:
                    self._switch_lane()

    def _switch_lane(self) -> None:
        self._polite = not self._polite
        self._turns[self._polite].notify()

    def _decide(self) -> None:
        self._channel.flush()
        self._handle(self._channel.receive())
        if self._forgotten:
            self._forget()
        now = now_ms()
        self._jobs.drop_hopeless(now)
        decision = self._scheduler.decide(now)
        if isinstance(decision, Wait):
            self._wait(now, decision.until_ms, self._channel.flush())
            return
        run = decision.task
        assert isinstance(run, Run)
        if run.values is not None or self._jobs.is_ready_for(run, decision.form is Form.WHOLE):
            self._grant, self._jobs.running = decision, run
            if run.values is None:
                run.values = {}

    def _wait(self, now: float, until_ms: float, flushed: bool) -> None:
        if self._polite and not self._scheduler.frames.is_running(now):
            self._switch_lane()  # On a busy machine the polite lane would be slow to wake.
            return
        if now < self._poll_until_ms:
            return
        is_held = until_ms < math.inf
        if self._polite or self._jobs:
            until_ms = min(until_ms, now + 250)
        sock = self._channel.socket
        timeout_s = None if until_ms == math.inf else max(0.0, until_ms - now) / 1000
        self._lock.release()
        try:
            ready = select.select(
                [sock, self._bell.socket], [] if flushed else [sock], [], timeout_s
            )
        finally:
            self._lock.acquire()
        if self._bell.socket in ready[0]:
            self._bell.silence()
        if is_held:
            woke = now_ms()
            self._jobs.gap_wait_ms += woke - now
            if self._tracer:
                self._tracer.waited(now, woke)

    def _run(self, grant: Grant) -> None:
        run, device = grant.task, self._device
        assert isinstance(run, Run)
        is_last = run.next + grant.slices == len(run.costs)
        self._under_way, self._is_regretted = grant, False
        self._busy_ms = started = now_ms()
        outcome: Outcome | None = None
        took_ms, computed = None, 0.0
        self._lock.release()
        try:
            if grant.polite:
                self._place(started)
            if not run.next:
                run.started_ms, run.values = started, run.feeds(self._channel.peer_memory, device)
            took_ms = run.advance(grant, device, self._arena, self._placement)
            computed = now_ms()
            if is_last:
                outcome = self._jobs.complete(run)
        except Exception as error:
            outcome = error
        ended = now_ms()
        self._lock.acquire()
        self._jobs.running, self._under_way, device.run_options.terminate = None, None, False
        computed = computed or ended
        if self._tracer:
            self._tracer.ran(grant, started, computed, took_ms)
            if type(outcome) is list:
                self._tracer.copied(computed, ended)
            if outcome is not None:
                self._send_spans()
        self._count(run, grant, ended - started if took_ms is None else took_ms)
        self._take_marks()
        self._scheduler.finished(grant, None if isinstance(outcome, Exception) else took_ms)
        self._conclude(run, outcome, computed, ended)

    def _send_spans(self) -> None:
        if self._tracer and (spans := self._tracer.take()):
            self.tell(messages.Traced(spans))
            self._channel.flush()

    def _place(self, now: float) -> None:
        host_core = int(self._board.cells[board.HOST_CORE])
        self._placement.settle(host_core, loose=self._scheduler.crowding.holds(now))

    def _count(self, run: Run, grant: Grant, took_ms: float) -> None:
        run.compute_ms += took_ms
        cells, device = self._board.cells, self._device
        cells[board.SLICES] += 1 if grant.form is Form.WHOLE else grant.slices
        cells[board.COMPUTE_MS] += took_ms
        cells[board.HOST_COPIES] += device.host_copies
        device.host_copies = 0

    def _conclude(self, run: Run, outcome: Outcome | None, computed: float, ended: float) -> None:
        """End the run, start it again, or leave it to go on."""
        if self._is_regretted and isinstance(outcome, Exception):
            outcome, run.may_run_whole = None, False
        if outcome is None and (run.model.is_unloaded or len(run.cancelled) == len(run.jobs)):
            outcome = ClosedError("the job was cancelled")
        if isinstance(outcome, EntryGone) and not run.model.is_unloaded:
            self._jobs.restart(run)
        elif outcome is not None:
            self._jobs.end(run, outcome, ended - computed)
            was_quick = ended - run.started_ms < QUICK_MS
            if was_quick and self._polls and not self._scheduler.frames.count:
                self._poll_until_ms = ended + QUICK_MS

    def _take_marks(self) -> None:
        if self._board.has_marks():
            for mark in self._board.take_marks():
                self._scheduler.mark(*mark)
            self._scheduler.gpu_tail_ms = self._board.cells[board.GPU_TAIL_MS]

    def _handle(self, mail: list[Any]) -> None:
        self._take_marks()  # They may be older than the mail, but never the other way round.
        jobs = self._jobs
        for message in mail:
            match message:
                case messages.Submit():
                    jobs.submit(message)
                case messages.Release(blocks):
                    for block in blocks:
                        self._arena.free(block)
                case messages.Cancel(job):
                    if jobs.cancel(job):
                        self._device.abort()
                case messages.Hurry(job):
                    jobs.hurry(job)
                case messages.SetState():
                    jobs.set_state(message)
                case messages.EndStream(stream):
                    jobs.end_stream(stream)
                case messages.Load(model=number):
                    jobs.loaders[number] = Loader(Model(message, self._device, self._threads), self)
                    jobs.loaders[number].open()
                case messages.Example(number, feeds) if number in jobs.loaders:
                    memory = self._channel.peer_memory
                    example = {name: tensors.unpack(value, memory) for name, value in feeds.items()}
                    jobs.loaders[number].give_example(example)
                case messages.Unload(number):
                    self._unload(number, ClosedError("the model was unloaded"))
                case messages.Forget():
                    self._forgotten.append(message)
                case messages.Echo(number, source, target):
                    self.tell(messages.Reply(number, self._device.echo(source, target)))
        jobs.reprice_batches()

    def _forget(self) -> None:
        """Let go of the host's CUDA memory, once no job points into it."""
        for message in list(self._forgotten):
            if self._jobs.device_buffers().isdisjoint(message.buffers):
                for buffer in message.buffers:
                    self._device.forget(buffer)
                self._forgotten.remove(message)
                self.tell(messages.Reply(message.number, True))

    def _unload(self, number: int, error: Error) -> None:
        loader = self._jobs.loaders.get(number)
        if loader is None:
            return
        if self._jobs.unload(loader.model, error):
            self._device.abort()
        if os.path.dirname(path := loader.model.load.path) == self._config.scratch_dir:
            with suppress(OSError):
                os.remove(path)  # It was given as bytes.

    def _pace_planner(self) -> tuple[bool, bool]:
        with self._lock:
            self._take_marks()
            now = now_ms()
            return self._scheduler.chore_may_run(now), self._scheduler.frames.is_running(now)

    # The steward.

    def _steward(self) -> None:
        cells, frames = self._board.cells, self._scheduler.frames
        while os.getppid() == self._config.host_pid:
            with suppress(queue.Empty):
                threading.Thread(target=self._duties.get(timeout=_TICK_S), daemon=True).start()
            # A kernel that ignores the order to stop is a hang, which the host deals with.
            cells[board.HEARTBEAT] += not self._device.run_options.terminate
            self.planner.stop_if_idle()
            self._arena.trim()
            with self._lock:
                now = now_ms()
                if self._jobs.running and now - self._busy_ms > 1000 * _TICK_S:
                    self._handle(self._channel.receive())
                    self._channel.flush()
                    self._reconsider(now)
                self._take_marks()
                self._send_spans()
                cells[board.MODE] = board.MODES.index(self._scheduler.mode(now))
                cells[board.PERIOD_MS], cells[board.LATE_FRAMES] = (
                    frames.period_ms,
                    frames.late_count,
                )
                if not self._jobs and now - max(self._busy_ms, frames.marked_ms) > _QUIET_MS:
                    for loader in self._jobs.loaders.values():
                        loader.retime()

    def _reconsider(self, now: float) -> None:
        grant, run = self._under_way, self._jobs.running
        if grant is None or run is None:
            return
        is_regretted = self._scheduler.watch(grant, self._busy_ms, now)
        if self._scheduler.crowding.holds(now):
            self._place(now)
        if is_regretted and run.program and not run.program.plan.reason:
            self._is_regretted = True
            self._device.abort()

    def _guarded(self, duty: Callable[[], None]) -> NoReturn:
        """Whichever thread ends takes the process with it, and leaves nothing behind."""
        status = 0
        try:
            duty()
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
            status = 1
        try:
            self.planner.stop()
            self.cache.sweep()
            shutil.rmtree(self._config.scratch_dir, ignore_errors=True)
        finally:
            os._exit(status)
