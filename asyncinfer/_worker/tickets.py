"""The computing that one grant allows. This is all that runs on a job's executor."""

import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices import Device
from .._devices.program import made_up_feeds, run_slice
from .._devices.stage import DevicePointer, to_host
from .._scheduling import Grant
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.messages import DeviceBuffer, Packed
from .._vocabulary.plan import Shape
from .runs import Run, rows_of
from .state import Zeros

Results = list[dict[str, Packed]]
"""Each job's outputs, ready to send."""


class Unbatchable(Exception):
    """An output's rows do not line up with the inputs' rows, or are not known to."""

    def __init__(self, *, is_certain: bool) -> None:
        self.is_certain = is_certain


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
            run.values = feeds(run, self._place.host_memory, device)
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
        self.computed_ms = self.steps[-1].ended_ms
        if index < len(self._stages):
            return None
        if self._keeps_feeds:
            self.feeds_for_planner = private_feeds(run, self._place.host_memory)
        return self._results()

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

    def _results(self) -> Results:
        """The blocks in them now belong to the host."""
        run, names, arena = self.run, self._outputs, self._place.arena
        values = run.values
        if len(run.jobs) == 1:
            placed = {n: run.assembled.pop(n) for n in names if n in run.assembled}
            return [{n: placed.get(n) or tensors.pack(to_host(values[n]), arena) for n in names}]
        outputs, rows = {name: to_host(values[name]) for name in names}, run.shapes[0][1][:1]
        if any(getattr(value, "shape", ())[:1] != rows for value in outputs.values()):
            raise Unbatchable(is_certain=True)
        results, start = [], 0
        for job in run.jobs:
            stop = start + rows_of(job)
            results.append({n: tensors.pack(v[start:stop], arena) for n, v in outputs.items()})
            start = stop
        return results


def feeds(run: Run, memory: Mapping[int, mmap.mmap], device: Device | None) -> dict[str, Any]:
    """The run's inputs. Without a device, those that lie on one are made up."""

    def unpack(name: str, packed: Packed) -> Any:
        dtype, shape, payload = packed.dtype, packed.shape, packed.data
        if type(payload) is not DeviceBuffer:
            return tensors.unpack(packed, memory)
        if device is None:
            assert run.model.entry is not None
            return made_up_feeds(run.model.entry.signature, {name: shape}, 1)[name]
        return DevicePointer(device.address(payload), dtype, shape)

    each = [{name: unpack(name, packed) for name, packed in job.feeds.items()} for job in run.jobs]
    if len(each) > 1:
        return {name: np.concatenate([own[name] for own in each]) for name in each[0]}
    for name, value in run.state.items():
        each[0][name] = np.zeros(*value) if type(value) is Zeros else value
    return each[0]


def private_feeds(run: Run, memory: Mapping[int, mmap.mmap]) -> dict[str, Any]:
    """A copy of the run's inputs, for the planner."""
    return {name: private(to_host(value)) for name, value in feeds(run, memory, None).items()}


def private(value: Any) -> Any:
    """The host reuses shared memory as soon as a job has ended."""
    if type(value) is list:
        return list(map(private, value))
    return value.copy() if type(value) is np.ndarray else value
