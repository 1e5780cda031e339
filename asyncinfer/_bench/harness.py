"""Running a strategy beside a scene at a fixed refresh rate, and summing up what happened."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import psutil

from .._vocabulary import now_ms
from .scene import Scene
from .strategies import FixedLayers, Strategy

TURN_S = 1.0
HOLDS_WITHIN = 1.0
"""A strategy holds frames if it is within this many points of no inference."""
_REST_S = 0.06  # ORT's default pools spin for 38 ms after a run.


@dataclass(frozen=True)
class Figures:
    strategy: str
    late_percent: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    host_p50_ms: float
    host_p99_ms: float
    """Render-thread time inside the strategy's own calls, per frame."""
    per_second: float
    age_ms: float | None
    cpu_percent: float
    gpu_percent: float | None
    frame_ms: list[float] = field(repr=False)


@dataclass
class _Tally:
    frame_ms: list[float] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)
    cpu_percent: list[float] = field(default_factory=list)
    gpu_percent: list[float] = field(default_factory=list)
    inferences: float = 0.0
    seconds: float = 0.0


def compare(
    scene: Scene,
    strategies: Sequence[Strategy],
    period_ms: float,
    seconds: float,
    on_turn: Callable[[float], None] = lambda share: None,
    gpu_percent: Callable[[], float] | None = None,
) -> list[Figures]:
    """Give each strategy `seconds` beside the scene, in turns, so that noise falls on all alike."""
    tallies = [_Tally() for _ in strategies]
    rounds = math.ceil(seconds / TURN_S)
    for strategy in strategies:
        strategy.ages_ms.clear()
    for turn in range(rounds):
        scene.calibrate()
        for index in np.roll(range(len(strategies)), turn):
            _take_turn(
                scene, strategies[index], period_ms, seconds / rounds, tallies[index], gpu_percent
            )
            on_turn(1 / rounds / len(strategies))
            time.sleep(_REST_S)
    rows = [_figures(s, tally, period_ms) for s, tally in zip(strategies, tallies, strict=True)]
    counts = [row for row, s in zip(rows, strategies, strict=True) if isinstance(s, FixedLayers)]
    limit = rows[0].late_percent + HOLDS_WITHIN
    best = min(counts, key=lambda r: (max(r.late_percent, limit), -r.per_second), default=None)
    return [row for row in rows if row is best or not any(row is other for other in counts)]


def warm_up(scene: Scene, strategy: Strategy, period_ms: float, seconds: float) -> None:
    """An untimed turn. The baselines make their sessions up front, and asyncinfer on first use."""
    _take_turn(scene, strategy, period_ms, seconds, _Tally(), None)


def gpu_meter(device: str) -> Callable[[], float] | None:
    """Only NVIDIA says how busy a GPU is. The [cuda] extra brings its library."""
    if not device.startswith("cuda:"):
        return None
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(device.removeprefix("cuda:")))
    return lambda: float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)


def _take_turn(
    scene: Scene,
    strategy: Strategy,
    period_ms: float,
    seconds: float,
    tally: _Tally,
    gpu_percent: Callable[[], float] | None,
) -> None:
    """A frame is due at a refresh, and late if it has not been drawn by the next."""
    psutil.cpu_percent()
    strategy.start()
    began = due = now_ms()
    while due < began + seconds * 1000 - 1e-3:
        time.sleep(max(0.0, due - now_ms()) / 1000)
        woke = now_ms()
        strategy.begin_frame()
        opened = now_ms()
        scene.update_and_draw(len(tally.frame_ms))
        drawn = now_ms()
        strategy.end_frame()
        tally.host_ms.append(opened - woke + now_ms() - drawn)
        scene.present()
        tally.frame_ms.append(now_ms() - due)
        due += period_ms * math.ceil(tally.frame_ms[-1] / period_ms)
    time.sleep(max(0.0, due - now_ms()) / 1000)
    tally.seconds += (now_ms() - began) / 1000
    tally.cpu_percent.append(psutil.cpu_percent())
    if gpu_percent:
        tally.gpu_percent.append(gpu_percent())
    tally.inferences += strategy.stop()


def _figures(strategy: Strategy, tally: _Tally, period_ms: float) -> Figures:
    frames = np.array(tally.frame_ms)
    return Figures(
        strategy=strategy.name,
        late_percent=float(np.mean(frames > period_ms) * 100),
        p50_ms=float(np.percentile(frames, 50)),
        p99_ms=float(np.percentile(frames, 99)),
        max_ms=float(frames.max()),
        host_p50_ms=float(np.percentile(tally.host_ms, 50)),
        host_p99_ms=float(np.percentile(tally.host_ms, 99)),
        per_second=tally.inferences / tally.seconds,
        age_ms=float(np.median(strategy.ages_ms)) if strategy.ages_ms else None,
        cpu_percent=float(np.mean(tally.cpu_percent)),
        gpu_percent=float(np.mean(tally.gpu_percent)) if tally.gpu_percent else None,
        frame_ms=[round(ms, 2) for ms in tally.frame_ms],
    )
