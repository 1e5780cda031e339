"""Start-up of the worker process: read the configuration, open the device, run the controller."""

import gc
import os
import shutil
import sys
import traceback
from contextlib import suppress
from typing import Any

from .._planning.cache import may_hold
from .._transport import processes, system
from .._transport.channel import Channel
from .._transport.layout import this_machine
from .._transport.memory import Arena
from .._vocabulary import messages
from .._vocabulary.errors import DeviceError
from .planner_process import Child


def main() -> None:
    arena, status = Arena(), 0
    channel = Channel(system.inherited_socket(), arena)
    try:
        with suppress(EOFError):
            while not (mail := channel.receive_waiting()):
                pass
            _serve(channel, arena, mail.pop(0), mail)
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # ORT's destructors are slow, and have nothing to save.


def _serve(channel: Channel, arena: Arena, config: messages.Configure, mail: list[Any]) -> None:
    # A model that is not in the cache needs the planner process. Start the planner before the slow
    # imports below, so that both processes import ONNX Runtime (ORT) at the same time.
    loads = (message for message in mail if type(message) is messages.Load)
    planner = None if all(may_hold(config, load) for load in loads) else Child()

    from .._devices import open_device
    from .controller import Controller
    from .sessions import most_slices

    try:
        device = open_device(config.device, config.provider_options)
    except DeviceError as error:
        channel.send_waiting(messages.Broken(error))
        shutil.rmtree(config.scratch_dir, ignore_errors=True)
        return
    machine = this_machine()
    threads = config.threads or (1 if device.memory[0] != "cpu" else machine.default_threads)
    allowance = processes.thread_allowance(machine.spare_threads)
    config = config._replace(
        is_auto=config.device.lower() == "auto",
        device=device.name,
        threads=threads,
        most_slices=most_slices(allowance, threads, device),
    )
    controller = Controller(channel, arena, device, config, machine, allowance, planner)
    # The controller must react quickly. So make other threads hand over the GIL sooner, and keep
    # garbage collections short by leaving out all the objects that exist by now.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    try:
        controller.serve(mail)
    finally:
        controller.close()


if __name__ == "__main__":
    main()
