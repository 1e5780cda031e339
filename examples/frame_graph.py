"""Paces a pygame loop at 60 Hz, and draws its frame times under the runtime's verdict on them."""

import time
from collections import deque

import pygame

PERIOD_S = 1 / 60


class FrameGraph:
    def __init__(self, runtime, width):
        self.runtime, self.font, self.explained = runtime, pygame.Font(size=20), 0
        self.periods, self.began = deque(maxlen=width // 4), time.perf_counter()

    def wait(self):
        time.sleep(max(0, self.began + PERIOD_S - time.perf_counter()))
        self.periods.append((time.perf_counter() - self.began) / PERIOD_S)
        self.began = time.perf_counter()

    def draw(self, screen):
        if self.began > self.explained + 1:  # It takes about a millisecond, so not in every frame.
            self.explained, sentence = self.began, self.runtime.explain().sentences[0]
            self.verdict = self.font.render(sentence, True, "white", "black")
        for index, periods in enumerate(self.periods):
            height, colour = 20 * min(periods, 4), "red" if periods > 1.25 else "green3"
            screen.fill(colour, (4 * index, screen.height - height, 3, height))
        screen.blit(self.verdict, (4, screen.height - 40))
