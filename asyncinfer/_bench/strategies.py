"""The ways to run a model beside a loop, each as good as its users would make it."""

import multiprocessing
import threading
import time
from pathlib import Path
from typing import Any

import onnx

from .. import Job, Model, Runtime
from .._devices import Device, Stage
from .._devices.stage import to_host
from .._planning.cutting import slices_between
from .._planning.graph import Graph
from .._planning.survey import Bench, survey
from .._transport import system
from .._vocabulary import now_ms
from .subject import Subject


class Strategy:
    """No inference, and the interface of the others."""

    name = "no inference"

    def __init__(self) -> None:
        self.ages_ms: list[float] = []
        """For each result, from its input being taken to the render thread having it."""

    def start(self) -> None:
        pass

    def begin_frame(self) -> None:
        pass

    def end_frame(self) -> None:
        """The frame has been handed to the driver."""

    def stop(self) -> float:
        """Give how many inferences were done since `start`, with the unfinished one as a share."""
        return 0.0

    def close(self) -> None:
        pass


class Blocking(Strategy):
    name = "blocking call"

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._session, self._feeds, self._count = subject.plain_session(), subject.feeds, 0

    def end_frame(self) -> None:
        began = now_ms()
        self._infer()
        self.ages_ms.append(now_ms() - began)
        self._count += 1

    def _infer(self) -> None:
        self._session.run(None, self._feeds)

    def stop(self) -> float:
        count, self._count = self._count, 0
        return count


class Background(Strategy):
    """Whole runs back to back, somewhere else."""

    def start(self) -> None:
        self._began_ms, self._last_ms, self._count = now_ms(), 0.0, 0

    def deliver(self, began_ms: float, ended_ms: float) -> None:
        self.ages_ms.append(now_ms() - began_ms)
        self._count, self._last_ms = self._count + 1, ended_ms

    def progress(self, stopped_ms: float) -> float:
        """Extend the pace of the finished runs to the moment of stopping."""
        return self._count and self._count * (stopped_ms - self._began_ms) / (
            self._last_ms - self._began_ms
        )


class Thread(Background):
    def __init__(self, subject: Subject, threads: int = 0) -> None:
        super().__init__()
        self.name = "thread, one ORT thread" if threads else "thread"
        self._session, self._feeds = subject.plain_session(threads), subject.feeds
        self._finished: list[tuple[float, float]] = []

    def start(self) -> None:
        super().start()
        self._running, self._finished = True, []
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def end_frame(self) -> None:
        while self._finished:
            self.deliver(*self._finished.pop(0))

    def stop(self) -> float:
        stopped_ms, self._running = now_ms(), False
        Thread.end_frame(self)
        self._thread.join()
        if not self._count:
            Thread.end_frame(self)
        return self.progress(stopped_ms)

    def _work(self) -> None:
        while self._running:
            self._finished.append((self._infer(), now_ms()))

    def _infer(self) -> float:
        """Gives the time at which the input was taken."""
        began = now_ms()
        self._session.run(None, self._feeds)
        return began


