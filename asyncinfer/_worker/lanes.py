"""Where the computing happens: on the CPU at one priority, or on a GPU.

A lane is handed a step and the tensors so far, and hands the tensors back with the outcome. It
knows nothing of queues, policies or answers, and those tensors are all that it changes.
"""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices import Device, Stage
from .._devices.program import run_slice
from .._transport import system, tensors
from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.plan import Feeds, Plan, Shape
from .executors import Executors, Inbox, attempt
from .work import Memory, Product, Tensors, Work


class Step(NamedTuple):
    """The part of some work that one grant allows."""

    work: Work
    device: Device
    stages: Sequence[Stage]
    plan: Plan | None
    """None if the one stage is the whole model."""
    first: int
    usual_ms: Sequence[float]
    """Of each slice that may run, from `first` on."""
    until_ms: float
    outputs: list[str]
    copies_feeds: bool
    """The planner wants these inputs, if the work finishes."""


class Stretch(NamedTuple):
    """Slices that were timed together. The whole model counts as one."""

    first: int
    slices: int
    began_ms: float
    ended_ms: float
    cost_ms: float


_Launched = tuple[int, int, float, Any, Any]


class Execution:
    """A step on its lane.

    Meanwhile the controller may take `stretches` as they come, and call `stop` and `abort`. It may
    read the rest once the lane has reported.
    """

    is_stopping = is_aborted = False
    planner_feeds: Feeds | None = None
    began_ms = prepared_ms = computed_ms = 0.0
    core_wait_ms = 0.0
    """For how long its thread was without a core, once it had begun."""
    laps = 0
    """How many passes have finished."""

    def __init__(self, step: Step, so_far: Tensors, memory: Memory, arena: Arena) -> None:
        self.step, self.tensors, self.next = step, so_far, step.first
        self.stretches: deque[Stretch] = deque()
        self._memory, self._arena, self._options = memory, arena, step.device.run_options()
        self._launched: queue.SimpleQueue[_Launched | Exception] = queue.SimpleQueue()

    def stop(self) -> None:
        """Begin no further slice or pass."""
        self.is_stopping = True

    def abort(self) -> None:
        """Fail at the next node."""
        self.is_stopping = self.is_aborted = self._options.terminate = True

    def compute(self, resizes: bool) -> Product | None:
        """On the CPU. Gives None if slices remain."""
        self.began_ms, ran_ms = now_ms(), system.running_ms()
        try:
            return self._compute(resizes)
        finally:
            self.core_wait_ms = max(0.0, ran_ms - system.running_ms() + now_ms() - self.began_ms)

    def _compute(self, resizes: bool) -> Product | None:
        step, values = self.step, self.tensors.values
        if not step.first and not values:
            values |= step.work.feeds(self._memory, step.device)
            self.prepared_ms = now_ms()
            if resizes and step.plan:
                return None  # That has used up the time that was granted.
        for usual_ms in step.usual_ms:
            if self.next > step.first and not self._has_time_for(usual_ms):
                break
            cost_ms = self._await(*self._launch(self.next, 1))
        product = self._conclude(step.work)
        while product and (work := product.following) and not step.plan:
            if not self._has_time_for(cost_ms):
                break
            try:
                self.tensors = Tensors(work.feeds(self._memory, step.device), {})
                cost_ms = self._await(*self._launch(0, 1))
                product = self._conclude(work)
            except Exception:
                break  # The passes so far still count. If it fails again, its own step will say so.
        return product

    def launch(self) -> None:
        """A GPU is handed all the slices at once. Another thread may `collect` meanwhile."""

        def launch_all() -> _Launched:
            with self.step.device.guarded():
                return self._launch(self.step.first, len(self.step.usual_ms))

        self.began_ms = now_ms()
        self._launched.put(attempt(launch_all))

    def collect(self) -> Product | None:
        if isinstance(launched := self._launched.get(), Exception):
            raise launched
        with self.step.device.guarded():
            self._await(*launched)
        return self._conclude(self.step.work)

    def _has_time_for(self, cost_ms: float) -> bool:
        return not self.is_stopping and self.computed_ms + cost_ms <= self.step.until_ms

    def _launch(self, first: int, count: int) -> _Launched:
        step, values, began_ms, in_flight = self.step, self.tensors.values, now_ms(), None
        began = step.device.begin()
        if plan := step.plan:
            in_flight = [
                run_slice(step.stages[i], plan.slices[i], values, self._options, self._allocate)
                for i in range(first, first + count)
            ]
        else:
            step.stages[0].run(values, self._options)
        if (mirror := step.work.jobs[0].mirror) and first + count == len(step.stages):
            step.device.mirror(values[mirror.output], mirror.buffer)
        step.device.end(began)
        return first, count, began_ms, began, in_flight

    def _await(self, first: int, count: int, began_ms: float, began: Any, _alive: Any) -> float:
        """What a GPU has yet to read stays alive until it has finished."""
        cost_ms = self.step.device.finish(began)
        self.next, self.computed_ms = first + count, now_ms()
        self.stretches.append(Stretch(first, count, began_ms, self.computed_ms, cost_ms))
        return cost_ms

    def _conclude(self, work: Work) -> Product | None:
        if self.next < len(self.step.stages):
            return None
        if self.step.copies_feeds and not self.laps:
            self.planner_feeds = work.planner_feeds(self._memory)
        self.laps += 1
        return work.conclude(self.tensors, self.step.outputs, self._arena)

    def _allocate(self, name: str, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
        """An output that goes to the host is put together where the host can read it."""
        if name not in self.step.outputs:
            return np.empty(shape, dtype)
        self.tensors.assembled[name], array = tensors.reserve(dtype, shape, self._arena)
        return array


class GpuLane:
    """A GPU has one queue, so one thread feeds it. Others upload ahead of it and wait behind it."""

    def __init__(self, inbox: Inbox, device: Device) -> None:
        self.feeding, self.staging = Executors(inbox, 1), Executors(inbox, 1)
        self._waiting = Executors(inbox, 1) if device.in_flight > 1 else self.feeding
        self._device = device

    def stage(self, work: Work, memory: Memory, then: Callable[[Feeds | Exception], None]) -> None:
        """Make the inputs ready on the GPU. That is no work for it, and needs no grant."""

        def upload() -> Feeds:
            self._device.upload(values := work.feeds(memory, self._device))
            if mirror := work.jobs[0].mirror:
                self._device.address(mirror.buffer)
            return values

        self.staging.launch(upload, then)

    def launch(
        self, execution: Execution, then: Callable[[Product | Exception | None], None]
    ) -> None:
        self.feeding.launch(execution.launch)
        self._waiting.launch(execution.collect, then)
