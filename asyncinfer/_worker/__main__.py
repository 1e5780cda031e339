"""Start-up of the worker process."""

import os
import shutil
from contextlib import suppress

import psutil

from .._devices import open_device
from .._transport import system
from .._transport.channel import Channel
from .._transport.memory import Arena
from .._vocabulary import messages
from .._vocabulary.errors import DeviceError
from .loop import Worker


def main() -> None:
    arena = Arena()
    channel = Channel(system.inherited_socket(), arena)
    with suppress(EOFError):
        while not (early := channel.receive_waiting()):
            pass
        config = early.pop(0)
        try:
            device = open_device(config.device, config.provider_options)
        except DeviceError as error:
            channel.send_waiting(messages.Broken(error))
            shutil.rmtree(config.scratch_dir, ignore_errors=True)
        else:
            cores = min(system.usable_cores(), psutil.cpu_count(logical=False) or 1 << 16)
            threads = config.threads or (1 if device.memory[0] != "cpu" else cores)
            config = config._replace(device=device.name, threads=threads)
            Worker(channel, arena, device, config).serve(early)
    os._exit(0)  # ORT's destructors are slow, and have nothing to save.


if __name__ == "__main__":
    main()
