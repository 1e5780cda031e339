"""A job, or a batch of them, on its way through the slices: the executor."""

import mmap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._devices import Device
from .._devices.program import made_up_feeds, run_slice
from .._devices.stage import DevicePointer, to_host
from .._scheduling import Costs, Form, Grant, Task
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary.messages import DeviceBuffer, Packed, Submit
from .._vocabulary.plan import Shape, Shapes
from .models import Model, Program
from .placement import Placement

_UNPLANNED = Costs([0.0])


class Unbatchable(Exception):
    """An output's rows do not line up with the inputs' rows."""


class Run(Task):
    def __init__(self, model: Model, job: Submit) -> None:
        super().__init__(model.load.model, _UNPLANNED, job.priority, job.deadline_ms)
        self.model = model
        self.jobs = [job]
        self.rows = 0
        self.program: Program | None = None
        self.is_unplannable = False
        self.values: dict[str, Any] | None = None
        """Every tensor alive so far; None until the first slice."""
        self.state: dict[str, Any] = {}
        self.cancelled: set[int] = set()
        self.on_end: Callable[[], None] | None = None
        self.started_ms = self.compute_ms = self.waited_from_ms = 0.0
        self.slices = 0
        self._assembled: dict[str, Packed] = {}

    @property
    def shapes(self) -> Shapes:
        """In the order of the model's inputs."""
        assert self.model.entry is not None
        feeds = self.jobs[0].feeds
        if len(self.jobs) > 1:
            return tuple((name, (self.rows, *feeds[name][1][1:])) for name in feeds)
        if not self.state:
            return tuple([(name, packed[1]) for name, packed in feeds.items()])
        shapes = {name: packed[1] for name, packed in feeds.items()}
        shapes |= {name: _shape(value) for name, value in self.state.items()}
        return tuple(
            (s.name, shapes[s.name]) for s in self.model.entry.signature.inputs if s.name in shapes
        )

    def assign(self, program: Program | None, shapes: Shapes) -> None:
        self.program = program
        self.costs = program.costs(shapes) if program else Costs([0.0])

    def feeds(self, memory: Mapping[int, mmap.mmap], device: Device | None) -> dict[str, Any]:
        """The inputs. Without a device they are for the planner, which needs host memory."""
        each = [
            {name: self._unpack(name, packed, memory, device) for name, packed in job.feeds.items()}
            for job in self.jobs
        ]
        if len(each) > 1:
            return {name: np.concatenate([feeds[name] for feeds in each]) for name in each[0]}
        if device is None:
            feeds = each[0] | {name: to_host(value) for name, value in self.state.items()}
            return {name: feeds[name] for name, _ in self.shapes}
        return each[0] | self.state if self.state else each[0]

    def advance(self, grant: Grant, device: Device, arena: Arena, placement: Placement) -> float:
        """Run the granted slices back to back, and give the device time that they took."""
        values, program = self.values, self.program
        assert values is not None

        def allocate(name: str, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
            self._assembled[name], array = tensors.reserve(dtype, shape, arena)
            return array

        if program is None or grant.form is Form.WHOLE:
            stage = self.model.whole(grant.polite)
            if grant.polite:
                placement.spread(stage)
            device.begin()
            stage.run(values)
            self.slices += 1
        else:
            span = range(self.next, self.next + grant.slices)
            stages = [program.stage(index, grant.form, grant.polite, self.costs) for index in span]
            if grant.polite:
                placement.spread(stages[0])
            device.begin()
            # What a GPU has yet to read stays alive until it has finished.
            _in_flight = [
                run_slice(stage, program.plan.slices[index], values, allocate)
                for index, stage in zip(span, stages, strict=True)
            ]
            self.slices += grant.slices
        if (mirror := self.jobs[0].mirror) and self.next + grant.slices == len(self.costs):
            device.mirror(values[mirror[0]], mirror[1])
        return device.finish()

    def results(self, names: list[str], arena: Arena) -> list[dict[str, Packed]]:
        """Each job's outputs, ready to send. The blocks in them now belong to the host."""
        values = self.values
        assert values is not None
        if len(self.jobs) == 1:
            placed = {n: self._assembled.pop(n) for n in names if n in self._assembled}
            return [{n: placed.get(n) or tensors.pack(to_host(values[n]), arena) for n in names}]
        outputs = {name: to_host(values[name]) for name in names}
        if any(getattr(value, "shape", ())[:1] != (self.rows,) for value in outputs.values()):
            raise Unbatchable
        results, start = [], 0
        for job in self.jobs:
            stop = start + rows_of(job)
            results.append(
                {n: tensors.pack(value[start:stop], arena) for n, value in outputs.items()}
            )
            start = stop
        return results

    def release(self, arena: Arena) -> None:
        self.values = None
        while self._assembled:
            arena.free(self._assembled.popitem()[1][2])

    def _unpack(
        self, name: str, packed: Packed, memory: Mapping[int, mmap.mmap], device: Device | None
    ) -> Any:
        dtype, shape, payload = packed
        if type(payload) is not DeviceBuffer:
            return tensors.unpack(packed, memory)
        if device is None:
            assert self.model.entry is not None
            return made_up_feeds(self.model.entry.signature, {name: shape}, 1)[name]
        return DevicePointer(device.address(payload), dtype, shape)


def rows_of(job: Submit) -> int:
    """How many rows the job adds to a batch; 0 if its inputs do not agree on that."""
    rows = {shape[0] if shape else 0 for _, shape, _ in job.feeds.values()}
    return rows.pop() if len(rows) == 1 else 0


def _shape(value: Any) -> Shape:
    shape = getattr(value, "shape", ())
    return tuple(shape() if callable(shape) else shape)
