"""Lanes: the threads that run models, on the CPU at one priority or on a GPU.

A lane is handed a `Step`, which is either a whole model or some of the slices that a plan has cut
the model into. It also gets the tensors computed so far, and hands them back with the outcome. A
lane knows nothing of queues, policies or answers, so it shares little with the controller.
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
    """The part of some work that one grant (the policy's permission to compute) allows."""

    work: Work
    device: Device
    stages: Sequence[Stage]
    plan: Plan | None
    """None if the one stage is the whole model."""
    first: int
    usual_ms: Sequence[float]
    """The expected cost of each slice that may run, from `first` on."""
    until_ms: float
    outputs: list[str]
    copies_feeds: bool
    """Whether to copy the inputs when the work finishes, so that a plan can be made for them."""


class Stretch(NamedTuple):
    """Slices that were timed together. The whole model counts as one."""

    first: int
    slices: int
    began_ms: float
    ended_ms: float
    cost_ms: float


_Launched = tuple[int, int, float, Any, Any]


class Execution:
    """A step that has been handed to a lane, and its progress.

    While the lane works, the controller may take finished `stretches`, and call `stop` and `abort`.
    The other fields are final only once the lane has reported the outcome.
    """

    is_stopping = is_aborted = False
    planner_feeds: Feeds | None = None
    began_ms = prepared_ms = computed_ms = 0.0
    core_wait_ms = 0.0
    """How long the lane's thread was without a core after the step had begun."""
    laps = 0
    """How many passes through the model have finished. A reply may make several in one step."""

    def __init__(self, step: Step, so_far: Tensors, memory: Memory, arena: Arena) -> None:
        self.step, self.tensors, self.next = step, so_far, step.first
        self.stretches: deque[Stretch] = deque()
        self._memory, self._arena, self._options = memory, arena, step.device.run_options()
        self._launched: queue.SimpleQueue[_Launched | Exception] = queue.SimpleQueue()

    def stop(self) -> None:
        """Begin no further slice or pass."""
        self.is_stopping = True

    def abort(self) -> None:
        """Make the step fail at the model's next node."""
        self.is_stopping = self.is_aborted = self._options.terminate = True

    def compute(self, resizes: bool) -> Product | None:
        """Run the step on the CPU. Returns None if slices remain for a later step.

        `resizes` says that the inputs include pictures, which must be resized first.
        """
        self.began_ms, self._ran_ms = now_ms(), system.running_ms()
        try:
            return self._compute(resizes)
        except Exception:
            self._note_core_wait(now_ms())
            raise

    def _note_core_wait(self, at_ms: float) -> None:
        self.core_wait_ms = max(0.0, at_ms - self.began_ms - (system.running_ms() - self._ran_ms))

    def _compute(self, resizes: bool) -> Product | None:
        step, values = self.step, self.tensors.values
        if not step.first and not values:
            values |= step.work.feeds(self._memory, step.device)
            self.prepared_ms = now_ms()
            if resizes and step.plan:
                self._note_core_wait(self.prepared_ms)
                # Resizing the pictures has used up the time that was granted.
                return None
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
                # Keep the passes that succeeded. The failed pass is tried again in a step of its
                # own, which reports the error if it recurs.
                break
        return product

    def launch(self) -> None:
        """Queue all of the step's slices on the GPU. Another thread may `collect` meanwhile."""

        def launch_all() -> _Launched:
            with self.step.device.guarded():
                return self._launch(self.step.first, len(self.step.usual_ms))

        self.began_ms = now_ms()
        self._launched.put(attempt(launch_all))

    def collect(self) -> Product | None:
        """Wait for the GPU to finish the step. Returns None if slices remain for a later step."""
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
        """Wait for launched slices to finish, and return their cost in milliseconds.

        `_alive` is unused, but keeps the tensors that a GPU has yet to read from being freed.
        """
        cost_ms = self.step.device.finish(began)
        self.next, self.computed_ms = first + count, now_ms()
        if not self.step.device.is_gpu:
            self._note_core_wait(self.computed_ms)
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
        """Allocate a tensor that slices fill in parts: in shared memory, if the host gets it."""
        if name not in self.step.outputs:
            return np.empty(shape, dtype)
        self.tensors.assembled[name], array = tensors.reserve(dtype, shape, self._arena)
        return array


class GpuLane:
    """The threads that drive a GPU.

    A GPU has one queue, so one thread feeds it. A second thread uploads inputs in advance. If the
    device can queue several steps, a third waits for their results, so that feeding can go on.
    """

    def __init__(self, inbox: Inbox, device: Device) -> None:
        self.feeding, self.staging = Executors(inbox, 1), Executors(inbox, 1)
        self._waiting = Executors(inbox, 1) if device.in_flight > 1 else self.feeding
        self._device = device

    def stage(self, work: Work, memory: Memory, then: Callable[[Feeds | Exception], None]) -> None:
        """Upload the inputs in advance. The GPU computes nothing, so this needs no grant."""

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
