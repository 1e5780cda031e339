"""The worker's client for the planner, a separate process that optimises and cuts models.

A planner is started on demand, paused while jobs or frames need the machine, and ended soon after
its last request. Waiting for its answers blocks, so executor threads do that, and post the progress
and the outcome to the controller.
"""

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from .._transport import children, processes, system, tensors
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import Error
from .._vocabulary.limits import FLOOR
from .executors import Executors, Inbox

# How long an idle planner is kept. Starting one takes half a second, and models tend to be loaded
# together.
_LINGER_MS = 1000.0
_STARVED_MS = 2000.0
_STUCK_SHARE = 0.002
"""A planner that uses less than this share of a core is taken to be stuck.

A crowded machine or a slow disk leaves it more than this, and the CPU time that a stuck planner
spends watching its parent process is less.
"""
_LONGEST_STEP_MS = 600_000.0
_MOST_PLANNERS = 4
"""The most planners that serve requests at once. All but one are paused, but still use memory."""
_STARVED = "was starved"


class PlannerLost(Exception):
    """On two attempts, the planner ended or got stuck before it had answered."""


class Child:
    """One planner process."""

    def __init__(self) -> None:
        ours, theirs = system.socket_pair()
        self._popen = children.start("asyncinfer._planning", theirs, None)
        self.process = psutil.Process(self._popen.pid)
        self.is_paused = self.is_lowered = False
        self._arena = Arena()
        self._channel = Channel(ours, self._arena)
        self._is_configured = False

    def ask(
        self,
        config: messages.Configure,
        request: Any,
        on_step: Callable[[messages.Milestone], None],
    ) -> Any:
        """Wait for the answer. Raises EOFError if the process ends first."""
        channel, packed = self._channel, {}
        if not self._is_configured:
            self._is_configured = True
            channel.post(config)
        if getattr(request, "feeds", None):
            packed = {name: tensors.pack(v, self._arena) for name, v in request.feeds.items()}
            request = request._replace(feeds=packed)
        channel.send_waiting(request)
        while True:
            for message in channel.receive_waiting():
                if isinstance(message, messages.Answer):
                    for value in packed.values():
                        tensors.free(value, self._arena)
                    return message.value
                on_step(message)

    def kill(self) -> None:
        self._popen.kill()

    def wait(self) -> int:
        return self._popen.wait()

    def close(self) -> None:
        self.kill()
        self.wait()
        self._channel.socket.close()


@dataclass(eq=False)
class Request:
    """A task for the planner, with its callbacks and the state of the present attempt."""

    message: messages.Optimise | messages.Cut
    digest: Callable[[Any], Any]
    """Turns the answer into what `then` is given, off the controller's thread."""
    then: Callable[[Any], None]
    on_step: Callable[[messages.Milestone], None]
    claim: float = -math.inf
    """The highest priority of any job that waits for this request. With none, jobs go first."""
    child: Child | None = None
    is_cancelled = has_failed = was_starved = False
    fault = ""
    """Why the worker killed its planner."""
    # For detecting a stuck planner. Time for which the planner is paused does not count.
    watched_ms = cpu_ms = step_ms = 0.0


