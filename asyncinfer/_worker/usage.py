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
"""The time to average over. Systems count CPU time in steps of 10 ms or more, so a shorter window
would be mostly rounding."""
_QUIET_CORES, _STARVED_CORES = 0.25, 0.04
"""Other programs are quiet below the first figure, and inference is starved below the second."""


class Meter:
    def __init__(self, machine: Machine, host_pid: int) -> None:
        self._cpus, self._quota = machine.cpus, machine.quota
        self._host = functools.cache(lambda: psutil.Process(host_pid))  # It may have gone already.
        self._readings: deque[tuple[float, ...]] = deque()
        self._planners_s, self._trying_readings = 0.0, 0
        self._planners: dict[psutil.Process, float] = {}

    def read(
        self, planners: list[psutil.Process], *, has_work: bool, is_trying: bool
    ) -> Usage | None:
        """Take a reading, and return the recent use of the cores.

        Returns None until there are enough readings, and in sandboxes that do not count CPU time.
        `is_trying` says that a thread at idle priority has something to compute.
        """
        readings, self._trying_readings = self._readings, (self._trying_readings + 1) * is_trying
        with suppress(psutil.Error, OSError):
            readings.append(self._totals(planners))
        while len(readings) > 2 and readings[-1][0] - readings[1][0] >= _WINDOW_S:
            readings.popleft()
        if len(readings) < 2:
            return None
        # With no work under way, a wrong reading disturbs nothing. So if other programs were quiet
        # in the latest interval, believe that without waiting for a whole window.
        if not has_work and (latest := self._since(readings[-2])) and latest.others < _QUIET_CORES:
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
            # The CPU quota is what limits inference. While a whole core is idle, other programs are
            # not in the way, so they are not counted.
            idle, others = unspent, others * (idle < 1)
        elif self._trying_readings > len(self._readings) and ours < _STARVED_CORES:
            # Inference tried to run for the whole window and got almost nothing, so any idle time
            # is out of its reach.
            idle = 0.0
        return Usage(idle, idle + ours, others)

    def _totals(self, planners: list[psutil.Process]) -> tuple[float, ...]:
        """Return running totals in seconds.

        They are the clock, all the CPU time that the system has counted, idle time, the host's CPU
        time, and that of the worker with its planners.
        """
        times = psutil.cpu_times(percpu=True)
        if len(times) > len(self._cpus):
            times = [t for cpu, t in enumerate(times) if cpu in self._cpus]
        # Count time that a hypervisor stole as idle, since a higher priority would not win it back.
        idle = sum(t.idle + getattr(t, "iowait", 0) + getattr(t, "steal", 0) for t in times)
        before, self._planners = self._planners, {p: processes.computed_ms(p) for p in planners}
        for planner, total_ms in self._planners.items():
            self._planners_s += max(0.0, total_ms - before.get(planner, 0.0)) / 1000
        host, ours = (
            processes.computed_ms(self._host()) / 1000,
            time.process_time() + self._planners_s,
        )
        return time.monotonic(), sum(map(sum, times)), idle, host, ours
