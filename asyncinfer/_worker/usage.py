"""Measures how the machine's cores have been used of late, for the policy and for explanations."""

import functools
import time
from collections import deque
from contextlib import suppress

import psutil

from .._scheduling import Usage
from .._transport import processes
from .._vocabulary.machine import Machine

_WINDOW_S = 0.3
"""Systems count in steps of 10 ms or more, so a shorter time would be mostly rounding."""
_QUIET, _STARVED = 0.25, 0.04
"""In cores."""


class Meter:
    def __init__(self, machine: Machine, host_pid: int) -> None:
        self._cpus, self._quota = machine.cpus, machine.quota
        self._host = functools.cache(lambda: psutil.Process(host_pid))  # It may have gone already.
        self._readings: deque[tuple[float, ...]] = deque()
        self._planners_s, self._tries = 0.0, 0
        self._planners: dict[psutil.Process, float] = {}

    def read(
        self, planners: list[psutil.Process], *, has_work: bool, is_trying: bool
    ) -> Usage | None:
        """None until there is enough to go by, and in sandboxes that do not count.

        `is_trying` says that a thread at idle priority has something to compute.
        """
        readings, self._tries = self._readings, (self._tries + 1) * is_trying
        with suppress(psutil.Error, OSError):
            readings.append(self._totals(planners))
        while len(readings) > 2 and readings[-1][0] - readings[1][0] >= _WINDOW_S:
            readings.popleft()
        if len(readings) < 2:
            return None
        # With no work under way there is none to disturb, so one quiet moment is believed.
        if not has_work and (latest := self._since(readings[-2])) and latest.others < _QUIET:
            self._readings = deque([readings[-1]])
            return latest
        return self._since(readings[0]) if readings[-1][0] - readings[0][0] >= _WINDOW_S else None

    def _since(self, then: tuple[float, ...]) -> Usage | None:
        passed_s, *spent_s = (b - a for a, b in zip(then, self._readings[-1], strict=True))
        if passed_s <= 0 or spent_s[0] <= 0:
            return None
        _, idle, host, ours = (seconds / passed_s for seconds in spent_s)
        others = len(self._cpus) - idle - host - ours
        if idle > (unspent := max(0.0, self._quota - host - ours)):
            idle, others = unspent, others * (idle < 1)  # The quota is the limit, and not they.
        elif self._tries > len(self._readings) and ours < _STARVED:
            idle = 0.0  # Whatever is idle, it is out of inference's reach.
        return Usage(idle, idle + ours, others)

    def _totals(self, planners: list[psutil.Process]) -> tuple[float, ...]:
        """In seconds: the clock, all that the system has counted, idle time, the host's, ours."""
        times = psutil.cpu_times(percpu=True)
        if len(times) > len(self._cpus):
            times = [t for cpu, t in enumerate(times) if cpu in self._cpus]
        # Time that a hypervisor has taken would not be won by a higher priority.
        idle = sum(t.idle + getattr(t, "iowait", 0) + getattr(t, "steal", 0) for t in times)
        before, self._planners = self._planners, {p: processes.computed_ms(p) for p in planners}
        for planner, total_ms in self._planners.items():
            self._planners_s += max(0.0, total_ms - before.get(planner, 0.0)) / 1000
        host, ours = (
            processes.computed_ms(self._host()) / 1000,
            time.process_time() + self._planners_s,
        )
        return time.monotonic(), sum(map(sum, times)), idle, host, ours
