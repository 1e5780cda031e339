"""The machine's layout: which cores this process may use, which are fast, and its cgroup's limits.

Counting logical CPUs would mislead. Two SMT siblings share one core, an efficiency core holds up
every node whose work is shared out evenly, and a container may see 64 cores but be allowed 2.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

_LARGE = 4
"""With at least this many cores, one is always left to the render thread."""


class Machine(NamedTuple):
    cores: tuple[frozenset[int], ...]
    """The logical CPUs of each physical core in the affinity mask, with the fast cores first."""
    fast_count: int
    quota: float = math.inf
    """How many cores' worth of time the cgroup allows."""
    spare_threads: float = math.inf
    """How many more threads the cgroup allows."""
    can_pin: bool = False
    """Whether threads can be pinned to chosen CPUs."""

    @classmethod
    def of(cls, cores: Iterable[Iterable[int]], slow: Collection[int]) -> Self:
        """Make a layout from each core's logical CPUs. If all are slow, they count as fast."""
        ordered = sorted(set(map(frozenset, cores)), key=lambda c: (min(c) in slow, min(c)))
        return cls(tuple(ordered), sum(min(core) not in slow for core in ordered) or len(ordered))

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset().union(*self.cores)

    @property
    def usable(self) -> int:
        """How many threads can compute at full speed at once."""
        return max(1, int(min(self.fast_count, self.quota)))

    @property
    def has_quota(self) -> bool:
        return self.quota < len(self.cpus)

    @property
    def default_threads(self) -> int:
        return self.usable - (self.usable >= _LARGE)

    @property
    def is_small(self) -> bool:
        """Whether cores are so few that inference borrows the render thread's between frames."""
        return 1 < len(self.cores) < _LARGE and not self.has_quota

    def cpus_beside(self, cpu: int, count: int | None = None) -> frozenset[int]:
        """The logical CPUs of `count` cores, or of all cores, except the core that has `cpu`."""
        others = [core for core in self.cores if cpu not in core][:count]
        return frozenset().union(*others) or self.cpus - {cpu} or self.cpus
