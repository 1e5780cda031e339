"""The strategies: ways to run a model beside a render loop, each set up as its users would.

The harness runs each strategy for a short time, called a turn. It calls `start`, then `begin_frame`
and `end_frame` in every frame until `per_second` returns a rate, and then `stop`. The subject is
the model under test, with its inputs.
"""

import threading
import time
from collections import deque
from typing import Any

from .. import Job, Model, Runtime
from .._vocabulary import now_ms
from .subject import Result, Subject


class Strategy:
    """The base class of strategies. By itself it runs no inference, and serves as the control."""

    name = "no inference"
    is_reply = False
    """Whether a turn lasts for one reply of a language model, with all its frames counted."""

    rests_s = 0.0
    """How long the machine must be left idle before its turn."""

    def start(self) -> None:
        self.began_ms = now_ms()
        self.ages_ms: list[float] = []
        """For each result of this turn, the time from taking its input until the loop had it."""

    def begin_frame(self) -> None:
        pass

    def end_frame(self) -> None:
        """Called once the frame has been handed to the driver."""

    def per_second(self, until_ms: float) -> float | None:
        """The rate of a turn whose time was up at `until_ms`; None if it needs more frames."""
        return 0.0

    def stop(self) -> None:
        """Leave the machine idle for the next strategy."""

    def close(self) -> None:
        pass


class WholeRuns(Strategy):
    """A strategy that counts only finished inferences.

    Its turn goes on until the first result after time is up, so that no inference counts in part.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.is_reply = subject, subject.is_reply

    def start(self) -> None:
        super().start()
        self.results: list[Result] = []

    def deliver(self, result: Result) -> None:
        if not (self.is_reply and self.results):
            self.ages_ms.append(now_ms() - result.taken_ms)
        self.results.append(result)

    def per_second(self, until_ms: float) -> float | None:
        return self.subject.rate(self.results, self.began_ms, until_ms)


class Blocking(WholeRuns):
    name = "blocking call"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._session = subject.plain_session()

    def end_frame(self) -> None:
        number, taken_ms = len(self.results), now_ms()
        self._infer(number)
        self.deliver(Result(number, taken_ms, now_ms()))

    def _infer(self, number: int) -> None:
        self._session.run(None, self.subject.feeds(number))


class Thread(WholeRuns):
    def __init__(self, subject: Subject, threads: int = 0) -> None:
        super().__init__(subject)
        self.name = "thread, one ORT thread" if threads else "thread"
        self._session = subject.plain_session(threads)

    def start(self) -> None:
        super().start()
        self._running = True
        self._finished: deque[Result] = deque()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def begin_frame(self) -> None:
        while self._finished:
            self.deliver(self._finished.popleft())

    def stop(self) -> None:
        self._running = False
        self._thread.join()
        time.sleep(0.05)  # ORT's pool spins for 38 ms after a run.

    def _work(self) -> None:
        number = 0
        while self._running:
            self._finished.append(Result(number, self._infer(number), now_ms()))
            number += 1

    def _infer(self, number: int) -> float:
        """Gives the time at which the input was taken."""
        taken_ms = now_ms()
        self._session.run(None, self.subject.feeds(number))
        return taken_ms


class Asyncinfer(WholeRuns):
    """Runs the model through an asyncinfer stream, as the manual shows."""

    name = "asyncinfer"
    # Without this rest, the worker would take the previous strategy's load for another program that
    # is still busy.
    rests_s = 0.22

    def __init__(self, runtime: Runtime, model: Model, subject: Subject) -> None:
        super().__init__(subject)
        self._runtime, self._model, self._stream = runtime, model, model.stream()

    def begin_frame(self) -> None:
        self._runtime.begin_frame()
        self._exchange()

    def end_frame(self) -> None:
        self._runtime.end_frame()

    def stop(self) -> None:
        self._stream.reset()
        while self._runtime.statistics().pending_bytes:
            time.sleep(0.002)

    def _exchange(self) -> None:
        if job := self._stream.poll():
            self._take(job)
        if self._stream.wants_input:
            self._stream.push(self.subject.feeds(0), tag=(0, now_ms()))

    def _take(self, job: Job) -> Any:
        result, (number, taken_ms) = job.result(), job.tag
        assert job.timing is not None
        self.deliver(Result(number, taken_ms, taken_ms + job.timing.total_ms))
        return result


class AsyncinferQueue(Asyncinfer):
    """Runs the model through `Model.submit`, with enough jobs queued to last until the next frame.

    This is for mixed shapes and fast models. A stream would skip some of the shapes, and would take
    one input a frame where the rivals take as many as they can run.
    """

    def __init__(self, runtime: Runtime, model: Model, subject: Subject, period_ms: float) -> None:
        super().__init__(runtime, model, subject)
        self._period_ms, self._pace = period_ms, 1.0

    def start(self) -> None:
        super().start()
        self._jobs: deque[Job] = deque()
        self._submitted = 0

    def stop(self) -> None:
        for job in reversed(self._jobs):
            job.cancel()
        super().stop()

    def _exchange(self) -> None:
        jobs, subject = self._jobs, self.subject
        while jobs and jobs[0].done():
            self._take(job := jobs.popleft())
            assert job.timing is not None
            self._pace += (job.timing.compute_ms / subject.cost_ms(job.tag[0]) - self._pace) / 8
        ended_ms = self.results[-1].ended_ms if self.results else 0.0
        free_ms = max(ended_ms, jobs[0].tag[1]) if jobs else now_ms()
        free_ms += sum(subject.cost_ms(job.tag[0]) for job in jobs) * self._pace
        free_ms = max(free_ms, now_ms())
        while free_ms < now_ms() + 1.25 * self._period_ms and len(jobs) < 256:
            number, self._submitted = self._submitted, self._submitted + 1
            jobs.append(self._model.submit(subject.feeds(number), tag=(number, now_ms())))
            free_ms += subject.cost_ms(number) * self._pace


def ours(runtime: Runtime, model: Model, subject: Subject, period_ms: float) -> Strategy:
    """Choose the asyncinfer strategy that suits the subject."""
    if len(subject.inputs) > 1 or subject.cost_ms(0) < period_ms:
        return AsyncinferQueue(runtime, model, subject, period_ms)
    return Asyncinfer(runtime, model, subject)
