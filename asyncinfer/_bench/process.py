"""The main rival strategy: a process at idle priority that runs the whole model repeatedly.

The subject is the model under test, with its inputs (see `subject`).
"""

import itertools
import multiprocessing
from collections.abc import Callable
from typing import Any

from .._transport.threads import lower
from .._vocabulary import now_ms
from .strategies import WholeRuns
from .subject import Result, Subject

Infer = Callable[[Any, Subject, int], float]
"""Runs a session on the subject's input of a given number. Returns when that input was taken."""

SETTINGS = {
    "idle process": (0, False),
    "idle process, one thread": (1, False),
    "idle process, spinning": (0, True),
}
"""For each strategy: its number of threads (0 for as many as asyncinfer), and whether they spin."""

SPAWN = multiprocessing.get_context("spawn")


def _infer(session: Any, subject: Subject, number: int) -> float:
    taken_ms = now_ms()
    session.run(None, subject.feeds(number))
    return taken_ms


class IdleProcess(WholeRuns):
    """Runs the model in a child process at idle priority.

    By default no inputs or outputs pass between the processes. That favours this rival, since a
    real program would have to move them.
    """

    def __init__(self, name: str, subject: Subject, infer: Infer = _infer) -> None:
        super().__init__(subject)
        self.name = name
        self._pipe, theirs = SPAWN.Pipe()
        # The count of results sent. Reading it costs the loop less than polling the pipe.
        self._sent = SPAWN.RawValue("i")
        arguments = theirs, self._sent, subject, infer, *SETTINGS[name]
        self._process = SPAWN.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def start(self) -> None:
        super().start()
        self._sent.value = 0
        self._pipe.send("start")

    def begin_frame(self) -> None:
        while len(self.results) < self._sent.value:
            self.deliver(self._pipe.recv())

    def stop(self) -> None:
        self._pipe.send("stop")
        while self._pipe.recv():
            pass

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, sent: Any, subject: Subject, infer: Infer, threads: int, spins: bool) -> None:
    """The child's loop: report that it is idle, wait for "start", and run until "stop"."""
    lower(idle=True)
    session = subject.plain_session(threads, spins=spins)
    while True:
        pipe.send(None)
        pipe.recv()
        for number in itertools.count():
            if pipe.poll():
                break
            pipe.send(Result(number, infer(session, subject, number), now_ms()))
            sent.value += 1
        pipe.recv()
        pipe.poll(0.05 * spins)  # ORT's pool spins for 38 ms after a run.
