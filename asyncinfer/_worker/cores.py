"""Carries out the CPU policy's choice of cores, and tells it how long the render thread waited."""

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
        self._is_polite, self._planner_ids = True, frozenset[int]()
        self._steering = Steering(machine, shared) if machine.can_pin else None

    def note_planners(self, planners: list[psutil.Process]) -> None:
        # On a small machine, a planner that was steered would time slices on too few cores.
        if self._steering and not self._machine.is_small:
            self._planner_ids = frozenset().union(*map(processes.thread_ids, planners))

    def note_delay(self, now: float) -> None:
        """Call it before taking new marks."""
        waited_ms = threads.waited_ms(self._host_pid, int(self._cells[counters.RENDER_THREAD]))
        if waited_ms is not None:
            self._policy.blame.note_delay(now, waited_ms)

    def steer(self, now: float, lanes: Lanes, store: SessionStore) -> None:
        policy, frames = self._policy, self._policy.frames
        # The controller gets a core at once from idle work, and must not take one from a frame.
        if self._is_polite != (is_polite := policy.prefers_idle(now)):
            self._is_polite = is_polite
            threads.set_preempting(not is_polite)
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
