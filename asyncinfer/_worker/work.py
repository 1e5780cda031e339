"""`Work`, an immutable description of one pass through a model, and `Product`, its result.

A source, which looks after one kind of job on the controller's thread, makes the description. A
lane, which is a pool of threads that compute, carries it out. The description never changes, so the
two can share it without a lock.
"""

import mmap
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from .._devices import Device
from .._devices.program import made_up_feeds
from .._devices.stage import DevicePointer, OrtValue, Uploaded, shape_of, to_host
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary.conforming import NO_TENSOR, typed
from .._vocabulary.messages import DeviceBuffer, Packed, Resident, Submit
from .._vocabulary.plan import Feeds, Shapes
from .holds import HeldTensor
from .models import LoadedModel, Program
from .state import Zeros

Memory = Mapping[int, mmap.mmap]
"""The host's shared memory, by segment."""


class Unbatchable(Exception):
    """An output's rows do not line up with the inputs' rows."""


class Tensors(NamedTuple):
    """The tensors of a pass under way. Some lie in shared memory, so sources never see them."""

    values: dict[str, Any]
    assembled: dict[str, Packed]
    """Outputs that slices are putting together where the host can read them."""


class Product(NamedTuple):
    results: list[dict[str, Packed]]
    """Each job's outputs, ready to send."""
    kept: Any = None
    """What the source keeps, such as a stream's next state. It does not lie in shared memory."""
    following: Work | None = None
    """The next pass, which the lane may start at once. Its product then replaces this one."""


class Work(Struct, frozen=True):
    model: LoadedModel
    jobs: tuple[Submit, ...]
    """If there are several jobs, their inputs are stacked into a batch."""
    state: Feeds = {}
    """Inputs that come from the source, and not from the host."""
    keeps: Collection[str] = ()
    """The names of the outputs that stay in the worker, in `Product.kept`."""
    repeats: bool = False
    """Whether the product may have a `following` pass."""
    program: Program | None = None
    """The plan to use. If None, a plan is chosen by the inputs' shapes."""
    rows: int = 0
    """The number of rows in a batch. Counting them anew as each job joins would be quadratic."""

    def shapes(self) -> Shapes:
        feeds = self.jobs[0].feeds
        if len(self.jobs) > 1:
            return tuple((name, (self.rows, *feeds[name].shape[1:])) for name in feeds)
        shapes = [(name, packed.shape) for name, packed in feeds.items()]
        return (*shapes, *[(name, shape_of(value)) for name, value in self.state.items()])

    def outputs(self) -> list[str]:
        """Name the outputs that go to the host. State stays here unless asked for by name."""
        names = [] if self.jobs[0].hold else self.model.outputs
        if not self.keeps or self.model.load.outputs:
            return names
        return [name for name in names if name not in self.keeps] or names

    # Lanes call the rest.

    def feeds(self, memory: Memory, device: Device | None) -> Feeds:
        """Build the model's inputs. If `device` is None, inputs in GPU buffers are made up."""

        def unpack(name: str, packed: Packed) -> Any:
            dtype, shape, payload = packed.dtype, packed.shape, packed.data
            if type(payload) is Resident:
                return self._fitted(name, payload.tensor)
            if type(payload) is not DeviceBuffer:
                return tensors.unpack(packed, memory)
            if device is None:
                assert self.model.entry is not None
                return made_up_feeds(self.model.entry.signature, {name: shape}, 1)[name]
            return DevicePointer(device.address(payload), dtype, shape)

        each = [{name: unpack(name, p) for name, p in job.feeds.items()} for job in self.jobs]
        if len(each) > 1:
            return {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        for name, value in self.state.items():
            if type(value) is Packed:  # A stream's first state.
                value = unpack(name, value)
            each[0][name] = np.zeros(*value) if type(value) is Zeros else value
        return each[0]

    def planner_feeds(self, memory: Memory) -> Feeds:
        """Return a copy of the inputs, which the planner can use after the job has ended."""
        return {name: _owned(to_host(value)) for name, value in self.feeds(memory, None).items()}

    def keep(self, values: Feeds) -> Feeds:
        given = self.jobs[0].feeds
        # On a GPU, an input that is also an output may still point into the host's memory.
        return {n: _owned(to_host(values[n]) if n in given else values[n]) for n in self.keeps}

    def _fitted(self, name: str, held: HeldTensor) -> Any:
        """Return a held tensor's value, in the type and the place that this model needs.

        The value is copied off its device only if it must be cast, or if the model runs on the CPU.
        """
        spec, device, value = self.model.input_named(name), self.model.device, held.value
        must_cast = held.dtype not in (NO_TENSOR, spec.dtype)
        if must_cast or not device.is_gpu:
            device.host_copies += type(value) is OrtValue and value.device_name().lower() != "cpu"
            value = to_host(value)
        return typed(spec, value) if must_cast else value

    def conclude(self, finished: Tensors, names: list[str], arena: Arena) -> Product:
        """Pack the named outputs for sending. Their shared memory then belongs to the host."""
        values, assembled = finished
        if len(self.jobs) == 1:
            kept, placed = self.keep(values), {n: assembled.pop(n) for n in names if n in assembled}
            packed = {n: placed.get(n) or tensors.pack(to_host(values[n]), arena) for n in names}
            if self.jobs[0].hold and not self.model.device.is_gpu:
                # ORT's own value would keep its session alive, and so a pool of threads.
                kept = {name: to_host(value) for name, value in kept.items()}
            return Product([packed], kept)
        outputs, rows = {name: to_host(values[name]) for name in names}, self.shapes()[0][1][:1]
        if any(getattr(value, "shape", ())[:1] != rows for value in outputs.values()):
            raise Unbatchable
        results, start = [], 0
        for job in self.jobs:
            stop = start + rows_of(job)
            results.append({n: tensors.pack(v[start:stop], arena) for n, v in outputs.items()})
            start = stop
        return Product(results)


class WarmUp(Work, frozen=True):
    """A first run of a plan, in which a GPU compiles its kernels, so that no caller's job has to.

    Its `state` is the example that the caller gave, if any.
    """

    def shapes(self) -> Shapes:
        assert self.program is not None
        return self.program.plan.shapes

    def outputs(self) -> list[str]:
        return []

    def feeds(self, memory: Memory, device: Device | None) -> Feeds:
        assert self.model.entry is not None
        return dict(self.state) or made_up_feeds(self.model.entry.signature, dict(self.shapes()), 1)


def _owned(value: Any) -> Any:
    """Copy an array that is only a view, as all that lie in shared memory are."""
    if type(value) is list:
        return list(map(_owned, value))
    value = value.array if type(value) is Uploaded else value
    return value.copy() if type(value) is np.ndarray and not value.flags.owndata else value


def rows_of(job: Submit) -> int:
    """How many rows the job adds to a batch; 0 if its inputs do not agree on that."""
    rows = {packed.shape[0] if packed.shape else 0 for packed in job.feeds.values()}
    return rows.pop() if len(rows) == 1 else 0
