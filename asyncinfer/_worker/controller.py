"""The controller: the one thread that owns the worker's state.

Each turn of its loop reads the host's frame marks and messages (the mail), takes in the results of
other threads, and starts the runs that the scheduling policy allows. A run is one queued pass
through a model.

Slow work goes to other threads, such as the lanes, which run the models. The controller has normal
priority, so it sees an urgent job, a cancellation or a frame at once, whatever is running.
"""

import functools
import os
import select
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .._devices import Device
from .._devices.device import explain
from .._devices.hardware import gpu_makers
from .._planning.cache import Cache
from .._scheduling import CpuPolicy, Crowding, GpuPolicy, Mark, Policy, TaskPhase
from .._scheduling.cpu import RESERVED_RUNS
from .._transport import counters, system, tensors, threads
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import ClosedError, Error, InferenceError, ModelError
from .._vocabulary.limits import QUICK_MS
from .._vocabulary.machine import Machine
from .activity import Activity
from .answers import Answers
from .cores import Cores
from .executors import Executors, Inbox
from .holds import Holds
from .jobs import Jobs
from .lanes import GpuLane
from .language.chat.prompter import Prompter
from .language.conversations import Conversations
from .launcher import Lanes, Launcher
from .loader import Loader
from .models import LoadedModel
from .planner_process import Child, PlannerClient
from .runs import TOO_LATE, Run, Runs
from .sessions import EntryGone, Key, SessionStore
from .tracer import Tracer
from .transfers import Transfers
from .trimming import Trimming
from .usage import Meter
from .work import WarmUp

_TICK_MS = 50.0
_MEASURE_MS = 95.0
_MEMORY_CHECK_MS = 1000.0


