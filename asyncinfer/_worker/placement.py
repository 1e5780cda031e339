"""Which cores polite work may use, where the system lets a thread choose.

Idle priority alone is not enough on Linux, for two reasons. A thread that waits behind the render
thread is now and then given a whole scheduler tick. And a core that runs only such threads counts
as idle, so a pool's thread is woken on the core of the very thread that it was meant to help.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

from .._devices import Stage
from .._transport import system

_NO_CORE = -1


@dataclass
class _Group:
    threads: list[int]
    avoided: int | None = None

    def avoid(self, core: int) -> None:
        if core != self.avoided:
            self.avoided = core
            system.avoid_core(self.threads, core)


class Placement:
    """Keeps the polite lane off the render thread's core, and ORT's pools off the lane's."""

    def __init__(self) -> None:
        self._lane = _Group([])
        self._latest: Callable[[], Stage | None] = lambda: None
        self._pools: WeakKeyDictionary[Stage, _Group] = WeakKeyDictionary()
        self._seen: set[int] = set()
        self._is_loose = False

    def adopt_lane(self, thread: int) -> None:
        self._lane, self._seen = _Group([thread]), system.idle_pool_threads()

    def settle(self, host_core: int, *, loose: bool) -> None:
        """`loose` allows any core, from now on and to the run that is under way."""
        self._is_loose = loose
        self._lane.avoid(_NO_CORE if loose else host_core)
        if loose and (stage := self._latest()):
            self._pools[stage].avoid(_NO_CORE)

    def spread(self, stage: Stage) -> None:
        """Call on the lane, before each run of a stage, and so before it makes the next."""
        if (pool := self._pools.get(stage)) is None:
            seen, self._seen = self._seen, system.idle_pool_threads()
            pool = self._pools[stage] = _Group(list(self._seen - seen))
        if pool.threads:
            self._latest = ref(stage)
            pool.avoid(_NO_CORE if self._is_loose else system.current_core())
