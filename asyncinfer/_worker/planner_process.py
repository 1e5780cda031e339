"""The worker's handle on the planner: started on demand, paused for frames, and soon let go."""

import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from .._transport import children, system
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages
from .._vocabulary.errors import Error, ModelError

_LINGER_S = 1.0  # Starting takes a second, and models tend to be loaded together.


class Abandoned(Exception):
    """The model was unloaded while it was being planned."""


class PlannerProcess:
    def __init__(self, config: messages.Configure, pace: Callable[[], tuple[bool, bool]]) -> None:
        """`pace` says whether the planner may run now, and whether there are frames."""
        self._config = config
        self._pace = pace
        self._turn = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._used_s = 0.0

    def ask(
        self,
        request: messages.Optimise | messages.Cut,
        on_step: Callable[[messages.Step], None],
        is_abandoned: Callable[[], bool],
    ) -> Any:
        """Wait for the answer. One request runs at a time, so that timings do not mix."""
        with self._turn:
            try:
                answer = self._converse(request, on_step, is_abandoned)
            except (EOFError, psutil.NoSuchProcess):
                cause = system.describe_exit(self.stop())
                raise ModelError(f"cannot load {request.load.label}: its planner {cause}") from None
            except Abandoned:
                self.stop()
                raise
            finally:
                self._used_s = time.monotonic()
        if isinstance(answer, Error):
            raise answer
        return answer

    def stop_if_idle(self) -> None:
        if self._child and self._turn.acquire(blocking=False):
            if time.monotonic() - self._used_s > _LINGER_S:
                self.stop()
            self._turn.release()

    def stop(self) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        child[0].kill()
        child[1].socket.close()
        return child[0].wait()

    def _converse(
        self,
        request: messages.Optimise | messages.Cut,
        on_step: Callable[[messages.Step], None],
        is_abandoned: Callable[[], bool],
    ) -> Any:
        if self._child is None or self._child[0].poll() is not None:
            self.stop()
            ours, theirs = socket.socketpair()
            child = children.start("asyncinfer._planning", theirs, None)
            self._child = child, Channel(ours, Arena())
            self._child[1].post(self._config)
        process, channel = psutil.Process(self._child[0].pid), self._child[1]
        channel.post(request)
        running, told = True, False
        try:
            while not is_abandoned():
                may_run, has_frames = self._pace()
                wait_s = 0.0005 if has_frames else 0.02
                if may_run != running:
                    (process.resume if may_run else process.suspend)()
                    running = may_run
                if has_frames and not told:
                    channel.post(messages.Disturbed())
                    told = True
                for message in channel.receive_waiting(wait_s if channel.flush() else 0.0005):
                    if isinstance(message, messages.Answer):
                        return message.value
                    on_step(message)
            raise Abandoned
        finally:
            if not running:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
