"""The computing that one grant allows. This is all that runs on a job's executor."""

import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices import Device
from .._devices.program import run_slice
from .._scheduling import Grant
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.plan import Shape
from .runs import Results, Run


class Workplace(NamedTuple):
    device: Device
    arena: Arena
    host_memory: Mapping[int, mmap.mmap]


class Stretch(NamedTuple):
    """Slices that were timed together. The whole model counts as one."""

    first: int
    slices: int
    began_ms: float
    ended_ms: float
    cost_ms: float


class Ticket:
    """The controller may read `steps` as they come, and call `stop` and `abort`."""

    is_stopping = is_aborted = is_first = False
    feeds_for_planner: dict[str, Any] | None = None
    began_ms = resized_ms = computed_ms = took_ms = 0.0
    steps_seen = 0

    def __init__(
        self, run: Run, grant: Grant, outputs: list[str], place: Workplace, keeps_feeds: bool
    ) -> None:
        assert run.sessions is not None
        self.run, self.grant = run, grant
        self.steps: list[Stretch] = []
        self._first, self._stages = run.next, run.sessions.stages
        self._outputs, self._place, self._keeps_feeds = outputs, place, keeps_feeds
        self._options = place.device.run_options()

    def stop(self) -> None:
        """Begin no further slice."""
        self.is_stopping = True

    def abort(self) -> None:
        """Fail at the next node."""
        self.is_stopping = self.is_aborted = self._options.terminate = True

    def compute(self) -> Results | None:
        """Gives None if slices remain."""
        run, grant, device = self.run, self.grant, self._place.device
        self.began_ms, index = now_ms(), self._first
        if not index and not run.values:
            self.is_first = True
            run.values = run.feeds(self._place.host_memory, device)
            if run.has_pictures:
                self.resized_ms = now_ms()
                if grant.form.sliced or device.is_gpu:
                    return None  # That has used up the time that was granted.
        # A GPU is handed all its slices at once. On the CPU the clock can be asked after each.
        count, end = grant.slices if device.is_gpu else 1, index + grant.slices
        while True:
            self._step(index, count)
            if (index := index + count) == end or self.is_stopping:
                break
            assert run.slices is not None
            if self.steps[-1].ended_ms + run.slices.usual_ms[index] > grant.until_ms:
                break
        if self._keeps_feeds and index == len(self._stages):
            self.feeds_for_planner = run.private_feeds(self._place.host_memory)
        while run.repeats and not (grant.form.sliced or self.is_stopping):
            last = self.steps[-1]
            if last.ended_ms + last.cost_ms > grant.until_ms or not run.repeat():
                break
            run.laps += 1
            self._step(0, 1)
        self.computed_ms = self.steps[-1].ended_ms
        if index < len(self._stages):
            return None
        return run.results(self._outputs, self._place.arena)

    def _step(self, first: int, count: int) -> None:
        run, device, began_ms = self.run, self._place.device, now_ms()
        began = device.begin()
        if self.grant.form.sliced:
            assert run.program is not None
            parts = run.program.plan.slices
            # What a GPU has yet to read stays alive until it has finished.
            _in_flight = [
                run_slice(self._stages[i], parts[i], run.values, self._options, self._allocate)
                for i in range(first, first + count)
            ]
        else:
            self._stages[0].run(run.values, self._options)
        if (mirror := run.jobs[0].mirror) and first + count == len(self._stages):
            device.mirror(run.values[mirror.output], mirror.buffer)
        cost_ms = device.finish(began)
        self.steps.append(Stretch(first, count, began_ms, now_ms(), cost_ms))

    def _allocate(self, name: str, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
        self.run.assembled[name], array = tensors.reserve(dtype, shape, self._place.arena)
        return array
