"""The planner process: it answers the worker's requests until the worker lets it go."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from .._devices import open_device
from .._devices.device import explain
from .._transport import system
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages
from .._vocabulary.errors import Error, ModelError
from .cache import Cache, StoredPlan
from .optimise import optimise
from .planner import Planner, UnusableInputs
from .survey import Bench


class Service:
    def __init__(self, channel: Channel, config: messages.Configure) -> None:
        assert config.threads
        self._channel = channel
        self._threads = config.threads
        self._device = open_device(config.device, config.provider_options)
        self._cache = Cache(config, self._device.hardware, config.threads)
        self._reported = messages.Step("", 0)

    def answer(self, request: messages.Optimise | messages.Cut, *, is_disturbed: bool) -> Any:
        self._reported = messages.Step("", 0)
        try:
            if isinstance(request, messages.Optimise):
                self._report("optimising", 0)
                return optimise(request.load, self._device, self._cache)
            return self._cut(request, is_disturbed)
        except UnusableInputs:
            return []
        except Error as error:
            return error
        except Exception as error:
            return ModelError(f"cannot load {request.load.label}: {explain(error)}")

    def _cut(self, request: messages.Cut, is_disturbed: bool) -> list[StoredPlan]:
        entry = self._cache.open(Path(request.folder))
        bench = Bench(self._device, entry.folder, self._threads)
        planner = Planner(entry, request.load.slice_ms, bench, self._report)
        started, busy = time.perf_counter(), _others_busy_s()
        plans = planner.plan(request.feeds)
        elapsed_s = time.perf_counter() - started
        spare_cores = system.usable_cores() - self._threads
        # The system counts in ticks of 10 ms, which say nothing of a very short plan.
        crowded = _others_busy_s() - busy > max(0.05, elapsed_s * (spare_cores + 0.3))
        # Only `Disturbed` can arrive during a request.
        if self._channel.receive() or is_disturbed or crowded:
            plans = [StoredPlan(replace(plan, provisional=True), graphs) for plan, graphs in plans]
        for stored in plans:
            weights = planner.split.weights if planner.split and stored.plan.split_nodes else []
            self._cache.store_plan(entry, stored, weights)
        return plans

    def _report(self, name: str, progress: float) -> None:
        if name != self._reported.name or progress > self._reported.progress + 0.02:
            self._reported = messages.Step(name, progress)
            self._channel.send_waiting(self._reported)


def _others_busy_s() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0.0) - time.process_time()


def _die_with(parent: psutil.Process) -> None:
    while parent.is_running() and os.getppid() == parent.pid:
        time.sleep(0.1)
    os._exit(0)


def main() -> None:
    channel = Channel(system.inherited_socket(), Arena())
    threading.Thread(target=_die_with, args=[psutil.Process(os.getppid())], daemon=True).start()
    try:
        while True:
            mail = channel.receive_waiting()
            disturbed = any(isinstance(message, messages.Disturbed) for message in mail)
            for message in mail:
                if isinstance(message, messages.Configure):
                    service = Service(channel, message)
                elif not isinstance(message, messages.Disturbed):
                    channel.send_waiting(
                        messages.Answer(service.answer(message, is_disturbed=disturbed))
                    )
    except EOFError:
        os._exit(0)


if __name__ == "__main__":
    main()