class IdleProcess(Background):
    """It is spared the cost of moving inputs and outputs, which a real one would pay."""

    name = "low-priority process"

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(subject, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def start(self) -> None:
        super().start()
        self._pipe.send("start")

    def end_frame(self) -> None:
        while self._pipe.poll():
            self.deliver(*self._pipe.recv())

    def stop(self) -> float:
        stopped_ms = now_ms()
        self._pipe.send("stop")
        while times := self._pipe.recv():
            if times[1] <= stopped_ms or not self._count:
                self.deliver(*times)
        return self.progress(stopped_ms)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(subject: Subject, pipe: Any) -> None:
    system.lower_thread(idle=True)
    session = subject.plain_session()
    while True:
        pipe.send(None)
        pipe.recv()
        while not pipe.poll():
            began = now_ms()
            session.run(None, subject.feeds)
            pipe.send((began, now_ms()))
        pipe.recv()


class Layers:
    """The optimised graph, ready to be cut every so many layers."""

    def __init__(self, subject: Subject, device: Device, folder: Path) -> None:
        self._subject = subject
        device.save(subject.path, subject.path.parent, folder / "model.onnx", optimise=True)
        self.graph = Graph(onnx.load(folder / "model.onnx", load_external_data=False))
        self.bench = Bench(device, folder, subject.threads)
        self.facts = survey(self.graph, subject.feeds, self.bench, lambda _: None)

    def strategies(self, spare_ms: float) -> list[Strategy]:
        """The most layers that always fit in the spare time, and the counts on either side."""
        costs, fitting = self.facts.costs_ms, 1
        for count in range(2, len(costs) + 1):
            if max(sum(costs[i : i + count]) for i in range(0, len(costs), count)) <= spare_ms:
                fitting = count
        counts = {max(1, fitting * 2 // 3), fitting, min(len(costs), fitting * 3 // 2 + 1)}
        return [FixedLayers(self._subject, self, count) for count in sorted(counts)]


class FixedLayers(Strategy):
    """So many layers a frame on the render thread, as Unity's runtimes do."""

    def __init__(self, subject: Subject, layers: Layers, count: int) -> None:
        super().__init__()
        self.name = f"{count} layer{'s' * (count > 1)} a frame"
        graph, self._bench, self._feeds = layers.graph, layers.bench, subject.feeds
        ends = [*range(0, len(graph.nodes), count), len(graph.nodes)]
        self._slices, models = slices_between(graph, layers.facts, ends, [])
        self._stages: list[Stage] = [self._bench.stage(model) for model in models]
        self._outputs = graph.outputs
        self._index = self._frames = 0
        self._began_ms = self._paused_ms = 0.0
        for _ in self._stages:
            self.end_frame()
        self.ages_ms.clear()

    def start(self) -> None:
        self._frames, self._began_ms = 0, now_ms() - (self._paused_ms - self._began_ms)

    def end_frame(self) -> None:
        if not self._index:
            self._values, self._began_ms = dict(self._feeds), now_ms()
        self._bench.time(self._stages[self._index], self._values)
        for name in self._slices[self._index].frees:
            del self._values[name]
        self._index = (self._index + 1) % len(self._stages)
        self._frames += 1
        self._paused_ms = now_ms()
        if not self._index:
            for name in self._outputs:
                to_host(self._values[name])
            self.ages_ms.append(self._paused_ms - self._began_ms)

    def stop(self) -> float:
        return self._frames / len(self._stages)


class Asyncinfer(Background):
    name = "asyncinfer"

    def __init__(self, runtime: Runtime, model: Model, subject: Subject) -> None:
        super().__init__()
        self._runtime, self._model, self._feeds = runtime, model, subject.feeds
        self._stream = model.stream()

    def start(self) -> None:
        super().start()
        self._before = self._runtime.statistics()

    def begin_frame(self) -> None:
        self._runtime.begin_frame()
        self._poll()
        if self._stream.wants_input:
            self._stream.push(self._feeds, tag=now_ms())

    def end_frame(self) -> None:
        self._runtime.end_frame()

    def stop(self) -> float:
        assert self._model.plan is not None
        stopped_ms, after = now_ms(), self._runtime.statistics()
        self._poll()
        self._stream.reset()
        while self._runtime.statistics().pending_bytes:
            time.sleep(0.005)  # The next strategy must have the machine to itself.
        if self._count < 2:
            return max(
                self._count, (after.slices - self._before.slices) / len(self._model.plan.slices)
            )
        self._count = max(self._count, after.done - self._before.done)  # Polling skips some.
        return self.progress(stopped_ms)

    def _poll(self) -> Job | None:
        if (job := self._stream.poll()) and job.timing:
            self.deliver(job.tag, job.tag + job.timing.total_ms)
        return job


def lineup(runtime: Runtime, model: Model, subject: Subject) -> list[Strategy]:
    """From no inference to asyncinfer. The fixed layer counts depend on the scene."""
    threads = Thread(subject), Thread(subject, threads=1)
    ours = Asyncinfer(runtime, model, subject)
    return [Strategy(), Blocking(subject), *threads, IdleProcess(subject), ours]
