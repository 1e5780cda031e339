"""Paces a pygame loop at 60 Hz, and draws its frame times."""

import time
from collections import deque

PERIOD_S = 1 / 60


class FrameGraph:
    def __init__(self, width):
        self.periods, self.began = deque(maxlen=width // 4), time.perf_counter()

    def wait(self):
        time.sleep(max(0, self.began + PERIOD_S - time.perf_counter()))
        self.periods.append((time.perf_counter() - self.began) / PERIOD_S)
        self.began = time.perf_counter()

    def draw(self, screen):
        for index, periods in enumerate(self.periods):
            height, colour = 20 * min(periods, 4), "red" if periods > 1.25 else "green3"
            screen.fill(colour, (4 * index, screen.height - height, 3, height))
