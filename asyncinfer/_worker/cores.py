"""Applies the CPU policy's choice of which cores inference may use.

This file turns that choice into an `Order` for the steering thread, which pins the threads. It also
tells the policy how long the render thread has waited for a core, which is evidence that inference
made a frame late.
"""

import psutil

from .._scheduling import CpuPolicy
from .._transport import counters, processes, threads
from .._vocabulary.machine import Machine
from .launcher import Lanes
from .sessions import SessionStore
from .steering import Order, Steering


class Cores:
    def __init__(
        self, policy: CpuPolicy, machine: Machine, shared: counters.Counters, host_pid: int
    ) -> None:
        self._policy, self._machine, self._host_pid = policy, machine, host_pid
        self._cells = shared.cells
        self._never_preempts, self._planner_ids = True, frozenset[int]()
        self._steering = Steering(machine, shared) if machine.can_pin else None

    def note_planners(self, planners: list[psutil.Process]) -> None:
        # On a small machine, do not pin the planner: it would time slices on too few cores.
        if self._steering and not self._machine.is_small:
            self._planner_ids = frozenset().union(*map(processes.thread_ids, planners))

    def note_delay(self, now: float) -> None:
        """Tell the policy the render thread's total wait for a core. Call before taking marks."""
        waited_ms = threads.waited_ms(self._host_pid, int(self._cells[counters.RENDER_THREAD]))
        if waited_ms is not None:
            self._policy.blame.note_delay(now, waited_ms)

    def steer(self, now: float, lanes: Lanes, store: SessionStore) -> None:
        policy, frames = self._policy, self._policy.frames
        # While inference runs at idle priority, the controller gets a core from it at once. So the
        # controller then gives up pre-empting other threads, which could delay a frame.
        if self._never_preempts != (never_preempts := policy.prefers_idle(now)):
            self._never_preempts = never_preempts
            threads.set_preempting(not never_preempts)
        if not self._steering or not frames.count:
            return
        groups = (
            lanes.short.ids,
            lanes.normal.ids,
            lanes.idle.ids,
            self._planner_ids,
            *store.threads_in_use(now),
        )
        order = Order(groups)
        if frames.is_running(now) and policy.is_steered:
            borrower = min(lanes.idle.busy, default=None) if policy.may_borrow else None
            loan = borrower, bool(borrower) and policy.must_borrow(now), policy.is_hurried
            order = Order(groups, True, policy.cores_allowed, *loan)
        self._steering.follow(order, frames.rhythm)
