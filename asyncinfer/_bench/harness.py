"""The benchmark's render loop, which runs strategies beside a scene at a fixed refresh rate.

A strategy is one way to run the model, and a turn is a short run of the loop with one strategy. A
round gives every strategy one turn on the same frames, in a shuffled order, so that slow changes in
the machine affect all alike. Each round lies between two turns with no inference. If those two
disagree, the machine has changed speed, and the round is run again.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

import psutil

from .._vocabulary import now_ms
from .scene import Scene
from .strategies import Strategy

# The machine has changed speed if it differs by more than the first, a fraction. A frame ran on a
# slowed core if its logic took more than the second times the usual processor time.
_DRIFT, _SLOWED = 0.07, 1.25
_REPEATS = 0.3
"""The most rounds that are run again, as a share of those asked for. It bounds the run's time."""


@dataclass
class Turn:
    """What was measured in one turn of one strategy."""

    work_ms: list[float] = field(default_factory=list)
    """For each frame, the time from when it could begin until it was drawn."""
    late: list[bool] = field(default_factory=list)
    slowed_late: int = 0
    """Late frames in which the core itself was slow: the same logic took more processor time."""
    host_ms: list[float] = field(default_factory=list)
    ages_ms: list[float] = field(default_factory=list)
    per_second: float = 0.0
    cpu_percent: float = 0.0
    gpu_percent: float | None = None


@dataclass
class Rounds:
    turns: dict[str, list[Turn]]
    """Each strategy's turns, with no inference first. The same index means the same round."""
    repeated: int = 0


@dataclass(frozen=True)
class Harness:
    period_ms: float
    turn_s: float
    swap: Callable[[], None] | None = None
    """Waits for the display's refresh. Without it the loop sleeps until the next is due."""
    gpu_percent: Callable[[], float] | None = None

    def compare(
        self,
        scene: Scene,
        rivals: Sequence[Strategy],
        count: int,
        on_round: Callable[[], None],
        until_ms: float = math.inf,
    ) -> Rounds:
        """Run `count` rounds, and call `on_round` after each one that is kept.

        Once two rounds are kept, no round begins that is expected to end after `until_ms`.
        """
        nothing, dice, round_ms = Strategy(), random.Random(0), 0.0
        rounds = Rounds({strategy.name: [] for strategy in (nothing, *rivals)})
        opening = None
        while (number := len(rounds.turns[nothing.name])) < count:
            if (began_ms := now_ms()) + round_ms > until_ms and number >= 2:
                break
            if opening is None:
                scene.calibrate()
                opening = scene.speed(number, self.take_turn(scene, nothing, number).work_ms)
            order = *dice.sample(rivals, len(rivals)), nothing
            turns = {strategy.name: self.take_turn(scene, strategy, number) for strategy in order}
            closing = scene.speed(number, turns[nothing.name].work_ms)
            round_ms = now_ms() - began_ms
            has_drifted = abs(closing / opening - 1) > _DRIFT
            opening = None if has_drifted or abs(closing - 1) > _DRIFT else closing
            if has_drifted and rounds.repeated < _REPEATS * count:
                rounds.repeated += 1
                continue
            for name, turn in turns.items():
                rounds.turns[name].append(turn)
            on_round()
        return rounds

    def take_turn(self, scene: Scene, strategy: Strategy, number: int) -> Turn:
        """Run one turn of `strategy`, on the frames of round `number`.

        A frame is late if it has not been drawn by the first refresh after it began.
        """
        turn, period_ms, frames = Turn(), self.period_ms, scene.frames(number)
        time.sleep(strategy.rests_s)
        psutil.cpu_percent()
        due_ms = self._wait(now_ms())
        strategy.start()
        counted_from_ms, until_ms, per_second = math.inf, math.inf, None
        while per_second is None:
            frame = next(frames)
            if frame.is_counted and counted_from_ms == math.inf:
                counted_from_ms, until_ms = due_ms, due_ms + self.turn_s * 1000
            woke_ms = now_ms()
            strategy.begin_frame()
            opened_ms = now_ms()
            slowness = scene.update_and_draw(frame)
            drawn_ms = now_ms()
            strategy.end_frame()
            host_ms = opened_ms - woke_ms + now_ms() - drawn_ms
            scene.present()
            work_ms = now_ms() - due_ms
            following_ms = self._wait(due_ms + period_ms * math.ceil(work_ms / period_ms))
            if counted_from_ms <= due_ms and (
                strategy.is_reply or due_ms < until_ms - period_ms / 2
            ):
                turn.work_ms.append(work_ms)
                turn.late.append(following_ms - due_ms > 1.5 * period_ms)
                turn.slowed_late += turn.late[-1] and slowness > _SLOWED
                turn.host_ms.append(host_ms)
            due_ms = following_ms
            if due_ms >= until_ms - period_ms / 2 or (strategy.is_reply and turn.late):
                per_second = strategy.per_second(min(until_ms, due_ms))
        turn.per_second, turn.ages_ms = per_second, strategy.ages_ms
        turn.cpu_percent = psutil.cpu_percent()
        turn.gpu_percent = self.gpu_percent() if self.gpu_percent else None
        strategy.stop()
        return turn

    def _wait(self, due_ms: float) -> float:
        """Wait for the next refresh, and return the time at which the next frame could begin."""
        if self.swap:
            self.swap()
            return now_ms()
        time.sleep(max(0.0, due_ms - now_ms()) / 1000)
        return due_ms


def refresh_period_ms(swap: Callable[[], None]) -> float:
    intervals_ms = []
    for _ in range(40):
        began_ms = now_ms()
        swap()
        intervals_ms.append(now_ms() - began_ms)
    return median(intervals_ms)


def gpu_meter(device: str) -> Callable[[], float] | None:
    """Return a function that reads how busy the GPU is, in percent, or None if it is not CUDA.

    Only NVIDIA reports this figure. The library for it comes with the [cuda] extra.
    """
    if not device.startswith("cuda:"):
        return None
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(device.removeprefix("cuda:")))
    return lambda: float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
