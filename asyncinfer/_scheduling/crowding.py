"""Whether another program has some of the cores, so that threads which wait for each other crawl.

Only a wide run can tell, by being starved. So the belief lapses, and holds for twice as long if the
next runs bear it out.
"""

import math

_SHORTEST_MS, _LONGEST_MS = 500.0, 16_000.0


class Crowding:
    def __init__(self) -> None:
        self._for_ms, self._until_ms = _SHORTEST_MS, -math.inf

    def holds(self, now_ms: float) -> bool:
        return now_ms < self._until_ms

    def starved(self, began_ms: float, now_ms: float) -> None:
        if not self.holds(now_ms):
            is_borne_out = began_ms < self._until_ms + _SHORTEST_MS
            self._for_ms = min(2 * self._for_ms, _LONGEST_MS) if is_borne_out else _SHORTEST_MS
            self._until_ms = now_ms + self._for_ms