class PlannerClient:
    """Serves one request at a time: optimising before cutting, then the most urgent first."""

    def __init__(self, config: messages.Configure, inbox: Inbox, spare: Child | None) -> None:
        self._config, self._inbox = config, inbox
        self._executors = Executors(inbox, _MOST_PLANNERS + 1)
        self._optimising: deque[Request] = deque()
        self._cutting: deque[Request] = deque()
        self._serving: set[Request] = set()
        self._spare, self._spare_since_ms = spare, now_ms()
        self._watched_ms = now_ms()

    def __bool__(self) -> bool:
        return bool(self._optimising or self._cutting)

    @property
    def is_needed(self) -> bool:
        return bool(self._optimising) or any(r.claim > -math.inf for r in self._cutting)

    @property
    def processes(self) -> list[psutil.Process]:
        started = (self._spare, *(request.child for request in self._serving))
        return [child.process for child in started if child]

    def ask(self, request: Request) -> None:
        self._line(request).append(request)

    def cancel(self, request: Request) -> None:
        request.is_cancelled = True
        if request.child:
            request.child.kill()
        elif request not in self._serving:
            self._line(request).remove(request)

    def pace(self, may_run: bool, *, is_idle: bool) -> None:
        """Let the most urgent request run if `may_run`, and pause the planners of all others.

        `is_idle` asks for the planners to be lowered to idle priority.
        """
        current = max(self._optimising or self._cutting, key=lambda request: request.claim)
        if current not in self._serving and len(self._serving) == _MOST_PLANNERS:
            current = next(r for r in (*self._optimising, *self._cutting) if r in self._serving)
        if may_run and current not in self._serving:
            self._serve(current, is_idle)
        for request in self._serving:
            if child := request.child:
                if is_idle and not child.is_lowered and not request.was_starved:
                    child.is_lowered = True
                    processes.lower(child.process)
                self._pause(child, not may_run or request is not current)

    def watch(self, now: float, longest_tick_ms: float) -> None:
        """Call often. It ends a planner that is idle, stuck, or starved at idle priority."""
        # Cap the time since the last call. A longer interval means that the worker was suspended
        # too, which must not count against the planner.
        passed_ms, self._watched_ms = min(now - self._watched_ms, longest_tick_ms), now
        if self._spare and not self and now - self._spare_since_ms > _LINGER_MS:
            self._keep(None)
        for request in self._serving:
            if (child := request.child) and not child.is_paused:
                request.watched_ms += passed_ms
                request.step_ms += passed_ms
                self._check(request, child)

    def stop(self) -> None:
        for child in (self._spare, *(request.child for request in self._serving)):
            if child:
                child.close()

    def _line(self, request: Request) -> deque[Request]:
        return self._optimising if type(request.message) is messages.Optimise else self._cutting

    def _serve(self, request: Request, is_idle: bool) -> None:
        self._serving.add(request)
        if self._spare and self._spare.is_lowered and (request.was_starved or not is_idle):
            self._keep(None)
        spare, self._spare = self._spare, None
        if spare:
            self._converse(request, spare)
        else:
            self._executors.launch(Child, functools.partial(self._converse, request))

    def _converse(self, request: Request, child: Child | Exception) -> None:
        def on_step(step: messages.Milestone) -> None:
            request.step_ms = 0.0
            if not request.is_cancelled:
                request.on_step(step)

        def converse() -> Any:
            assert isinstance(child, Child)
            try:
                answer = child.ask(
                    self._config, request.message, lambda s: self._inbox.post(lambda: on_step(s))
                )
            except EOFError:
                raise EOFError(system.describe_exit(child.wait())) from None
            return answer if isinstance(answer, Error) else request.digest(answer)

        if isinstance(child, Exception):
            self._answered(request, EOFError(f"could not be started ({child})"))
            return
        request.child, request.fault = child, ""
        request.watched_ms = request.step_ms = 0.0
        request.cpu_ms = processes.computed_ms(child.process)
        if request.is_cancelled:
            child.kill()
        self._executors.launch(converse, functools.partial(self._answered, request))

    def _answered(self, request: Request, outcome: Any) -> None:
        self._serving.remove(request)
        child, request.child = request.child, None
        has_died = isinstance(outcome, EOFError)
        if child and (has_died or request.is_cancelled or request.fault):
            self._close(child)
        elif child:
            self._pause(child, False)
            self._keep(child)
        if has_died and not request.is_cancelled:
            if request.fault == _STARVED or not request.has_failed:
                request.has_failed |= request.fault != _STARVED
                # Leave the request queued for another attempt, since another program may have been
                # the cause.
                return
            outcome = PlannerLost(f"its planner {request.fault or outcome}")
        self._line(request).remove(request)
        if not request.is_cancelled:
            request.then(outcome)

    def _check(self, request: Request, child: Child) -> None:
        timeout_ms = _STARVED_MS if child.is_lowered else 1000 * self._config.hang_timeout_s
        if request.step_ms > _LONGEST_STEP_MS:
            request.fault = f"took over {_LONGEST_STEP_MS / 1000:g} s for one step"
        elif request.watched_ms > timeout_ms:
            before_ms, request.cpu_ms = request.cpu_ms, processes.computed_ms(child.process)
            request.watched_ms, least_share = 0.0, FLOOR if child.is_lowered else _STUCK_SHARE
            if abs(request.cpu_ms - before_ms) < least_share * timeout_ms:
                request.was_starved |= child.is_lowered
                stuck = f"gave no sign of life for {timeout_ms / 1000:g} s"
                request.fault = _STARVED if child.is_lowered else stuck
        if request.fault:
            child.kill()

    def _pause(self, child: Child, paused: bool) -> None:
        if paused != child.is_paused:
            child.is_paused = paused
            processes.pause(child.process, paused)

    def _keep(self, child: Child | None) -> None:
        if self._spare:
            self._close(self._spare)
        self._spare, self._spare_since_ms = child, now_ms()

    def _close(self, child: Child) -> None:
        self._executors.launch(child.close)
