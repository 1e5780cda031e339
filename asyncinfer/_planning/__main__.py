"""The planner process, which answers the worker's requests until the worker disconnects or dies."""

import os
import threading
import time
from pathlib import Path
from typing import Any

from .._devices import open_device
from .._devices.device import explain
from .._transport import system, tensors, threads
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages
from .._vocabulary.errors import Error, ModelError
from .cache import Cache, StoredPlan
from .optimise import optimise
from .planner import Planner
from .survey import Bench


class Service:
    def __init__(self, channel: Channel, config: messages.Configure) -> None:
        self._channel, self._config = channel, config
        self._device = open_device(config.device, config.provider_options)
        self._cache = Cache(config, self._device.hardware)
        self._reported = messages.Milestone("", 0)

    def answer(self, request: messages.Optimise | messages.Cut) -> Any:
        """Carry out one request. An error is returned, so that it can be sent to the worker."""
        self._reported = messages.Milestone("", 0)
        try:
            if isinstance(request, messages.Optimise):
                self._report("optimising", 0)
                device, is_named = self._device.for_model(request.load), not self._config.is_auto
                return optimise(request.load, device, self._cache, is_named=is_named)
            return self._cut(request)
        except Error as error:
            return error
        except Exception as error:
            if isinstance(request, messages.Optimise):
                return ModelError(f"cannot load {request.load.label}: {explain(error)}")
            return ModelError(explain(error))

    def _cut(self, request: messages.Cut) -> list[StoredPlan]:
        config, memory = self._config, self._channel.peer_memory
        assert config.threads
        entry = self._cache.open(Path(request.folder))
        bench = Bench(
            self._device.for_model(request.load),
            entry.folder,
            config.threads,
            request.load.settings,
        )
        planner = Planner(self._cache, entry, request.load, config.most_slices, bench, self._report)
        feeds = request.feeds and {n: tensors.unpack(p, memory) for n, p in request.feeds.items()}
        plans = planner.plan(feeds, request.whole_ms)
        self._cache.store_plans(entry, plans, planner.files)
        return plans

    def _report(self, name: str, progress: float) -> None:
        """Tell the worker when a new step begins, or progress has grown by more than 2%."""
        if name != self._reported.name or progress > self._reported.progress + 0.02:
            self._reported = messages.Milestone(name, progress)
            self._channel.send_waiting(self._reported)


def _die_with(parent: int) -> None:
    while not system.is_orphan_of(parent):
        time.sleep(0.1)
    os._exit(0)


def main() -> None:
    threads.lower(idle=False)
    channel = Channel(system.inherited_socket(), Arena())
    threading.Thread(target=_die_with, args=[system.parent()], daemon=True).start()
    try:
        while True:
            for message in channel.receive_waiting():
                if isinstance(message, messages.Configure):
                    service = Service(channel, message)
                else:
                    channel.send_waiting(messages.Answer(service.answer(message)))
    except EOFError:
        os._exit(0)


if __name__ == "__main__":
    main()