class Controller:
    def __init__(
        self,
        channel: Channel,
        arena: Arena,
        device: Device,
        config: messages.Configure,
        machine: Machine,
        thread_allowance: int,
        planner: Child | None,
    ) -> None:
        assert config.threads
        self._channel, self._arena, self._inbox = channel, arena, Inbox()
        self.config, self.device = config, device
        self.cache = Cache(config, device.hardware)
        self.planner = PlannerClient(config, self._inbox, planner)
        self.files = Executors(self._inbox, 2)
        self._counters = counters.Counters(
            channel.peer_memory[config.counters.segment], config.counters
        )
        self._tracer = Tracer(config.timeline)
        self._loaders: dict[int, Loader] = {}

        # Each run under way takes a thread. Allow only a few, because most of the worker's thread
        # allowance is needed for the thread pools of the ORT sessions.
        most_runs = max(2, min(max(8, machine.usable), thread_allowance // 32))
        inbox, size = self._inbox, most_runs + RESERVED_RUNS
        self._lanes = lanes = Lanes(
            short=Executors(inbox, size, lambda: threads.set_preempting(True)),
            normal=Executors(inbox, size, threads.give_way),
            idle=Executors(inbox, size, lambda: threads.lower(idle=True)),
            gpu=GpuLane(inbox, device),
        )
        self._cores: Cores | None = None
        if device.is_gpu:
            policy: Policy = GpuPolicy(device.in_flight, config.fps, config.budget_ms)
            maker, self._crowding = lanes.gpu.feeding, Crowding(machine.usable)
        else:
            policy = CpuPolicy(machine, config.threads, most_runs, config.fps, config.budget_ms)
            maker, self._crowding = Executors(inbox, 1, threads.never_preempt), policy.crowding
            self._cores = Cores(policy, machine, self._counters, config.host_pid)
        self._policy, self._runs = policy, Runs(policy, arena)
        self._answers, memory = Answers(self.tell, policy), channel.peer_memory
        self._activity = Activity(policy, self._answers, self._counters, config.host_pid)
        self._meter, self._measured_ms = Meter(machine, config.host_pid), 0.0
        self._holds, runs, answers = Holds(config.max_held_bytes), self._runs, self._answers
        # One thread keeps copies in order, so a later constant cannot take an earlier one's room.
        copier = lanes.gpu.feeding if device.is_gpu else Executors(inbox, 1, threads.give_way)
        transfers = Transfers(device, copier, memory, arena, answers)
        prompter = Prompter(Executors(inbox, 1, threads.give_way))
        conversations = Conversations(config.max_kv_cache_bytes, runs, answers, prompter)
        self._jobs = Jobs(runs, answers, conversations, self._holds, transfers)
        self._sessions = SessionStore(
            config.threads, thread_allowance, device, maker, self._on_sessions
        )
        self._launcher = Launcher(
            policy, self._runs, self._loaders, self._sessions, lanes, (memory, arena),
            self._counters, self._tracer,
        )  # fmt: skip

        self._may_poll, self._poll_until_ms, self._tick_ms = machine.usable > 1, 0.0, 0.0
        self._pending_forgets: list[messages.Forget] = []
        self._trimming, self._process = Trimming(), psutil.Process()
        self._memory_checked_ms, self._baseline_bytes = 0.0, self._process.memory_info().rss

    def serve(self, mail: list[Any]) -> None:
        """Run the controller's loop until the host has gone."""
        is_fallback = self.config.is_auto and not self.device.is_gpu
        self.tell(messages.Started(self.device.name, gpu_makers() if is_fallback else []))
        self.files.launch(self.cache.space.enforce_limit)
        with suppress(EOFError):
            while True:
                # Take the marks after receiving the mail and before acting on it. The policy then
                # knows of every frame that the host marked before it sent these messages.
                self._take_marks()
                self._read(mail)
                self._inbox.deliver()
                mail = self._wait(self._act(now_ms()))

    def close(self) -> None:
        self.planner.stop()
        self.cache.space.sweep()
        shutil.rmtree(self.config.scratch_dir, ignore_errors=True)

    # What loaders call.

    def tell(self, message: messages.Message) -> None:
        self._channel.post(message)

    def changed(self) -> None:
        self._runs.unblock()

    def refuse(self, model: LoadedModel, error: Error) -> None:
        self.tell(messages.Refused(model.load.model, error))
        self._unload(model.load.model, error)

    def is_prepared(self, model: LoadedModel) -> bool:
        """Return whether a first job could start at once. If not, start making its session."""
        keys = [Key(model, None, background) for background in (False, True)]
        needs_no_whole = not model.load.slice_ms and self._sessions.can_hold_one
        if self.device.is_gpu or needs_no_whole or any(map(self._sessions.find, keys)):
            return True
        try:
            self._sessions.prepare(keys[self._policy.prefers_idle(now_ms())], insist=True)
            self._sessions.prepare(keys[True], insist=False)  # Frames may follow a loading screen.
        except InferenceError as error:
            self.refuse(model, ModelError(*error.args))
        return False

    def warm(self, work: WarmUp, then: Callable[[], None]) -> None:
        # Queue the warm-up in a flow of its own, so that the model's jobs need not wait behind it.
        # A flow is a series of runs that the policy gives one share of the time.
        self._runs.add(work, lambda *_: then(), flow=-work.model.load.model)

    # The loop.

    def _act(self, now: float) -> float:
        """Start and stop work as the policy says. Returns the time at which to do so again."""
        policy, launcher = self._policy, self._launcher
        if policy.queue.timed:
            for run in policy.hopeless(now):
                assert isinstance(run, Run)
                self._runs.withdraw(run, TOO_LATE)
        self._jobs.chains.advance()
        self._jobs.conversations.settle()
        has_run_here = launcher.launch(now)
        launcher.review(now)
        may_plan = bool(self.planner) and policy.may_plan(now, is_needed=self.planner.is_needed)
        if self.planner:
            self.planner.pace(may_plan, is_idle=policy.prefers_idle(now))
        policy.planning(may_plan)
        if self._cores:
            self._cores.steer(now, self._lanes, self._sessions)
        policy.steered()
        if self._pending_forgets and not self._lanes.gpu.staging.busy:
            self._forget()
        if now >= self._tick_ms:
            self._tick(now)
        if has_run_here and self._may_poll and not policy.frames.count and not launcher.under_way:
            # The controller has just run a tiny job itself, and another may be on its way. Poll for
            # a moment, because waking a sleeping core takes longer than such a job.
            self._poll_until_ms = now + QUICK_MS
        if has_run_here or self._jobs.chains.has_due or now < self._poll_until_ms:
            return now
        is_waiting = launcher.is_holding or bool(self.planner)
        return min(self._tick_ms, policy.next_look_ms(now, is_waiting=is_waiting))

    def _wait(self, until_ms: float) -> list[Any]:
        channel, bell = self._channel, self._inbox.bell
        self._counters.cells[counters.HELD_BYTES] = self._holds.nbytes
        if self._tracer.is_on and channel.has_posted():
            self._send_spans()
        unsent = [] if channel.flush() else [channel.socket]
        began_ms = now_ms()
        timeout_s = max(0.0, until_ms - began_ms) / 1000
        ready = select.select([channel.socket, bell.socket], unsent, [], timeout_s)[0]
        if bell.socket in ready:
            bell.silence()
        if self._launcher.is_holding:
            woke_ms = now_ms()
            self._answers.gap_wait_ms += woke_ms - began_ms
            self._activity.held_back(woke_ms - began_ms)
            self._tracer.waited(began_ms, woke_ms)
        return channel.receive() if channel.socket in ready else []

    def _take_marks(self) -> None:
        if self._counters.has_marks():
            if self._cores:
                self._cores.note_delay(now_ms())
            else:
                self._policy.gpu_tail_ms = self._counters.cells[counters.GPU_TAIL_MS]
            for mark in self._counters.take_marks():
                self._policy.mark(Mark(*mark))

    def _read(self, mail: list[Any]) -> None:
        jobs, loaders = self._jobs, self._loaders
        for message in mail:
            match message:
                case messages.Submit():
                    loader = loaders.get(message.model)
                    jobs.submit(message, loader.model if loader else None)
                case messages.Release(blocks):
                    for block in blocks:
                        self._arena.free(block)
                case messages.Cancel(job):
                    jobs.cancel(job)
                case messages.Hurry(int(job)):
                    self._answers.awaited = job
                    self._policy.hurry()
                case messages.Hurry() | messages.Resumed():
                    self._policy.is_hurried = False
                    for execution in self._launcher.under_way.values():
                        execution.stop()
                case messages.EndStream(stream):
                    jobs.end_stream(stream)
                case messages.DropCache(job):
                    jobs.chains.once_started(
                        job, functools.partial(jobs.conversations.drop_cache, job)
                    )
                case messages.KeepOnly():
                    jobs.chains.keep_only(message)
                case messages.Load(model=number) if number not in loaders:
                    loaders[number] = Loader(LoadedModel(message, self.device), self)
                    loaders[number].open()
                case messages.Example(number, feeds) if number in loaders:
                    memory = self._channel.peer_memory
                    example = {name: tensors.unpack(value, memory) for name, value in feeds.items()}
                    loaders[number].give_example(example)
                case messages.Await(number) if number in loaders:
                    loaders[number].hurry_until_ready()
                case messages.Unload(number) if number in loaders:
                    label = loaders[number].model.load.label
                    self._unload(number, ClosedError(f"{label} has been unloaded"))
                case messages.Forget():
                    self._pending_forgets.append(message)
                case messages.Echo(number, source, target):
                    self._reply(number, functools.partial(self.device.echo, source, target))

    def _tick(self, now: float) -> None:
        """Do the periodic housekeeping: the heartbeat, measurements, deadlines and memory."""
        self._tick_ms = now + _TICK_MS
        if system.is_orphan_of(self.config.host_pid):
            raise EOFError
        cells, frames = self._counters.cells, self._policy.frames
        under_way = self._launcher.under_way.items()
        # A GPU that ignores the order to stop holds up every job. Stop the heartbeat for as long as
        # that lasts, so that the host detects a hang.
        is_ignored = any(run.verdict and execution.began_ms for run, execution in under_way)
        cells[counters.HEARTBEAT] += not (self.device.is_gpu and is_ignored)
        cells[counters.MODE] = counters.MODES.index(self._policy.mode(now))
        cells[counters.PERIOD_MS] = frames.period_ms
        for run, execution in under_way:
            self._launcher.record(run, execution)
        self._send_spans()
        self._jobs.chains.drop_late()
        self._measure(now)
        self.planner.watch(now, 2 * _TICK_MS)
        self._sessions.sweep()
        self._runs.unblock()  # Sessions may have fallen out of use, or frames have stopped.
        if self._arena.has_excess() and not self.files.busy:
            self.files.launch(self._arena.trim)
        if now >= self._memory_checked_ms + _MEMORY_CHECK_MS:
            self._memory_checked_ms, held_bytes = (
                now,
                self._process.memory_info().rss - self._baseline_bytes,
            )
            if self._trimming.step(now, held_bytes, self._runs.ended):
                self._trim()

    def _measure(self, now: float) -> None:
        """Measure who uses the cores, for the CPU policy and for the host's explanations."""
        policy, planner = self._policy, self.planner
        if now >= self._measured_ms + _MEASURE_MS:
            self._measured_ms, planners = now, planner.processes
            has_work, is_trying = bool(policy.queue or planner), bool(self._lanes.idle.busy)
            if usage := self._meter.read(planners, has_work=has_work, is_trying=is_trying):
                self._crowding.observe(usage)
            if self._cores:
                self._cores.note_planners(planners)
        self._activity.sample(now, self._crowding, self._runs)

    def _trim(self) -> None:
        self.files.launch(self.device.trim)
        self.files.launch(lambda: self._arena.trim(0))

    def _send_spans(self) -> None:
        if spans := self._tracer.take():
            self._channel.post_first(messages.Traced(spans))

    def _on_sessions(self, key: Key, error: Exception | None) -> None:
        """Called when a set of sessions has been made or destroyed, or could not be made."""
        model, program, *_ = key
        if model.is_unloaded:  # Its sessions have gone.
            self._trim()
        if error and (loader := self._loaders.get(model.load.model)):
            if isinstance(error, EntryGone):
                loader.open()
            elif program:
                model.programs.remove(program)
                loader.fail(program.plan.shapes, error)
            elif not loader.leaves_gpu("it could not be loaded", error):
                self._give_up_on(loader, explain(error))
        self._runs.unblock()
        for loader in list(self._loaders.values()):
            loader.advance()

    def _give_up_on(self, loader: Loader, cause: str) -> None:
        """Handle a failure to make even the session for the whole, uncut model.

        A model that is still loading is refused. If the model was ready, only its blocked runs
        fail, and later jobs try again.
        """
        model = loader.model
        if loader.is_ready:
            for run in [run for run in self._runs.of(model) if run.phase is TaskPhase.BLOCKED]:
                self._runs.withdraw(run, InferenceError(f"{model.load.label} failed: {cause}"))
        else:
            self.refuse(model, ModelError(f"cannot load {model.load.label}: {cause}"))

    def _unload(self, number: int, error: Error) -> None:
        if loader := self._loaders.pop(number, None):
            loader.model.is_unloaded = True
            loader.close()
            self._jobs.unload(loader.model, error)
            if os.path.dirname(path := loader.model.load.path) == self.config.scratch_dir:
                self.files.launch(lambda: os.remove(path))  # It was given as bytes.
            folder, space = loader.model.load.folder, self.cache.space
            is_shared = any(other.model.load.folder == folder for other in self._loaders.values())
            if folder and Path(folder).parent == space.scratch and not is_shared:
                self.files.launch(lambda: space.remove(Path(folder)))

    def _forget(self) -> None:
        """Let go of the host's CUDA memory, once no job points into it."""
        jobs = [owed.job for owed in self._answers.owed.values()]
        places = [packed.data for job in jobs for packed in job.feeds.values()]
        places += [job.mirror.buffer for job in jobs if job.mirror]
        in_use = {place for place in places if type(place) is messages.DeviceBuffer}
        for message in list(self._pending_forgets):
            if in_use.isdisjoint(message.buffers):
                self._pending_forgets.remove(message)
                self._reply(message.number, functools.partial(self.device.forget, message.buffers))

    def _reply(self, number: int, work: Callable[[], bool]) -> None:
        self._lanes.gpu.feeding.launch(
            work, lambda done: self.tell(messages.Replied(number, done is True))
        )
