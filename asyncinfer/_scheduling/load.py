"""How much of each period the host needs, learnt from the processor time that it uses."""

from collections import deque
from statistics import median, median_high

_PEAK_FRAMES, _PEAK_SHARE = 120, 0.05


class Load:
    def __init__(self, cores: int) -> None:
        self.tail_ms = 0.0
        """How long the host's threads usually go on after the end mark."""
        self._cores = cores
        self._widths = deque([1.0], maxlen=3)
        self._tails: deque[float] = deque(maxlen=7)
        self._busy: deque[float] = deque(maxlen=15)
        self._spare: deque[float] = deque(maxlen=_PEAK_FRAMES)

    @property
    def busy_ms(self) -> float:
        return median(self._busy)

    @property
    def least_spare_ms(self) -> float:
        """What the heavier frames of late have left of a period."""
        return sorted(self._spare)[int(len(self._spare) * _PEAK_SHARE)]

    def learn_width(self, cores: float) -> None:
        """Take in how many cores the host kept busy between one frame's marks."""
        self._widths.append(cores)

    def weigh(self, marked_ms: float, cpu_ms: float, period_ms: float) -> None:
        """Take in one frame. What its marks do not account for of `cpu_ms` came after them."""
        inside_ms = min(cpu_ms, marked_ms * median_high(self._widths))
        self._tails.append((cpu_ms - inside_ms) / self._cores)
        self._busy.append(min(marked_ms, inside_ms) + self._tails[-1])
        if period_ms:
            self._spare.append(period_ms - self._busy[-1])
        self.tail_ms = median(self._tails)
